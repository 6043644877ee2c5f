"""The stop condition in the real verifiers, with its subprocess runtime and a scripted model on loopback."""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

vf = pytest.importorskip("verifiers.v1")

from verifiers.v1.configs.client import EvalClientConfig, TrainClientConfig
from verifiers.v1.serve.client import EnvClient
from verifiers.v1.serve.server import EnvServer
from verifiers.v1.utils.loaders import load_environment, plugged_fn, resolve_env_config

import doomcut
from doomcut.envs.textcraft.solver import solve
from doomcut.rollout.gating.session import Session, warn_once
from doomcut.rollout.loops.verifiers import stop as stops
from support import REPOSITORY
from support.gates import flags_from
from support.scripted_model import byte_tokenizer, serving
from support.tracking import wandb_points

pytestmark = pytest.mark.verifiers

PLUGINS = [REPOSITORY / "examples", Path(__file__).with_name("plugins")]
LOOP = asyncio.Runner()
"""One for all the tests, since the renderers keep locks that are bound to it."""


def crafter(messages):
    """It follows the solution, slips at times, and seldom finds its way back. The messages are its seed."""
    seen = [each["content"] for each in messages if each["role"] == "user"]
    rng, goal = random.Random(str(seen)), re.search(r"Goal: craft (.*)\.", seen[0])[1]
    if rng.random() < (0.98 if seen[-1].startswith("Could not") else 0.15):
        return {"content": f"get {rng.randint(1, 99)} luck"}
    return {"content": solve(goal)[sum(each.startswith(("Got", "Crafted")) for each in seen)]}


def looker(messages):
    """Three turns of two calls each, and then the answer."""
    if (turn := sum(each["role"] == "tool" for each in messages) // 2) == 3:
        return {"content": "done"}
    functions = ({"name": "look", "arguments": f'"{side} {turn}"'} for side in ("left", "right"))
    calls = [{"id": f"{turn}-{n}", "type": "function", "function": f} for n, f in enumerate(functions)]
    return {"content": None, "tool_calls": calls}


def teardown_module():
    LOOP.close()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path / "cache")
    for folder in PLUGINS:
        monkeypatch.syspath_prepend(folder)
    flags_from(2, audit_probability=0.25).save("frozen")
    stops.stop_named.cache_clear()
    warn_once.cache_clear()


def config_of(taskset, stop, **env):
    agent = {"harness": {"id": "inline-chat"}, "runtime": {"type": "subprocess"}, "max_turns": 8}
    task = {"stops": {"doomcut": {"fn": f"doomcut.verifiers:{stop}"}}} if stop else {}
    return resolve_env_config({"taskset": {"id": taskset, "task": task}, "agent": agent, **env})


def keeper_of(stop):
    """Loading it first also spares the first episode, which would run ungated."""
    return plugged_fn(f"doomcut.verifiers:{stop}").keeper


def run(config, policy, count, client=EvalClientConfig, model="any", **data):
    async def episodes(url):
        env = load_environment(config)
        context = vf.ModelContext(
            client=client(base_url=url, api_key_var="NO_KEY"), model=model, sampling=vf.SamplingConfig()
        )
        tasks = [task.with_data(**data) for task, _ in zip(env.taskset, range(count), strict=False)]
        async with env.serving():
            slots = (slot for task in tasks for slot in env.slots(task, count // len(tasks)))
            return await asyncio.gather(*(env.run_slot(slot, context) for slot in slots))

    with serving(policy) as url:
        return LOOP.run(episodes(url))


def traces(*arguments, **keywords):
    episodes = run(*arguments, **keywords)
    assert [each.errors or each.traces[0].errors for each in episodes if not each.ok] == []
    return [trace for episode in episodes for trace in episode.traces]


def test_the_example_learns_aborts_logs_to_wandb_and_resumes(model, tmp_path):
    def evaluate(url, name, count):
        command = [Path(sys.executable).with_name("vf-eval"), "@", REPOSITORY / "examples" / "verifiers.toml"]
        command += ["--model", model, "-n", str(count), "-c", "16", "--client.base-url", url, "--no-push"]
        command += ["--env.agent.harness.id", "inline-chat", "--run.name", name, "--no-rich"]
        variables = {"PYTHONPATH": os.pathsep.join(map(str, PLUGINS)), "HOME": str(tmp_path)}
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        lines = (tmp_path / "outputs" / name / "traces.jsonl").read_text().splitlines()
        return [json.loads(line)["traces"][0] for line in lines]

    def pays(metrics):
        return (
            metrics["episodes/aborted"] > 3
            and (metrics["saved/fraction_estimated"] or 0) > 0
            and metrics["recall/estimated"] > 0.7
        )

    folder = tmp_path / "runs" / "gate" / "worker-0"
    with serving(crafter) as url:
        runs = [evaluate(url, "first", 160)]
        logged = wandb_points(folder)[-1]
        saved = doomcut.Gate.load(folder).metrics()
        runs.append(evaluate(url, "resumed", 8))
        # The draws take entropy and the first fit ends when it will, so there may be no estimate yet.
        while not pays(doomcut.Gate.load(folder).metrics()) and len(runs) < 12:
            runs.append(evaluate(url, f"further-{len(runs)}", 80))
    last = doomcut.Gate.load(folder).metrics()
    records = [record for each in runs for record in each]
    aborted = [each for each in records if each["stop_condition"] == "doomcut"]
    assert all(each["ok"] for each in records)
    assert logged["episodes/total"] == 159  # all but the one that loaded the stop
    for key in ("episodes/aborted", "saved/fraction_estimated", "recall/estimated"):
        assert logged[key] == pytest.approx(saved[key])
    assert last["episodes/aborted"] == len(aborted)
    assert pays(last), last
    assert all(
        each["metrics"]["doomcut/aborted"] and "Aborted" in each["info"]["doomcut"] for each in aborted
    )
    assert last["episodes/total"] == len(records) - len(runs)


def test_through_prime_rl_s_env_server_the_trainer_gets_corrected_rewards_and_eval_is_left_alone(model):
    config, gate = config_of("verifiers-textcraft", stop := "stop(path='frozen')"), keeper_of(stop).gate
    gate.start = partial(gate.start, visit=0, sample=0)  # or a draw depends on the order of arrival

    async def served(url):
        server = EnvServer(config, "tcp://127.0.0.1:0")
        running, client = asyncio.create_task(server.run()), EnvClient(server.address)
        tasks = [task.data.model_dump(mode="json") for task in server.env.taskset.take(40)]
        try:
            rounds = []
            for kind in (TrainClientConfig, EvalClientConfig):
                asked = kind(base_url=url, api_key_var="NO_KEY"), model, vf.SamplingConfig()
                episodes = await asyncio.gather(*(client.run(*asked, task) for task in tasks))
                rounds.append([episode.traces[0] for episode in episodes])
            return rounds
        finally:
            await client.close()
            running.cancel()
            await running

    with serving(crafter) as url:
        trained, evaluated = LOOP.run(served(url))
    kinds = set()
    for trace, whole in zip(trained, evaluated, strict=True):
        assert set(whole.rewards) == {"crafted"} and not whole.metrics
        if aborted := trace.stop_condition == "doomcut":
            assert (trace.num_turns, trace.reward) == (2, pytest.approx(0.25))
        else:  # the environment records its reward after the rollout has closed
            expected = whole.reward if whole.num_turns <= 2 else 0.25 + (whole.reward - 0.25) * 4
            assert (trace.num_turns, trace.reward) == (whole.num_turns, pytest.approx(expected))
        kinds.add((aborted, bool(trace.metrics["doomcut/audited"]), trace.rewards["crafted"].score))
    assert kinds >= {(True, False, 0), (False, True, 0), (False, True, 1)}
    metrics = gate.metrics()
    assert metrics["episodes/total"] == 40
    assert metrics["episodes/aborted"] == sum(each.stop_condition == "doomcut" for each in trained)
    assert metrics["episodes/succeeded"] == sum(each.rewards["crafted"].score == 1 for each in trained)
    assert metrics["tokens/generated"] == sum(sum(node.mask) for each in trained for node in each.nodes)


def test_the_gate_sees_whole_turns_of_tool_calls_and_no_few_shot_reply(monkeypatch):
    seen, check = [], Session.check
    monkeypatch.setattr(Session, "check", lambda s, m, **k: seen.append(list(m)) or check(s, m, **k))
    gate = keeper_of(
        stop := "stop(path='frozen', gate_eval=True, audit_probability=1, success='answered')"
    ).gate
    traces(config_of("lookups", stop), looker, 1)
    assert [len(each) for each in seen] == [6, 9, 12]
    assert [each["role"] for each in seen[0]] == ["user"] * 3 + ["assistant", "tool", "tool"]
    assert [each["content"] for each in seen[-1][-2:]] == ['"left 2"', '"right 2"']
    assert (gate.metrics()["tokens/generated"], gate.metrics()["episodes/succeeded"]) == (4 * 7, 1)


@pytest.mark.parametrize("unfinished", ["0", "nan"])
def test_the_task_s_weighted_rewards_are_corrected_whatever_an_aborted_trace_scores(unfinished):
    keeper_of(stop := "stop(path='frozen', gate_eval=True, success='answered')")
    found = traces(config_of("lookups", stop), looker, 16, unfinished=unfinished)
    assert {(each.num_turns, round(each.reward, 9)) for each in found} == {(2, 0.25), (4, 0.25 + 2 * 4)}
    assert all(each.rewards["answered"].value == 2 for each in found if each.num_turns == 4)


def test_a_success_is_named_and_never_guessed_from_a_sum():
    gate = keeper_of(stop := "stop(gate_eval=True, success='answered')").gate
    # The total is 2 * 0.5 + 0.25, which is over the default success_at.
    traces(config_of("lookups", stop), lambda _: {"content": "no"}, 1, unfinished="0.5")
    assert (gate.metrics()["episodes/total"], gate.metrics()["episodes/succeeded"]) == (1, 0)
    for stop, message in [
        ("stop(gate_eval=True)", r"parts 'answered', 'style'.*Set stop\(success=...\)"),
        ("stop(gate_eval=True, success='solved')", "names 'solved', but the rewards are 'answered', 'style'"),
    ]:
        keeper_of(stop)
        with pytest.raises(ValueError, match=message):
            run(config_of("lookups", stop), looker, 1)


def test_shadow_mode_changes_no_message_and_no_reward(model):
    gate = keeper_of(stop := "stop(path='frozen', mode='shadow')").gate
    configs = (config_of("verifiers-textcraft", each) for each in (None, stop))
    plain, shadowed = (
        [
            (each.branches[-1].token_ids, each.rewards, each.stop_condition)
            for each in traces(config, crafter, 12, TrainClientConfig, model)
        ]
        for config in configs
    )
    assert plain == shadowed
    assert gate.metrics()["gate/decisions"] > 12


def test_errors_are_never_a_reward_and_a_reward_function_that_rejects_an_abort_is_named(caplog):
    gate = keeper_of(stop := "stop(path='frozen', gate_eval=True, success='answered')").gate
    episodes = run(config_of("lookups", stop), looker, 8, unfinished="no number")
    assert not all(each.ok for each in episodes)
    assert "must accept an unfinished trace" in caplog.text
    [broken] = run(config_of("lookups", stop), lambda _: {"content": "no"}, 1, unfinished="no number")
    assert "doomcut" not in broken.traces[0].rewards
    assert (gate.metrics()["stop/error"], gate.metrics()["episodes/lost"]) == (1, 0)


def test_an_episode_that_trains_several_traces_is_warned_of(caplog):
    gate = keeper_of(stop := "stop(path='frozen', gate_eval=True, success='answered')").gate
    found = traces(config_of("lookups", stop, id="best-of-n", n=4), looker, 2)
    assert gate.metrics()["episodes/total"] == len(found) == 8
    assert "as in self-play" in caplog.text


def test_each_process_takes_a_folder_of_its_own():
    first, second = (keeper_of(f"stop(folder='gates', seed={seed})") for seed in (1, 2))
    assert (first.folder.name, second.folder.name) == ("worker-0", "worker-1")
    first.close()
    assert keeper_of("stop(folder='gates')").folder == first.folder


def test_the_gate_is_saved_while_it_runs_and_a_failure_to_save_costs_no_episode(caplog):
    keeper = keeper_of(
        stop := "stop(folder='gates', gate_eval=True, save_seconds=1e-6, wandb_mode='disabled', success_at=2)"
    )
    for _ in range(2):
        traces(config_of("lookups", stop), looker, 1)
    assert doomcut.Gate.load(keeper.folder).metrics()["episodes/total"] == 1
    (keeper.folder / "gate.json").unlink()
    (keeper.folder / "gate.json").mkdir()
    traces(config_of("lookups", stop), looker, 1)
    keeper.close()
    assert "cannot be saved" in caplog.text
    assert json.loads((keeper.folder / "metrics.jsonl").read_text().splitlines()[-1])["episodes/total"] == 3


@pytest.mark.parametrize(
    ("stop", "message"),
    [
        ("stop(recal=0.9)", "recal: Extra inputs"),
        ("stop(recall=90)", "recall: Input should be less than 1"),
        ("stop(0.9)", "write doomcut's stop as"),
        ("stop(folder=open('made', 'w'))", "write doomcut's stop as"),
        ("stop(recall=0.9", "write doomcut's stop as"),
        ("stop(baseline='turn')", "one number, so baseline can only be 'group'"),
        ("stop(wandb_project='mine')", "wandb needs a folder"),
        ("stop(folder='gates', wandb_mode='on')", "wandb_mode: Input should be"),
        ("stop(path='nowhere')", "nowhere is neither a cascade"),
        ("stop(path='frozen', audit_probability=0)", "audit_probability above 0"),
        ("stop(aim='collection')", "is for collecting data"),
    ],
)
def test_bad_settings_fail_the_episode_by_name(stop, message):
    [episode] = run(config_of("lookups", stop), looker, 1)
    assert message in episode.errors[0].message
    assert not Path("made").exists()


def test_a_changed_verifiers_is_refused_by_name():
    program = "import verifiers.v1 as vf; vf.Env.run_episode = lambda self: None\n"
    program += "from doomcut.verifiers import stop"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError: Env.run_episode has changed" in done.stderr
