"""Through the public API alone: a policy of three binary choices, small enough to enumerate."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import doomcut

CHANCES = np.array([0.4, 0.55, 0.3])
"""Of the action 1 in each turn. The parameters are their logits."""
PATHS = np.array(list(itertools.product([0, 1], repeat=3)))
REWARDS = np.array([-2.0, 0.5, 3.0, -1.0, 0.0, 4.0, 2.5, 6.0])
PROBABILITIES = np.where(PATHS, CHANCES, 1 - CHANCES).prod(axis=1)
SCORES = PATHS - CHANCES
TRUTH = (PROBABILITIES * REWARDS) @ SCORES


def messages_of(path):
    answers = ["fine" if action else "Error" for action in path]
    pairs = zip(path, answers, strict=True)
    return [
        m
        for a, text in pairs
        for m in ({"role": "assistant", "content": str(a)}, {"role": "user", "content": text})
    ]


def run(gate, index):
    session, messages = gate.start("toy"), messages_of(PATHS[index])
    for end in (2, 4):
        if session.check(messages[:end]).stop:
            return session.finish(None, messages[:end])
    return session.finish(REWARDS[index], messages)


def gate_at(recall, audit_probability=0.25):
    draws = np.random.default_rng(0).choice(8, 600, p=PROBABILITIES)
    logs = [{"task": "toy", "reward": REWARDS[n], "messages": messages_of(PATHS[n])} for n in draws]
    return doomcut.Gate.fit(logs, recall, promise="pool", audit_probability=audit_probability, success_at=2)


def endings(gate):
    """Each path with each way in which its coin can fall, and the probability of both."""
    for index in range(8):
        for outcome in {run(gate, index) for _ in range(60)}:
            chance = outcome.audit_probability or 1
            yield PROBABILITIES[index] * (1 - chance if outcome.aborted else chance), index, outcome


def expected_gradient(gate, terms):
    total, everything = np.zeros(3), list(endings(gate))
    assert sum(chance for chance, *_ in everything) == pytest.approx(1)
    assert sum(chance for chance, _, outcome in everything if outcome.aborted) > 0.2
    for group in itertools.product(everything, repeat=3):
        chances, paths, outcomes = zip(*group, strict=True)
        for path, row in zip(paths, terms(outcomes), strict=True):
            total[: len(row)] += np.prod(chances) * SCORES[path, : len(row)] * row / 3
    return total


def test_advantages_give_the_true_gradient_under_aborts():
    gate = gate_at(0.6)
    assert expected_gradient(gate, doomcut.advantages) == pytest.approx(TRUTH, abs=1e-12)
    one_number = expected_gradient(gate, lambda group: [[o.corrected_reward] * o.turns for o in group])
    assert one_number == pytest.approx(TRUTH, abs=1e-12)
    aborts_as_zero = expected_gradient(gate, lambda group: [[o.reward or 0] * o.turns for o in group])
    assert np.abs(aborts_as_zero - TRUTH).max() > 0.05


def test_a_rule_that_has_learnt_from_a_sibling_adds_no_bias():
    """The second episode is judged by a bold rule after a first that failed, and else by a timid one."""
    bold, timid = (
        [(p, n, replace(o, rule=1)) for p, n, o in endings(gate_at(recall))] for recall in (0.3, 0.95)
    )
    total = np.zeros(3)
    for chance, path, first in endings(gate_at(0.6)):
        for other, _, second in timid if first.success else bold:
            row = doomcut.advantages([first, second])[0]
            total[: len(row)] += chance * other * SCORES[path, : len(row)] * row
    assert total == pytest.approx(TRUTH, abs=1e-12)


def test_errors_get_no_gradient_and_stay_out_of_the_baseline():
    gate, messages = doomcut.Gate(), messages_of([1, 1])
    outcomes = [gate.start("toy").finish(reward, messages) for reward in (3, None, 1)]
    assert doomcut.advantages(outcomes) == [[2, 2], [0, 0], [-2, -2]]
    assert (doomcut.advantages(outcomes[:1]), doomcut.advantages([])) == ([[3, 3]], [])


def test_aborts_that_nothing_audits_are_refused():
    gate = gate_at(0.6, audit_probability=0)
    with pytest.raises(ValueError, match="audit_probability above 0"):
        doomcut.advantages([run(gate, index) for index in range(8)])
    assert gate.metrics()["recall/estimated"] is None
