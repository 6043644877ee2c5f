"""The client, against a server on loopback with the routes and payloads of AgentGym's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from doomcut.envs import AgentGymSuite, check_suite
from doomcut.envs.adapters.agentgym import AgentGymError

STEPPED = {"observation": "next", "reward": 1, "done": False}
SERVERS = {
    "textcraft": {"/create": {"id": 7}, "/reset": {"observation": "first"}, "/step": STEPPED, "/close": True},
    "alfworld": {
        "/create": {"id": 7},
        "/reset": {"observation": "first", "available_actions": ["look"]},
        "/step": STEPPED | {"available_actions": ["go"]},
    },
    "sciworld": {
        "/create": {"id": 7},
        "/reset": {"task_description": "Boil water.", "observation": "first", "score": 8},
        "/step": STEPPED | {"reward": 92, "score": 100},
    },
    "webshop": {
        "/create": 7,
        "/reset": ["first", None],
        "/step": {"state": "next", "reward": 0.5, "done": False, "info": None},
        "/available_actions?env_idx=7": {"has_search_bar": False, "clickables": ["buy now"]},
    },
}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            http.calls.append((self.command, self.path, json.loads(body or "null")))
            self.send_response(200 if self.path in http.answers else 404)
            self.end_headers()
            self.wfile.write(json.dumps(http.answers.get(self.path, {"detail": "Not Found"})).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.calls, http.answers = [], dict(SERVERS["textcraft"])
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield http
        http.shutdown()


def suite(server, kind="textcraft"):
    return AgentGymSuite(url=f"http://127.0.0.1:{server.server_port}/", server=kind, tasks=5)


@pytest.mark.parametrize(
    ("kind", "handle", "task", "first", "reward", "actions"),
    [
        ("textcraft", "id", {"data_idx": 3}, "first", 1, None),
        ("alfworld", "id", {"game": 3, "world_type": "Text"}, "first", 1, ["go"]),
        ("sciworld", "id", {"data_idx": 3}, "Boil water.\nfirst", 100, None),
        ("webshop", "env_idx", {"session_id": 3}, "first", 0.5, ["click[buy now]"]),
    ],
)
def test_each_server_s_routes(server, kind, handle, task, first, reward, actions):
    server.answers = SERVERS[kind]
    with suite(server, kind).make() as env:
        assert env.reset(options={"task": "3"})[0] == first
        *result, info = env.step('say "é"')
    assert (result, info.get("actions")) == (["next", reward, False, False], actions)
    assert [call[1:] for call in server.calls if call[0] == "POST"] == [
        ("/create", {}),
        ("/reset", {handle: 7} | task),
        ("/step", {handle: 7, "action": 'say "é"'}),
        ("/close", {handle: 7}),
    ]


def test_an_error_that_comes_as_200_is_raised_and_the_environment_still_closed(server):
    server.answers["/step"] = {"error": "The id 7 is not valid."}
    with pytest.raises(AgentGymError, match="reported an error: The id 7"), suite(server).make() as env:
        env.reset()
        env.step("look")
    assert server.calls[-1][1] == "/close"


def test_mistakes_are_named(server):
    assert "is env.server=webshop right?" in check_suite(suite(server, "webshop"))[0].message
    server.answers = {}
    assert "/create answered 404" in check_suite(suite(server))[0].message
    with pytest.raises(ValueError, match="numbers from 0, not 'easy'"):
        AgentGymSuite(url="http://unused.invalid", server="textcraft", tasks=["easy"])
    with pytest.raises(ValueError, match="tasks is required"):
        AgentGymSuite(url="http://unused.invalid", server="textcraft")
