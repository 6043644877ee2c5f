"""Reads one of verifiers' traces into a session of the gate, and corrects its reward."""

# verifiers lives in a venv of its own.
# pyright: reportMissingImports=false

import math
from typing import Any

import verifiers.v1 as vf

from ...gating import Outcome, Session
from ...gating.named_rewards import SuccessRule
from ...gating.session import warn_once
from ...gating.types import Message
from ..episode import as_context, outcome_metrics

CORRECTION = "doomcut"
"""The name of the reward that takes the trace's total to the corrected reward."""


class GatedTrace:
    """Every sampled message is a turn, in the order of sampling, on whichever branch it lies."""

    def __init__(self, session: Session, success: SuccessRule, *, corrects: bool) -> None:
        self._session = session
        self._success = success
        self._corrects = corrects
        self._messages: list[Message] = []
        self._nodes_read = 0
        self._stopped = False
        self._logprobs: list[float] | None = None

    def check(self, request: vf.Request, trace: vf.Trace) -> bool:
        """Return whether to refuse this call of the model."""
        if not trace.num_turns:
            self._messages = as_context([_as_dict(message) for message in request.messages])
            return self._stopped
        answers = _answers(request.messages)
        if answers is not None and self._read_replies(trace):
            self._messages += map(_as_dict, answers)
            decision = self._session.check(self._messages, logprobs=self._logprobs)
            self._stopped = decision.stop
            if decision.flagged:
                trace.info[CORRECTION] = decision.reason
        return self._stopped

    def settle(self, trace: vf.Trace, *, ok: bool) -> Outcome:
        """Finish the session, once all rewards are in. A trace that erred or lacks a score has no reward."""
        self._read_replies(trace)
        scored = ok and None not in trace.rewards.values()
        reward = trace.reward if scored and math.isfinite(trace.reward) else None
        success = None if reward is None or self._stopped else self._succeeded(trace)
        outcome = self._session.finish(reward, self._messages, success=success, logprobs=self._logprobs)
        if outcome.aborted and not ok:
            warn_once(
                "An aborted trace ended in an error, and a trainer that drops it is biased; reward functions "
                "must accept an unfinished trace"
            )
        corrected = outcome.corrected_reward
        if corrected is None:
            return outcome
        trace.record_metrics(outcome_metrics(outcome))
        if self._corrects:
            if not math.isfinite(trace.reward):  # only an aborted trace, whose reward does not count
                trace.rewards = dict.fromkeys(trace.rewards)
            trace.record_reward(CORRECTION, corrected - trace.reward if outcome.weight != 1 else 0.0)
        return outcome

    def _succeeded(self, trace: vf.Trace) -> bool | None:
        parts = {name: value for name, value in trace.metrics.items() if value is not None}
        parts |= {name: reward.score for name, reward in trace.rewards.items()}
        self._success.check_names(parts)
        summed = [name for name, reward in trace.rewards.items() if reward.weight]
        return self._success.judge(trace.reward, parts, summed)

    def _read_replies(self, trace: vf.Trace) -> bool:
        """Add the messages that were sampled since the last call. Returns whether there were any."""
        new = [index for index in range(self._nodes_read, len(trace.nodes)) if trace.nodes[index].sampled]
        self._nodes_read = len(trace.nodes)
        usages = {call.node: call.usage for call in trace.calls}
        for index in new:
            node = trace.nodes[index]
            message = _as_dict(node.message)
            if usages.get(index):
                message["usage"] = {"completion_tokens": usages[index].completion_tokens}
            self._messages.append(message)
            self._logprobs = node.logprobs or None
        return bool(new)


def _answers(messages: list[Any]) -> list[Any] | None:
    """Return what follows the last reply, or None if that is not whole yet.

    verifiers also asks a stop about each tool call before it runs, with an empty result, and about each of
    the results of parallel calls in turn.
    """
    last = max((index for index, each in enumerate(messages) if each.role == "assistant"), default=-1)
    answers = messages[last + 1 :]
    calls = messages[last].tool_calls if last >= 0 else None
    results = [each for each in answers if each.role == "tool"]
    if answers and answers[-1].role == "tool":
        proposed = len(results) == 1 and results[0].content == ""
        if proposed or len(results) < len(calls or ()):
            return None
    return answers


def _as_dict(message: Any) -> dict[str, Any]:
    return message.model_dump(exclude={"provider_state"}, exclude_none=True)
