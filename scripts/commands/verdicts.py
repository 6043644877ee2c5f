"""Each episode's scores and flag, under a gate that was not made from it."""

from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from ...calibration import Cascade
from ...calibration.files import write_json
from ...calibration.splits import Split, rotation
from ...rollout import Config
from ...rollout.gating.dataset import Dataset, Example
from ...rollout.gating.files import frozen
from ...rollout.gating.logs import follow
from ...rollout.gating.rule import Rule
from ...rollout.storage.labelled import Labelled, examples_in
from ..report.stories import SAMPLES, Stories, Story, Verdicts
from .comparison import prepared, score_split
from .evaluating import STORIES


def held_out(
    data: Dataset,
    examples: list[Example],
    samples: np.ndarray,
    cascade: Callable[[Dataset, Split], Cascade],
    seed: int,
    wanted: Collection[int] | None = None,
) -> dict[int, Verdicts]:
    """By row, under the cascade of the split of the `rotation` that holds it out."""
    verdicts = {}
    for split in rotation(samples, seed):
        if rows := [row for row in split.test.nonzero()[0].tolist() if wanted is None or row in wanted]:
            rule = frozen(cascade(data, split)).preview()
            verdicts |= zip(rows, verdicts_of([examples[row] for row in rows], rule), strict=True)
    return dict(sorted(verdicts.items()))


def verdicts_of(examples: list[Example], rule: Rule) -> list[Verdicts]:
    table, flags, causes = follow(examples, rule)
    return [
        Verdicts(
            scores[: turns - 1].tolist(),
            int(flags[row].argmax()) + 1 if row in causes else None,
            causes.get(row, ""),
        )
        for row, (scores, turns) in enumerate(zip(table.scores, table.rounds, strict=True))
    ]


def held_out_of_run(
    folder: Path, data: Labelled, config: Config, wanted: Collection[int] | None = None
) -> dict[int, Verdicts]:
    """A judge's readings are not among a stored episode's signals, so the other scorers stand in for it."""
    scorer = "auto" if config.probes.scorer == "auditor" else config.probes.scorer
    config = config.model_copy(
        update={"probes": config.probes.model_copy(update={"scorer": scorer, "auditor": None})}
    )
    data, terms = prepared(data, config), config.calibration

    def cascade(_: Dataset, split: Split) -> Cascade:
        scoring = score_split(data, split, config)
        return scoring.cascade(
            scoring.chosen, split, terms.recall, terms.method, terms.promise, terms.delta, terms.cost
        )

    return held_out(
        data, examples_in(folder, data), data.samples(terms.promise), cascade, config.seed, wanted
    )


def write_stories(
    verdicts: dict[int, Verdicts],
    success: np.ndarray,
    story: Callable[[int, Verdicts], Story],
    recall: float,
    out: Path,
) -> None:
    """For the report: a few stopped failures, and every lost success."""
    flagged = [row for row, verdict in verdicts.items() if verdict.flag_turn]
    lost, stopped = ([row for row in flagged if success[row] == won] for won in (True, False))
    stories = Stories(
        stopped=[story(row, verdicts[row]) for row in stopped[:: 1 + len(stopped) // SAMPLES]],
        lost=[story(row, verdicts[row]) for row in lost],
        note=(
            f"Each episode was replayed once at a recall target of {recall:g}, with a scorer and a threshold "
            "made from other episodes. `doomcut show`, with the same source and options, prints any of them."
        ),
    )
    write_json(out / STORIES, stories.model_dump())
