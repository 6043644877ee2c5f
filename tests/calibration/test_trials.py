from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks.invented_scores import as_frame, simulated_table
from doomcut.calibration import calibrate, read_scores
from doomcut.calibration.diagnostics import difficulty_bands, ordered_pairs
from doomcut.calibration.evaluation import Evaluation, Result
from doomcut.calibration.splits import split_episodes
from doomcut.calibration.trials import Scored, evaluate


@pytest.fixture(scope="module")
def table():
    return simulated_table(np.random.default_rng(0), 600, 3)


@pytest.fixture(scope="module")
def evaluation(table):
    return evaluate(table, splits=3)


def test_each_figure_is_what_calibrate_and_replay_give(table, evaluation):
    split = split_episodes(table.unit, "new_tasks", 0.375, 0.25, seed=2)
    for method in ("expected", "certified", "paper"):
        replayed = calibrate(table, 0.92, method, split=split).replay(table.take(split.test))
        result = evaluation.result("scores", method, 0.92)
        assert (result.recall[2], result.saved[2]) == (replayed.recall, replayed.saved_fraction)
    test, oracle = table.take(split.test), evaluation.result("", "oracle", 0.9)
    assert (oracle.recall[2], oracle.saved[2]) == (
        1,
        test.tokens[~test.success, 1:].sum() / test.tokens.sum(),
    )


def test_it_survives_saving(evaluation, tmp_path):
    evaluation.save(tmp_path / "evaluation.json")
    assert Evaluation.load(tmp_path / "evaluation.json") == evaluation


def test_the_saving_at_the_target_is_read_off_the_curve(evaluation):
    points = [(0.9, 0.88, 0.5), (0.95, 0.98, 0.2), (0.99, 0.98, 0.2)]
    results = [
        Result(scorer="", rule="x", target=t, recall=[r], saved=[s], overhead=[0]) for t, r, s in points
    ]
    summary = evaluation.model_copy(update={"results": results}).summary()
    assert summary["saved_at_target"].tolist() == pytest.approx([0.44, 0.29, 0.1])


def test_auc_against_scikit_learn(table):
    tied = replace(table, scores=table.scores.round(1))
    alive = tied.take(tied.rounds > 2)
    right, pairs = ordered_pairs(tied, within_task=False)[1]
    assert right / pairs == pytest.approx(roc_auc_score(~alive.success, alive.scores[:, 1]))


def test_a_score_that_only_knows_the_task_is_caught(table):
    rate = np.bincount(table.task, table.success)[table.task] / 3
    by_task = replace(table, scores=np.broadcast_to(1 - rate[:, None], table.scores.shape))
    (pooled, pairs), (within, own) = (ordered_pairs(by_task, within)[0] for within in (False, True))
    assert pooled / pairs > 0.8
    assert within / own == 0.5
    bands = {band.name.split()[0]: band.recall["expected"] for band in evaluate(by_task, splits=2).bands}
    assert bands["hard"] < 0.8 < bands["easy"]
    assert "hard tasks" not in str(difficulty_bands(simulated_table(np.random.default_rng(1), 50)))


def test_a_scorer_s_own_cost_is_taken_off(table, evaluation):
    table = replace(table, prefilled=table.tokens)
    scored = Scored({"scores": table}, overheads={"scores": table.tokens})
    net = evaluate(table, splits=1, score=lambda _: scored).result("scores", "expected", 0.9)
    gross = evaluation.result("scores", "expected", 0.9).saved[0]
    assert net.saved[0] == pytest.approx(gross - (1 - gross) / 2)


@pytest.mark.parametrize("method", ["expected", "paper"])
def test_counting_prefill_moves_the_aborts_to_where_it_is(method, tmp_path):
    rng = np.random.default_rng(3)
    table = simulated_table(rng, 3000, signal=0.3)
    frame = as_frame(table)
    # Long prompts come late, so a late abort is worth more than it seems.
    frame["Prefilled"] = np.where(frame["round"] == 6, 3000, 0)
    frame.to_csv(tmp_path / "scores.csv", index=False)
    both = read_scores(tmp_path / "scores.csv")
    generated, total = (
        calibrate(both, 0.9, method, cost=cost).replay(both) for cost in ("generated", "total")
    )
    assert total.saved_total_fraction >= generated.saved_total_fraction > generated.saved_fraction
    if method == "expected":  # The published method has too few thresholds to choose from.
        assert total.saved_fraction != generated.saved_fraction
    with pytest.raises(ValueError, match="needs a column `prefilled`"):
        calibrate(table, cost="total")


def test_too_little_is_refused(table):
    with pytest.raises(ValueError, match="no split held out a success"):
        evaluate(replace(table, success=np.zeros_like(table.success)))
    with pytest.raises(ValueError, match="leaves nothing"):
        evaluate(table, test_share=1)
