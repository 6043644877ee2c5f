"""Async tools that share objects between episodes, each of which is hosted as it is in a worker."""

import asyncio
import threading
from contextvars import Context

import pytest

from doomcut.envs import ToolSuite
from doomcut.envs.adapters.user_code import load_module
from doomcut.envs.hosting import EnvError, Host
from doomcut.envs.hosting.guard import Interrupted
from doomcut.envs.tools import event_loop

CODE = """
import asyncio, signal, threading

EVERYONE = asyncio.Barrier(4)
LIMIT = asyncio.Semaphore(1)
STARTED = threading.Event()
RELEASE = threading.Event()

async def meet():
    await EVERYONE.wait()
    async with LIMIT:
        await asyncio.sleep(0)
    return "done"

def contend_on_a_loop_of_its_own():
    return asyncio.run(contend())

async def contend():
    async def hold():
        async with LIMIT:
            await asyncio.sleep(0)
    await asyncio.gather(hold(), hold())
    return "done"

async def use_signals():
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return await contend()

async def wait():
    async with LIMIT:
        STARTED.set()
        await asyncio.Event().wait()

async def spin():
    STARTED.set()
    while True:
        pass

async def block():
    STARTED.set()
    RELEASE.wait()

async def leave():
    raise SystemExit(3)

async def reward(messages, task):
    return float(await meet() == "done")
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    return tmp_path / "code.py"


@pytest.fixture
def call(code, tmp_path):
    """Starts an episode that calls one tool, or else answers at once, and returns its host and its step."""
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "prompt": "Go."}')
    hosts = []

    def start(tool=None, **settings):
        tools = [f"{code}:{tool}"] if tool else []
        host = Host(
            ToolSuite(tools=tools, reward=f"{code}:reward", tasks=tmp_path / "tasks.jsonl", **settings)
        )
        hosts.append(host)
        host.submit("reset", "a", 0).result(60)
        calls = [{"id": "1", "function": {"name": tool, "arguments": {}}}] if tool else []
        return host, host.submit("step", [{"role": "assistant", "content": "", "tool_calls": calls}])

    yield start
    for host in hosts:
        host.submit("close")


def test_the_tools_and_rewards_of_all_episodes_share_a_module_s_locks(call):
    for _ in range(2):
        steps = [call(tool)[1] for tool in ("meet", "meet", "meet", None)]
        answers = [step.result(60) for step in steps]
        assert [answer.observation for answer in answers[:3]] == ["done"] * 3
        assert answers[3].reward == 1


def test_a_lock_of_another_loop_is_an_error_and_not_the_policy_s_failure(call):
    call("contend")[1].result(60)
    with pytest.raises(EnvError, match=r"different event loop; .* without `asyncio\.run`"):
        call("contend_on_a_loop_of_its_own")[1].result(60)


@pytest.mark.parametrize("tool", ["wait", "spin", "block"])
def test_a_call_that_timed_out_holds_up_no_later_episode(call, code, tool, monkeypatch):
    # Only `block` never gives way. The others must get the time that a busy machine needs.
    monkeypatch.setattr(event_loop, "GIVE_WAY_SECONDS", 0.3 if tool == "block" else 20)
    module = load_module(f"{code}:")
    host, step = call(tool)
    assert module.STARTED.wait(60)
    host.interrupt()
    with pytest.raises(EnvError, match="Interrupted"):
        step.result(60)
    assert call("contend")[1].result(60).observation == "done"
    module.RELEASE.set()


def test_an_interrupt_just_as_a_call_is_scheduled_stops_the_call(monkeypatch):
    shared = event_loop._LoopThread()
    started = threading.Event()
    ended = threading.Event()

    async def work():
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            ended.set()

    def schedule_and_be_interrupted(callback):
        monkeypatch.undo()
        shared.loop.call_soon_threadsafe(callback)
        assert started.wait(60)
        raise Interrupted

    monkeypatch.setattr(shared.loop, "call_soon_threadsafe", schedule_and_be_interrupted)
    with pytest.raises(Interrupted):
        shared.run(work(), Context())
    assert ended.wait(60)


def test_a_tool_that_exits_ends_only_its_own_episode(call):
    with pytest.raises(EnvError, match="SystemExit: 3"):
        call("leave")[1].result(60)
    assert call("contend")[1].result(60).observation == "done"


def test_in_a_process_the_loop_is_on_the_main_thread_and_outlasts_an_episode(call):
    for _ in range(2):
        host, step = call("use_signals", isolation="process")
        assert step.result(60).observation == "done"
        host.submit("close").result(60)
