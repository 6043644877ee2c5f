import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import beta

from benchmarks.calibration import allowed_misses, promise_trials
from benchmarks.invented_scores import simulated_table
from doomcut.calibration import Cascade, calibrate, tasks_needed
from doomcut.calibration.methods.certified import certified_threshold, passes
from doomcut.calibration.splits import Split


def test_it_keeps_its_promise_on_correlated_rollouts_and_pooling_them_does_not():
    found = promise_trials(250, tasks=200, population=10_000, with_expected=False)
    misses = {name: np.mean(rows[:, 0] < 0.9) for name, rows in found.items()}
    assert misses["certified"] <= allowed_misses(250) < misses["certified, rollouts pooled"]
    assert found["certified"][:, 1].mean() > 0.1


@pytest.mark.parametrize("size", [1, 8])
def test_a_recall_just_under_the_target_seldom_passes_even_if_whole_tasks_are_lost(size):
    rng, successes = np.random.default_rng(0), np.full(150, size)
    passed = [passes(successes, size * (rng.random(150) > 0.899), 0.9, size, 0.05) for _ in range(2000)]
    assert 0 < np.mean(passed) <= 0.05


@pytest.mark.parametrize("rollouts", [1, 4])
def test_the_threshold_is_the_last_to_pass_on_a_walk_from_the_safe_end(rollouts):
    table = simulated_table(np.random.default_rng(1), 300, rollouts)
    scores, task, last = table.scores.round(2), table.task[table.success], None
    for threshold in np.arange(100, 0, -1) / 100:
        lost = np.bincount(task, table.highest_by_success(scores) > threshold)
        if not passes(np.bincount(task), lost, 0.9, rollouts, 0.05):
            break
        last = threshold
    assert certified_threshold(scores, table, 0.9, rollouts, 0.05) == last < 1


@pytest.mark.parametrize(("recall", "successes"), [(0.974, 114), (0.98, 149), (0.99, 299)])
def test_the_planner_gives_the_paper_s_counts(recall, successes):
    assert tasks_needed(recall, 1, method="certified").to_abort == successes
    assert tasks_needed(recall, 0.5, method="certified").to_abort == 2 * successes


@pytest.mark.parametrize("method", ["expected", "certified"])
@pytest.mark.parametrize("rollouts", [1, 8])
def test_the_planned_tasks_are_just_enough(method, rollouts):
    def cascade(tasks):
        # Each task's rollouts are copies, which is the worst case that the plan is for.
        table = simulated_table(np.random.default_rng(2), tasks + 50)
        table = table.take(np.repeat(np.arange(tasks + 50), rollouts))
        calibrating = table.task < tasks
        table = replace(table, success=calibrating, rounds=table.rounds.clip(2))
        table = replace(table, scores=np.nan_to_num(table.scores, nan=0.5))
        split = Split(~calibrating, calibrating, np.zeros_like(calibrating), rollouts)
        return calibrate(table, 0.9, method, split=split)

    need = tasks_needed(0.9, 1, rollouts, method)
    assert cascade(need.to_abort).successes_needed == 0
    assert cascade(need.to_abort - 1).successes_needed == rollouts
    assert need.to_use_most > 3 * need.to_abort


def test_without_successes_it_aborts_nothing_and_says_so():
    table = simulated_table(np.random.default_rng(3), 50, 2)
    cascade = calibrate(replace(table, success=np.zeros(100, dtype=bool)), 0.9, "certified")
    assert cascade.rule is None
    assert cascade.successes_needed > 28


def test_the_certificate(tmp_path):
    rng = np.random.default_rng(4)
    calibrate(simulated_table(rng, 1000), 0.9, "certified", delta=0.01).save(tmp_path / "cascade.json")
    cascade, single = (
        Cascade.load(tmp_path / "cascade.json"),
        simulated_table(rng, 3000).take(np.arange(1000, 3000)),
    )
    found = cascade.certify(single)
    assert cascade.delta == 0.01
    assert found.kept == round(cascade.replay(single).recall * found.successes)
    assert found.lower_bound == pytest.approx(beta.ppf(0.05, found.kept, found.successes - found.kept + 1))
    copies = cascade.certify(single.take(np.repeat(np.arange(2000), 8)))
    assert 0.85 < copies.lower_bound <= found.lower_bound < copies.clopper_pearson


def test_a_certificate_leaves_out_the_tasks_that_made_the_cascade():
    rng = np.random.default_rng(6)
    made_from, later = simulated_table(rng, 400, 2), simulated_table(rng, 1000, 2)
    cascade = calibrate(made_from)
    found = cascade.certify(later)
    assert found == replace(cascade.certify(later.take(later.task >= 400)), left_out=800)
    assert cascade.certify(replace(later, unit=later.unit + 10**6)).left_out == 800
    with pytest.raises(ValueError, match="every one of these tasks"):
        cascade.certify(later.take(later.task < 400))
    pooled = calibrate(made_from, promise="pool")
    assert pooled.certify(later).left_out == 0
    with pytest.raises(ValueError, match="that the cascade was made from"):
        pooled.certify(made_from)


def test_a_certificate_lets_an_episode_without_a_score_run_on():
    rng = np.random.default_rng(7)
    cascade, table = calibrate(simulated_table(rng, 400), promise="pool"), simulated_table(rng, 400)
    lost = table.success & (cascade.flags_in(table) & table.decisions).any(axis=1)
    kept = cascade.certify(table).kept
    table.scores[lost.argmax()] = np.nan
    assert cascade.certify(table).kept == kept + 1


@pytest.mark.parametrize("method", ["expected", "certified", "paper"])
def test_round_by_round_equals_the_replay(method):
    rng = np.random.default_rng(5)
    cascade, table = calibrate(simulated_table(rng, 1000), 0.9, method), simulated_table(rng, 60)
    flags = cascade.flags_in(table) & table.decisions
    assert flags.any()
    for row, rounds in enumerate(table.rounds):
        watch = cascade.watch()
        live = [watch.should_abort(table.scores[row, at], table.tokens[row, at]) for at in range(rounds - 1)]
        assert live == flags[row, : rounds - 1].tolist()
    assert not any(cascade.watch().should_abort(score, 10) for score in (math.nan, math.inf))


@pytest.mark.parametrize("method", ["expected", "paper"])
def test_one_turn_is_flagged_as_it_is_in_a_table(method):
    table = simulated_table(np.random.default_rng(7), 600)
    cascade = calibrate(table, 0.8, method)
    assert (cascade.by_score, cascade.priority is None) == (method == "paper",) * 2
    priorities = cascade.priorities(table.scores, table.tokens)
    one_by_one = [[cascade.flags(value, turn) for turn, value in enumerate(row, 1)] for row in priorities]
    assert np.array_equal(one_by_one, cascade.flags_in(table))
    assert np.any(one_by_one)
    assert not cascade.flags(math.nan, 1)
