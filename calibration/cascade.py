"""A calibrated rule for aborting episodes, with what it promises and what it was calibrated for."""

import logging
import math
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field

from .files import digest, read_versioned, write_json
from .methods.certified import Certificate, certificate
from .methods.expected import ThresholdRule
from .methods.paper import RoundRule
from .priority import Priority
from .replay import Replay, replay
from .splits import sample_size
from .table import ScoreTable
from .types import Cost, Method, Promise, check_settings

log = logging.getLogger(__name__)


class Cascade(BaseModel, frozen=True):
    """A calibrated scorer and threshold, with what it promises and what it was calibrated for."""

    format_version: int = 4
    """The version of its file. Older versions still load."""
    method: Method
    """The method that set its threshold."""
    promise: Promise
    """Which episodes its recall holds for."""
    recall: float
    """The target."""
    delta: float | None = None
    """For `certified`: the chance that the true recall is under the target."""
    cost: Cost = "generated"
    """The tokens that it was made to save."""
    rule: Annotated[ThresholdRule | RoundRule, Field(discriminator="type")] | None
    """The thresholds. None aborts nothing, and `note` says why."""
    note: str = ""
    """Why it aborts nothing, or less than it could with more successes."""
    successes_needed: int = 0
    """How many more successes the calibration lacked."""
    conditions: dict[str, Any] = {}
    """The model, environment and settings that it holds for; empty when it came from a bare score table."""
    source: dict[str, int] = {}
    """What it was made from: a labelled collection's `seed` and `visits`, or a table's checksum."""
    scorer: dict[str, Any] | None = None
    """The fitted `doomcut.probes.Scorer`, as a dict. None if it came from a table of scores."""
    rewards: tuple[float, float] | None = None
    """The mean reward of a failure and of a success. Format version 1 lacks this field and the next."""
    seen: tuple[str, ...] | None = None
    """Short digests of the tasks and the units that it was fitted or calibrated on."""
    original_digest: str | None = None
    """If keys were taken out of its `conditions` after it was made, this is the `digest` that it keeps."""

    @property
    def digest(self) -> str:
        """A hash by which a run names its cascade. It omits newer fields, so that old runs still match."""
        newer = {"rewards", "seen", "original_digest"}
        return self.original_digest or digest(self.model_dump(mode="json", exclude=newer))

    def has_seen(self, name: object) -> bool:
        return digest(str(name)) in self._seen

    @cached_property
    def _seen(self) -> frozenset[str]:
        return frozenset(self.seen or ())

    @property
    def priority(self) -> Priority | None:
        """The model that turns scores into priorities. It is None if the scorer gives its own priorities,
        and if `by_score` is true."""
        return self.rule.priority if isinstance(self.rule, ThresholdRule) else None

    @property
    def by_score(self) -> bool:
        """Whether the thresholds are on the raw score, which then serves as the priority."""
        return not isinstance(self.rule, ThresholdRule)

    @property
    def errors_by_status(self) -> bool:
        """Whether it was calibrated before the collector began to look for errors in an answer's text."""
        return self.format_version <= 3

    def flags(self, priorities: ArrayLike, turns: ArrayLike) -> np.ndarray:
        """Say, element by element, whether each priority flags its episode after that turn.

        Turns count from 1. Both arguments are scalars, or arrays that broadcast together. NaN never flags.
        """
        thresholds = math.inf if self.rule is None else self.rule.threshold_at(turns)
        return np.greater(priorities, thresholds)

    def priorities(self, scores: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Turn `[episodes, turns]` scores and tokens into the values that `flags` reads."""
        if self.by_score:
            return scores
        if self.priority is None:
            raise ValueError("this cascade reads an episode's text; apply it with doomcut.Gate.load")
        return self.priority(scores, tokens)

    def flags_in(self, table: ScoreTable) -> np.ndarray:
        """Give the `[episodes, turns]` flags of a table of finished episodes."""
        if not self.by_score and self.priority is None and table.priorities is not None:
            return self.flags(table.priorities, table.turn_numbers)
        return self.flags(self.priorities(table.scores, table.tokens), table.turn_numbers)

    def replay(self, table: ScoreTable) -> Replay:
        """Give the recall and saving on finished episodes, if each had been aborted at its first flag."""
        return replay(self.flags_in(table), table)

    def watch(self) -> "Watch":
        """Follow one episode in a loop of your own.

        After each turn, call the result's `should_abort(score, tokens)`, with that turn's tokens. A NaN score
        lets the episode run on.
        """
        return Watch(self)

    def certify(self, table: ScoreTable, delta: float = 0.05) -> Certificate:
        """Give a lower bound on the recall, for any method, from episodes that had no part in the cascade.

        `doomcut certify CASCADE SOURCE` does the same. Its source is a table of scores, or a run of `doomcut
        collect CONFIG seed=1 gate.mode=shadow --cascade CASCADE`.

        With G = 1, this is the paper's Clopper-Pearson bound, which needs 29 successes to show 0.90 and 299
        to show 0.99. Otherwise it inverts the test of `certified`. A NaN score lets its episode run on. Under
        `new_tasks`, tasks that the cascade was fitted or calibrated on are left out. A cascade of format
        version 1 does not record those, and warns you.
        """
        check_settings(self.recall, delta=delta)
        if self.source.get("table") == table.checksum():
            raise ValueError("these are the episodes that the cascade was made from; certify it on others")
        fresh = table
        if self.promise == "new_tasks":
            if self.seen is None:
                log.warning(
                    "This cascade does not record its tasks. The bound holds only if these are others."
                )
            names = zip(table.task, table.unit, strict=True)
            seen = [self.has_seen(task) or self.has_seen(unit) for task, unit in names]
            fresh = table.take(~np.array(seen))
        if not len(fresh):
            raise ValueError(
                "the cascade was fitted or calibrated on every one of these tasks; it needs new ones"
            )
        size = sample_size(fresh.unit, self.promise)
        found = certificate(self.flags_in(fresh), fresh, size, delta)
        return replace(found, left_out=len(table) - len(fresh))

    def save(self, path: str | PathLike[str]) -> None:
        """Write it as JSON, which `Cascade.load` and `doomcut.Gate.load` open."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_json(Path(path), self.model_dump(mode="json"))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        return read_versioned(Path(path), cls, "cascade")


class Watch:
    """One episode's scores so far. `Cascade.watch` makes it."""

    def __init__(self, cascade: Cascade) -> None:
        self._cascade = cascade
        self._scores: list[float] = []
        self._tokens: list[int] = []

    def should_abort(self, score: float, tokens: int) -> bool:
        """Call after each turn that did not end the episode, with the tokens that this turn generated.

        Pass NaN for a score that you lack: the episode then runs on.
        """
        if not tokens >= 0:
            raise ValueError(f"tokens is the count that this turn generated, so it cannot be {tokens}")
        self._scores.append(float(score) if np.isfinite(score) else np.nan)
        self._tokens.append(tokens)
        priorities = self._cascade.priorities(np.array([self._scores]), np.array([self._tokens]))
        return bool(self._cascade.flags(priorities[0, -1], turns=len(self._scores)))
