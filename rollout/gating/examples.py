"""Defines `Example`, the one form in which a gate learns from an episode, and makes examples of any logs."""

import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np

from ...probes.history import Past
from ..transcripts.types import LoggedEpisode
from .outcome import Outcome, checked_success
from .transcript import Transcript, as_number
from .types import Checkpoint, Message


@dataclass(frozen=True)
class Example:
    """All that a gate learns from one episode."""

    outcome: Outcome
    unit: str
    """What a split keeps together: the task, or a set of related tasks."""
    tokens: Sequence[int]
    """The tokens generated in each turn."""
    prefilled: Sequence[int]
    """The prompt tokens computed for each turn."""
    checkpoints: Sequence[Checkpoint]
    scores: Sequence[float | None] = ()
    """The gate's score after each turn, up to the last one that it was asked about."""
    group: int | None = None
    """Together with the task, this names the episodes that were run as one group."""
    history_before: int | None = None
    """The first group that the task's history must leave out, if that is not its own."""
    past: Past | None = None
    """In an online gate's window: the task's history when the episode ran."""
    highest_priority: float | None = None
    audit_batch: int | None = None
    """The batch that counts the episode as one of its audits."""
    draw: float | None = None
    """The episode's random draw, if it was flagged."""
    completed_turns: Sequence[int] | None = None
    """What a turn cap counts after each entry of `tokens`, where retries and pauses have entries too."""

    def with_reward(self, reward: float | None, success_at: float, success: bool | None = None) -> Self:
        """Add a reward that came after `finish`. An abort keeps none, and None or NaN makes it an error."""
        if reward is None or not math.isfinite(reward) or self.outcome.aborted:
            return replace(self, outcome=replace(self.outcome, reward=None, success=None))
        return replace(self, outcome=self.outcome.with_reward(reward, success_at, success))

    def with_layers(self, layers: Collection[int]) -> Self:
        """Keep only these layers' hidden states."""
        checkpoints = []
        for checkpoint in self.checkpoints:
            kept = {layer: state for layer, state in checkpoint.activations.items() if layer in layers}
            checkpoints.append(checkpoint._replace(activations=kept))
        return replace(self, checkpoints=checkpoints)


class Logged(Protocol):
    """An episode of a log. It may also have `success`, `unit` and `group`. A dict serves too."""

    @property
    def task(self) -> str: ...
    @property
    def reward(self) -> float | None: ...
    @property
    def messages(self) -> Sequence[Message]: ...


@runtime_checkable
class Recorded(Protocol):
    """A record that knows more than its messages, as the collector's `Episode` does."""

    def example(self, *, errors_by_status: bool = False) -> Example: ...


Log = Logged | Mapping[str, object] | Recorded


def examples_of(
    logs: Sequence[Log],
    success_at: float,
    characters: bool = False,
    need_rewards: bool = True,
    errors_by_status: bool = False,
    relabel: bool = False,
) -> list[Example]:
    """Read episodes that ran without a gate. If any has no counts of tokens, all count in characters.

    `success_at` decides only where a log does not say whether it succeeded. With `relabel`, it also overrules
    the verdicts in log files, and those of the collector's episodes unless their environment gave them.
    """
    if not logs:
        raise ValueError("the logs hold no episodes")
    if relabel:
        logs = [each.by_reward() if isinstance(each, LoggedEpisode) else each for each in logs]
    examples = []
    for number, log in enumerate(logs, 1):
        try:
            if isinstance(log, Recorded):
                example = log.example(errors_by_status=errors_by_status)
            else:
                example = _read(log, characters)
            if need_rewards:
                _check_reward(example.outcome)
            examples.append(example.with_reward(example.outcome.reward, success_at, example.outcome.success))
        except ValueError as error:
            source = getattr(log, "source", None) or f"episode {number} of the logs"
            raise ValueError(f"{source}: {error}") from None
    units = {example.outcome.counted == "characters" for example in examples}
    if len(units) > 1 and not characters:
        return examples_of(
            logs,
            success_at,
            characters=True,
            need_rewards=need_rewards,
            errors_by_status=errors_by_status,
            relabel=relabel,
        )
    if relabel and all(isinstance(log, Recorded) for log in logs) and _follow_a_threshold(examples):
        return [example.with_reward(example.outcome.reward, success_at) for example in examples]
    return examples


def _follow_a_threshold(examples: Sequence[Example]) -> bool:
    """Whether the rewards alone could have decided which examples are successes."""
    outcomes = [example.outcome for example in examples if example.outcome.reward is not None]
    best_failure = max((each.reward or 0 for each in outcomes if not each.success), default=-math.inf)
    return all((each.reward or 0) > best_failure for each in outcomes if each.success)


def _check_reward(outcome: Outcome) -> None:
    advice = "use logs that were made without aborts, and leave out errors"
    if outcome.aborted:
        raise ValueError(f"a gate aborted it, so it has no reward; {advice}")
    if outcome.reward is None or not math.isfinite(outcome.reward):
        raise ValueError(f"it has no reward; {advice}")


def _read(log: Logged | Mapping[str, object], characters: bool) -> Example:
    def field(name: str) -> Any:
        return log.get(name) if isinstance(log, Mapping) else getattr(log, name, None)

    transcript = Transcript(characters=characters)
    if isinstance(field("messages"), list | tuple | np.ndarray):
        transcript.read(list(field("messages")), signals={})
    if field("task") is None or not transcript.tokens:
        raise ValueError("it needs a `task`, and a list of `messages` with at least one from the assistant")
    outcome = Outcome(
        task=str(field("task")),
        turns=len(transcript.tokens),
        reward=None if field("reward") is None else as_number("the reward", field("reward")),
        success=checked_success(field("success")),
        aborted=field("aborted") is True,
        tokens=sum(transcript.tokens),
        counted=transcript.counted,
    )
    return Example(
        outcome=outcome,
        unit=outcome.task if field("unit") is None else str(field("unit")),
        tokens=transcript.tokens,
        prefilled=transcript.prefilled,
        checkpoints=transcript.checkpoints,
        group=None if field("group") is None else zlib.crc32(str(field("group")).encode(errors="replace")),
    )
