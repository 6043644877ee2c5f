"""Keeps an online gate's latest episodes for its refits, in a bounded amount of memory.

Episodes are kept pickled. That takes a third of the memory, gives the garbage collector nothing to walk, and
lets the whole window go to the fitting process without holding the interpreter's lock for long.
"""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from .examples import Example
from .types import Checkpoint

LEAST_OF_EACH_OUTCOME = 20
"""A fit is trusted in full from this many successes and as many failures. Limits on memory spare them."""
LEAST_TO_FIT = 32
"""The first fit needs this many episodes that hold a decision, however they ended."""

USUAL_EPISODES = 2048
MOST_CHECKPOINTS = 24_000
MOST_STATE_BYTES = 128 * 2**20
"""These two limits hold for a window of up to the usual number of episodes, and grow with a larger one."""

EVERY_CHECKPOINT_UP_TO = 16
SPARSE_STRIDE = 4


def thinned(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Keep an episode's first 16 checkpoints, every second one up to 32, every fourth up to 64, and so on.

    Late turns are much alike, and a fit learns more from more episodes. Which ones are kept must not depend
    on the episode's length, or else the kept turns would give its outcome away.
    """
    kept = []
    for index, checkpoint in enumerate(checkpoints):
        stride = 1 << (index // EVERY_CHECKPOINT_UP_TO).bit_length()
        if (index + 1) % stride == 0:
            kept.append(checkpoint)
    return kept


class _Entry(NamedTuple):
    example: bytes
    """The example without its hidden states."""
    states: dict[int, bytes]
    """For each layer, the hidden state at each checkpoint, or None where it has none."""
    checkpoints: int
    credit: float | None
    """How much of a success it is, or None if it holds no decision to learn from."""
    is_sparse: bool = False
    """Whether it has been thinned a second time, to make room."""

    @classmethod
    def of(cls, example: Example) -> Self:
        checkpoints = example.checkpoints
        states = {}
        for layer in dict.fromkeys(layer for each in checkpoints for layer in each.activations):
            states[layer] = pickle.dumps([each.activations.get(layer) for each in checkpoints])
        first = checkpoints[0] if checkpoints else None
        has_decision = first is not None and first.text is not None and first.turn < len(example.tokens)
        return cls(
            example=pickle.dumps(example.with_layers(()) if states else example),
            states=states,
            checkpoints=len(checkpoints),
            credit=example.outcome.credit if has_decision else None,
        )

    @property
    def state_bytes(self) -> int:
        return sum(map(len, self.states.values()))

    def sparse(self) -> "_Entry":
        example = self.unpack()
        fewer = replace(example, checkpoints=example.checkpoints[::SPARSE_STRIDE])
        return _Entry.of(fewer)._replace(is_sparse=True)

    def unpack(self) -> Example:
        example: Example = pickle.loads(self.example)
        for layer, states in self.states.items():
            for checkpoint, state in zip(example.checkpoints, pickle.loads(states), strict=True):
                if state is not None:
                    checkpoint.activations[layer] = state
        return example


class Window:
    """A sequence of examples, oldest first."""

    def __init__(self, examples: Iterable[Example] = ()) -> None:
        self.is_full = False
        """Whether it has reached one of its limits."""
        self._set_entries(map(_Entry.of, examples))

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Example]:
        return map(_Entry.unpack, self._entries)

    def copy(self) -> "Window":
        copy = Window()
        copy.is_full = self.is_full
        copy._set_entries(self._entries)
        return copy

    @property
    def can_be_fitted(self) -> bool:
        return self._with_decisions >= LEAST_TO_FIT

    @property
    def rarer_outcomes(self) -> int:
        """The number of its successes or of its failures, whichever is smaller."""
        return round(min(self._successes, self._with_decisions - self._successes))

    def add(self, example: Example, *, most_episodes: int, layer: int | None = None) -> None:
        """Add an episode, and drop the oldest ones that no longer fit. `layer` is as for `keep_layer`."""
        entry = _with_only(layer, _Entry.of(replace(example, checkpoints=thinned(example.checkpoints))))
        self._entries.append(entry)
        self._count(entry, +1)
        scale = max(1, most_episodes / USUAL_EPISODES)
        while len(self) > most_episodes:
            self._drop_oldest()
        # Where successes are rare, too few of them would be left if the oldest episodes made room. Those
        # episodes then stay, with fewer turns or without their hidden states.
        while self._checkpoints > scale * MOST_CHECKPOINTS:
            if self._can_spare_oldest() or self._entries[-1].is_sparse:
                self._drop_oldest()
            else:
                self._thin_oldest()
        while self._state_bytes > scale * MOST_STATE_BYTES:
            if self._can_spare_oldest():
                self._drop_oldest()
            else:
                self._drop_oldest_states()
        self.is_full |= len(self) == most_episodes

    def keep_layer(self, layer: int | None) -> None:
        """Keep only this layer's hidden states, in the episodes that have it. None keeps all layers."""
        self._set_entries([_with_only(layer, entry) for entry in self._entries])

    def drop_states(self) -> None:
        self._set_entries([entry._replace(states={}) for entry in self._entries])

    def _set_entries(self, entries: Iterable[_Entry]) -> None:
        self._entries = deque(entries)
        self._with_decisions = 0
        self._successes = 0.0
        self._checkpoints = 0
        self._state_bytes = 0
        for entry in self._entries:
            self._count(entry, +1)

    def _count(self, entry: _Entry, sign: int) -> None:
        self._with_decisions += sign * (entry.credit is not None)
        self._successes += sign * (entry.credit or 0)
        self._checkpoints += sign * entry.checkpoints
        self._state_bytes += sign * entry.state_bytes

    def _can_spare_oldest(self) -> bool:
        credit = self._entries[0].credit
        if credit is None:
            return True
        successes = self._successes - credit
        failures = self._with_decisions - 1 - successes
        return min(successes, failures) >= LEAST_OF_EACH_OUTCOME

    def _drop_oldest(self) -> None:
        self._count(self._entries.popleft(), -1)
        self.is_full = True

    def _thin_oldest(self) -> None:
        index = next(index for index, entry in enumerate(self._entries) if not entry.is_sparse)
        self._count(self._entries[index], -1)
        self._entries[index] = self._entries[index].sparse()
        self._count(self._entries[index], +1)

    def _drop_oldest_states(self) -> None:
        index, entry = next((index, entry) for index, entry in enumerate(self._entries) if entry.states)
        self._entries[index] = entry._replace(states={})
        self._state_bytes -= entry.state_bytes


def _with_only(layer: int | None, entry: _Entry) -> _Entry:
    if layer is None or layer not in entry.states:
        return entry
    return entry._replace(states={layer: entry.states[layer]})
