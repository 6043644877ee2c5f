"""The gradient's variance times its tokens, on training jobs that are simulated from real logs."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from doomcut import Gate, Outcome, advantages, read_transcripts
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.examples import examples_of
from doomcut.scripts.console import say

from .pool_job import GROUP_SIZE, Episode, Group, simulate_passes
from .sheets import Sheet, print_sheet

WARM_UP_PASSES = 3


class Totals(NamedTuple):
    """What an estimator made of one group. A turn's variance is its tokens times its squared advantage."""

    variance: float = 0.0
    tokens: float = 0.0
    gradient: float = 0.0
    """For the logit of the task's chance of success, as if the first turn had decided the outcome."""
    successes: float = 0.0
    would_be_successes: float = 0.0
    """Among the episodes that started."""
    groups: float = 0.0


def totals_of(group: Group, rows: list[list[float]], aborted: list[bool]) -> Totals:
    """`rows` holds each episode's advantages, for the turns that it ran."""
    variance = 0.0
    tokens = 0.0
    gradient = 0.0
    for episode, row in zip(group.episodes, rows, strict=True):
        lengths = np.array(episode.tokens[: len(row)])
        variance += float(lengths @ np.square(row))
        tokens += lengths.sum()
        gradient += row[0] * (episode.success - group.chance)
    successes = np.array([episode.success for episode in group.episodes])
    return Totals(
        variance=variance,
        tokens=tokens,
        gradient=gradient,
        successes=(successes & ~np.array(aborted)).sum(),
        would_be_successes=successes.sum(),
        groups=1,
    )


def plain_rloo(group: Group) -> Totals:
    rewards = np.array([episode.success for episode in group.episodes], dtype=float)
    centred = rewards - (rewards.sum() - rewards) / (GROUP_SIZE - 1)
    rows = [[value] * len(each.tokens) for value, each in zip(centred.tolist(), group.episodes, strict=True)]
    return totals_of(group, rows, aborted=[False] * GROUP_SIZE)


def run_episode(gate: Gate, task: str, visit: int, episode: Episode) -> Outcome:
    session = gate.start(task, visit)
    messages = [{"role": "user", "content": "Begin."}]
    for turn, (tokens, erred) in enumerate(zip(episode.tokens, episode.errors, strict=True), start=1):
        messages.append({"role": "assistant", "content": f"step {turn}"})
        messages.append({"role": "tool", "content": "Error" if erred else "Done"})
        if turn < len(episode.tokens) and session.check(messages, tokens=tokens).stop:
            return session.finish(None)
    return session.finish(float(episode.success), messages, tokens=episode.tokens[-1])


def run_group(gate: Gate, group: Group, visit: int) -> Totals:
    if not gate.wants(group.task, visit):
        return Totals()
    outcomes = [run_episode(gate, group.task, visit, episode) for episode in group.episodes]
    return totals_of(group, advantages(outcomes), aborted=[outcome.aborted for outcome in outcomes])


class Comparison(NamedTuple):
    """Both arrays are `[groups, fields of Totals]`, over the passes that come after the warm-up."""

    ours: np.ndarray
    plain: np.ndarray

    @classmethod
    def of(cls, gate: Gate, passes: list[list[Group]]) -> "Comparison":
        groups = [group for one_pass in passes for group in one_pass]
        ours = [run_group(gate, group, visit) for visit, group in enumerate(groups)]
        first = WARM_UP_PASSES * len(passes[0])
        return cls(np.array(ours[first:]), np.array([plain_rloo(group) for group in groups[first:]]))

    def ratio(self, field: str) -> float:
        column = Totals._fields.index(field)
        return self.ours[:, column].sum() / self.plain[:, column].sum()

    @property
    def gain(self) -> float:
        return 1 / (self.ratio("variance") * self.ratio("tokens"))

    @property
    def recall(self) -> float:
        total = Totals(*self.ours.sum(axis=0))
        return total.successes / total.would_be_successes

    @property
    def gradient_error(self) -> float:
        """The standard error of the ratio of the gradients, from their differences group by group."""
        column = Totals._fields.index("gradient")
        return np.linalg.norm(self.ours[:, column] - self.plain[:, column]) / self.plain[:, column].sum()


def _joined(runs: list[Comparison]) -> Comparison:
    return Comparison(np.vstack([run.ours for run in runs]), np.vstack([run.plain for run in runs]))


def _geometric_mean(values: list[float]) -> float:
    return float(np.exp(np.log(values).mean()))


def main(
    files: Annotated[list[Path], typer.Argument(help="Files of logs, with several rollouts of each task.")],
    seeds: Annotated[int, typer.Option(min=1, help="Jobs to simulate from each file.")] = 3,
    tasks: Annotated[int, typer.Option(min=1, help="The size of the pool.")] = 100,
    passes: Annotated[int, typer.Option(min=WARM_UP_PASSES + 1, help="Passes over the pool.")] = 10,
    setting: Annotated[
        list[str] | None, typer.Option(help="A setting of the gate, as `key=value`. May be repeated.")
    ] = None,
) -> None:
    """Simulate training on a fixed pool of tasks, and compare a default gate with plain RLOO.

    The policy does not change. Both see the same episodes, and the first three passes are not counted.
    """
    settings: dict[str, Any] = dict(each.split("=", 1) for each in setting or ())
    rows = []
    gains = []
    for file in files:
        name = file.name.partition(".json")[0]
        examples = examples_of(list(read_transcripts(file)), success_at=1.0)
        runs = []
        for seed in range(seeds):
            gate = Gate(seed=seed, spawn=inline, **settings)
            runs.append(Comparison.of(gate, simulate_passes(examples, tasks=tasks, passes=passes, seed=seed)))
            say(f"{name}, seed {seed}: {runs[-1].gain:.2f}")
        own_gains = [run.gain for run in runs]
        gains.append(_geometric_mean(own_gains))
        whole = _joined(runs)
        rows.append(
            [
                name,
                f"{gains[-1]:.2f} ({min(own_gains):.2f} to {max(own_gains):.2f})",
                f"{whole.ratio('groups'):.2f}",
                f"{whole.ratio('tokens'):.2f}",
                f"{whole.recall:.3f}",
                f"{whole.ratio('gradient'):.3f} ± {whole.gradient_error:.3f}",
            ]
        )
    header = ["Logs", "Gain (range)", "Groups run", "Tokens", "Recall", "Mean gradient"]
    note = (
        "The gain is plain RLOO's variance times tokens over the gate's, and its geometric mean is "
        f"{_geometric_mean(gains):.2f}. The groups, the tokens and the gradient are ratios to plain RLOO's."
    )
    print_sheet(Sheet("A simulation of training on a fixed pool", header, rows, note))
