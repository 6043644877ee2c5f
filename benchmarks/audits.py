"""Simulated runs: are the audit estimates unbiased, and do their intervals cover without being too wide?"""

from dataclasses import dataclass

import numpy as np

from doomcut import Outcome
from doomcut.rollout.gating.accounts import Accounts

from .sheets import Sheet, print_sheet


@dataclass(frozen=True)
class Scenario:
    episodes: int
    audit_probability: float
    recall: float = 0.9
    runs_to_cap: bool = True
    """Whether doomed episodes mostly run to a turn cap, or have a long tail of lengths."""
    success_rate: float = 0.4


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


@dataclass(frozen=True)
class Run:
    accounts: Accounts
    tokens_saved: int
    recall: float
    """These two are the truth, which the accounts can only estimate."""


def simulate_run(scenario: Scenario, rng: np.random.Generator) -> Run:
    """Simulates independent episodes. An episode's second turn stands for all after its flag."""
    count = scenario.episodes
    success = rng.random(count) < scenario.success_rate
    flagged = rng.random(count) < np.where(success, 1 - scenario.recall, 0.8)
    aborted = flagged & (rng.random(count) >= scenario.audit_probability)
    doomed_turns = rng.integers(15, 20, count) if scenario.runs_to_cap else rng.geometric(0.15, count)
    after_flag = rng.poisson(40 * np.where(success, rng.integers(1, 5, count), doomed_turns))

    # The other episodes matter only by their number, and adding each of them would take minutes.
    audited = flagged & ~aborted
    accounts = Accounts(
        episodes=int((~audited).sum()),
        succeeded=int(success[~flagged].sum()),
        aborted=int(aborted.sum()),
    )
    for won, tokens in zip(success[audited].tolist(), after_flag[audited].tolist(), strict=True):
        outcome = Outcome(
            task="task",
            turns=2,
            reward=float(won),
            success=won,
            flag_turn=1,
            audit_probability=scenario.audit_probability,
        )
        accounts.add(outcome, tokens=[0, tokens])
    return Run(
        accounts=accounts,
        tokens_saved=after_flag[aborted].sum(),
        recall=success[~aborted].sum() / success.sum(),
    )


def accuracy(truth: np.ndarray, estimates: np.ndarray) -> Accuracy:
    """Compares `[runs]` true values with `[runs, 3]` estimates and the ends of their intervals."""
    value, low, high = estimates.T
    error = value - truth
    return Accuracy(
        bias=error.mean(),
        standard_error=error.std() / np.sqrt(len(truth)),
        coverage=((low <= truth) & (truth <= high)).mean(),
        width=(high - low).mean() / np.ptp(np.quantile(error, [0.025, 0.975])),
    )


def simulate(scenario: Scenario, runs: int = 1000, seed: int = 0) -> dict[str, Accuracy]:
    """Compares each run's estimates with what its aborts really saved and lost."""
    rng = np.random.default_rng(seed)
    found: list[Run] = []
    while len(found) < runs:
        run = simulate_run(scenario, rng)
        if run.accounts.recall():  # a run without audits has no estimates
            found.append(run)
    saved = np.array([run.tokens_saved for run in found])
    saved_estimates = np.array([run.accounts.tokens_saved() for run in found])
    recall = np.array([run.recall for run in found])
    recall_estimates = np.array([run.accounts.recall() for run in found])
    rate_estimates = np.array([run.accounts.success_rate() for run in found])
    return {
        "tokens saved": accuracy(saved / saved.mean(), saved_estimates / saved.mean()),
        "recall": accuracy(recall, recall_estimates),
        "success rate": accuracy(np.full(runs, scenario.success_rate), rate_estimates),
    }


def main() -> None:
    rows = []
    for scenario in SCENARIOS:
        settings = [str(scenario.episodes), str(scenario.audit_probability), str(scenario.recall)]
        lengths = "capped" if scenario.runs_to_cap else "long tail"
        for name, result in simulate(scenario).items():
            bias = f"{result.bias:+.2%} ± {result.standard_error:.2%}"
            rows.append([*settings, lengths, name, bias, f"{result.coverage:.1%}", f"{result.width:.2f}"])
    header = ["Episodes", "Audits", "Recall", "Lengths", "Estimate", "Bias", "Coverage", "Width"]
    print_sheet(Sheet("SIMULATED runs", header, rows))
