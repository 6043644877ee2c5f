"""Whatever an environment does, its episode ends in one record, and the others are not harmed."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from doomcut.envs import GymSuite, check_suite
from doomcut.rollout import Collector, EpisodeSpec, StopReason, load_config, read_episodes
from doomcut.rollout.gating.session import warn_once
from doomcut.rollout.runtime.streaks import Streak
from doomcut.rollout.storage.records import from_parquet, to_parquet
from doomcut.scripts.commands import pipeline
from support.envs import gym_config
from support.episodes import make_episode
from support.instant import ENGINE


@pytest.fixture
def config(tiny_model, tmp_path):
    def make(*overrides, tasks=("wins",)):
        sections = {"engine": ENGINE, "gate": {"mode": "off"}, "wandb": {"mode": "disabled"}}
        settings = gym_config(tiny_model, "", list(tasks), {"folder": str(tmp_path)}, **sections)
        return load_config(settings, ["env.id=support.unruly:Named", "workers.retries=0", *overrides])

    return make


def play(collector, *tasks):
    return list(collector.play([EpisodeSpec(task, visit) for visit, task in enumerate(tasks)], in_order=True))


def soon(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pid_of(episode):
    return int(episode.steps[0].observation.split()[0])


RAISED = {
    "surrogate": "OSError: caf?",
    "cancelled": "CancelledError: ",
    "cancelled future": "CancelledError: ",
    "stop iteration": "StopIteration: ",
    "exits": "SystemExit: 2",
    "interrupts": "KeyboardInterrupt: ",
    "unprintable": "Unprintable: (its message cannot be read)",
}


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_anything_that_a_step_raises_is_one_error_record(config, tmp_path, isolation):
    with Collector(config(f"env.isolation={isolation}")) as collector:
        *failed, asynchronous, sound = play(collector, *RAISED, "uses asyncio", "wins")
    assert {each.spec.task: each.error for each in from_parquet(to_parquet(failed))} == RAISED
    assert {(each.stop_reason, each.reward) for each in failed} == {(StopReason.ERROR, None)}
    assert asynchronous.success and sound.success
    assert not list(tmp_path.glob("open-*"))


def test_no_record_keeps_the_others_from_being_written():
    sound = make_episode(EpisodeSpec("a", 0), StopReason.SUCCEEDED, 1.0, True)
    odd = replace(sound, spec=EpisodeSpec("caf\udce9", 1), unit="\ud83d")
    unfit = replace(sound, spec=EpisodeSpec("c", 2), token_ids=[2**40])
    stored = list(from_parquet(to_parquet([sound, odd, unfit])))
    assert [(each.spec.task, each.reward) for each in stored] == [("a", 1), ("caf?", 1), ("c", None)]
    assert "could not be stored" in stored[2].error


def test_a_step_that_spins_is_stopped_at_its_deadline_and_closed(config, tmp_path):
    with Collector(config("workers.episode_timeout=1")) as collector:
        [episode] = play(collector, "spins")
    assert (episode.error, episode.close_failed) == ("not finished after 1 s", False)
    assert not list(tmp_path.glob("open-*"))
    assert soon(lambda: "doomcut-env" not in [thread.name for thread in threading.enumerate()])


def test_a_close_that_spins_is_stopped_too(config):
    with Collector(config("workers.close_timeout=1")) as collector:
        [episode] = play(collector, "spins as it closes")
    assert episode.success and episode.close_failed
    assert soon(lambda: "doomcut-env" not in [thread.name for thread in threading.enumerate()])


def test_a_parser_that_raises_generator_exit_leaves_no_environment_open(config, tmp_path):
    with Collector(config("env.parser=support.unruly:exit_a_generator")) as collector:
        [episode] = play(collector, "wins")
    assert episode.error == "GeneratorExit: from the parser"
    assert not list(tmp_path.glob("open-*"))


def test_a_worker_in_which_a_step_cannot_be_stopped_is_replaced(config, ray_cluster):
    limits = "runtime=ray", "workers.episode_timeout=4", "workers.close_timeout=1"
    with Collector(config(*limits)) as collector:
        before, stuck = play(collector, "wins", "spins stubbornly")
        after = play(collector, *["wins"] * 8)
    assert (stuck.stop_reason, stuck.close_failed) == (StopReason.ERROR, True)
    assert all(episode.success for episode in after)
    assert pid_of(before) not in map(pid_of, after)
    assert soon(lambda: gone(pid_of(before)))


def test_a_process_contains_what_a_thread_cannot(config, tmp_path):
    overdue = "not finished after 5 s"
    expected = {
        "crashes": "the environment's process was ended by signal 11 (Segmentation fault)",
        "ends its process": "the environment's process exited with 3",
        **dict.fromkeys(["spins", "spins stubbornly", "holds the interpreter", "starts a program"], overdue),
        **dict.fromkeys(["forks", "uses signals", "moves", "wins"]),
    }
    with Collector(
        config("env.isolation=process", "workers.episode_timeout=5", "workers.slots=10")
    ) as collector:
        assert soon(lambda: all(each.success for each in play(collector, *["wins"] * 10)), 120)
        episodes = {each.spec.task: each for each in play(collector, *expected)}
        assert {task: each.error for task, each in episodes.items()} == expected
        assert all(each.success for each in play(collector, *["wins"] * 10))
    assert (episodes["spins"].close_failed, episodes["spins stubbornly"].close_failed) == (False, True)
    assert soon(lambda: gone(int((tmp_path / "program").read_text())))


def test_processes_are_reused_unless_something_went_wrong_in_them(config):
    with Collector(config("env.isolation=process", "workers.slots=1")) as collector:
        first, second, _, third = play(collector, "wins", "wins", "exits", "wins")
        psutil.Process(pid_of(third)).kill()  # while it waits for an episode
        assert soon(lambda: gone(pid_of(third)))
        [last] = play(collector, "wins")
    assert soon(lambda: gone(pid_of(last)))
    assert psutil.Process().pid != pid_of(first) == pid_of(second) != pid_of(third)


def test_the_processes_of_a_worker_that_is_killed_end_with_it(tmp_path):
    program = (
        "import sys; from doomcut.envs import GymSuite; from doomcut.envs.hosting import Host\n"
        "kwargs = {'folder': sys.argv[1]}\n"
        "host = Host(GymSuite(id='support.unruly:Named', kwargs=kwargs, isolation='process'))\n"
        "host.submit('reset', 'starts a program', 0); host.submit('step', 'go').result()"
    )
    with subprocess.Popen([sys.executable, "-c", program, tmp_path]) as worker:
        try:
            assert soon(lambda: (tmp_path / "program").exists() and (tmp_path / "program").read_text(), 120)
            started = psutil.Process(int((tmp_path / "program").read_text()))
            pids = [each.pid for each in (started, *started.parents()[:2])]
        finally:
            worker.kill()
    assert soon(lambda: all(map(gone, pids)))


def test_some_bad_tasks_do_not_stop_a_job(config, tmp_path):
    job = config("episodes=1000", "workers.slots=256", tasks=["bad", *(f"task {n}" for n in range(9))])
    summary = pipeline.collect(job, tmp_path / "out").summary
    assert (summary["episodes/succeeded"], summary["stop/error"]) == (900, 100)
    assert sum(1 for _ in read_episodes(tmp_path / "out")) == 1000
    with Collector(job) as collector:
        groups = list(collector.groups(["task 1", "bad", "task 2"], size=32))
    assert [{each.success for each in group.episodes} for group in groups] == [{True}, {None}, {True}]


def test_small_batches_that_all_fail_stop_a_job(config):
    with Collector(config()) as collector, pytest.raises(RuntimeError, match="in a row failed"):
        for _ in range(3):
            list(collector.groups(["bad"] * 4, size=4))


def test_a_module_that_needs_a_main_thread_is_loaded_in_its_process_alone(config, tmp_path):
    code = "import signal\nfrom support.unruly import Named\nsignal.signal(signal.SIGALRM, signal.SIG_DFL)"
    (tmp_path / "timed.py").write_text(code)
    on_thread = config(f"env.id={tmp_path}/timed.py:Named")
    assert "set env.isolation=process" in check_suite(on_thread.env)[0].message
    with Collector(load_config(on_thread, ["env.isolation=process"])) as collector:
        assert play(collector, "wins")[0].success


def test_a_run_of_errors_is_found_behind_an_episode_that_hangs():
    streak = Streak()
    _hanging, *places = (streak.start(visit) for visit in range(22))
    order = [*places[:10], *places[11:], places[10]]
    assert [streak.end(place, failed=True) for place in order] == [False] * 20 + [True]


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_leaving_the_loop_closes_every_environment(config, tmp_path, runtime, isolation):
    with Collector(
        config(f"runtime={runtime}", f"env.isolation={isolation}", "workers.slots=13")
    ) as collector:
        tasks = ["slow", "slow to close"] * 6 + ["wins"]
        next(stream := collector.play(EpisodeSpec(task, visit) for visit, task in enumerate(tasks)))
        assert list(tmp_path.glob("open-*"))
        stream.close()
    assert not list(tmp_path.glob("open-*"))


def test_the_wait_for_an_environment_to_close_has_a_limit(config):
    with Collector(config("workers.close_timeout=0.2")) as collector:
        [episode] = play(collector, "slow to close")
    assert (episode.stop_reason, episode.close_failed, episode.spinning) == (StopReason.FAILED, True, False)


def test_what_counts_as_a_success(config, caplog):
    with Collector(config()) as collector:
        assert play(collector, "tenths")[0].stop_reason == StopReason.SUCCEEDED
    with Collector(config("env.success_reward=0", "limits.turns=2")) as collector:
        assert play(collector, "costs, and says")[0].success is False
        assert not caplog.text
        assert play(collector, "costs")[0].success
    assert "info['success']" in caplog.text


def test_a_shaped_reward_is_not_judged_in_silence(config, caplog):
    warn_once.cache_clear()
    with Collector(config("env.success_reward=1")) as collector:
        assert play(collector, "shaped")[0].success is False
    with Collector(config()) as collector:
        assert play(collector, "shaped, and says")[0].success
        assert not caplog.text
        assert play(collector, "shaped")[0].success is False
    assert "Some rewards are neither 0 nor 1" in caplog.text


def findings(tmp_path, task, **settings):
    suite = GymSuite(id="support.unruly:Named", kwargs={"folder": str(tmp_path)}, tasks=[task], **settings)
    return " ".join(finding.message for finding in check_suite(suite) if finding.fatal)


def test_the_check_finds_what_a_worker_would_meet(tmp_path):
    state = np.random.get_state()[1].tolist()
    assert "failed: SystemExit: 2 (" in findings(tmp_path, "exits")
    for task in ("uses signals", "seeds the globals"):
        assert "set env.isolation=process" in findings(tmp_path, task)
    assert findings(tmp_path, "seeds the globals", isolation="process") == ""
    assert "exited with 3" in findings(tmp_path, "ends its process", isolation="process")
    assert np.random.get_state()[1].tolist() == state


def test_a_group_that_does_not_share_its_first_observation_is_warned_of(config, caplog):
    with Collector(config()) as collector:
        list(collector.groups(["wins"]))
        assert not caplog.text
        list(collector.groups(["seeds the globals"] * 3))
    assert caplog.text.count("began differently") == 1


def test_a_job_that_stops_has_a_summary_of_what_is_stored(config, tmp_path):
    with pytest.raises(RuntimeError, match="in a row failed"):
        pipeline.collect(config("episodes=99", tasks=["bad"]), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["episodes/total"] == 0
