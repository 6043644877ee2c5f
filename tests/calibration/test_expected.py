from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtr

from benchmarks.invented_scores import simulated_table
from doomcut.calibration import ScoreTable, calibrate, read_scores
from doomcut.calibration.baselines import calibrate_limit, cap_counts, reaches_limit
from doomcut.calibration.methods.expected import Successes
from doomcut.calibration.priority import fit_priority
from doomcut.calibration.replay import replay
from doomcut.calibration.splits import split_episodes
from support import outside_data


@pytest.mark.parametrize(("tasks", "rollouts", "ceiling"), [(300, 1, 0.925), (150, 4, 0.95), (60, 8, 0.95)])
def test_recall_on_new_tasks_meets_the_target_on_average(tasks, rollouts, ceiling):
    rng = np.random.default_rng(0)
    fresh = simulated_table(rng, 8000)
    results = [calibrate(simulated_table(rng, tasks, rollouts), 0.9).replay(fresh) for _ in range(60)]
    assert 0.897 < np.mean([result.recall for result in results]) < ceiling
    assert np.mean([result.saved_fraction for result in results]) > 0.2


def test_a_small_pool_suffices_for_the_pool_promise_alone():
    rng = np.random.default_rng(1)
    pool = simulated_table(rng, 6, rollouts=1500)
    drawn = [pool.take(rng.integers(len(pool), size=400)) for _ in range(60)]
    assert (
        0.897
        < np.mean([calibrate(table, 0.9, promise="pool").replay(pool).recall for table in drawn])
        < 0.925
    )
    in_few_tasks = calibrate(drawn[0], 0.9, promise="new_tasks").replay(pool)
    assert in_few_tasks.recall > 0.95


def successes(values, units):
    """Each value is the highest priority of one success."""
    column = np.reshape(values, (-1, 1))
    table = ScoreTable(
        task=units,
        unit=units,
        success=np.ones(len(units), bool),
        rounds=np.full(len(units), 2),
        scores=column,
        tokens=np.ones_like(column),
    )
    return Successes(column, table)


def test_independent_successes_get_the_exact_conformal_threshold():
    values = np.random.default_rng(2).permutation(99)
    assert successes(values, np.arange(99)).threshold(0.9) == 89  # 9 are above it, and the next makes 10


SIZES = {
    "equal": lambda rng: np.full(60, 8),
    "unequal": lambda rng: rng.geometric(1 / 5, 80),
    "a few huge": lambda rng: np.where(rng.random(400) < 0.02, 40, 1),
    "heavy tail": lambda rng: rng.zipf(2, 150).clip(max=60),
}


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9, 1])
@pytest.mark.parametrize("sizes", SIZES)
def test_the_recall_holds_with_correlated_and_unequal_groups_and_wastes_little(sizes, correlation):
    rng = np.random.default_rng(0)
    recalls = []
    for _ in range(400):
        counts = SIZES[sizes](rng)
        units = np.repeat(np.arange(len(counts)), counts)
        shared = rng.normal(size=len(counts))[units]
        values = correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.normal(size=len(units))
        recalls.append(ndtr(successes(values, units).threshold(0.9)))
    assert 0.897 < np.mean(recalls) < (0.93 if correlation else 0.905)


def test_one_large_group_costs_little_unless_its_successes_fare_alike():
    rng = np.random.default_rng(0)
    units = np.append(np.arange(300), np.full(40, 300))
    values = rng.normal(size=340)
    assert successes(values, units).design_effect < 2.5
    values[300:] = 0
    assert successes(values, units).design_effect == pytest.approx((300 + 40**2) / 340)


@pytest.mark.parametrize("count", [4, 6, 8])
@pytest.mark.parametrize("shape", [stats.norm(), stats.uniform(), stats.expon(), stats.lognorm(0.7)])
def test_a_threshold_beyond_a_few_successes_keeps_the_recall(shape, count):
    samples = shape.rvs((1500, count), random_state=0)
    thresholds = [successes(each, np.arange(count)).extrapolated_threshold(0.9) for each in samples]
    assert 0.895 < shape.cdf(thresholds).mean() < 0.99


def test_too_few_successes_say_how_many_more_are_needed():
    table = simulated_table(np.random.default_rng(3), 100)

    def with_successes(count):
        return replace(table, success=np.isin(np.arange(100), np.flatnonzero(table.rounds > 1)[:count]))

    few = calibrate(with_successes(6), 0.9)
    assert few.successes_needed == 3
    assert "well beyond all of them" in few.note and "3 more are needed" in few.note
    fewer = calibrate(with_successes(3), 0.9)
    assert (fewer.successes_needed, fewer.replay(table).aborted) == (6, 0)
    assert calibrate(with_successes(0), 0.9).successes_needed == 9
    assert calibrate(with_successes(9), 0.9).note == ""


def test_the_priority_reads_no_later_round_and_skips_missing_scores():
    table = simulated_table(np.random.default_rng(4), 300)
    priority, long = fit_priority(table), table.take(table.rounds == 6)
    np.testing.assert_array_equal(
        priority(long.scores, long.tokens)[:, :3], priority(long.scores[:, :3], long.tokens[:, :3])
    )
    long.scores[:, 1] = np.nan
    assert np.isnan(priority(long.scores, long.tokens)).mean(axis=0).tolist() == [0, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    "rescale", [lambda s: np.log(s / (1 - s)), lambda s: np.exp(30 * s), lambda s: -1 / s]
)
def test_the_scale_of_the_scores_makes_no_difference(rescale):
    table = simulated_table(np.random.default_rng(8), 2000)
    rescaled = replace(table, scores=rescale(table.scores))
    saved = calibrate(table).replay(table).saved_fraction
    assert calibrate(rescaled).replay(rescaled).saved_fraction == pytest.approx(saved, abs=0.005)


@pytest.mark.parametrize("coarsen", [np.round, np.zeros_like])
def test_scores_may_be_all_ties(coarsen):
    table = simulated_table(np.random.default_rng(9), 2000)
    coarse = replace(table, scores=coarsen(table.scores))
    result = calibrate(coarse).replay(coarse)
    # A tie is kept or lost whole, so the recall is never under the target on the table itself.
    assert result.recall >= 0.9 and result.saved_fraction > 0.03


def three_episodes():
    tokens = np.array([[10, 20, 30], [10, 20, 0], [5, 2, 3]])
    names = np.array(["a", "b", "c"])
    return ScoreTable(
        names, names, np.array([False, True, True]), np.array([3, 2, 3]), np.zeros((3, 3)), tokens
    )


def test_replay_by_hand():
    result = replay(np.array([[1, 1, 0], [0, 1, 1], [0, 1, 0]], dtype=bool), three_episodes())
    assert (result.aborted, result.recall, result.saved_fraction) == (2, 0.5, 0.53)
    assert result.recall_interval == pytest.approx((0.0126, 0.9874), abs=1e-4)


def test_the_recall_interval_allows_for_tasks():
    table = simulated_table(np.random.default_rng(5), 40, rollouts=8)
    flags = np.broadcast_to((table.task % 8 == 0)[:, None], table.scores.shape)
    independent = replace(table, unit=np.arange(len(table)))
    assert np.ptp(replay(flags, table).recall_interval) > 1.5 * np.ptp(
        replay(flags, independent).recall_interval
    )


def test_simple_stops_take_the_tightest_limit_that_keeps_the_target():
    table = simulated_table(np.random.default_rng(6), 2000)
    split = split_episodes(table.unit, "new_tasks", 0.4, 0.3, seed=0)

    def stop(counts, recall):
        limit = calibrate_limit(counts, table, split, recall)
        return limit, replay(reaches_limit(counts[split.test], limit), table.take(split.test))

    # Successes end evenly over rounds 1 to 5.
    for recall, expected_cap in ((0.9, 5), (0.7, 4)):
        cap, result = stop(cap_counts(table)["turn_cap"], recall)
        assert cap == expected_cap
        assert result.saved_fraction == table.tokens[split.test, cap:].sum() / table.tokens[split.test].sum()
    errors = np.cumsum(np.ones_like(table.tokens) * ~table.success[:, None], axis=1)
    limit, result = stop(errors, 0.9)
    assert (limit, result.recall) == (1, 1)


@pytest.mark.parametrize("promise", ["new_tasks", "pool"])
def test_splits(promise):
    units = np.random.default_rng(7).integers(100, size=1000)
    split = split_episodes(units, promise, 0.35, 0.25, seed=0)
    assert (split.fit.astype(int) + split.calibrate + split.test == 1).all()
    assert [split.calibrate.mean(), split.test.mean()] == pytest.approx([0.35, 0.25], abs=0.04)
    assert not set(units[split.fit]) & set(units[split.test])
    assert bool(set(units[split.fit]) & set(units[split.calibrate])) == (promise == "pool")
    assert split.sample_size == (1 if promise == "pool" else np.bincount(units).max())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recall": 90}, "between 0 and 1"),
        ({"method": "best"}, "expected, certified or paper"),
        ({"promise": "x"}, "pool"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        calibrate(three_episodes(), **arguments)


def test_on_real_scores_expected_saves_more_than_paper():
    table, results = read_scores(outside_data("scores/math.csv")), {"paper": [], "expected": []}
    for seed in range(20):
        order = np.random.default_rng(seed).permutation(len(table))
        for method, found in results.items():
            result = calibrate(table.take(order[:1000]), 0.9, method).replay(table.take(order[1000:]))
            found.append((result.recall, result.saved_fraction))
    paper, expected = (np.mean(found, axis=0) for found in results.values())
    assert min(paper[0], expected[0]) > 0.89
    assert expected[1] > 1.2 * paper[1] > 0.15
