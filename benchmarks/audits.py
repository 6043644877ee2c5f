"""Simulated runs: are the audit estimates unbiased, and do their intervals cover without being too wide?"""

from dataclasses import dataclass

import numpy as np

from doomcut.calibration.audits import AuditTally
from doomcut.scripts.commands.tables import print_sheet
from doomcut.scripts.report.findings import Sheet


@dataclass(frozen=True)
class Scenario:
    episodes: int
    audit_probability: float
    recall: float = 0.9
    runs_to_cap: bool = True
    """Whether doomed episodes mostly run to a turn cap, or have a long tail of lengths."""


@dataclass(frozen=True)
class Accuracy:
    bias: float
    standard_error: float
    """Of the bias."""
    coverage: float
    width: float
    """The intervals' mean width, over the range that holds the middle 95% of the actual errors."""


SCENARIOS = (
    Scenario(100, 0.2),
    Scenario(300, 0.1),
    Scenario(1000, 0.1),
    Scenario(1000, 0.1, recall=0.97),
    Scenario(1000, 0.1, runs_to_cap=False),
    Scenario(5000, 0.1),
)


def simulate(scenario: Scenario, runs: int = 1000, seed: int = 0) -> dict[str, Accuracy]:
    """Each run's estimates against what its aborts really saved and lost. 40% of the episodes succeed."""
    rng, count = np.random.default_rng(seed), scenario.episodes
    rows: dict[str, list[tuple[float, ...]]] = {"tokens saved": [], "recall": []}
    while len(rows["recall"]) < runs:
        success = rng.random(count) < 0.4
        flagged = rng.random(count) < np.where(success, 1 - scenario.recall, 0.8)
        aborted = flagged & (rng.random(count) >= scenario.audit_probability)
        doomed_turns = rng.integers(15, 20, count) if scenario.runs_to_cap else rng.geometric(0.15, count)
        after_flag = rng.poisson(40 * np.where(success, rng.integers(1, 5, count), doomed_turns))
        tally = AuditTally(aborted=int(aborted.sum()))
        for won, flag, tokens in zip(
            *(x[~aborted].tolist() for x in (success, flagged, after_flag)), strict=True
        ):
            tally.add_finished(won, won, tokens if flag else None)
        saved, recall = tally.tokens_saved(), tally.recall()
        if saved and recall:
            truth = after_flag[aborted].sum()
            rows["tokens saved"].append((truth, saved.value, saved.low, saved.high))
            rows["recall"].append(
                (success[~aborted].sum() / success.sum(), recall.value, recall.low, recall.high)
            )

    def accuracy(name: str) -> Accuracy:
        table = np.array(rows[name])
        truth, value, low, high = (table / (table[:, 0].mean() if name == "tokens saved" else 1)).T
        error = value - truth
        return Accuracy(
            bias=error.mean(),
            standard_error=error.std() / np.sqrt(runs),
            coverage=((low <= truth) & (truth <= high)).mean(),
            width=(high - low).mean() / np.ptp(np.quantile(error, [0.025, 0.975])),
        )

    return {name: accuracy(name) for name in rows}


def main() -> None:
    rows = []
    for scenario in SCENARIOS:
        settings = list(map(str, (scenario.episodes, scenario.audit_probability, scenario.recall)))
        lengths = "capped" if scenario.runs_to_cap else "long tail"
        for name, result in simulate(scenario).items():
            bias = f"{result.bias:+.2%} ± {result.standard_error:.2%}"
            rows.append([*settings, lengths, name, bias, f"{result.coverage:.1%}", f"{result.width:.2f}"])
    header = ["Episodes", "Audits", "Recall", "Lengths", "Estimate", "Bias", "Coverage", "Width"]
    print_sheet(Sheet("SIMULATED runs", header, rows))
