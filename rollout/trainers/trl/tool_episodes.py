"""One rank's episodes in TRL's tool loop, each followed by a session of the gate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from ...gating.adapting import task_name
from ...gating.session import Session
from ...gating.types import Signal
from .loop import Conversation


def column_names_tasks(dataset: Any) -> bool:
    """Return whether the column `task` has a name for each row, and not a category such as "math"."""
    # A stream cannot be checked, and a transform may make a column that is not stored.
    if not isinstance(dataset, Dataset) or "task" not in dataset.column_names:
        return False
    stored = dataset.with_format(None)
    first_rows: dict[str, int] = {}
    for row, task in enumerate(stored.select_columns("task")[:]["task"]):
        first = first_rows.setdefault(str(task), row)
        # A data set may repeat its rows.
        if first != row and stored[first] != stored[row]:
            return False
    return True


def rows_name_tasks(dataset: Any, *, has_environment: bool) -> bool:
    """Return whether a row says what its task is. If all rows are equal, only the environment can."""
    if not has_environment:
        return True
    if not isinstance(dataset, Dataset):  # a stream cannot be checked
        return False
    stored = dataset.with_format(None)
    first = stored[0]
    return any(row != first for row in stored)


def name_task(row: dict[str, Any], prompt: Conversation, *, by_column: bool = False) -> str:
    """Return the row's column `task`, or else a name made from all that its episode begins with."""
    if by_column and row.get("task") is not None:
        return str(row["task"])
    # Equal prompts may be different tasks, which only another column tells apart.
    return task_name(row | {"prompt": prompt})


def without_examples(prompt: Conversation) -> Conversation:
    """Return a copy of the prompt without few-shot examples, whose replies a session would count as turns."""
    if all(message["role"] != "assistant" for message in prompt):
        return list(prompt)
    system = [message for message in prompt if message["role"] == "system"]
    user = [message for message in prompt if message["role"] == "user"]
    return system + user[-1:]


@dataclass
class ToolEpisodes:
    sessions: list[Session]
    prompts: list[Conversation]
    # These three are TRL's own lists, which its loop changes in place.
    completions: list[Conversation]
    completion_ids: list[list[int]]
    logprobs: list[list[float | None]] | None
    token_limits: list[int]  # a completion of this length gets no further reply

    def __post_init__(self) -> None:
        self.turn_starts = [[0] for _ in self.sessions]
        self._length_at_abort: dict[int, int] = {}
        self._last_row = 0

    def check(self, row: int, result_tokens: int) -> bool:
        """Return whether to abort an episode that has just got tool results of so many tokens."""
        length = len(self.completion_ids[row])
        if length + result_tokens >= self.token_limits[row]:
            return False  # it ends here anyway, and an episode that has ended is never aborted
        signals = self._signals(row, range(self.turn_starts[row][-1], length))
        decision = self.sessions[row].check(self.prompts[row] + self.completions[row], **signals)
        if decision.stop:
            self._length_at_abort[row] = length
        else:
            self.turn_starts[row].append(length + result_tokens)
        return decision.stop

    def finish(self, tool_mask: list[list[int]]) -> None:
        """Finish the sessions, without rewards: TRL computes those later. The mask is 1 where it sampled."""
        for row, (session, mask) in enumerate(zip(self.sessions, tool_mask, strict=True)):
            if row not in self._length_at_abort:
                last_reply = [at for at in range(self.turn_starts[row][-1], len(mask)) if mask[at]]
                signals = self._signals(row, last_reply)
                session.finish(None, self.prompts[row] + self.completions[row], success=None, **signals)
            elif len(mask) == self._length_at_abort[row]:
                session.finish(None)
            else:
                raise RuntimeError("TRL's tool loop went on with an aborted episode; install trl==1.20.*")

    def find_row(self, message: dict[str, Any]) -> int:
        """Return the row of the episode that ends with this very message."""
        # TRL does not say whose results it renders. It takes the rows in order, so the search is short.
        count = len(self.completions)
        for step in range(count):
            row = (self._last_row + step) % count
            if self.completions[row][-1] is message:
                self._last_row = row
                return row
        raise RuntimeError("TRL's _get_tool_suffix_ids got messages of no episode; install trl==1.20.*")

    def _signals(self, row: int, positions: Sequence[int]) -> dict[str, Signal]:
        # Only vLLM gives log-probabilities, and it gives None for a NaN.
        logprobs = [self.logprobs[row][at] for at in positions] if self.logprobs else []
        return {"tokens": len(positions), "logprobs": [each for each in logprobs if each is not None]}
