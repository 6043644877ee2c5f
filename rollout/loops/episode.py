"""Wraps a session so that its rewards, step by step, add up to the corrected reward.

Each step pays the change in what the corrected reward would be if the episode ended there. So the sum is
right wherever a limit of the caller's cuts the episode, and the mean of each step's pay over the gate's draw
is that step's true reward, which keeps a discounted return and a reward-to-go unbiased too.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ..gating import Decision, Outcome, Session
from ..gating.adapting import task_name
from ..gating.outcome import checked_reward, checked_success
from ..gating.session import SessionSource
from ..gating.types import Message, Signal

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
        check_gate(gate)
        self.decision: Decision | None = None
        if task is None:
            task = task_name(self._messages)
        # The session begins at the first step, since loops often reset once more than they run.
        self._start = partial(gate.start, task, visit, sample)
        self._session: Session | None = None
        self._turns = 0
        self._earned = 0.0
        self._paid = 0.0
        self._success: bool | None = None

    @property
    def outcome(self) -> Outcome | None:
        """The episode's `Outcome`, or None until it is over."""
        return self._session.outcome if self._session else None

    def step(
        self,
        reply: str,
        answer: Text,
        reward: Any,
        done: bool,
        *,
        success: bool | None = None,
        **signals: Signal,
    ) -> tuple[Any, bool]:
        """Take the policy's reply and what the environment returned, and give the trainer's `(reward, done)`.

        `success` says whether the task is solved. The last value given decides, and without one the rewards
        do. The `signals` are those of `Session.check`. Until the episode risks an abort, and so always in
        shadow mode, the reward is the very object that was passed.
        """
        if self.outcome:
            raise RuntimeError("this episode is over; start another")
        if not isinstance(reply, str):
            raise TypeError(f"the gate reads text, so a reply cannot be {type(reply).__name__}")
        earned = checked_reward(self._earned + checked_reward(reward))
        if checked_success(success) is not None:
            self._success = success
        self._messages += [{"role": "assistant", "content": reply}, *as_context(answer)]
        self._turns += 1
        self._earned = earned
        self._session = self._session or self._start()
        if done:
            self._session.finish(earned, self._messages, success=self._success, **signals)
        else:
            self.decision = self._session.check(self._messages, **signals)
            if self.decision.stop:
                self._session.finish(None)
        so_far = self.outcome or self._session.if_it_ended(earned)
        corrected = so_far.corrected_reward
        if corrected is None or so_far.weight == so_far.group_weight == 1:  # it was certain to come this far
            self._paid = earned
        else:
            reward = corrected - self._paid
            self._paid = corrected
        return reward, self.outcome is not None

    def finish(self) -> Outcome:
        """End an episode that a limit of your trainer has cut. Its reward is what it has earned so far."""
        self._session = self._session or self._start()
        reward = self._earned if self._turns else None
        return self._session.finish(reward, self._messages, success=self._success)

    def abandon(self) -> None:
        """End a broken episode with no reward. Like `finish`, it does not change one that is already over."""
        if self._session:
            self._session.finish(None)

    def metrics(self) -> dict[str, float]:
        """Return `doomcut/aborted`, `flagged`, `audited` and `success_estimated`, once the episode is over.

        Log their means. The mean of the last is the success rate that there would be without aborts.
        """
        return outcome_metrics(self.outcome) if self.outcome else {}


def check_gate(gate: object) -> None:
    settings = getattr(gate, "settings", None)
    # A dict of settings is refused too, since it would give each environment a gate of its own.
    if settings is None or not isinstance(gate, SessionSource):
        raise TypeError(f"pass one doomcut.Gate or SharedGate for all the environments, not {gate!r:.60}")
    if settings.mode == "abort" and not settings.audit_probability:
        raise ValueError("a corrected reward needs audit_probability above 0, or nothing makes up for aborts")


def as_context(text: Text) -> list[Message]:
    """Return messages that the policy did not write, so that no few-shot example counts as a turn."""
    if isinstance(text, str):
        return [{"role": "user", "content": text}]
    messages = [text] if isinstance(text, Mapping) else text
    if not isinstance(messages, Sequence) or not all(map(_is_message, messages)):
        raise TypeError(f"the gate reads a string or OpenAI-format messages, not {text!r:.60}")
    return [{**each, "role": "user"} if each["role"] == "assistant" else each for each in messages]


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value


def outcome_metrics(outcome: Outcome) -> dict[str, float]:
    return {
        "doomcut/aborted": float(outcome.aborted),
        "doomcut/flagged": float(outcome.flag_turn is not None),
        "doomcut/audited": float(outcome.audited),
        "doomcut/success_estimated": outcome.weight * bool(outcome.success),
    }
