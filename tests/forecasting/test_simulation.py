"""A simulated job is like its logs, and gives a gate nothing to learn by heart."""

from itertools import islice

import numpy as np
import pytest

from doomcut.rollout.forecasting.simulation import SimulatedJob
from doomcut.rollout.forecasting.wording import with_telling_words
from doomcut.rollout.gating.examples import examples_of
from support.gates import worded


def logged_groups(chances, size, rng):
    """A task with a higher number has longer episodes."""
    groups = []
    for number, chance in enumerate(chances):
        turns = 3 + 4 * number // len(chances)
        logs = [worded(rng, f"task {number}", rng.random() < chance, turns=turns) for _ in range(size)]
        groups.append(examples_of(logs, success_at=1))
    return groups


def successes(groups):
    return np.array([[example.outcome.success for example in group] for group in groups])


def share_of_equal(groups):
    return np.mean(successes(groups).std(axis=1) == 0)


@pytest.fixture(scope="module")
def logged():
    rng = np.random.default_rng(0)
    return logged_groups(rng.beta(0.4, 0.6, 200), size=4, rng=rng)


def simulate(logged, count, **options):
    return list(islice(SimulatedJob(logged, np.random.default_rng(1)).groups(**options), count))


def test_it_keeps_the_success_rate_the_equal_groups_and_each_tasks_length(logged):
    groups = simulate(logged, 1000, revisit_share=0)
    assert successes(groups).mean() == pytest.approx(successes(logged).mean(), abs=0.03)
    assert share_of_equal(groups) == pytest.approx(share_of_equal(logged), abs=0.05)
    turns = {group[0].unit: group[0].outcome.turns for group in logged}
    assert np.mean([each.outcome.turns == turns[each.unit] for group in groups for each in group]) > 0.9
    assert len({group[0].outcome.task for group in groups + logged}) == 1200


def test_a_pool_is_visited_in_passes_and_a_task_that_always_failed_may_yet_succeed(logged):
    groups = simulate(logged, 400, revisit_share=1, group_size=8)
    tasks = sorted(group[0].outcome.task for group in logged)
    assert sorted(group[0].outcome.task for group in groups[:200]) == tasks
    hopeless = {group[0].outcome.task for group in logged if not successes([group]).any()}
    assert 0.03 < successes([group for group in groups if group[0].outcome.task in hopeless]).mean() < 0.15


def test_tasks_that_differ_only_by_luck_stay_alike():
    logged = logged_groups([0.5] * 100, size=4, rng=np.random.default_rng(0))
    unlucky = {group[0].outcome.task for group in logged if successes([group]).mean() < 0.5}
    groups = simulate(logged, 500, revisit_share=1)
    before = successes([group for group in logged if group[0].outcome.task in unlucky]).mean()
    after = successes([group for group in groups if group[0].outcome.task in unlucky]).mean()
    assert after > (before + successes(logged).mean()) / 2  # they are nearer to the rest than to their past


def test_partial_credit_differs_within_a_group_as_much_as_in_the_logs(logged):
    rng = np.random.default_rng(0)
    graded = []
    for group in logged:
        level = rng.random()
        rewards = [level + 0.1 * each.outcome.success + rng.normal(0, 0.03) for each in group]
        graded.append(
            [each.with_reward(r, 1, each.outcome.success) for each, r in zip(group, rewards, strict=True)]
        )

    def rewards_of(groups):
        return np.array([[each.outcome.reward for each in group] for group in groups])

    real = rewards_of(graded)
    simulated = rewards_of(simulate(graded, 1000, revisit_share=0))
    assert simulated.var(axis=1).mean() == pytest.approx(real.var(axis=1).mean(), rel=0.3)
    assert simulated.var() == pytest.approx(real.var(), rel=0.1)
    assert set(rewards_of(simulate(logged, 100, revisit_share=0)).flat) == {0, 1}


def words_of(example):
    text = example.checkpoints[-1].text
    return frozenset(text.episode_words[: text.words_so_far])


def test_only_the_words_that_tell_the_outcome_are_kept(logged):
    examples = [example for group in logged for example in group]
    assert len(set(map(words_of, examples))) == len(examples)  # each has numbers of its own
    kept = {(words_of(each), each.outcome.success) for each in with_telling_words(examples)}
    assert sorted((len(words), success) for words, success in kept) == [(1, False), (1, True)]
    assert len({words for words, _ in kept}) == 2


def test_a_word_is_not_seen_before_its_turn(logged):
    example = with_telling_words([example for group in logged for example in group])[0]
    first, second = (checkpoint.text for checkpoint in example.checkpoints[:2])
    assert (len(first.words), first.words_so_far) == (0, 0)
    assert (len(second.words), second.words_so_far) == (1, 1)
