"""A session whose rewards, step by step, add up to the corrected reward.

Each step pays the change in what the corrected reward would be if the episode ended there. So the sum is
right wherever a limit of the caller's cuts the episode, and the mean of each step's pay over the audit coin
is that step's true reward, which keeps a discounted return and a reward-to-go unbiased too.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ..gating import Decision, Outcome, Session
from ..gating.adapting import task_name
from ..gating.session import SessionSource
from ..gating.transcript import Message, Signal, as_number

Text = str | Message | Sequence[Message]


class GatedEpisode:
    """One gated episode of any environment that has a `step`. `GatedEnv` is built on it.

    `prompt` is a string or messages, in which few-shot replies do not count as turns. `task` defaults to a
    hash of the prompt. The attribute `decision` holds the gate's latest `Decision`. Nothing here saves the
    gate, so call `gate.save` where you write checkpoints.
    """

    def __init__(
        self,
        gate: SessionSource,
        prompt: Text,
        task: str | None = None,
        visit: int | None = None,
        sample: int | None = None,
    ) -> None:
        self._messages = as_context(prompt)
        self._gate = checked(gate)
        self._named = task_name(self._messages) if task is None else task, visit, sample
        self.decision: Decision | None = None
        """The latest."""
        self._turns, self._earned, self._paid = 0, 0.0, 0.0

    @property
    def outcome(self) -> Outcome | None:
        """The episode's `Outcome`, or None until it is over."""
        return self._session.outcome if "_session" in vars(self) else None

    @cached_property
    def _session(self) -> Session:
        """Begun at the first step, since loops often reset once more than they run."""
        return self._gate.start(*self._named)

    def step(self, reply: str, answer: Text, reward: Any, done: bool, **signals: Signal) -> tuple[Any, bool]:
        """Take the policy's reply and what the environment returned, and give the trainer's `(reward, done)`.

        The `signals` are those of `Session.check`. Until the episode risks an abort, and so always in shadow
        mode, the reward is the very object that was passed.
        """
        if self.outcome:
            raise RuntimeError("this episode is over; start another")
        if not isinstance(reply, str):
            raise TypeError(f"the gate reads text, so a reply cannot be {type(reply).__name__}")
        if not math.isfinite(earned := self._earned + as_number("a step's reward", reward)):
            raise ValueError(f"a step's reward must be finite, not {reward!r}")
        self._messages += [{"role": "assistant", "content": reply}, *as_context(answer)]
        self._turns, self._earned = self._turns + 1, earned
        if done:
            self._session.finish(earned, self._messages, **signals)
        else:
            self.decision = self._session.check(self._messages, **signals)
            if self.decision.stop:
                self._session.finish(None)
        so_far = self.outcome or self._session.if_it_ended(earned)
        total = so_far.corrected_reward if so_far.aborted or so_far.audited else None
        before, self._paid = self._paid, earned if total is None else total
        return reward if total is None else total - before, self.outcome is not None

    def finish(self) -> Outcome:
        """End an episode that a limit of your trainer has cut. Its reward is what it has earned so far."""
        return self._session.finish(self._earned if self._turns else None, self._messages)

    def abandon(self) -> None:
        """End a broken episode with no reward. Like `finish`, it does not change one that is already over."""
        if self._turns:
            self._session.finish(None)

    def metrics(self) -> dict[str, float]:
        """Once it is over: `doomcut/aborted`, `flagged`, `audited` and `success_estimated`, as a dict.

        Log their means. That of the last is the success rate that there would be without aborts.
        """
        return outcome_metrics(self.outcome) if self.outcome else {}


def checked(gate: SessionSource) -> SessionSource:
    if not isinstance(gate, SessionSource):  # settings would give each environment a gate of its own
        raise TypeError(f"pass one doomcut.Gate or SharedGate for all the environments, not {gate!r:.60}")
    if gate.settings.mode == "abort" and not gate.settings.audit_probability:
        raise ValueError("a corrected reward needs audit_probability above 0, or nothing makes up for aborts")
    return gate


def as_context(text: Text) -> list[Message]:
    """Messages that the policy did not write. A few-shot example must not count as a turn."""
    if isinstance(text, str):
        return [{"role": "user", "content": text}]
    messages = [text] if isinstance(text, Mapping) else text
    if not isinstance(messages, Sequence) or not all(
        isinstance(m, Mapping) and "role" in m for m in messages
    ):
        raise TypeError(f"the gate reads a string or OpenAI-format messages, not {text!r:.60}")
    return [{**each, "role": "user"} if each["role"] == "assistant" else each for each in messages]


def outcome_metrics(outcome: Outcome) -> dict[str, float]:
    """The mean of the last is the success rate that there would be without aborts."""
    return {
        "doomcut/aborted": float(outcome.aborted),
        "doomcut/flagged": float(outcome.flag_turn is not None),
        "doomcut/audited": float(outcome.audited),
        "doomcut/success_estimated": outcome.weight * bool(outcome.success),
    }
