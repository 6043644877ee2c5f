"""The records of the episodes that the collector runs. Read this first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from .gating.draws import stable_hash
from .gating.examples import Example
from .gating.outcome import Outcome, checked_reward
from .gating.scale import Scale
from .gating.transcript import Transcript
from .gating.types import Checkpoint, Message, SessionSetup, Signal

VALIDATION = "validation"
"""The phase of a trainer's validation episodes, which are never gated, fitted on or counted."""


class StopReason(StrEnum):
    """Why an episode ended. After the last three, its outcome is unknown, and `reward` is None."""

    SUCCEEDED = "succeeded"
    """The environment ended the episode, and it counts as a success."""
    FAILED = "failed"
    """The environment ended the episode, and it does not count as a success."""
    TRUNCATED = "truncated"
    """The environment cut the episode short."""
    TURN_LIMIT = "turn_limit"
    """The episode used all of `limits.turns`."""
    CONTEXT_LIMIT = "context_limit"
    """Another reply might not fit in `limits.context_tokens`."""
    TOKEN_LIMIT = "token_limit"
    """The episode generated `limits.generated_tokens`."""
    REPLY_LIMIT = "reply_limit"
    """A reply reached `limits.reply_tokens`, and `limits.stop_on_cut_off` is set."""
    ABORTED = "aborted"
    """The gate flagged the episode, and stopped it."""
    CANCELLED = "cancelled"
    """The caller stopped collecting."""
    ERROR = "error"
    """The engine, the environment or a worker failed on every attempt."""


NO_OUTCOME = frozenset({StopReason.ABORTED, StopReason.CANCELLED, StopReason.ERROR})
"""The reasons after which an episode has no reward."""

TERMINATED = frozenset({StopReason.SUCCEEDED, StopReason.FAILED})
"""The reasons of an episode that its environment ended, and no limit."""


class TurnStatus(StrEnum):
    """What became of a model call's reply."""

    OK = "ok"
    """The environment carried the action out."""
    REJECTED = "rejected"
    """The action was well formed, and the environment refused it."""
    MALFORMED = "malformed"
    """The reply held no action, or several."""
    CUT_OFF = "cut_off"
    """The reply reached `limits.reply_tokens`, and was not read."""
    PAUSED = "paused"
    """The reply is not over: it paused for the gate after `gate.every_tokens`."""


@dataclass(frozen=True)
class EpisodeSpec:
    """Which episode to run. With the config, it fixes all of the episode's randomness."""

    task: str
    """The task's name."""
    visit: int
    """A number that goes up each time a task is drawn. The episodes of a group share it."""
    sample: int = 0
    """The episode's number within its group, from 0."""
    seed: int = 0
    """The job's `seed`."""
    phase: str = "collect"
    """The part of the job, such as `collect`, `labelled`, `gated` or `validation`."""
    rule: int | None = None
    """In training: the number of the gate's batch that scored it, or None if none did."""
    # Internal and not stored: what a worker needs to start the episode's session in that batch.
    setup: SessionSetup | None = field(default=None, compare=False, repr=False)

    @property
    def episode_id(self) -> str:
        """The visit and the sample, as in `00000012-003`."""
        return f"{self.visit:08d}-{self.sample:03d}"

    @property
    def env_seed(self) -> int:
        """The seed for the environment's `reset`, from the seed, the task and the visit."""
        return stable_hash("environment", self.seed, self.task, self.visit) % 2**31

    def sampling_stream(self) -> np.random.Generator:
        return np.random.default_rng(stable_hash("sampling", self.seed, self.task, self.visit, self.sample))


@dataclass(frozen=True)
class Turn:
    """One model call, and the answer to its reply. Each retry, and each piece of a paused reply, adds one."""

    start: int
    """Where the reply begins in the episode's `token_ids`."""
    logprobs: list[float]
    """One for each token of the reply, under the distribution that it was sampled from."""
    prefilled_tokens: int
    """Prompt tokens that the engine computed for this call; the rest came from its cache."""
    action: str | None
    """The parsed action; None if the call was wasted. For a paused piece, its text."""
    observation: str
    """The environment's answer, or the reminder after a wasted call."""
    status: TurnStatus
    """What became of the reply."""
    reward: float
    """The reward for this step; 0 if the call was wasted."""
    retry: bool = False
    """Whether this call retries a wasted one: one whose reply was malformed or cut off."""
    seconds: float = 0.0
    """The time from the request to the reply, including waiting."""

    @property
    def tokens(self) -> int:
        """The length of the reply."""
        return len(self.logprobs)

    @property
    def wasted(self) -> bool:
        """Whether the reply was malformed or cut off."""
        return self.status in (TurnStatus.MALFORMED, TurnStatus.CUT_OFF)

    @property
    def paused(self) -> bool:
        return self.status == TurnStatus.PAUSED

    @property
    def erred(self) -> bool:
        return self.wasted or self.status == TurnStatus.REJECTED

    def messages(self) -> list[Message]:
        """Return the reply and its answer, as the gate reads them both live and from a record."""
        answer: dict[str, Any] = {"role": "user", "content": self.observation}
        if self.erred:
            answer["is_error"] = True
        return [{"role": "assistant", "content": self.action}, answer]

    def signals(self, errors_by_status: bool = False) -> dict[str, Signal]:
        """Return what the gate is told of this call besides its messages.

        The gate finds errors in an answer's text too, as it does in a log. Cascades up to format 3 were
        calibrated on the status alone, and `errors_by_status` gives them that.
        """
        signals: dict[str, Signal] = {
            "logprobs": self.logprobs,
            "context_tokens": self.start + self.tokens,
            "malformed": self.wasted,
        }
        if errors_by_status:
            signals["error"] = self.erred
        return signals


def gate_messages(first_observation: str, steps: Sequence[Turn]) -> list[Message]:
    """Return the conversation that the gate and the judge read. It has no system prompt or reasoning."""
    messages: list[Message] = [{"role": "user", "content": first_observation}]
    for turn in steps:
        messages += turn.messages()
    return messages


@dataclass(frozen=True, eq=False)
class Episode:
    """The record of one attempt at a task."""

    spec: EpisodeSpec
    """Which episode this is."""
    stop_reason: StopReason
    """Why it ended."""
    outcome: Outcome
    """Its reward and what the gate did to it, for `doomcut.advantages`. Its turns are model calls."""
    first_observation: str = ""
    """The text that `reset` returned."""
    token_ids: list[int] = field(default_factory=list)
    """The whole conversation, exactly as the model saw and sampled it, up to its last reply."""
    steps: list[Turn] = field(default_factory=list)
    """One entry for each model call."""
    layers: tuple[int, ...] = ()
    """The layers of `activations`."""
    activations: np.ndarray | None = None
    """Hidden states, `[calls, layers, width]`. They are kept where a scorer may be fitted on them."""
    scores: list[float] = field(default_factory=list)
    """The predicted chance of failure after each call that the gate was asked about; NaN if it gave none."""
    gate_seconds: list[float] = field(default_factory=list)
    """How long each score took to arrive."""
    policy_version: int = 0
    """How many weight updates came before it."""
    worker: int | None = None
    """The number of the worker that ran it."""
    observer_tokens: int = 0
    """Tokens that the [observer](engines.md#the-observer) or the judge read for it."""
    observer_seconds: float = 0.0
    """The time that took. A batch's time is charged to one of its episodes, so only sums are exact."""
    close_failed: bool = False
    """Whether the environment's `close` raised or timed out."""
    error: str | None = None
    """The cause, if it ended in an error."""
    attempts: int = 1
    """How often it was started. Only the last attempt is recorded."""
    seconds: float = 0.0
    """How long the episode held its slot."""
    unit: str | None = None
    """What a split keeps together: a WebShop product, a task row's `unit`, or else the task."""
    token_seconds: list[float] | None = None
    """The engine's cost of a generated and of a prefilled token, if it measures them."""
    peak: float | None = None
    """The highest priority for an abort that the gate gave it."""
    messages: list[dict[str, Any]] | None = None
    """With `env.type=tools`: the conversation in OpenAI's format, up to its last reply."""
    spinning: bool = False
    """Whether its environment could not be stopped, and is still computing. It is not stored."""
    checkpoints: Sequence[Checkpoint] | None = None
    """What an online gate read of it, without hidden states, so that no turn is read twice. Not stored."""

    @classmethod
    def without_outcome(cls, spec: EpisodeSpec, stop_reason: StopReason, error: str | None = None) -> Self:
        """Make the record of an episode that was cancelled or failed, and of which nothing else is known."""
        outcome = Outcome(task=spec.task, turns=0, reward=None, success=None)
        return cls(spec, stop_reason, outcome, error=error)

    @property
    def reward(self) -> float | None:
        """The total reward; None after an abort, a cancellation or an error."""
        return self.outcome.reward

    @property
    def success(self) -> bool | None:
        """Whether it succeeded; None if it has no reward."""
        return self.outcome.success

    @property
    def flag_round(self) -> int | None:
        """The model call, from 1, after which it was first flagged, as in `Outcome.flag_turn`."""
        return self.outcome.flag_turn

    @property
    def audit_probability(self) -> float | None:
        """The chance that a flagged episode had of running to its end; 1 in shadow mode."""
        return self.outcome.audit_probability

    @property
    def predicted_reward(self) -> float | None:
        """The reward that the gate predicted at the flag."""
        return self.outcome.predicted_reward

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and still ran to its end."""
        return self.outcome.audited

    @property
    def audit_weight(self) -> float:
        """How many episodes its reward stands for: 1, more for an audit, and 0 if it has none."""
        return self.outcome.weight

    @property
    def calls(self) -> int:
        """The number of model calls."""
        return len(self.steps)

    @property
    def replies(self) -> list[Turn]:
        """The `steps`, with the pieces of each reply joined. The last is still paused if it was aborted."""
        replies: list[Turn] = []
        for turn in self.steps:
            if replies and replies[-1].paused:
                first = replies.pop()
                turn = replace(
                    turn,
                    start=first.start,
                    logprobs=first.logprobs + turn.logprobs,
                    prefilled_tokens=first.prefilled_tokens + turn.prefilled_tokens,
                    seconds=first.seconds + turn.seconds,
                )
            replies.append(turn)
        return replies

    @property
    def turns(self) -> int:
        """The number of turns, as `limits.turns` counts them: without retries or pauses."""
        return sum(not turn.retry for turn in self.replies)

    @property
    def generated_tokens(self) -> int:
        """The tokens in all its replies."""
        return sum(turn.tokens for turn in self.steps)

    @property
    def prefilled_tokens(self) -> int:
        """The prompt tokens computed for it, leaving out those found in a cache."""
        return sum(turn.prefilled_tokens for turn in self.steps)

    def with_reward(self, reward: float, success_at: float, success: bool | None = None) -> Self:
        """Return the episode with another reward. Unless `success` is given, reaching `success_at` decides.

        An episode without a reward stays so. A reward that is not finite, or is too large, makes it an error.
        """
        if self.reward is None:
            return self
        try:
            reward = checked_reward(reward)
        except ValueError:
            outcome = replace(self.outcome, reward=None, success=None)
            error = f"its reward is {reward}"
            return replace(self, outcome=outcome, stop_reason=StopReason.ERROR, error=error)
        outcome = self.outcome.with_reward(reward, success_at, success)
        stop_reason = self.stop_reason
        if stop_reason in TERMINATED:
            stop_reason = StopReason.SUCCEEDED if outcome.success else StopReason.FAILED
        return replace(self, outcome=outcome, stop_reason=stop_reason)

    def gate_messages(self) -> list[Message]:
        """Return its actions and observations, as the messages that the gate read."""
        return gate_messages(self.first_observation, self.steps)

    def example(self, *, checkpoints: bool = True, errors_by_status: bool = False) -> Example:
        """Return what a gate learns from it.

        Only a fit needs the `checkpoints`, and they take time to make. `errors_by_status` is for a cascade
        of format 3 or older, which does not look for errors in an observation's text.
        """
        return Example(
            outcome=self.outcome,
            unit=self.unit or self.spec.task,
            tokens=[turn.tokens for turn in self.steps],
            prefilled=[turn.prefilled_tokens for turn in self.steps],
            checkpoints=self._checkpoints(errors_by_status) if checkpoints else [],
            scores=[None if math.isnan(score) else score for score in self.scores],
            group=self.spec.visit,
            highest_priority=self.peak,
            completed_turns=self._completed_turns(),
        )

    def _checkpoints(self, errors_by_status: bool) -> list[Checkpoint]:
        checkpoints = self.checkpoints
        if checkpoints is None or errors_by_status:
            transcript = Transcript()
            messages = gate_messages(self.first_observation, [])
            for turn in self.steps:
                messages += turn.messages()
                transcript.read(messages, turn.signals(errors_by_status))
            checkpoints = transcript.checkpoints
        if self.activations is None:
            return list(checkpoints)
        return [each._replace(activations=self._states_after(each.turn)) for each in checkpoints]

    def _states_after(self, call: int) -> dict[int, np.ndarray]:
        """Return a model call's hidden states by layer, but for any that are not finite."""
        assert self.activations is not None
        states = self.activations[call - 1].astype(np.float32)
        finite = np.isfinite(states).all(axis=1)
        return {layer: states[index] for index, layer in enumerate(self.layers) if finite[index]}

    def _completed_turns(self) -> list[int]:
        """Count the turns that are over after each call. A pause, or a call that is retried, ends none."""
        goes_on = [turn.paused or later.retry for turn, later in pairwise(self.steps)]
        ends = [int(not each) for each in goes_on]
        if self.steps:
            ends.append(1)
        return list(accumulate(ends))


@dataclass(frozen=True)
class Group:
    """Episodes of one task that share their first observation."""

    id: int
    """The visit that they share."""
    task: str
    """The task's name."""
    episodes: tuple[Episode, ...]
    """In the order of their sample numbers."""
    scale: Scale | None = None
    """From a `TrainingCollector`: the estimates from earlier batches that `Batch.scale` gives."""


def last_line(error: BaseException) -> str:
    """Return an error's cause in one line. Ray's errors quote a remote traceback, which ends with it."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
