"""From a score table to a cascade."""

from typing import get_args

import numpy as np

from . import expected, paper
from .cascade import Cascade
from .splits import Split, split_episodes
from .table import ScoreTable
from .types import Method, Promise


def calibrate(
    table: ScoreTable,
    recall: float = 0.9,
    method: Method = "expected",
    promise: Promise = "new_tasks",
    *,
    seed: int = 0,
    split: Split | None = None,
) -> Cascade:
    """Learn on one half of the table and calibrate on the other, or on the parts of a given `split`.

    The promise `pool` needs episodes whose tasks were each drawn independently from the whole pool.
    With too few successes, the cascade aborts nothing, and its `note` says how many more are needed.
    """
    if not 0 < recall < 1:
        raise ValueError(f"recall must be between 0 and 1, such as 0.9, not {recall}")
    for name, value, choices in (("method", method, Method), ("promise", promise, Promise)):
        if value not in get_args(choices):
            raise ValueError(f"{name} must be {' or '.join(get_args(choices))}, not {value!r}")
    if not np.isfinite(table.scores[table.decisions]).all():
        raise ValueError("every round but an episode's last needs a finite score")
    split = split or split_episodes(table.unit, promise, calibrate_share=0.5, test_share=0, seed=seed)
    fit, calibration = table.take(split.fit), table.take(split.calibrate)

    if method == "expected":
        needs = [
            (expected.successes_required(recall, split.sample_size), calibration.success.sum(), calibration)
        ]
    else:
        alive = (fit.success & (fit.rounds > 1)).sum()
        needs = [(paper.SUCCESSES_REQUIRED, alive, fit), (1, calibration.success.sum(), calibration)]
    for required, found, part in needs:
        if found < required:
            lacking = int(required - found)
            note = (
                f"Too few successes to calibrate, so nothing will be aborted: "
                f"{len(part)} episodes held {found} "
                f"of the {required} required; {lacking} more {'is' if lacking == 1 else 'are'} needed."
            )
            if found:
                note += (
                    f" At this success rate, collect about {round(len(table) * required / found)} episodes."
                )
            if split.sample_size > 1 and method == "expected":
                note += (
                    f" Add tasks, not rollouts: the need grows with the {split.sample_size} episodes a task."
                )
            return Cascade(
                method=method, promise=promise, recall=recall, rule=None, note=note, successes_needed=lacking
            )

    if method == "expected":
        rule = expected.fit_expected(fit, calibration, recall, split.sample_size)
    else:
        rule = paper.fit_paper(fit, calibration, recall)
    note = (
        ""
        if rule
        else f"No budgets save tokens at a recall of {recall + paper.MARGIN:g}; nothing will be aborted."
    )
    return Cascade(method=method, promise=promise, recall=recall, rule=rule, note=note)
