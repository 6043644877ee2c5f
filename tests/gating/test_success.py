"""Success can be given apart from the reward, and a reward has a limit."""

import numpy as np
import pytest

from doomcut import Gate
from doomcut.rollout.gating.session import warn_once
from support.gates import flags_from, transcript, turn


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


@pytest.mark.parametrize("yes, no", [(True, False), (1, 0), (np.True_, np.False_), (1.0, 0.0)])
def test_the_callers_verdict_overrules_the_reward(yes, no, caplog):
    gate = Gate()
    assert gate.start("task").finish(0.73, turn(), success=yes).success is True
    assert gate.start("task").finish(1.2, turn(), success=no).success is False
    assert gate.metrics()["episodes/succeeded"] == 1
    assert not caplog.records


def test_an_abort_or_an_error_is_no_success_whatever_the_caller_says():
    session = flags_from(1, audit_probability=1e-9).start("task")
    assert session.check(turn()).stop
    assert session.finish(1, success=True).success is None
    assert Gate().start("task").finish(None, success=True).success is None


@pytest.mark.parametrize(
    "ending, cause",
    [
        ({"reward": 1, "success": "False"}, "True or False"),
        ({"reward": 1, "success": 0.5}, "True or False"),
        ({"reward": -1e308}, "at most 1e\\+30"),
        ({"reward": 10**400}, "at most 1e\\+30"),
        ({"reward": "good"}, "finite number"),
    ],
)
def test_a_bad_ending_is_refused_and_the_episode_can_still_be_finished(ending, cause):
    session = Gate().start("task")
    with pytest.raises(ValueError, match=cause):
        session.finish(messages=turn(), **ending)
    assert session.finish(1, turn()).turns == 1


@pytest.mark.parametrize(
    "settings, rewards, told",
    [
        ({}, [0, 1, -1, sum([0.1] * 10)], False),
        ({}, [0, 0.8, 1], True),
        ({}, [1.5], True),
        ({"success_at": 1}, [0, 0.8, 1], False),
    ],
)
def test_success_is_not_guessed_from_shaped_rewards_in_silence(settings, rewards, told, caplog, tmp_path):
    Gate(**settings).save(tmp_path)
    gate = Gate.load(tmp_path)
    for reward in rewards:
        gate.start("task").finish(reward, turn())
    assert caplog.text.count("success=") == told


def test_a_reward_that_comes_late_takes_its_verdict_with_it():
    session = Gate().open_batch(1).start("task", 0, 0)
    session.finish(None, turn())
    assert session.example().with_reward(0.7, 1.0, success=True).outcome.success is True


def test_logs_may_say_which_episodes_succeeded():
    rng = np.random.default_rng(0)
    logs = [transcript(rng, f"task {number}", rewards=(0.2, 0.8)) for number in range(200)]
    logs = [log | {"success": log["reward"] > 0.5} for log in logs]
    assert Gate.fit(logs).replay(logs).successes == sum(log["success"] for log in logs)
