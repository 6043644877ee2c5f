"""Finished episodes, from sessions, logs or our collector, as the arrays that probes and calibration take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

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


class Logged(Protocol):
    """It may also have a `unit`. A dict with these keys serves too."""

    task: str
    reward: float
    messages: Sequence[Message]


Log = Logged | Mapping[str, object] | Episode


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


def read_logs(logs: Sequence[Log], success_at: float, characters: bool = False) -> list[Example]:
    """If any episode has no counts of tokens, all are counted in characters."""
    examples = []
    for number, log in enumerate(logs, 1):
        try:
            examples.append(
                example_of(log) if isinstance(log, Episode) else _logged(log, success_at, characters)
            )
            if examples[-1].outcome.reward is None or not np.isfinite(examples[-1].outcome.reward):
                raise ValueError("it has no reward; use logs that were made without aborts, less any errors")
        except (ValueError, TypeError) as error:
            raise ValueError(f"episode {number} of the logs: {error}") from None
    if not examples:
        raise ValueError("the logs hold no episodes")
    mixed = len({each.outcome.counted == "characters" for each in examples}) > 1
    return read_logs(logs, success_at, characters=True) if mixed and not characters else examples


def _logged(log: Logged | Mapping[str, object], success_at: float, characters: bool) -> Example:
    task, unit, reward, messages = (
        log.get(name) if isinstance(log, Mapping) else getattr(log, name, None)
        for name in ("task", "unit", "reward", "messages")
    )
    transcript = Transcript(characters)
    if task is None or not isinstance(messages, list | tuple) or not transcript.read(messages, {}):
        raise ValueError("it needs a `task`, and a list of `messages` with at least one from the assistant")
    value, tokens = None if reward is None else float(reward), transcript.tokens  # pyright: ignore[reportArgumentType]
    success = value is not None and value >= success_at
    outcome = Outcome(str(task), len(tokens), value, success, tokens=sum(tokens), counted=transcript.counted)
    return Example(
        outcome, str(task if unit is None else unit), tokens, transcript.prefilled, transcript.checkpoints, []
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


def decisions_of(examples: Sequence[Example]) -> list[tuple[int, Checkpoint]]:
    """Each checkpoint after which its episode went on, with that episode's index."""
    return [
        (row, c) for row, each in enumerate(examples) for c in each.checkpoints if c.turn < len(each.tokens)
    ]


def dataset_of(examples: Sequence[Example]) -> Dataset:
    """It has the signals and layers that nearly all decisions have, and the decisions that have them all."""
    table, rows = table_of(examples), decisions_of(examples)
    characters = 2 * sum(checkpoint.characters for _, checkpoint in rows) > len(rows)
    held = Counter(key for _, checkpoint in rows for key in (*checkpoint.signals, *checkpoint.activations))
    keys = [key for key in held if held[key] >= 0.95 * len(rows)]
    features, layers = tuple(k for k in keys if isinstance(k, str)), [k for k in keys if isinstance(k, int)]
    rows = [
        (row, c) for row, c in rows if c.characters == characters and {*c.signals, *c.activations} >= {*keys}
    ]
    owner, turns = np.array([(row, checkpoint.turn) for row, checkpoint in rows], dtype=int).reshape(-1, 2).T
    signals = np.reshape(
        [[c.signals[name] for name in features] for _, c in rows], (len(rows), len(features))
    )
    activations = {layer: np.array([c.activations[layer] for _, c in rows]) for layer in layers}
    rewards, weights = np.array([(each.outcome.reward, each.outcome.weight) for each in examples]).T
    folds = table.unit[owner] if len(set(table.unit)) >= FEWEST_TASKS else owner
    rounds = Rounds(folds, turns, ~table.success[owner], signals, activations, None, weights[owner], features)
    return Dataset(table, rounds, (owner, turns - 1), rewards, weights, characters)
