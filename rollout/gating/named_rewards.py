"""Decides which episodes succeeded, for trainers whose reward has named parts, as in correctness plus format.

A sum does not say whether the task was solved: 1 may be a right answer in a bad format, or the reverse. The
recall would then protect the wrong episodes, so a sum is used only if the user has said what it must reach.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from .gate import Gate
from .outcome import is_all_or_nothing, is_success
from .session import warn_once

Names = str | Sequence[str] | None
"""The user's setting `success`: one name, or several if different tasks are scored by different parts."""


@dataclass
class SuccessRule:
    names: tuple[str, ...]
    """The parts that the user has named."""
    success_at: float
    total_decides: bool
    """Whether the total may stand in without a name: the user has set `success_at`, or the gate is off."""
    spelling: str
    """How a setting is written in this trainer, with `{}` for its name."""
    counts_partial_credit: bool = False
    """Whether the gate takes a single reward between 0 and 1 for part of a success."""
    _checked: bool = field(default=False, init=False)

    @classmethod
    def of(
        cls, names: Names, gate: Gate, *, spelling: str = "{}", threshold_given: bool | None = None
    ) -> Self:
        """Pass `threshold_given` if the gate was made from a config, and so cannot know what the user set."""
        if names is None:
            names = []
        elif isinstance(names, str):
            names = [names]
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"success must be a reward's name, or a list of names, not {names!r:.60}")
        if threshold_given is None:
            threshold_given = "success_at" in gate.snapshot().given
        return cls(
            names=tuple(names),
            success_at=gate.settings.success_at,
            total_decides=threshold_given or gate.settings.mode == "off",
            spelling=spelling,
            counts_partial_credit=gate.counts_partial_credit,
        )

    def check_names(self, known: Collection[str]) -> None:
        """Raise `ValueError` until a name has been among the `known` parts, which may vary by task."""
        if self.names and not self._checked and not any(name in known for name in self.names):
            raise ValueError(f"success names {_listed(self.names)}, but the rewards are {_listed(known)}")
        self._checked = True

    def judge(self, total: float, parts: Mapping[str, float], summed: Sequence[str]) -> bool | None:
        """Return whether a finished episode succeeded, or raise `ValueError` if that is ambiguous.

        `parts` holds the unweighted values, with NaN where none was given. `summed` names those in `total`.
        None leaves a reward with partial credit to the gate.
        """
        names = self.names
        if not names and not self.total_decides and "success" in parts:
            names = ("success",)
        if names:
            return self._by_parts(names, parts)
        if not self.total_decides:
            self._check_total(total, summed)
            if self.counts_partial_credit and not is_all_or_nothing(total):
                return None
        return is_success(total, self.success_at)

    def _by_parts(self, names: Sequence[str], parts: Mapping[str, float]) -> bool:
        values = [parts[name] for name in names if not math.isnan(parts.get(name, math.nan))]
        if not values:
            # A checker gives None for an answer that it cannot judge, which must not end a job.
            warn_once(
                f"Some episodes got no number from {_listed(names)}, and count as failures. If another "
                f"reward scores their tasks, list both in {self.spelling.format('success')}"
            )
            return False
        return all(is_success(value, self.success_at) for value in values)

    def _check_total(self, total: float, summed: Sequence[str]) -> None:
        advice = (
            f"Set {self.spelling.format('success')} to the name of the reward that says so, or "
            f"{self.spelling.format('success_at')} to the least total of a success"
        )
        if len(summed) > 1:
            raise ValueError(
                f"the reward has the parts {_listed(summed)}, so the gate cannot tell whether an episode "
                f"succeeded. {advice}"
            )
        if not self.counts_partial_credit and not is_all_or_nothing(total):
            warn_once(
                "Some rewards are neither 0 nor 1, so the gate cannot tell whether an episode succeeded. It "
                f"protects those with a reward of at least 1. {advice}"
            )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "unnamed"
