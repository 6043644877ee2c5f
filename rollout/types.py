"""The vocabulary of a rollout. Read this first."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

import numpy as np

Mode = Literal["off", "shadow", "abort"]

Estimator = Literal["unbiased", "drop", "zero"]
"""What advantages make of an abort. To `drop` the episode or to score it `zero` biases the gradient."""

Baseline = Literal["turn", "group"]
"""What a reward is compared with: the gate's forecast before each turn, or the mean of the group's others."""

Stopping = Literal["gradual", "one_coin"]
"""Whether a flagged episode's chance of running on falls turn by turn, or one random draw decides."""

Metrics = dict[str, float | None]
"""By slash-separated name; None where a figure cannot be given."""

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


WASTED = frozenset({TurnStatus.MALFORMED, TurnStatus.CUT_OFF})
"""Calls that gave no action: the execution tax."""


@dataclass(frozen=True)
class Terms:
    """What an episode must know of the gate's rule that judges it. By default, there is none."""

    rule: int = -1
    scored: bool = False
    aborts: bool = False
    """Whether a verdict could stop it."""
    layer: int | None = None
    """The one that the rule reads."""
    keep: tuple[int, ...] = ()
    """The layers to record, for fitting."""
    characters: bool = False
    """Whether the rule counts characters in place of tokens."""
    note: str = "The gate is off."
    """Why it is not scored."""
    text: bool = True
    """Whether the rule, or a later fit, reads the words."""
    period: int = 0
    """Stands in for the group of an episode that names none. One group may lie across two periods."""
    gradual: bool = False
    """Whether a flagged episode's chance of going on may fall further."""
    prior: tuple[float, float] | None = None
    """The mean and the variance of its task's reward, if the forecasts are to be its baselines."""
    settled: bool = False
    """Whether its task's history alone flags it."""
    skip_below: float = 0.0
    within_groups: float = 1.0
    """Both as in an `Outcome`."""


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
    """In training: the number of the gate's rule for its batch. Without one, it is not gated."""
    terms: Terms | None = field(default=None, compare=False)
    """In training: what the worker needs to know of that rule. For internal use, and not stored."""

    @property
    def episode_id(self) -> str:
        """The visit and the sample, as in `00000012-003`."""
        return f"{self.visit:08d}-{self.sample:03d}"

    @property
    def env_seed(self) -> int:
        """The seed for the environment's `reset`, from the seed, the task and the visit."""
        return _hashed("environment", self.seed, self.task, self.visit) % 2**31

    def stream(self, purpose: Literal["sampling", "audit"]) -> np.random.Generator:
        return np.random.default_rng(_hashed(purpose, self.seed, self.task, self.visit, self.sample))


def _hashed(*parts: str | int) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:16])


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
        return self.status in WASTED

    @property
    def paused(self) -> bool:
        return self.status == TurnStatus.PAUSED

    @property
    def erred(self) -> bool:
        return self.status not in (TurnStatus.OK, TurnStatus.PAUSED)


@dataclass(frozen=True, eq=False)
class Episode:
    """The record of one attempt at a task."""

    spec: EpisodeSpec
    """Which episode this is."""
    stop_reason: StopReason
    """Why it ended."""
    reward: float | None = None
    """The total reward; None if the outcome is unknown."""
    success: bool | None = None
    """Whether it succeeded; None if the outcome is unknown."""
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
    flag_round: int | None = None
    """The model call, from 1, after which it was first flagged; 0 if its task's history flagged it at the
    start.
    """
    audit_probability: float | None = None
    """The chance that a flagged episode had of running to its end; 1 in shadow mode."""
    predicted_reward: float | None = None
    """The reward that the gate predicted at the flag."""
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
    forecasts: Sequence[float] = ()
    """In training: the gate's forecast of the reward after 0, 1, 2, ... calls. [Advantages](advantages.md)
    are computed from this field and the next five.
    """
    variances: Sequence[float] = ()
    """The variance of the reward that was forecast with each of those."""
    chances: Sequence[float] = ()
    """The chance that the episode had of still running after 0, 1, 2, ... calls."""
    skip_below: float = 0.0
    """The size of advantage below which its last turns may be skipped by the learner."""
    skip_draw: float = 0.0
    """The random number that decides which of them are skipped."""
    within_groups: float = 1.0
    """The share of the first forecast's error that differs between the episodes of a group."""
    peak: float | None = None
    """The highest priority for an abort that the gate gave it."""
    messages: list[dict[str, Any]] | None = None
    """With `env.type=tools`: the conversation in OpenAI's format, up to its last reply."""
    spinning: bool = False
    """Whether its environment could not be stopped, and is still computing. It is not stored."""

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

    @property
    def audited(self) -> bool:
        """Whether it was flagged, and still ran to its end."""
        return self.flag_round is not None and self.stop_reason not in NO_OUTCOME

    @property
    def audit_weight(self) -> float:
        """How many episodes its outcome stands for: 1, more for an audit, and 0 if it has none."""
        return 0.0 if self.stop_reason in NO_OUTCOME else 1 / (self.audit_probability or 1)


@dataclass(frozen=True)
class Group:
    """Episodes of one task that share their first observation."""

    id: int
    """The visit that they share."""
    task: str
    """The task's name."""
    episodes: tuple[Episode, ...]
    """In the order of their sample numbers."""


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def reaches(reward: float, success_at: float) -> bool:
    """Whether a reward is a success. It forgives rounding, by which ten rewards of 0.1 fall short of 1."""
    return reward >= success_at - 1e-6 * abs(success_at) - 1e-12


def last_line(error: BaseException) -> str:
    """Ray's errors quote a remote traceback, whose last line is the cause."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
