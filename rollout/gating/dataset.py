"""Lays examples out as the arrays that scorers are fitted on and thresholds are calibrated on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ...calibration import ScoreTable
from ...calibration.types import Promise
from ...probes.features import OWN_SIGNAL
from ...probes.history import Past
from ...probes.prior import Prior, shipped_prior
from ...probes.rows import Rows, TextRows
from .examples import Example
from .types import Checkpoint

COMMON = 0.95
"""A signal or a layer is used if this share of the decisions has it."""


@dataclass(frozen=True, eq=False)
class Dataset:
    table: ScoreTable
    """The `[episodes, turns]` arrays, with no scores yet."""
    rows: Rows
    """The features of each decision that a scorer can read."""
    rewards: np.ndarray
    credits: np.ndarray
    """How much of a success each one is. A scorer learns to forecast this."""
    weights: np.ndarray
    """How many episodes each one stands for, where aborts hid the others."""
    group_weights: np.ndarray
    """The `group_weight` of each, or 1 if that is less."""
    groups: np.ndarray
    """A number for each episode, which it shares with the rest of its group."""
    completed_turns: np.ndarray
    """`[episodes, turns]`: what a turn cap counts."""
    characters: bool
    plain: bool
    past: np.ndarray | None
    """`[episodes, fields]`: each episode's `Past`, if an online gate recorded them."""
    judge: str | None = None
    """The model whose readings are the signal `judge`."""
    prior: Prior = field(default_factory=shipped_prior)
    """What a fit on these episodes starts from."""

    @property
    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The place in the table of each of the `rows`."""
        return self.rows.episode, self.rows.turn - 1

    @property
    def has_partial_credit(self) -> bool:
        return bool((self.credits != self.table.success).any())

    def samples(self, promise: Promise) -> np.ndarray:
        """Return what a split must keep together. Under `pool`, the same task may be on both sides."""
        return self.groups if promise == "pool" else self.table.unit

    def counters(self) -> dict[str, np.ndarray]:
        """Return the `[episodes, turns]` count that each simple rule reads."""
        counts = {"token_cap": self.table.tokens.cumsum(axis=1), "turn_cap": self.completed_turns}
        for name, values in (
            ("repeated_action", self.rows.text.repeats),
            ("error_count", self.rows.text.errors),
        ):
            counts[name] = np.zeros_like(self.table.tokens)
            counts[name][self.cells] = values
        return counts

    def with_signal(self, name: str, values: np.ndarray) -> Self:
        """Add a number for each of the `rows`, as if the caller had passed it to `Session.check`."""
        signals = self.rows.signals | {OWN_SIGNAL + name: values}
        return replace(self, rows=replace(self.rows, signals=signals))

    def scored(self, scores: np.ndarray, priorities: np.ndarray | None = None) -> ScoreTable:
        """Return the table, given a score and perhaps a priority for each of the `rows`."""

        def in_cells(values: np.ndarray) -> np.ndarray:
            cells = np.full(self.table.tokens.shape, np.nan)
            cells[self.cells] = values
            return cells

        own_priorities = None if priorities is None else in_cells(priorities)
        return replace(self.table, scores=in_cells(scores), priorities=own_priorities)

    def reward_moments(self, *, success: bool) -> tuple[float, float]:
        """Return the mean and variance of the rewards of one outcome, or of all if no episode had it."""
        chosen = self.table.success == success
        if not chosen.any():
            chosen = ~chosen
        mean = np.average(self.rewards[chosen], weights=self.weights[chosen])
        variance = np.average((self.rewards[chosen] - mean) ** 2, weights=self.weights[chosen])
        return float(mean), float(variance)


def table_of(examples: Sequence[Example]) -> ScoreTable:
    """Return the examples' tasks, outcomes and tokens, with no scores."""
    tokens = _padded([example.tokens for example in examples])
    return ScoreTable(
        task=np.array([example.outcome.task for example in examples], dtype=object),
        unit=np.array([example.unit for example in examples], dtype=object),
        success=np.array([bool(example.outcome.success) for example in examples]),
        rounds=np.array([len(example.tokens) for example in examples]),
        scores=np.full(tokens.shape, np.nan),
        tokens=tokens,
        prefilled=_padded([example.prefilled for example in examples]),
    )


def decisions_of(example: Example) -> list[Checkpoint]:
    """Return the checkpoints after which the episode went on, and so could have been stopped."""
    return [checkpoint for checkpoint in example.checkpoints if checkpoint.turn < len(example.tokens)]


def dataset_of(examples: Sequence[Example]) -> Dataset:
    """Use the signals and layers that nearly all decisions have. A decision that lacks one goes unscored."""
    decisions = [(index, each) for index, example in enumerate(examples) for each in decisions_of(example)]
    signals, widths, (characters, plain) = _common_form([checkpoint for _, checkpoint in decisions])

    def readable(checkpoint: Checkpoint) -> bool:
        return (
            checkpoint.text is not None
            and (checkpoint.characters, checkpoint.plain) == (characters, plain)
            and checkpoint.signals.keys() >= signals.keys()
            and all(len(checkpoint.activations.get(layer, ())) == width for layer, width in widths.items())
        )

    decisions = [(index, checkpoint) for index, checkpoint in decisions if readable(checkpoint)]
    episode = np.array([index for index, _ in decisions], dtype=int)
    checkpoints = [checkpoint for _, checkpoint in decisions]
    rows = Rows(
        episode=episode,
        turn=np.array([each.turn for each in checkpoints], dtype=int),
        tokens=np.zeros(len(episode), dtype=int),
        signals={name: np.array([each.signals[name] for each in checkpoints], float) for name in signals},
        activations={layer: np.array([each.activations[layer] for each in checkpoints]) for layer in widths},
        text=TextRows.of([each.text for each in checkpoints if each.text], episode),
    )
    table = table_of(examples)
    unscored = table.decisions
    unscored[episode, rows.turn - 1] = False
    past = None
    if any(example.past for example in examples):
        past = np.array([example.past or Past() for example in examples])
    return Dataset(
        table=replace(table, unscored=unscored),
        rows=replace(rows, tokens=table.tokens.cumsum(axis=1)[episode, rows.turn - 1]),
        rewards=np.array([example.outcome.reward for example in examples], dtype=float),
        credits=np.array([example.outcome.credit for example in examples]),
        weights=np.array([example.outcome.weight for example in examples]),
        group_weights=np.array([max(1.0, example.outcome.group_weight) for example in examples]),
        groups=_group_numbers(examples),
        completed_turns=_completed_turns(examples),
        characters=characters,
        plain=plain,
        past=past,
    )


def _common_form(checkpoints: list[Checkpoint]) -> tuple[dict[str, None], dict[int, int], tuple[bool, bool]]:
    """Return the common signals in their order, the common layers' widths, and the usual way of counting."""
    signals: Counter[str] = Counter()
    # Nearly all checkpoints have the same signals, so whole lists of names are counted first.
    for names, count in Counter(tuple(each.signals) for each in checkpoints).items():
        signals.update(dict.fromkeys(names, count))
    layers = Counter((layer, len(state)) for each in checkpoints for layer, state in each.activations.items())
    forms = Counter((each.characters, each.plain) for each in checkpoints)
    least = COMMON * len(checkpoints)
    return (
        dict.fromkeys(name for name, count in signals.items() if count >= least),
        {layer: width for (layer, width), count in layers.items() if count >= least},
        max(forms, key=forms.__getitem__, default=(False, False)),
    )


def _group_numbers(examples: Sequence[Example]) -> np.ndarray:
    """Number the groups from 0. An episode that names no group is a group of its own."""
    numbers: dict[object, int] = {}
    groups = []
    for index, example in enumerate(examples):
        name = index if example.group is None else (example.outcome.task, example.group)
        groups.append(numbers.setdefault(name, len(numbers)))
    return np.array(groups)


def _completed_turns(examples: Sequence[Example]) -> np.ndarray:
    counts = [example.completed_turns or range(1, len(example.tokens) + 1) for example in examples]
    return np.maximum.accumulate(_padded(counts), axis=1)


def _padded(rows: Sequence[Sequence[int]]) -> np.ndarray:
    """Return `[episodes, turns]`, with zeros past each episode's end."""
    lengths = np.array([len(row) for row in rows])
    padded = np.zeros((len(rows), lengths.max()), dtype=np.int64)
    padded[np.arange(lengths.max()) < lengths[:, None]] = [value for row in rows for value in row]
    return padded
