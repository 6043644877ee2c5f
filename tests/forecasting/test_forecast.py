"""The forecast of training replays the real gate, and counts each rule as a trainer would meet it."""

from dataclasses import replace

import numpy as np
import pytest

from doomcut import Gate
from doomcut.calibration.training_forecast import TrainingForecast
from doomcut.rollout.forecasting import forecast_training
from doomcut.rollout.forecasting.rules import replay_gate, tally_limit, tally_outcomes, tally_plain
from doomcut.rollout.forecasting.steps import dealt_steps, episodes_in, logged_steps, revisit_share
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.examples import examples_of
from doomcut.rollout.gating.settings import Settings
from support.gates import transcript, turn

GROUP = 4
STEP = 32


@pytest.fixture(scope="module")
def logs():
    rng = np.random.default_rng(0)
    return [transcript(rng, f"task {number // GROUP % 40}") for number in range(20 * STEP)]


@pytest.fixture(scope="module")
def examples(logs):
    return examples_of(logs, success_at=1)


@pytest.fixture(scope="module")
def steps(examples):
    return [number // STEP for number in range(len(examples))]


@pytest.fixture(scope="module")
def replayed(examples, steps):
    gate = Gate(seed=0, spawn=inline)
    return gate, replay_gate(gate, logged_steps(examples, steps))


@pytest.fixture(scope="module")
def forecast(examples, steps):
    return forecast_training(examples, steps, Settings(), episodes=960, promise="pool")


def episode(task, reward, tokens, errors=0):
    messages = [{"role": "user", "content": "Do it."}]
    for number, count in enumerate(tokens):
        messages += turn(answer="Error: no" if number < errors else "ok", usage={"completion_tokens": count})
    return examples_of([{"task": task, "reward": reward, "messages": messages}], success_at=1)[0]


def test_the_replay_gives_the_outcomes_of_a_gate_that_reads_the_messages(logs, replayed):
    gate = Gate(seed=0, spawn=inline)
    live = []
    for first in range(0, len(logs), STEP):
        step = logs[first : first + STEP]
        visits = gate.take_visits(STEP // GROUP)
        batch = gate.open_batch(STEP)
        sessions = [batch.start(log["task"], visits[n // GROUP], n % GROUP) for n, log in enumerate(step)]
        for end in range(3, 18, 2):
            for session, log in zip(sessions, step, strict=True):
                if session.outcome:
                    continue
                if end == len(log["messages"]):
                    session.finish(log["reward"], log["messages"], success=log["reward"] == 1)
                elif session.check(log["messages"][:end]).stop:
                    session.finish(None)
        gate.close_batch(batch, [session.example() for session in sessions])
        live += [session.outcome for session in sessions]
    assert sum(outcome.aborted for outcome in live) > 50
    assert replayed[1].outcomes == live


def test_without_aborts_every_episode_ends_as_logged_under_the_same_forecasts(examples, replayed):
    for example, outcome, whole in zip(examples, *replayed[1], strict=True):
        assert (whole.reward, whole.tokens) == (example.outcome.reward, example.outcome.tokens)
        assert set(whole.turn_weights) == {1}
        if outcome.variances:
            assert whole.forecasts[: len(outcome.forecasts)] == outcome.forecasts


def test_the_gate_is_counted_from_its_outcomes_and_the_gain_splits(examples, replayed, forecast):
    outcomes = replayed[1].outcomes
    logged = forecast.logged
    tokens = sum(each.tokens for each in outcomes) / sum(each.outcome.tokens for each in examples)
    kept = sum(bool(each.success) for each in outcomes) / sum(each.outcome.success for each in examples)
    assert logged.gate.tokens == pytest.approx(tokens)
    assert logged.gate.recall == pytest.approx(kept)
    assert logged.first_abort == 1 + [each.aborted for each in outcomes].index(True)
    assert logged.gate.gain == pytest.approx(1 / (logged.gate.variance * logged.gate.tokens))
    assert logged.gate.gain == pytest.approx(logged.baseline_gain * logged.abort_gain)
    assert logged.row("baseline_only").tokens == 1
    low, high = logged.gate.gain_interval
    assert 1 < low < logged.gate.gain < high


def test_the_longer_run_is_reported_apart_and_can_be_stored(forecast):
    assert (forecast.logged.episodes, forecast.logged.simulated, forecast.logged.steps) == (640, 0, 20)
    assert (forecast.run.episodes, forecast.run.simulated, forecast.run.steps) == (960, 320, 30)
    assert forecast.revisit_share == 1
    assert forecast.run.gate.tokens < forecast.logged.gate.tokens  # the warm-up counts for less
    assert {row.rule for row in forecast.run.rows if not row.biased} == {"gate", "baseline_only"}
    assert TrainingForecast.model_validate_json(forecast.model_dump_json()) == forecast


def test_a_gate_that_is_off_is_plain_rloo(examples, steps):
    run = logged_steps(examples[:96], steps[:96])
    tally = tally_outcomes(run, replay_gate(Gate(mode="off"), run).outcomes)
    assert tally.variance == pytest.approx(tally_plain(run).variance)


def test_the_simple_rules_on_a_run_that_can_be_worked_out_by_hand():
    first = [episode("a", 1, [10, 10]), episode("a", 0, [10, 10, 10, 10], errors=3)]
    second = [episode("b", 0, [30, 30]), episode("b", 0, [10])]
    logged = forecast_training(first + second, [1, 1, 2, 2], Settings(), episodes=4).logged
    # Only the first group has advantages, of 1 and -1, so plain RLOO's variance is its 60 of the 130 tokens.
    cap = logged.row("token_cap")
    assert (cap.limit, cap.recall) == (10, 1)
    assert (cap.tokens, cap.longest, cap.variance) == pytest.approx((80 / 130, 50 / 100, 40 / 60))
    errors = logged.row("error_count")
    assert (errors.limit, errors.tokens, errors.longest) == pytest.approx((0, 100 / 130, 80 / 100))
    dropping = logged.row("dynamic_sampling")
    assert (dropping.tokens, dropping.gain, dropping.learner_tokens) == pytest.approx((1, 1, 60 / 130))
    assert logged.equal_groups == 0.5


def test_a_limit_is_the_tightest_that_keeps_the_recall_and_fails_what_it_stops():
    group = [episode("a", 1, [length, 1]) for length in range(1, 11)]
    limit, tally = tally_limit([[group]], "token_cap", recall=0.9)
    assert (limit, tally.success.sum()) == (9, 9)
    assert tally_limit([[group]], "token_cap", recall=0.91)[0] == 10
    limit, tally = tally_limit([[[*group, episode("a", 0, [1])]]], "token_cap", recall=0.9)
    assert tally.variance[9] == pytest.approx(10 * 0.9**2)


def test_steps_are_sorted_and_show_whether_tasks_come_back():
    examples = [episode(task, 0, [1]) for task in "abab"]
    run = logged_steps(examples, [10, 10, 9, 9])
    assert [id(each) for each in episodes_in(run)] == [id(examples[index]) for index in (2, 3, 0, 1)]
    assert revisit_share(run) == 1
    assert revisit_share(logged_steps(examples, [1, 2, 1, 2])) == 0


def test_logs_without_steps_are_dealt_in_whole_groups_of_a_usual_size():
    examples = [episode(f"task {number // 8}", 0, [1]) for number in range(160)] + [episode("x", 0, [1])] * 40
    run = dealt_steps(examples, np.random.default_rng(0))
    assert sorted(len(group) for step in run for group in step) == [8] * 20 + [13, 13, 14]
    assert all(64 <= sum(map(len, step)) < 80 for step in run[:-1])


def test_one_rollout_a_task_without_steps(examples):
    lone = [
        replace(each, outcome=replace(each.outcome, task=str(number)), unit=str(number))
        for number, each in enumerate(examples[:200])
    ]
    forecast = forecast_training(lone, None, Settings(), episodes=400)
    assert (forecast.has_steps, forecast.revisit_share, forecast.run.episodes) == (False, 0, 400)
    assert forecast.run.equal_groups is None and forecast.run.row("dynamic_sampling") is None
    assert forecast.run.gate.tokens < 1


@pytest.mark.parametrize("reward", [0, 1])
def test_logs_with_one_outcome_have_no_gain_to_report(reward):
    examples = [episode(f"task {number // 2}", reward, [5, 5]) for number in range(8)]
    forecast = forecast_training(examples, None, Settings(), episodes=16)
    assert forecast.run.success_rate == reward
    assert forecast.run.gate.gain is None and forecast.run.gate.variance is None
    assert TrainingForecast.model_validate_json(forecast.model_dump_json()) == forecast


@pytest.mark.parametrize("steps", [None, [1, 1, 2, 2], [1, 2, 1, 2]])
def test_the_promise_says_whether_the_simulated_groups_return_to_known_tasks(steps):
    examples = [episode(task, 0, [1]) for task in "abab"]
    for promise, share in (("pool", 1), ("new_tasks", 0)):
        assert forecast_training(examples, steps, Settings(), 8, promise).revisit_share == share


def test_bad_input_is_refused(examples):
    with pytest.raises(ValueError, match="no episodes"):
        forecast_training([], None, Settings())
    with pytest.raises(ValueError, match="each with its reward"):
        forecast_training([examples[0].with_reward(None, success_at=1)], None, Settings())
    with pytest.raises(ValueError, match="at least one episode"):
        forecast_training(examples, None, Settings(), episodes=0)


def test_by_default_short_logs_are_extended_by_episodes_and_by_steps_within_a_limit_on_turns(monkeypatch):
    monkeypatch.setattr("doomcut.rollout.forecasting.forecast.USUAL_EPISODES", 40)
    examples = [episode(f"task {number // 2}", number % 2, [5, 5]) for number in range(16)]
    in_small_steps = [number // 2 for number in range(16)]
    assert forecast_training(examples, in_small_steps, Settings()).run.episodes == 40
    assert forecast_training(examples, [0] * 16, Settings()).run.steps == 10
    monkeypatch.setattr("doomcut.rollout.forecasting.forecast.MOST_USUAL_TURNS", 32)
    assert forecast_training(examples, in_small_steps, Settings()).longer is None
