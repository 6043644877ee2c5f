"""Finished episodes, from sessions or from our collector, as the arrays that probes and calibration take."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...calibration import ScoreTable
from ...calibration.baselines import round_numbers
from ...calibration.types import Promise
from ...probes import Rounds
from ...probes.history import Past
from ...probes.text import TextRows
from ..types import Episode, StopReason, Turn, reaches
from .outcome import Outcome
from .transcript import Checkpoint, Message, Signal, Transcript

FEWEST_TASKS = 5
"""With fewer, cross-validation keeps episodes together, and not tasks."""
_TEXT = object()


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
    group: int | None = None
    """With the task, it names the rollouts that were made together."""
    before: int | None = None
    """The first group that its task's history must leave out, if not its own."""
    past: Past | None = None
    """In an online gate: the task's history when the episode ran."""
    peak: float | None = None
    """The highest priority that the gate gave it."""

    def rewarded(self, reward: float | None, success_at: float) -> "Example":
        """With a reward that came after `finish`. An abort keeps none, and None or NaN makes it an error."""
        known = reward is not None and math.isfinite(reward) and not self.outcome.aborted
        reward = float(reward) if known and reward is not None else None
        success = None if reward is None else reaches(reward, success_at)
        return self._replace(outcome=replace(self.outcome, reward=reward, success=success))


def opening(first_observation: str) -> list[Message]:
    return [{"role": "user", "content": first_observation}]


def describe(turn: Turn) -> tuple[list[Message], dict[str, Signal]]:
    """A turn of our collector as messages and signals. Live and stored episodes both come this way."""
    messages = [{"role": "assistant", "content": turn.action}, {"role": "user", "content": turn.observation}]
    faults = {"error": turn.erred, "malformed": turn.wasted}
    return [*messages], {"logprobs": turn.logprobs, "context_tokens": turn.start + turn.tokens, **faults}


def messages_of(first_observation: str, steps: Sequence[Turn]) -> list[Message]:
    return [*opening(first_observation), *(message for turn in steps for message in describe(turn)[0])]


def outcome_of(episode: Episode) -> Outcome:
    ending = episode.spec.task, episode.calls, episode.reward, episode.success
    flag = episode.flag_round, episode.audit_probability, episode.predicted_reward
    course = episode.forecasts, episode.variances, episode.chances, episode.skip_below, episode.skip_draw
    aborted = episode.stop_reason == StopReason.ABORTED
    return Outcome(
        *ending, aborted, *flag, episode.generated_tokens, "tokens", 0, *course, episode.within_groups
    )


def example_of(episode: Episode, read: bool = True) -> Example:
    """Unless `read`, it has no checkpoints, which take time and are only for fitting."""
    transcript, messages = Transcript(), opening(episode.first_observation)
    for index, turn in enumerate(episode.steps if read else ()):
        added, signals = describe(turn)
        messages += added
        if episode.activations is not None:
            signals["activation"] = dict(zip(episode.layers, episode.activations[index], strict=True))
        transcript.read(messages, signals)
    counts = [turn.tokens for turn in episode.steps], [turn.prefilled_tokens for turn in episode.steps]
    scores = [None if math.isnan(score) else score for score in episode.scores]
    outcome, unit = outcome_of(episode), episode.unit or episode.spec.task
    return Example(
        outcome, unit, *counts, transcript.checkpoints, scores, group=episode.spec.visit, peak=episode.peak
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
    text: TextRows | None
    """For the rows of `rounds`."""
    groups: np.ndarray
    """A number for each episode. Those that share one were made together, of one task."""
    past: np.ndarray | None
    """`[episodes, 5]`, from an online gate."""

    def samples(self, promise: Promise) -> np.ndarray:
        """What a split keeps together, for a scorer that learns the tasks under the promise `pool`."""
        return self.groups if promise == "pool" else self.table.unit

    def counters(self) -> dict[str, np.ndarray]:
        """By simple rule: the `[episodes, rounds]` count that it reads."""
        counts = {"token_cap": self.table.tokens.cumsum(axis=1), "turn_cap": round_numbers(self.table)}
        if self.text:
            for name, values in (("repeated_action", self.text.repeats), ("error_count", self.text.errors)):
                counts[name] = np.zeros_like(self.table.tokens)
                counts[name][self.cells] = values
        return counts

    def rounds_of(self, episodes: np.ndarray) -> tuple[np.ndarray, Rounds]:
        """For a mask over the episodes: the mask over the rows of `rounds`, and those rows."""
        return (rows := episodes[self.cells[0]]), self.rounds.take(rows)

    def scored(self, scores: np.ndarray, priorities: np.ndarray | None = None) -> ScoreTable:
        """The table, given a score for each row of `rounds`."""

        def filled(values: np.ndarray) -> np.ndarray:
            (cells := self.table.scores.copy())[self.cells] = values
            return cells

        own = None if priorities is None else filled(priorities)
        return replace(self.table, scores=filled(scores), priorities=own)

    def mean_rewards(self) -> tuple[float, float]:
        """Of the failures and of the successes. Where there is none of a kind, of all."""
        kinds = (rows if rows.any() else ~rows for rows in (~self.table.success, self.table.success))
        failure, success = (float(np.average(self.rewards[r], weights=self.weights[r])) for r in kinds)
        return failure, success

    def reward_spreads(self) -> tuple[float, float]:
        """The variance of the reward among the failures, and among the successes."""
        success = self.table.success
        squares = self.weights * (self.rewards - np.take(self.mean_rewards(), success.astype(int))) ** 2
        low, high = (float(squares[r].sum() / max(1, self.weights[r].sum())) for r in (~success, success))
        return low, high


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
    kinds = [_keys(checkpoint) for _, checkpoint in rows]
    held: Counter[object] = Counter()
    for kind, count in Counter(kinds).items():
        held.update(dict.fromkeys(kind, count))
    keys = [key for key in held if held[key] >= 0.95 * len(rows)]
    features = tuple(key for key in keys if isinstance(key, str))
    layers = [key[0] for key in keys if isinstance(key, tuple)]
    forms = Counter((checkpoint.characters, checkpoint.plain) for _, checkpoint in rows)
    form = max(forms, key=forms.__getitem__, default=(False, False))
    whole = {kind: {*kind}.issuperset(keys) for kind in set(kinds)}
    rows = [(row, c) for (row, c), kind in zip(rows, kinds, strict=True) if whole[kind] and c[2:4] == form]
    owner, turns = np.array([(row, checkpoint.turn) for row, checkpoint in rows], dtype=int).reshape(-1, 2).T
    values = (c.signals[name] for _, c in rows for name in features)
    signals = np.fromiter(values, float).reshape(len(rows), len(features))
    activations = {layer: np.array([c.activations[layer] for _, c in rows]) for layer in layers}
    rewards, weights = np.array([(each.outcome.reward, each.outcome.weight) for each in examples]).T
    folds = table.unit[owner] if len(set(table.unit)) >= FEWEST_TASKS else owner
    rounds = Rounds(folds, turns, ~table.success[owner], signals, activations, None, weights[owner], features)
    text = TextRows.of([c.text for _, c in rows if c.text], owner) if _TEXT in keys else None
    numbers: dict[object, int] = {}
    names = (row if e.group is None else (e.outcome.task, e.group) for row, e in enumerate(examples))
    groups = np.array([numbers.setdefault(name, len(numbers)) for name in names])
    past = np.array([e.past or Past() for e in examples]) if any(e.past for e in examples) else None
    unscored = table.decisions
    unscored[owner, turns - 1] = False
    table = replace(table, unscored=unscored)
    return Dataset(table, rounds, (owner, turns - 1), rewards, weights, *form, text, groups, past)


def _keys(checkpoint: Checkpoint) -> tuple[object, ...]:
    """Its signals' names, its layers with their widths, and whether it has text."""
    layers = [(layer, len(state)) for layer, state in checkpoint.activations.items()]
    return *checkpoint.signals, *layers, *[_TEXT] * (checkpoint.text is not None)
