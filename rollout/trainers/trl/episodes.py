"""One rank's episodes in TRL's tool loop, each followed by a session of the gate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...gating.adapting import task_name
from ...gating.dataset import Example
from ...gating.session import Session
from ...gating.transcript import Signal

Conversation = list[dict[str, Any]]


def name_task(row: dict[str, Any], prompt: Conversation) -> str:
    """Equal prompts may be different tasks: another column, or an environment's `reset`, tells them apart."""
    return task_name(row | {"prompt": prompt}) if row.get("task") is None else str(row["task"])


class Episodes:
    """`completions`, `completion_ids` and `logprobs` are TRL's lists, which its loop changes in place."""

    def __init__(
        self,
        sessions: list[Session],
        prompts: list[Conversation],
        completions: list[Conversation],
        completion_ids: list[list[int]],
        logprobs: list[list[float | None]] | None,
        limits: list[int],
    ) -> None:
        """A completion that has reached its entry in `limits`, in tokens, gets no further reply."""
        self._sessions, self._prompts, self._limits = sessions, list(map(_without_examples, prompts)), limits
        self._completions, self._ids, self._logprobs = completions, completion_ids, logprobs
        self._starts = [[0] for _ in sessions]
        """Where each reply begins in its completion."""
        self._stopped_at: dict[int, int] = {}
        self._row = 0

    def stops(self, results: Conversation, tokens: int) -> bool:
        """Whether the episode that has just got these tool `results`, of so many `tokens`, is aborted."""
        row = self._row = self._find(results[-1])
        length = len(self._ids[row])
        if length + tokens >= self._limits[row]:
            return False
        signals = self._signals(row, range(self._starts[row][-1], length))
        if self._sessions[row].check(self._prompts[row] + self._completions[row], **signals).stop:
            self._stopped_at[row] = length
            return True
        self._starts[row].append(length + tokens)
        return False

    def finish(self, tool_mask: list[list[int]]) -> list[Example]:
        """They have no rewards yet."""
        for row, (session, mask) in enumerate(zip(self._sessions, tool_mask, strict=True)):
            if row not in self._stopped_at:
                last = [place for place in range(self._starts[row][-1], len(mask)) if mask[place]]
                session.finish(None, self._prompts[row] + self._completions[row], **self._signals(row, last))
            elif len(mask) == self._stopped_at[row]:
                session.finish(None)
            else:
                raise RuntimeError(
                    "TRL's _tool_call_loop went on with an aborted episode; install trl==1.20.*"
                )
        return [session.example() for session in self._sessions]

    def spread(self, by_turn: Sequence[Sequence[float]], mask: np.ndarray) -> np.ndarray:
        """From a number for each turn to `[episodes, tokens]`, with 0 outside the `mask`."""
        values = np.zeros(mask.shape)
        for row, starts, numbers in zip(values, self._starts, by_turn, strict=True):
            for start, number in zip(starts, numbers, strict=False):
                row[start:] = number
        return values * mask

    def _find(self, message: dict[str, Any]) -> int:
        """TRL does not say whose results it renders, but it goes through the rows in order."""
        for step in range(count := len(self._completions)):
            if self._completions[row := (self._row + step) % count][-1] is message:
                return row
        raise RuntimeError("TRL's _get_tool_suffix_ids got messages of no episode; install trl==1.20.*")

    def _signals(self, row: int, places: Sequence[int]) -> dict[str, Signal]:
        """Only vLLM gives log-probabilities, and it gives None for a NaN."""
        given = [self._logprobs[row][place] for place in places] if self._logprobs else []
        return {"tokens": len(places), "logprobs": [each for each in given if each is not None]}


def _without_examples(prompt: Conversation) -> Conversation:
    """A session would count the replies of a few-shot prompt as turns."""
    if all(message["role"] != "assistant" for message in prompt):
        return list(prompt)
    system, user = ([each for each in prompt if each["role"] == role] for role in ("system", "user"))
    return system + user[-1:]
