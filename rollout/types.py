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
"""Whether a flagged episode's chance of going on falls turn by turn, or drops to its least at once."""

Metrics = dict[str, float | None]
"""By slash-separated name; None where a figure cannot be given."""

VALIDATION = "validation"
"""The phase of a trainer's validation episodes, which are never gated, fitted on or counted."""


class StopReason(StrEnum):
    SUCCEEDED = "succeeded"
    """The environment ended the episode with enough reward."""
    FAILED = "failed"
    """The environment ended the episode without enough reward."""
    TRUNCATED = "truncated"
    """The environment cut the episode short."""
    TURN_LIMIT = "turn_limit"
    """The episode used all of `limits.turns`."""
    CONTEXT_LIMIT = "context_limit"
    """Another turn might not fit in `limits.context_tokens`."""
    TOKEN_LIMIT = "token_limit"
    """The episode generated `limits.generated_tokens`."""
    REPLY_LIMIT = "reply_limit"
    """A reply reached `limits.reply_tokens`, and `limits.stop_on_cut_off` is set."""
    ABORTED = "aborted"
    """The gate judged the episode doomed. Its outcome is unknown."""
    CANCELLED = "cancelled"
    """The caller stopped collecting. Its outcome is unknown."""
    ERROR = "error"
    """The engine, the environment or a worker failed on every attempt. Its outcome is unknown."""


NO_OUTCOME = frozenset({StopReason.ABORTED, StopReason.CANCELLED, StopReason.ERROR})


class TurnStatus(StrEnum):
    OK = "ok"
    """The environment carried the action out."""
    REJECTED = "rejected"
    """The action was well formed, and the environment refused it."""
    MALFORMED = "malformed"
    """The reply held no action, or several."""
    CUT_OFF = "cut_off"
    """The reply reached `limits.reply_tokens`, and was not read."""
    PAUSED = "paused"
    """The reply is not over: the gate looked at it after `gate.every_tokens`."""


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
    """Which episode to play. With the config, it fixes all of the episode's randomness."""

    task: str
    visit: int
    """Numbers the draws of tasks. The episodes of a group share one."""
    sample: int = 0
    seed: int = 0
    phase: str = "collect"
    rule: int | None = None
    """In training: the online gate's rule that judges it. Without one, it is not gated."""
    terms: Terms | None = field(default=None, compare=False)
    """In training: those of its batch. They are not stored."""

    @property
    def episode_id(self) -> str:
        return f"{self.visit:08d}-{self.sample:03d}"

    @property
    def env_seed(self) -> int:
        return _hashed("environment", self.seed, self.task, self.visit) % 2**31

    def stream(self, purpose: Literal["sampling", "audit"]) -> np.random.Generator:
        return np.random.default_rng(_hashed(purpose, self.seed, self.task, self.visit, self.sample))


def _hashed(*parts: str | int) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:16])


@dataclass(frozen=True)
class Turn:
    """A round: one call to the policy, and the answer to its reply. Each retry or pause adds one."""

    start: int
    """Where the reply begins in the episode's `token_ids`."""
    logprobs: list[float]
    """One for each token of the reply, under the distribution that it was sampled from."""
    prefilled_tokens: int
    """Prompt tokens that the engine computed for this turn; the rest came from its cache."""
    action: str | None
    """Of a round that paused: its text."""
    observation: str
    status: TurnStatus
    reward: float
    retry: bool = False
    """Whether it repeats the turn of the wasted call before it."""
    seconds: float = 0.0
    """From the request to the reply, waiting included."""

    @property
    def tokens(self) -> int:
        return len(self.logprobs)

    @property
    def wasted(self) -> bool:
        return self.status in WASTED

    @property
    def paused(self) -> bool:
        return self.status == TurnStatus.PAUSED

    @property
    def erred(self) -> bool:
        return self.status not in (TurnStatus.OK, TurnStatus.PAUSED)


@dataclass(frozen=True, eq=False)
class Episode:
    """The one record of an episode that was started."""

    spec: EpisodeSpec
    stop_reason: StopReason
    reward: float | None = None
    """None when the outcome is unknown, as is `success`."""
    success: bool | None = None
    first_observation: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The whole conversation, exactly as the model saw and sampled it, up to its last reply."""
    steps: list[Turn] = field(default_factory=list)
    layers: tuple[int, ...] = ()
    activations: np.ndarray | None = None
    """`[calls, layers, width]`; kept by a labelled collection."""
    scores: list[float] = field(default_factory=list)
    """One for each round that the gate was asked about; NaN where it did not answer."""
    flag_round: int | None = None
    """The first round, from 1, after which the gate flagged the episode; 0 if its task's history did."""
    audit_probability: float | None = None
    """The chance that a flagged episode had of playing on: 1 in shadow mode."""
    predicted_reward: float | None = None
    """The gate's prediction at the flag."""
    gate_seconds: list[float] = field(default_factory=list)
    """How long each of the `scores` took to come."""
    policy_version: int = 0
    """How many weight updates came before it."""
    worker: int | None = None
    observer_tokens: int = 0
    observer_seconds: float = 0.0
    close_failed: bool = False
    error: str | None = None
    attempts: int = 1
    seconds: float = 0.0
    """How long the episode held its slot."""
    unit: str | None = None
    """The task's sampling unit, such as its WebShop product; None if it never began."""
    token_seconds: list[float] | None = None
    """What one more generated token, and one more prefilled token, cost its engine, if that measures it."""
    forecasts: Sequence[float] = ()
    variances: Sequence[float] = ()
    chances: Sequence[float] = ()
    skip_below: float = 0.0
    skip_draw: float = 0.0
    within_groups: float = 1.0
    """These six are an online gate's, as in its `Outcome`."""
    peak: float | None = None
    """The highest priority that the gate gave it."""
    messages: list[dict[str, Any]] | None = None
    """In an environment of tools: the whole conversation in OpenAI's format, up to its last reply."""
    spinning: bool = False
    """Whether its environment could not be stopped, and goes on computing in its worker. It is not stored."""

    @property
    def calls(self) -> int:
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
        """Those that count towards `limits.turns`, which retries do not."""
        return sum(not turn.retry for turn in self.replies)

    @property
    def generated_tokens(self) -> int:
        return sum(turn.tokens for turn in self.steps)

    @property
    def prefilled_tokens(self) -> int:
        return sum(turn.prefilled_tokens for turn in self.steps)

    @property
    def audited(self) -> bool:
        """Flagged, and played to its end all the same."""
        return self.flag_round is not None and self.stop_reason not in NO_OUTCOME

    @property
    def audit_weight(self) -> float:
        """How many episodes its outcome stands for: 1, more for an audit, and 0 if it has none."""
        return 0.0 if self.stop_reason in NO_OUTCOME else 1 / (self.audit_probability or 1)


@dataclass(frozen=True)
class Group:
    """Episodes that share one task and one first observation, in the order of their sample numbers."""

    id: int
    task: str
    episodes: tuple[Episode, ...]


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def reaches(reward: float, success_at: float) -> bool:
    """Whether a reward is a success. It forgives rounding, by which ten rewards of 0.1 fall short of 1."""
    return reward >= success_at - 1e-6 * abs(success_at) - 1e-12


def last_line(error: BaseException) -> str:
    """Ray's errors quote a remote traceback, whose last line is the cause."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
