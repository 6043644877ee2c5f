"""From a score table to a cascade."""

from .cascade import Cascade
from .files import digest
from .methods import certified, expected, paper
from .priority import Priority, fit_priority
from .splits import Split, split_episodes
from .table import ScoreTable
from .types import Cost, Method, Promise, check_settings


def calibrate(
    table: ScoreTable,
    recall: float = 0.9,
    method: Method = "expected",
    promise: Promise = "new_tasks",
    *,
    delta: float = 0.05,
    cost: Cost = "generated",
    seed: int = 0,
    split: Split | None = None,
    priority: Priority | None = None,
) -> Cascade:
    """Learn on one half of the table and calibrate on the other, or on the parts of a given `split`.

    The promise `pool` needs episodes whose tasks were each drawn independently from the whole pool.
    With too few successes, the cascade aborts nothing, and its `note` says how many more are needed.
    A `priority` spares the fitting. It must have seen nothing of the calibration part.
    """
    check_settings(recall, method, delta, promise, cost)
    table.check_scores()
    table.costs(cost)
    split = split or split_episodes(table.unit, promise, calibrate_share=0.5, test_share=0, seed=seed)
    fit, calibration, size = table.take(split.fit), table.take(split.calibrate), split.sample_size
    risk = delta if method == "certified" else None
    names = {*fit.task, *fit.unit, *calibration.task, *calibration.unit}
    origin = {"seen": tuple(sorted(map(digest, map(str, names)))), "source": {"table": table.checksum()}}
    idle = Cascade(method=method, promise=promise, recall=recall, delta=risk, cost=cost, rule=None, **origin)

    found = calibration.success.sum()
    if method == "paper":
        needs = [
            (paper.SUCCESSES_REQUIRED, (fit.success & (fit.rounds > 1)).sum(), fit),
            (1, found, calibration),
        ]
    elif method == "expected":
        needs = [(expected.successes_required(recall, size), found, calibration)]
    else:
        needs = [(certified.successes_required(calibration, recall, size, delta), found, calibration)]
    for required, held, part in needs:
        if held < required:
            note = _shortage(required, held, len(part), len(table), 1 if method == "paper" else size)
            return idle.model_copy(update={"note": note, "successes_needed": int(required - held)})

    if method == "paper":
        if rule := paper.fit_paper(fit, calibration, recall, cost):
            return idle.model_copy(update={"rule": rule})
        note = f"No budgets save tokens at a recall of {recall + paper.MARGIN:g}; nothing will be aborted."
        return idle.model_copy(update={"note": note})

    priority = priority or fit_priority(fit, cost)
    values = priority(calibration.scores, calibration.tokens)
    if method == "expected":
        threshold = expected.risk_threshold(values, calibration, recall, size)
    else:
        threshold = certified.certified_threshold(values, calibration, recall, size, delta)
    return idle.model_copy(update={"rule": expected.ThresholdRule(priority=priority, threshold=threshold)})


def _shortage(required: int, held: int, part: int, episodes: int, sample_size: int) -> str:
    lacking = required - held
    note = (
        f"Too few successes to calibrate, so nothing will be aborted: {part} episodes held {held} "
        f"of the {required} required; {lacking} more {'is' if lacking == 1 else 'are'} needed."
    )
    if held:
        note += f" At this success rate, collect about {round(episodes * required / held)} episodes."
    if sample_size > 1:
        note += f" Add tasks, not rollouts: the need grows with the {sample_size} episodes a task."
    return note
