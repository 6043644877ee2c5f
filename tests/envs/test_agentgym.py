"""The client, against a server on loopback with the routes and payloads of AgentGym's."""

import itertools
import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from doomcut.envs import AgentGymSuite, check_suite
from doomcut.envs.adapters.agentgym import AgentGymError

STEPPED = {"observation": "next", "reward": 1, "done": False}
SERVERS = {
    "textcraft": {"/create": {"id": 7}, "/reset": {"observation": "first"}, "/step": STEPPED, "/close": True},
    "alfworld": {
        "/create": {"id": 7},
        "/reset": {"observation": "first", "available_actions": ["look", "go to bed 1"]},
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
            self.path = self.path.removeprefix(http.prefix)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            http.calls.append((self.command, self.path, json.loads(body or "null")))
            answer = http.answers.get(self.path, {"detail": "Not Found"})
            answer = answer(http.calls[-1][2]) if callable(answer) else answer
            if answer is None:
                return  # it hangs up
            self.send_response(
                http.statuses.pop() if http.statuses else 200 if self.path in http.answers else 404
            )
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.calls, http.statuses, http.answers = [], [], dict(SERVERS["textcraft"])
        # The client keeps spare environments by URL, and a later server may get the same port.
        http.prefix = f"/{uuid.uuid4().hex}"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield http
        http.shutdown()


def suite(server, kind="textcraft"):
    return AgentGymSuite(url=f"http://127.0.0.1:{server.server_port}{server.prefix}/", server=kind, tasks=5)


@pytest.mark.parametrize(
    ("kind", "handle", "task", "first", "reward", "actions"),
    [
        ("textcraft", "id", {"data_idx": 3}, "first", 1, None),
        (
            "alfworld",
            "id",
            {"game": 3, "world_type": "Text"},
            "first\nAVAILABLE ACTIONS: look,go to bed 1",
            1,
            ["go"],
        ),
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


def routes(server):
    return [path for _, path, _ in server.calls]


def run_together(server, count):
    """The numbers that the server knows them by."""
    envs = [suite(server, "alfworld").make() for _ in range(count)]
    for env in envs:
        env.reset()
    for env in envs:
        env.close()
    return sorted(body["id"] for _, _, body in server.calls[-count:])


def numbering(first):
    numbers = itertools.count(first)
    return SERVERS["alfworld"] | {"/create": lambda _: {"id": next(numbers)}}


def test_a_server_that_cannot_close_holds_as_many_environments_as_run_at_once(server):
    server.answers = numbering(0)
    assert [run_together(server, count) for count in (2, 3, 3)] == [[0, 1], [0, 1, 2], [0, 1, 2]]
    server.answers["/close"] = True
    assert [run_together(server, 3) for _ in range(2)] == [[0, 1, 2], [3, 4, 5]]


def test_environments_are_not_reused_after_a_restart_or_a_lost_answer(server):
    server.answers = numbering(0)
    run_together(server, 3)
    first = SERVERS["alfworld"]["/reset"]
    server.answers = numbering(10) | {
        "/reset": lambda body: first if body["id"] >= 10 else {"error": "Not valid."}
    }
    assert [run_together(server, count) for count in (1, 2)] == [[10], [10, 11]]

    server.answers["/step"] = lambda _: None
    with pytest.raises(AgentGymError, match="no answer"), suite(server, "alfworld").make() as env:
        env.reset()
        env.step("look")
    assert routes(server).count("/step") == 1
    assert run_together(server, 1) == [12]


def test_a_busy_server_is_tried_five_times(server):
    with suite(server).make() as env:
        env.reset()
        server.statuses = [503] * 4
        assert env.step("look")[0] == "next"
        server.statuses = [503] * 5
        with pytest.raises(AgentGymError, match="/step answered 503"):
            env.step("look")
        server.statuses = [500]
        with pytest.raises(AgentGymError, match="/step answered 500"):
            env.step("look")
    assert routes(server).count("/step") == 11


@pytest.mark.parametrize(
    ("kind", "action", "observation", "rejected"),
    [
        ("textcraft", "get 1 luck", "Could not find luck", True),
        ("textcraft", "craft a using b", "Wrong item format: b", True),
        ("textcraft", "get 1 sand", "Got 1 sand", False),
        ("alfworld", "fly", "Nothing happens.", True),
        ("alfworld", "look", "You see nothing.", False),
        ("sciworld", "fly", "No known action matches that input.", True),
        ("sciworld", "wait", "You decide to wait.", False),
        ("webshop", "click[Buy Now]", None, False),
        ("webshop", "search[red shoes]", None, False),
        ("webshop", "click[next >]", None, True),
        ("webshop", "search[]", None, True),
        ("webshop", "buy now", None, True),
    ],
)
def test_an_action_that_was_not_carried_out_is_rejected(server, kind, action, observation, rejected):
    server.answers = SERVERS[kind] | {"/step": SERVERS[kind]["/step"] | {"observation": observation}}
    with suite(server, kind).make() as env:
        env.reset()
        assert env.step(action)[4]["rejected"] is rejected
