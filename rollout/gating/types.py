"""Defines the gate's vocabulary, in the order in which a turn passes through it.

- A *group* is the rollouts of one task that are compared with each other. The gate may *pass over* a group
  before it starts, if its task teaches little.
- A *turn* is one reply of the model, with the messages that answer it.
- A *flag* is the gate's verdict that an episode looks doomed. It lowers the episode's *chance of going on*.
- A random draw then either *aborts* the flagged episode, or lets it run on as an *audit*. Audits show what
  the aborted episodes would have done.
- *Recall* is the share of the would-be successes that are not aborted. Where rewards give partial credit and
  nobody has said what a success is, an episode counts as the share of a success that its reward is.
- A *batch* is a set of episodes that are judged by one scorer and one threshold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ...probes.features import Text

Aim = Literal["training", "collection"]
"""What a gate is for: a cheaper gradient at a target recall, or the most successes for each token."""

Mode = Literal["off", "shadow", "abort"]

Baseline = Literal["turn", "group"]
"""What a reward is compared with: the gate's forecast before each turn, or the mean of the group's others."""

Stopping = Literal["gradual", "one_coin"]
"""Whether a flagged episode's chance of going on falls turn by turn, or only once."""

Counted = Literal["tokens", "usage", "characters"]
"""Where counts of tokens came from: the caller, each reply's `usage`, or the length of its text."""

Metrics = dict[str, float | None]
"""Figures by slash-separated name. A figure that cannot be given is None."""

Message = Mapping[str, Any]
Messages = Sequence[Message] | str
"""The whole episode so far: its messages, or its plain text."""

Signal = float | Sequence[float] | np.ndarray | Mapping[int, np.ndarray] | None
"""Something that the caller knows of a turn, such as its tokens, log-probabilities or hidden states."""

ANY_LAYER = 0
"""The key of a hidden state that came without its layer's number."""


@dataclass(frozen=True)
class SessionSetup:
    """What a session must know of its batch and its task. The default is an episode that is not gated."""

    batch: int = -1
    """The batch's number."""
    seed: int = 0
    repeat: tuple[int, ...] = ()
    """These numbers make the draw fresh, if the task, visit and sample may have been used before."""
    entropy: tuple[int, ...] = ()
    """These keep the draw apart from those of other gates, unless the user has asked for repeatable ones."""
    success_at: float = 1.0
    success_at_is_default: bool = False
    """Whether the user has never said which rewards are successes."""
    counts_partial_credit: bool = False
    """Whether the recall is then of the reward, as it is in an online gate for training."""
    scored: bool = False
    """Whether the batch has a scorer to ask."""
    note: str = "The gate is off."
    """Why the episode is not scored, if it is not."""
    may_abort: bool = False
    gradual: bool = False
    """Whether the chance of going on may fall again after the first flag."""
    start_forecast: tuple[float, float] | None = None
    """The mean and variance of the task's reward, if forecasts are to be the episode's baselines."""
    layer: int | None = None
    """The layer whose hidden state the scorer reads."""
    keep_layers: tuple[int, ...] = ()
    """The layers to record for later fits."""
    keeps_states: bool = True
    """Whether later fits want any hidden states."""
    characters: bool = False
    """Whether the scorer counts characters in place of tokens."""
    reads_text: bool = True
    """Whether the scorer, or a later fit, reads the episode's words."""
    reads_earlier_scores: bool = False
    default_group: int = 0
    """The group of an episode whose caller names none. A real group may lie across two of these."""
    skip_below: float = 0.0
    within_groups: float = 1.0
    group_weight: float = 1.0
    """These three pass into the fields of `Outcome` that have the same names."""


class Checkpoint(NamedTuple):
    """What is known of an episode after one of its turns."""

    turn: int
    tokens: int
    """The tokens generated so far."""
    characters: bool
    """Whether characters stand in for tokens."""
    plain: bool
    """Whether it was read from plain text, in which prompts, replies and answers run together."""
    signals: dict[str, float]
    """The behaviour features and the caller's own numbers. One that is unknown or not finite is left out."""
    activations: dict[int, np.ndarray]
    """The float32 `[width]` hidden states, by layer. One that is not finite is left out."""
    text: Text | None = None
    """None where no scorer will read it."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the hidden states as bytes, which Ray sends many times faster than small arrays."""
        states = {layer: state.tobytes() for layer, state in self.activations.items()}
        return _unpickle_checkpoint, (tuple(self._replace(activations={})), states)


def _unpickle_checkpoint(fields: tuple[Any, ...], states: dict[int, bytes]) -> Checkpoint:
    checkpoint = Checkpoint._make(fields)
    checkpoint.activations.update((layer, np.frombuffer(each, np.float32)) for layer, each in states.items())
    return checkpoint


class Query(NamedTuple):
    """A session's question to its batch. It says all that matters, so a batch remembers no episode."""

    batch: int
    checkpoint: Checkpoint
    task: str = ""
    history_before: int | None = None
    """The first group that the task's history must leave out."""
    earlier_scores: Sequence[float] = ()
    """The scores after turns 1, 2, ..., for a scorer that reads them. A turn without one has NaN."""
    memory: float = 0.0
    """The `memory` of the episode's last forecast."""
    flagged: bool = False
    chance: float = 1.0
    """The episode's chance of having come this far."""
    draw: float | None = None
    """The episode's random draw, as long as its chance may still fall."""
    audit_batch: int | None = None
    """The batch that counts the episode as one of its audits, if any does yet."""
    group_weight: float = 1.0


class Forecast(NamedTuple):
    """What the gate expects of an episode at a checkpoint."""

    score: float
    """The chance of failure."""
    reward: float
    variance: float
    """The mean and the variance of the final reward."""
    priority: float
    """What an abort would save, over what it risks. The threshold is compared with this."""
    memory: float = 0.0
    """What the scorer carries on to the episode's next turn."""


class Verdict(NamedTuple):
    """A batch's answer to a `Query`."""

    forecast: Forecast | None
    flagged: bool = False
    chance: float = 1.0
    """The chance of going on. The episode's own chance falls to this, and never rises."""
    audit_batch: int | None = None
    """The batch that counts the episode as an audit, if its draw has just let it go on."""
    cause: str = ""
    """Why the episode was flagged, or why there is no forecast."""


@dataclass(frozen=True)
class Decision:
    """The answer of `Session.check`."""

    stop: bool
    """Whether to abort the episode now."""
    flagged: bool
    """Whether the episode has been flagged, now or earlier. It is true for an audit too, which runs on."""
    score: float | None
    """The predicted chance of failure, or None if the gate has none to give."""
    reason: str
    """The decision and its cause, in plain words."""
    counted: Counted
    """How tokens were counted: `tokens` (from your signals), `usage` (from the reply) or `characters`."""
