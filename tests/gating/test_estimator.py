"""Each setting of the online estimator is unbiased: every path of a small policy, and every draw, is run.

The draws are those of `wants`, of the aborts and of the learner that skips turns.
"""

import itertools
import math
from dataclasses import asdict, replace
from functools import cache
from json import dumps, loads

import numpy as np
import pytest

import doomcut
from doomcut.rollout import Episode, EpisodeSpec, StopReason, Turn, TurnStatus
from doomcut.rollout.gating.answers import Answers
from doomcut.rollout.gating.budget import Allowance
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.gating.outcome import advantages_before_skips
from doomcut.rollout.trainers import gae, grpo_advantages, learner_weights, make_batch, micro_batches
from support.gates import turn

PATHS = np.array(list(itertools.product([0, 1], repeat=3)))
REWARDS = np.array([0.0, 0.05, 0.1, 1.0, -0.05, 1.1, 0.0, 1.2])
TASKS = {"hard": [0.1, 0.2, 0.1], "mixed": [0.4, 0.55, 0.6], "easy": [0.97, 0.9, 0.97]}
"""The chance of the action 1 in each turn. The parameters are their logits."""

VISIT = 10**6

SETTINGS = {
    "default": {},
    "group baseline": {"baseline": "group"},
    "one coin": {"stopping": "one_coin"},
    "one coin, group baseline": {"stopping": "one_coin", "baseline": "group"},
    "every task": {"choose_tasks": False},
    "no skips": {"skip_below": 0},
    "shadow": {"mode": "shadow"},
}


def probabilities(task):
    return np.where(PATHS, TASKS[task], 1 - np.array(TASKS[task])).prod(axis=1)


def truth(task):
    return (probabilities(task) * REWARDS) @ (PATHS - TASKS[task])


def run(session, index):
    messages, stop = [], False
    for number, action in enumerate(PATHS[index]):
        if stop:
            return session.finish(None)
        messages += turn(str(action), "fine" if action else "Error")
        stop = number < 2 and session.check(messages).stop
    return session.finish(REWARDS[index], messages)


@cache
def taught(name):
    """A real gate's batch, made bold enough that the chance falls more than once, and turns are skipped."""
    gate, rng = doomcut.Gate(0.7, **SETTINGS[name]), np.random.default_rng(0)
    for visit, task in enumerate([*TASKS] * 20):
        for sample in range(6):
            run(gate.start(task, visit, sample), rng.choice(8, p=probabilities(task)))
    batch = gate.open_batch(1)
    # Each task's group is asked about until the gate says yes, and that answer serves as the group VISIT.
    batch.answers = Answers()
    for task in TASKS:
        weights = (gate.weigh_group(task, visit) for visit in itertools.count(VISIT))
        batch.answers.add(task, VISIT, next(filter(None, weights)))
    start = gate.start("mixed", VISIT - 1)
    start.check(turn("1", "fine"))
    policy = replace(batch.policy, threshold=start.peak - 0.5 * batch.policy.gradual)
    setup = replace(batch.shared_setup, skip_below=1.8 * batch.shared_setup.skip_below)
    allowance = Allowance(audit_probability=0.15, most_aborts=math.inf)
    return replace(batch, shared_setup=setup, policy=policy, allowance=allowance)


@cache
def sample_with_draw(task, low, high):
    """The first episode of the task whose draw is in this range."""
    return next(n for n in itertools.count() if low <= audit_draw(0, task, VISIT, n) < high)


def with_draw(batch, task, index, draws):
    session = doomcut.Session(batch, batch.setup(task, VISIT), task, VISIT, sample_with_draw(task, *draws))
    return run(session, index)


def ranges(points):
    """The parts of [0, 1] between them."""
    return list(itertools.pairwise(sorted({0, 1, *(min(1, point) for point in points)})))


def intervals(points):
    """The width and the middle of each of those."""
    return [(high - low, (low + high) / 2) for low, high in ranges(points)]


def chance_of_group(name, task):
    return 1 / taught(name).setup(task, VISIT).group_weight


def ways(name, task):
    """Each path with each range of draws that ends it alike, and their probability if its group runs."""
    for index in range(8):
        survivor = with_draw(taught(name), task, index, (0, 0.15))
        for low, high in ranges([*survivor.chances, survivor.audit_probability or 1]):
            yield probabilities(task)[index] * (high - low), index, (low, high)


@cache
def endings(name, task):
    return [
        (chance, index, with_draw(taught(name), task, index, draws))
        for chance, index, draws in ways(name, task)
    ]


def mean_gradient(task, index, group):
    """Of the group's first episode, over the learner's draw."""
    own, total = group[0], np.zeros(3)
    sizes = np.abs(advantages_before_skips(group)[0]) / own.skip_below if own.skip_below else []
    for width, draw in intervals(sizes):
        row = doomcut.advantages([replace(own, skip_draw=draw), *group[1:]])[0]
        total[: len(row)] += width * (PATHS[index] - TASKS[task])[: len(row)] * row
    return total


@pytest.mark.parametrize("name", SETTINGS)
def test_the_gradient_is_true_in_groups_of_any_size(name):
    for task, size in [*itertools.product(TASKS, (1, 2)), ("mixed", 3)]:
        total = 0
        for group in itertools.product(endings(name, task), repeat=size):
            chances, paths, outcomes = zip(*group, strict=True)
            total += math.prod(chances) * mean_gradient(task, paths[0], outcomes)
        assert chance_of_group(name, task) * total == pytest.approx(truth(task), abs=1e-12)
        reward = sum(chance * outcome.corrected_reward for chance, _, outcome in endings(name, task))
        assert chance_of_group(name, task) * reward == pytest.approx(probabilities(task) @ REWARDS)


def test_each_setting_does_what_it_says():
    def seen(name, *tasks):
        return [outcome for task in tasks or TASKS for *_, outcome in endings(name, task)]

    def drops(name):
        return max(len({1, *outcome.chances}) - 1 for outcome in seen(name))

    assert (drops("default") > 1, drops("one coin"), drops("shadow")) == (True, 1, 0)
    assert max(chance_of_group("default", task) for task in ("hard", "easy")) < 0.9
    assert any(outcome.aborted for outcome in seen("default", "hard"))
    assert chance_of_group("default", "mixed") == chance_of_group("every task", "hard") == 1
    assert chance_of_group("shadow", "hard") == 1
    unflagged = next(outcome for outcome in seen("group baseline") if outcome.flag_turn is None)
    assert doomcut.advantages([unflagged] * 2) == [[0, 0, 0]] * 2
    lost = replace(with_draw(taught("shadow"), "mixed", 0, (0, 1)), skip_draw=0.9)
    whole, kept = doomcut.advantages([replace(lost, skip_below=0)])[0], doomcut.advantages([lost])[0]
    assert whole == pytest.approx([lost.reward - forecast for forecast in lost.forecasts])
    assert whole[2] != kept[2] == 0 != kept[0]
    assert all(doomcut.Outcome(**loads(dumps(asdict(each)))) == each for each in seen("default"))


def test_a_budget_that_runs_out_midway_adds_no_bias():
    task, total, closed = "mixed", 0, 0
    for pair in itertools.product(ways("default", task), repeat=2):
        batch = replace(taught("default"), allowance=Allowance(audit_probability=0.15, most_aborts=1))
        group = [with_draw(batch, task, index, draws) for _, index, draws in pair]
        closed += group[1].flag_turn is not None and group[1].audit_probability == 1
        both = mean_gradient(task, pair[0][1], group), mean_gradient(task, pair[1][1], group[::-1])
        total += pair[0][0] * pair[1][0] * np.array(both)
    assert closed > 10
    assert total == pytest.approx(np.array([truth(task)] * 2), abs=1e-12)


def as_episode(index, outcome, visit=0):
    """Each reply has two tokens, and follows one of the prompt."""
    actions = PATHS[index][: outcome.turns].tolist()
    steps = [Turn(3 * n + 1, [-1, -1], 1, "go", "", TurnStatus.OK, 0) for n in range(len(actions))]
    return Episode(
        EpisodeSpec(outcome.task, visit),
        StopReason.ABORTED if outcome.aborted else StopReason.FAILED,
        outcome,
        token_ids=[token for action in actions for token in (9, action, 8)],
        steps=steps,
    )


@pytest.mark.parametrize("name", ["default", "group baseline", "one coin"])
def test_a_batch_of_unequal_groups_gets_the_advantages_of_its_outcomes(name):
    rng = np.random.default_rng(0)
    groups = [
        [(index, replace(outcome, skip_draw=rng.random())) for _, index, outcome in members]
        for task in TASKS
        for members in (endings(name, task), endings(name, task)[-3:], endings(name, task)[:2])
    ]
    batch = make_batch(as_episode(*member, visit) for visit, group in enumerate(groups) for member in group)
    rows = [row for group in groups for row in doomcut.advantages(outcome for _, outcome in group)]
    found = grpo_advantages(batch)
    assert found[batch.loss_mask] == pytest.approx(np.repeat([each for row in rows for each in row], 2))
    outcomes = [outcome for group in groups for _, outcome in group]
    weighted_mean = sum(o.corrected_reward for o in outcomes) / sum(o.group_weight for o in outcomes)
    assert batch.estimated_rewards.mean() == pytest.approx(weighted_mean)
    doubled = replace(batch, rewards=2 * batch.rewards)
    assert doubled.estimated_rewards.sum() > batch.estimated_rewards.sum()

    covered = np.zeros(found.shape)
    for part in micro_batches(found, tokens=30):
        assert found[part].size <= 30
        covered[part] += 1
    assert set(covered[found != 0]) == {1}
    assert covered.sum() < batch.lengths.sum()


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 0.7)])
@pytest.mark.parametrize("name", ["default", "group baseline", "one coin"])
def test_gae_and_its_value_loss_are_on_average_what_they_are_without_the_gate(name, gamma, lam):
    def terms(episode):
        batch = make_batch([episode])
        values = batch.token_forecasts + 0.05 * np.sin(np.cumsum(batch.token_ids, axis=1) - batch.token_ids)
        advantages, targets = gae(batch, values, gamma, lam)
        return batch, advantages, np.vstack([advantages, batch.token_weights * (targets - values)])

    found, expected = {}, {}
    for chance, index, outcome in endings(name, "mixed") + endings(name, "hard"):
        sizes = np.abs(terms(episode := as_episode(index, outcome))[1][0])
        for width, draw in intervals(sizes / outcome.skip_below):
            batch, advantages, both = terms(as_episode(index, replace(outcome, skip_draw=draw)))
            for place, pair in enumerate((both * learner_weights(batch, advantages)).T):
                key = outcome.task, *episode.token_ids[: place + 1]
                found[key] = found.get(key, 0) + chance_of_group(name, outcome.task) * chance * width * pair
        if not outcome.aborted:
            ungated = replace(outcome.without_aborts(), group_weight=1)
            for place, pair in enumerate(terms(as_episode(index, ungated))[2].T):
                key = outcome.task, *episode.token_ids[: place + 1]
                expected[key] = expected.get(key, 0) + probabilities(outcome.task)[index] * pair
    assert found.keys() == expected.keys()
    assert np.array([found[key] for key in expected]) == pytest.approx(
        np.array([*expected.values()]), abs=1e-12
    )
