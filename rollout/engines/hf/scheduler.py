"""Continuous batching: which tokens of which episodes go into the next forward pass. No torch here.

Each episode owns one row of the KV cache from its first request until it is released. A released row keeps
its contents until it is reused, so any row, free or not, can lend a prefix to a new prompt.
"""

import heapq
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..base import Request

WORTH_WAITING = 16
"""A prompt waits a step if another one in that step computes at least this many more of its tokens."""


@dataclass(eq=False)
class Sequence:
    """A request in progress."""

    request: Request
    token_ids: list[int]
    rng: np.random.Generator
    matcher: Any = None
    """Follows the reply through the request's grammar, if it has one."""
    logprobs: list[float] = field(default_factory=list)
    prefilled_tokens: int = 0
    row: int | None = None
    """None until it is admitted."""
    prefilling: bool = True


@dataclass(frozen=True)
class Chunk:
    """The tokens `start:end` of a sequence, to be computed in a row of the cache."""

    sequence: Sequence
    row: int
    start: int
    end: int
    samples: bool
    """Whether it reaches the sequence's end, and so yields a token."""


@dataclass
class Step:
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    """(from row, to row, tokens), to be made in order before the pass."""
    chunks: list[Chunk] = field(default_factory=list)


class Scheduler:
    def __init__(self, rows: int, step_tokens: int) -> None:
        self.sequences: dict[str, Sequence] = {}
        self.resize(rows, step_tokens)

    def resize(self, rows: int, step_tokens: int) -> None:
        """Start on an empty cache. Replies in progress wait for a row, and go on from where they were."""
        self.rows = rows
        self.step_tokens = step_tokens
        self._free = list(range(rows))
        self.row_of: dict[str, int] = {}
        self._cached: list[list[int]] = [[] for _ in range(rows)]
        for sequence in self.sequences.values():
            sequence.row = None
            sequence.prefilling = True

    def add(self, request: Request, matcher: Any = None) -> None:
        rng = np.random.default_rng(request.seed)
        rng.random(request.sampled)  # one number a token, so a reply goes on as if it had never paused
        self.sequences[request.episode_id] = Sequence(request, list(request.token_ids), rng, matcher)

    def release(self, episode_id: str) -> None:
        self.sequences.pop(episode_id, None)
        if episode_id in self.row_of:
            heapq.heappush(self._free, self.row_of.pop(episode_id))

    def forget(self) -> None:
        """Trust nothing in the cache."""
        for tokens in self._cached:
            tokens.clear()

    def plan(self) -> Step:
        """Every decoding sequence, and as many prompt tokens as fit, oldest first."""
        step = Step()
        budget = self.step_tokens
        prompts: list[list[int]] = []
        for sequence in self.sequences.values():
            if sequence.prefilling and not budget:
                continue
            row = self._admit(sequence, step, prompts) if sequence.row is None else sequence.row
            if row is None:
                continue
            start = len(self._cached[row])
            end = len(sequence.token_ids)
            if sequence.prefilling:
                end = min(end, start + budget)
                budget -= end - start
                sequence.prefilled_tokens += end - start
                prompts.append(sequence.token_ids)
            step.chunks.append(Chunk(sequence, row, start, end, end == len(sequence.token_ids)))
        return step

    def computed(self, step: Step) -> None:
        for chunk in step.chunks:
            self._cached[chunk.row] += chunk.sequence.token_ids[chunk.start : chunk.end]
            chunk.sequence.prefilling = not chunk.samples

    def _admit(self, sequence: Sequence, step: Step, prompts: list[list[int]]) -> int | None:
        """Give a sequence a row that holds the longest cached prefix of its prompt, unless it must wait."""
        episode_id = sequence.request.episode_id
        # The last token is always computed, since its logits are needed.
        wanted = sequence.token_ids[:-1]
        row = self.row_of.get(episode_id)
        if row is None:
            if not self._free:
                return None
            shared, source = max((_shared(wanted, held), index) for index, held in enumerate(self._cached))
            if any(_shared(wanted, prompt) >= shared + WORTH_WAITING for prompt in prompts):
                return None
            row = self.row_of[episode_id] = heapq.heappop(self._free)
            if _shared(wanted, self._cached[row]) < shared:
                step.copies.append((source, row, shared))
        else:
            shared = _shared(wanted, self._cached[row])
        self._cached[row] = wanted[:shared]
        sequence.row = row
        return row


def _shared(first: list[int], second: list[int]) -> int:
    """The length of the common prefix, by bisection, since comparing slices runs in C."""
    low = 0
    high = min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
