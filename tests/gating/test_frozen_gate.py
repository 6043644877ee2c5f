"""`Gate.fit`, `replay` and `load`."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from doomcut import Gate
from doomcut.calibration import Cascade, read_scores
from doomcut.rollout import read_episodes
from support import outside_data
from support.gates import run, transcript, turn

STORED = Path(__file__).parents[1] / "stored" / "v1"


def logs(seed, count=600, rewards=(0, 1)):
    rng = np.random.default_rng(seed)
    return [transcript(rng, f"task {seed} {number}", rewards) for number in range(count)]


@pytest.mark.parametrize("method", ["expected", "certified", "paper"])
def test_live_decisions_equal_the_replay_after_a_save(method, tmp_path):
    Gate.fit(logs(0), method=method, audit_probability=0).save(tmp_path)
    gate, later = Gate.load(tmp_path), logs(1)
    result, outcomes = gate.replay(later), [run(gate, log) for log in later]
    assert result == Gate.fit(iter(logs(0)), method=method).replay(later)
    assert result.recall > 0.85 and result.saved_fraction > 0.4
    assert sum(outcome.aborted for outcome in outcomes) == result.aborted
    assert sum(bool(outcome.success) for outcome in outcomes) == round(result.recall * result.successes)
    run(gate, logs(0)[0])
    assert gate.metrics()["episodes/unseen_tasks"] == 600


def test_the_predicted_reward_is_on_the_rewards_scale():
    gate = Gate.fit(logs(0, rewards=(-50, 100)), success_at=0, audit_probability=0.5)
    flagged = [(log["reward"], o) for log in logs(1, rewards=(-50, 100)) if (o := run(gate, log)).flag_turn]
    predicted, true = np.mean([(outcome.predicted_reward, reward) for reward, outcome in flagged], axis=0)
    assert true < -30
    assert predicted == pytest.approx(true, abs=10)


def test_a_gate_fitted_on_messages_does_not_judge_plain_text():
    decision = Gate.fit(logs(0)).start("task").check("Error " * 99)
    assert (decision.score, "needs messages" in decision.reason) == (None, True)


def test_success_at_binds_stored_episodes_and_saved_gates(tmp_path):
    with pytest.raises(ValueError, match="no success"):
        Gate.fit(read_episodes(STORED / "run" / "labelled"), success_at=5)
    Gate.fit(logs(0), success_at=0.5).save(tmp_path)
    with pytest.raises(ValueError, match=r"success_at is 0\.3, but was 0\.5"):
        Gate.load(tmp_path, success_at=0.3)


def test_logs_from_parquet(tmp_path):
    pd.DataFrame(logs(1)).to_parquet(tmp_path / "logs.parquet")
    gate = Gate.fit(logs(0))
    assert gate.replay(pd.read_parquet(tmp_path / "logs.parquet").itertuples()) == gate.replay(logs(1))


def test_a_gate_keeps_to_the_unit_that_it_was_fitted_in():
    by_characters, log = Gate.fit(logs(0)), logs(1)[0]
    scores = [
        by_characters.start("a").check(log["messages"][:3], **given).score for given in ({}, {"tokens": 2})
    ]
    assert scores[0] == scores[1] is not None
    counted = logs(0)
    for message in (message for each in counted for message in each["messages"]):
        message["usage"] = {"completion_tokens": 5}
    by_tokens = Gate.fit(counted)
    assert "needs tokens=" in by_tokens.start("a").check(log["messages"][:3]).reason
    with pytest.raises(ValueError, match="needs tokens="):
        by_tokens.replay([log])
    assert Gate.fit([*counted, log]).replay([log]).episodes == 1


@pytest.mark.parametrize("method", ["expected", "certified", "paper"])
def test_a_released_cascade_of_scores_takes_the_signal_score(method):
    path, table = STORED / "cascades" / f"{method}.json", read_scores(STORED / "scores.csv")
    gate, flags = Gate.load(path), Cascade.load(path).flags_in(table)
    for scores, tokens, count, expected in zip(table.scores, table.tokens, table.rounds, flags, strict=True):
        session = gate.start("task")
        found = [
            session.check(turn() * (n + 1), score=scores[n], tokens=tokens[n]).flagged for n in range(count)
        ]
        assert found == np.logical_or.accumulate(expected[:count]).tolist()


def test_a_released_run_s_cascade_scores_from_signals_and_replays_episodes():
    gate, episodes = Gate.load(STORED / "run"), list(read_episodes(STORED / "run" / "labelled"))
    result = gate.replay(episodes)
    recall, saved = json.loads((STORED / "expected.json").read_text())["probe"]
    assert (result.recall, result.saved_fraction) == pytest.approx((recall, saved))
    signals = {"logprobs": episodes[0].steps[0].logprobs, "activation": episodes[0].activations[0, 0]}
    assert 0 < gate.start("task").check(turn(), **signals).score < 1
    assert "needs logprobs=" in gate.start("task").check(turn()).reason


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no episodes"),
        (logs(0, 9, rewards=(0, 0.5)), "highest reward is 0.5, and success_at is 1"),
        ([*logs(0, 2), logs(0, 1)[0] | {"reward": None}], "episode 3 of the logs: it has no reward"),
        ([{"task": "a", "reward": 1}], "episode 1 of the logs: it needs a `task`, and a list of `messages`"),
        ([{"task": "a", "reward": 1, "messages": turn()}], "ends after one reply"),
    ],
)
def test_logs_that_cannot_be_fitted_on_are_named(given, message):
    with pytest.raises(ValueError, match=message):
        Gate.fit(given)


def test_with_too_few_successes_it_says_so_and_aborts_nothing(caplog):
    assert Gate.fit(logs(0, 6)).replay(logs(1)).aborted == 0
    assert "Too few successes" in caplog.text


def test_real_transcripts():
    with gzip.open(outside_data("logs/textcraft_qwen3_1.7b.jsonl.gz")) as file:
        real = list(map(json.loads, file))
    fitted = set(sorted({log["unit"] for log in real})[::2])
    gate = Gate.fit(log for log in real if log["unit"] in fitted)
    result = gate.replay(log for log in real if log["unit"] not in fitted)
    assert result.recall > 0.85 and result.saved_fraction > 0.6
