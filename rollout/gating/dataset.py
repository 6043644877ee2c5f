"""Finished episodes, from sessions or from our collector, as the arrays that probes and calibration take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...calibration import ScoreTable
from ...probes import Rounds
from ..types import Episode, StopReason, Turn, TurnStatus
from .outcome import Outcome
from .transcript import Checkpoint, Message, Signal, Transcript

FEWEST_TASKS = 5
"""With fewer, cross-validation keeps episodes together, and not tasks."""


class Example(NamedTuple):
    """All that a gate learns from one episode. The lists of numbers have an entry for each turn."""

    outcome: Outcome
    unit: str
    tokens: list[int]
    prefilled: list[int]
    checkpoints: list[Checkpoint]
    scores: list[float | None]
    audit: int | None = None
    """As in its `Verdict`."""


def describe(turn: Turn) -> tuple[list[Message], dict[str, Signal]]:
    """A turn of our collector as messages and signals. Live and stored episodes both come this way."""
    messages = [{"role": "assistant", "content": turn.action}, {"role": "user", "content": turn.observation}]
    faults = {"error": turn.status != TurnStatus.OK, "malformed": turn.wasted}
    return [*messages], {"logprobs": turn.logprobs, "context_tokens": turn.start + turn.tokens, **faults}


def example_of(episode: Episode) -> Example:
    transcript, messages = Transcript(), []
    for index, turn in enumerate(episode.steps):
        added, signals = describe(turn)
        messages += added
        if episode.activations is not None:
            signals["activation"] = dict(zip(episode.layers, episode.activations[index], strict=True))
        transcript.read(messages, signals)
    task, aborted = episode.spec.task, episode.stop_reason == StopReason.ABORTED
    flag = aborted, episode.flag_round, episode.audit_probability, episode.predicted_reward
    outcome = Outcome(task, episode.calls, episode.reward, episode.success, *flag, episode.generated_tokens)
    prefilled = [turn.prefilled_tokens for turn in episode.steps]
    scores = [None if np.isnan(score) else score for score in episode.scores]
    return Example(
        outcome, episode.unit or task, transcript.tokens, prefilled, transcript.checkpoints, scores
    )


@dataclass(frozen=True, eq=False)
class Dataset:
    table: ScoreTable
    """With no scores yet."""
    rounds: Rounds
    cells: tuple[np.ndarray, np.ndarray]
    """The place in the table of each row of `rounds`."""
    rewards: np.ndarray
    weights: np.ndarray
    characters: bool
    plain: bool

    def rounds_of(self, episodes: np.ndarray) -> tuple[np.ndarray, Rounds]:
        """For a mask over the episodes: the mask over the rows of `rounds`, and those rows."""
        return (rows := episodes[self.cells[0]]), self.rounds.take(rows)

    def scored(self, scores: np.ndarray) -> ScoreTable:
        """The table, given a score for each row of `rounds`."""
        filled = self.table.scores.copy()
        filled[self.cells] = scores
        return replace(self.table, scores=filled)

    def mean_rewards(self) -> tuple[float, float]:
        """Of the failures and of the successes. Where there is none of a kind, of all."""
        kinds = (rows if rows.any() else ~rows for rows in (~self.table.success, self.table.success))
        failure, success = (float(np.average(self.rewards[r], weights=self.weights[r])) for r in kinds)
        return failure, success


def table_of(examples: Sequence[Example]) -> ScoreTable:
    lengths = np.array([len(example.tokens) for example in examples])
    tokens, prefilled = np.zeros((2, len(examples), lengths.max()), dtype=np.int64)
    ran = np.arange(lengths.max()) < lengths[:, None]
    tokens[ran] = [count for example in examples for count in example.tokens]
    prefilled[ran] = [count for example in examples for count in example.prefilled]
    tasks, units = np.array([(each.outcome.task, each.unit) for each in examples], dtype=object).T
    success = np.array([bool(example.outcome.success) for example in examples])
    return ScoreTable(tasks, units, success, lengths, np.full(tokens.shape, np.nan), tokens, prefilled)


def tabulate(episodes: Sequence[Episode]) -> tuple[ScoreTable, Rounds]:
    return (data := dataset_of(list(map(example_of, episodes)))).table, data.rounds


def decisions_of(examples: Sequence[Example]) -> list[tuple[int, Checkpoint]]:
    """Each checkpoint after which its episode went on, with that episode's index."""
    return [
        (row, c) for row, each in enumerate(examples) for c in each.checkpoints if c.turn < len(each.tokens)
    ]


def dataset_of(examples: Sequence[Example]) -> Dataset:
    """It has the signals and layers that nearly all decisions have, and the decisions that have them all."""
    table, rows = table_of(examples), decisions_of(examples)
    held = Counter(key for _, checkpoint in rows for key in _keys(checkpoint))
    keys = [key for key in held if held[key] >= 0.95 * len(rows)]
    features, layers = (
        tuple(k for k in keys if isinstance(k, str)),
        [k[0] for k in keys if isinstance(k, tuple)],
    )
    forms = Counter((checkpoint.characters, checkpoint.plain) for _, checkpoint in rows)
    form = max(forms, key=forms.__getitem__, default=(False, False))
    rows = [(row, c) for row, c in rows if (c.characters, c.plain) == form and {*_keys(c)}.issuperset(keys)]
    owner, turns = np.array([(row, checkpoint.turn) for row, checkpoint in rows], dtype=int).reshape(-1, 2).T
    signals = np.reshape(
        [[c.signals[name] for name in features] for _, c in rows], (len(rows), len(features))
    )
    activations = {layer: np.array([c.activations[layer] for _, c in rows]) for layer in layers}
    rewards, weights = np.array([(each.outcome.reward, each.outcome.weight) for each in examples]).T
    folds = table.unit[owner] if len(set(table.unit)) >= FEWEST_TASKS else owner
    rounds = Rounds(folds, turns, ~table.success[owner], signals, activations, None, weights[owner], features)
    return Dataset(table, rounds, (owner, turns - 1), rewards, weights, *form)


def _keys(checkpoint: Checkpoint) -> list[str | tuple[int, int]]:
    """Its signals' names, and its layers with their widths."""
    return [*checkpoint.signals, *((layer, len(state)) for layer, state in checkpoint.activations.items())]
