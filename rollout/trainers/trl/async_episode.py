"""One rollout of `AsyncGRPOTrainer`, as the gate follows it and as the learner gets it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from trl.trainer.async_grpo_trainer import Rollout, TrainingSequence, TurnRecord

from ...gating.outcome import Outcome
from ...gating.session import Session
from ...gating.types import Signal
from .loop import Conversation
from .tool_episodes import without_examples


class AsyncEpisode:
    """A turn of the gate ends with tool results. In TRL's own loop, it has exactly one reply."""

    def __init__(self, session: Session, prompt: Conversation, tokenizer: Any) -> None:
        self.rollout: Rollout
        """It is set once the episode has ended."""
        self.aborted = False
        self._session = session
        self._tokenizer = tokenizer
        self._messages = without_examples(prompt)
        self._replies: list[TurnRecord] = []
        self._turn_starts = [0]
        """For each turn, the index of its first reply."""
        self._has_new_results = False
        self._empty_replies: list[TurnRecord] = []

    def add_reply(self, reply: TurnRecord) -> None:
        self._replies.append(reply)

    def add_results(self, tool_calls: list[dict[str, Any]], results: Conversation) -> None:
        self._messages += [self._message(self._replies) | {"tool_calls": tool_calls}, *results]
        self._has_new_results = True

    def stops(self) -> bool:
        """Before a reply, ask the gate about the turn that has just ended, if one has."""
        if self._has_new_results and not self.aborted:
            self._has_new_results = False
            self.aborted = self._session.check(self._messages, **self._signals(self._replies)).stop
            self._turn_starts.append(len(self._replies))
        return self.aborted

    def empty_reply(self, prompt_ids: list[int], end_token: int) -> TurnRecord:
        """Return a reply that calls no tool, and so ends TRL's loop. `end` takes it out again."""
        self._empty_replies.append(TurnRecord(prompt_ids, output_ids=[end_token]))
        return self._empty_replies[-1]

    def end(self, rollout: Rollout) -> None:
        """Keep the rollout, with a list of messages that is its own."""
        turns = [turn for turn in rollout.turns if not any(turn is each for each in self._empty_replies)]
        removed = len(rollout.turns) - len(turns)
        self.rollout = replace(
            rollout,
            completion=rollout.completion[: len(rollout.completion) - removed],
            completion_ids=rollout.completion_ids[: len(rollout.completion_ids) - removed],
            turns=turns,
        )

    def finish(self, reward: float | None, success: bool | None) -> Outcome:
        if self.aborted:
            return self._session.finish(None)
        replies = self.rollout.turns  # a user's own loop may have made some that we never saw
        messages = self._messages if self._has_new_results else [*self._messages, self._message(replies)]
        return self._session.finish(reward, messages, success=success, **self._signals(replies))

    def token_advantages(self, by_turn: Sequence[float]) -> np.ndarray:
        """Return the advantage of each token that is trained on, in the order in which they were sampled."""
        replies = self.rollout.turns
        counts = [
            len(each.output_ids) if each.output_mask is None else sum(each.output_mask) for each in replies
        ]
        turns = np.searchsorted(self._turn_starts, np.arange(len(replies)), side="right") - 1
        return np.repeat(np.take(by_turn, turns, mode="clip"), counts)

    def _message(self, replies: list[TurnRecord]) -> dict[str, Any]:
        ids = [token for reply in replies[self._turn_starts[-1] :] for token in reply.output_ids]
        return {"role": "assistant", "content": self._tokenizer.decode(ids, skip_special_tokens=True)}

    def _signals(self, replies: list[TurnRecord]) -> dict[str, Signal]:
        own = replies[self._turn_starts[-1] :]
        return {
            "tokens": sum(len(reply.output_ids) for reply in own),
            "logprobs": [value for reply in own for value in reply.output_log_probs if value is not None],
        }


class TokenAdvantages(np.ndarray):
    """An advantage for each token, which TRL's packer takes. Where TRL shows one number, it is the first."""

    def __float__(self) -> float:
        return float(self[0])

    def __format__(self, specification: str) -> str:
        return format(float(self), specification)


def cut_to_advantages(
    sequences: Sequence[TrainingSequence], advantages: np.ndarray
) -> list[tuple[TrainingSequence, TokenAdvantages]]:
    """Share a rollout's advantages out among its rows, and cut off whatever follows a row's last one."""
    rows = []
    first = 0
    for sequence in sequences:
        positions = np.flatnonzero(sequence.completion_mask)
        own = np.trim_zeros(advantages[first : first + len(positions)], "b")
        first += len(positions)
        if not len(own):
            continue
        end = positions[len(own) - 1] + 1
        shorter = replace(
            sequence,
            input_ids=sequence.input_ids[:end],
            completion_mask=sequence.completion_mask[:end],
            old_log_probs=sequence.old_log_probs[:end],
            sampling_mask=sequence.sampling_mask[:end],
            sampler_logprobs=sequence.sampler_logprobs[:end],
        )
        rows.append((shorter, own.view(TokenAdvantages)))
    return rows
