"""`doomcut serve` as a process, with the official client."""

import asyncio
import json
import os
import random
import re
import resource
import socket
import subprocess
import sys
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
from aiohttp import web

from benchmarks import proxy as benchmark
from doomcut import Gate, read_transcripts
from doomcut.rollout.proxy.access import Access
from support import REPOSITORY
from support.commands import doomcut, invoke
from support.gates import flags_from, run, transcript
from support.proxy import Client, completion, proxied, served, until, user
from support.tracking import wandb_points

KEY, TOKEN = "sk-the-users-own-key", "the-proxys-token"


def guesser(seed=0):
    """It halves the range. Half of its episodes start with a malformed call, and never recover."""
    rng = random.Random(seed)

    async def respond(_, body):
        answers, low, high = [each["content"] for each in json.loads(body)["messages"][2::2]], 1, 100
        for answer in answers:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if answer == "Higher." else (low, middle - 1)
        stuck = "Error" in answers[0] if answers else rng.random() < 0.5
        function = {"name": "guess", "arguments": json.dumps({"number": "?" if stuck else (low + high) // 2})}
        call = {"id": f"call{len(answers)}", "type": "function", "function": function}
        return web.json_response(completion({"content": None, "tool_calls": [call]}, tokens=20))

    return respond


def example(url, groups):
    command = [sys.executable, REPOSITORY / "examples" / "proxy_agent.py", f"--url={url}/v1", "--model=m"]
    env = os.environ | {"OPENAI_API_KEY": KEY, "NO_PROXY": "*"}
    shown = subprocess.check_output([*command, f"--groups={groups}"], env=env, text=True, timeout=400)
    return sum(map(int, re.findall(r"(\d+) aborted", shown)))


def assert_absent(folder, said, *secrets):
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert [each for each in secrets if each in said or each.encode() in written] == []


def assert_ended(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(map(alive, processes)))


@pytest.mark.slow
def test_the_example_in_shadow_mode_then_evaluate_then_aborts(model, out, tmp_path):
    model.respond = guesser()
    with served(f"{model.url}/v1", out) as proxy:
        assert example(proxy.url, 25) == 0
        shown = doomcut("evaluate", out, "--out", out / "evaluation", "--splits=1")  # while it serves
    assert "in shadow mode" in proxy.said
    assert "200 episodes of 25 tasks" in shown and "usage.completion_tokens" in shown
    assert "Skipped" not in shown
    invoke("calibrate", out, "--out", cascade := tmp_path / "cascade.json")

    frozen = tmp_path / "frozen", "--cascade", cascade
    for folder, *flags in (frozen, (tmp_path / "online", "--cascade", out / "gate")):
        model.requests.clear()
        with served(model.url, folder, "--abort", *flags) as proxy, Client(proxy.url) as client:
            aborted = 0
            estimate = None
            # An online gate may still be fitting, and aborts have no estimate until a draw gives an audit.
            while not (aborted > 3 and estimate) and len(model.requests) < 20_000:
                aborted += example(proxy.url, 6)
                estimate = client.metrics()["saved/tokens_estimated"]
        episodes, last = read_transcripts(folder), wandb_points(folder)[-1]
        assert proxy.returncode == 0
        assert last["episodes/aborted"] == sum(each.aborted for each in episodes) == aborted > 3
        assert sum(each["role"] == "assistant" for e in episodes for each in e.messages) == len(
            model.requests
        )
        assert {*Gate().metrics(), "proxy/requests"} <= last.keys()
        assert last["saved/tokens_estimated"] > 0
        assert model.requests[0][0].headers["Authorization"] == f"Bearer {KEY}"
        assert_absent(folder, proxy.said, KEY)


@pytest.mark.slow
def test_no_key_is_shown_or_stored_and_a_kill_loses_no_reward(model, out):
    upstream = model.url.replace("//", "//me:url-password@") + "/url-path/v1?key=url-query"
    headers = {"Authorization": f"Bearer {KEY}", "X-Api-Key": KEY, "X-Doomcut-Token": TOKEN}

    async def hang_up(request, _):
        request.transport.write(f"nonsense {KEY}\r\n\r\n".encode())
        request.transport.close()
        return web.Response()

    with served(upstream, out, "--token", TOKEN) as proxy, Client(proxy.url, headers=headers) as client:
        started = psutil.Process(proxy.pid)
        assert not any(re.search(r"/(torch|ray)/", each.path) for each in started.memory_maps())
        assert client.ask("a", user("go"), path=f"/v1/chat/completions?key={KEY}", api_key=KEY).is_success
        model.respond = hang_up
        failed = client.ask("a", user("go"), path=f"/v1/chat/completions?key={KEY}")
        assert failed.status_code == 502
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(f"GET / HTTP/1.1\r\nHost: a\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
            assert b" 400 " in connection.recv(99)
        outcome, children = client.reward("a", 1).json(), started.children(recursive=True)
        proxy.kill()
    assert_ended(children)
    request, login = model.requests[0][0], b64encode(b"me:url-password").decode()
    assert request.raw_path == f"/url-path/v1/chat/completions?key={KEY}&key=url-query"
    assert request.headers["Authorization"] == f"Basic {login}"
    assert [each.reward for each in read_transcripts(out)] == [1]

    with (
        served(upstream, out, env=os.environ | {"DOOMCUT_TOKEN": TOKEN}) as again,
        Client(again.url) as client,
    ):
        assert client.reward("a", 1).status_code == 401
        client.headers.update(headers)
        assert client.reward("a", 1).json() == outcome
    said = proxy.said + again.said + failed.text
    assert [each for each in (out, *out.rglob("*")) if each.exists() and each.stat().st_mode & 0o077] == []
    assert_absent(out, said, KEY, TOKEN, login, "url-password", "url-path", "url-query")


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True], ids=["terminated", "killed"])
def test_refits_run_in_a_process_that_ends_with_the_proxy(model, out, tmp_path, killed):
    gate = Gate(refit_every=1)
    rng = np.random.default_rng(0)
    while not gate.metrics()["gate/fits"]:
        run(gate, transcript(rng))
    gate.save(tmp_path / "gate")

    with (
        served(model.url, out, "--no-wandb", "--cascade", tmp_path / "gate") as proxy,
        Client(proxy.url) as client,
    ):

        def fits_after_an_episode():
            client.ask("a", user("go"))
            client.reward("a", 1)
            return client.metrics()["gate/fits"]

        saved_fits = client.metrics()["gate/fits"]
        until(lambda: fits_after_an_episode() > saved_fits)
        children = psutil.Process(proxy.pid).children(recursive=True)
        [fitter] = [child for child in children if "LokyProcess" in " ".join(child.cmdline())]
        if killed:
            proxy.kill()
        else:
            fitter.suspend()  # so that the proxy ends during a fit that never would
            fits_after_an_episode()
            proxy.terminate()
            assert proxy.wait(timeout=20) == 0
    assert_ended(children)


@pytest.mark.slow
def test_calls_in_flight_may_outnumber_the_shell_s_limit_on_open_files(model, out):
    calls, hard = 64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    together = asyncio.Barrier(calls)

    async def respond(*_):
        await asyncio.wait_for(together.wait(), 20)
        return web.json_response(completion({"content": "hello"}))

    model.respond = respond
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (2 * calls, hard))
    with (
        served(model.url, out, "--no-wandb", preexec_fn=limit) as proxy,
        Client(proxy.url) as client,
        ThreadPoolExecutor(calls) as pool,
    ):
        codes = pool.map(lambda name: client.ask(str(name), user("go")).status_code, range(calls))
        assert set(codes) == {200}


def test_the_token_guards_every_path_and_stays_here(model, out):
    with proxied(model.url, out, TOKEN) as client:
        for headers in (
            {},
            {"X-Doomcut-Token": TOKEN[:-1]},
            {"X-Doomcut-Token": b"\xff"},
            {"Authorization": TOKEN},
        ):
            codes = [client.get(path, headers=headers).status_code for path in ("/a", "/doomcut/metrics")]
            assert codes == [401, 401]
        assert client.get("/a", headers={"X-Doomcut-Token": TOKEN, "Authorization": KEY}).is_success
    [(request, _)] = model.requests
    assert request.headers["Authorization"] == KEY
    assert TOKEN not in str(request.headers)


def test_only_loopback_goes_without_a_token():
    """`Access` opens no socket."""
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "localhost.example"):
        for token in (None, ""):
            with pytest.raises(ValueError, match="DOOMCUT_TOKEN"):
                Access(host, token)
        assert Access(host, TOKEN).host == host
    assert all(Access(host).host == host for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost"))


def test_what_is_refused_at_the_start(model, out, cascade, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    monkeypatch.setattr(os, "umask", lambda _: None)

    def refusal(*flags, folder=out):
        return invoke(
            "serve", "--upstream", model.url, "--port=0", "--no-wandb", "--out", folder, *flags, fails=True
        )

    shown = refusal("--upstream", f"me:{KEY}@127.0.0.1:port")
    assert "must be a URL" in shown and KEY not in shown
    assert "printable ASCII" in refusal("--token", "a b")
    assert "recall: Input should be less than 1" in refusal("--recall=2")
    assert "windw: Extra inputs" in refusal("--gate", "windw=64")
    assert "key=value" in refusal("--gate", "window")
    assert "--abort sets the mode" in refusal("--gate", "mode=abort")
    assert "audit_probability above 0" in refusal("--abort", "--audit-probability=0")
    assert "cannot take the setting guarantee" in refusal("--cascade", cascade, "--guarantee=expected")
    flags_from(1, layer=3).save(tmp_path / "probed")
    assert "needs activations" in refusal("--cascade", tmp_path / "probed")
    assert "is not a proxy's folder" in refusal(folder=tmp_path)
    assert "address already in use" in refusal("--port", model.url.rpartition(":")[2])
    with proxied(model.url, out):
        assert "another proxy" in refusal()
    assert "holds another gate" in refusal("--cascade", cascade)
    assert "the recall is 0.8, but was 0.9" in refusal("--recall=0.8")


def test_without_aiohttp_it_names_the_extra(model, out):
    program = "import sys; sys.modules['aiohttp'] = None; from doomcut.scripts.cli import main; main()"
    command = [sys.executable, "-c", program, "serve", "--upstream", model.url, "--port=0", "--out", out]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (result.returncode, "its extra `serve`" in result.stderr) == (1, True), result.stderr


@pytest.mark.slow
def test_the_benchmark(capsys):
    benchmark.main(episodes=8, latency=0.1, seconds=1)
    shown = capsys.readouterr().out
    assert len(re.findall(r"(Plain|Stream).*?( +-?[\d.,]+){6}", shown)) == 3
    assert int(re.search(r"scored ([\d,]+) turns", shown)[1].replace(",", "")) > 20
