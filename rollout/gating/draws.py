"""Gives each episode a random draw of its own, which a seed repeats.

The recall bound needs independent draws, and so does a group's baseline. A draw follows from the seed and the
episode's name, which is its task, visit and sample, so that two runs can be compared episode by episode. A
caller may use a name again, as in every epoch, and the draw then also takes a *repeat*: numbers that no other
episode has. If the caller has given neither a seed nor a whole name, it takes entropy too.
"""

import hashlib
import json
import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

REMEMBERED_GROUPS = 4096
"""The samples that have been used are remembered for this many recent groups."""


def stable_hash(*parts: str | int) -> int:
    """Return a seed that is the same in every process."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:16])


def fresh_entropy() -> tuple[int, ...]:
    return (secrets.randbits(64),)


class Draws(NamedTuple):
    audit: float
    """The episode goes on while its chance is above this."""
    skip: float
    """This one is for the learner, which may skip the episode's last turns."""


def draws_of(seed: int, task: str, visit: int, sample: int, repeat: tuple[int, ...] = ()) -> Draws:
    generator = np.random.default_rng(stable_hash("audit", seed, task, visit, sample, *repeat))
    return Draws(*generator.random(2).tolist())


def audit_draw(seed: int, task: str, visit: int, sample: int) -> float:
    """Return the draw of the first episode that has this name."""
    return draws_of(seed, task, visit, sample).audit


def group_draw(seed: int, task: str, visit: int) -> float:
    """Return the draw that decides whether a group runs."""
    return float(np.random.default_rng(stable_hash("group", seed, task, visit)).random())


@dataclass
class _Group:
    samples: set[int] = field(default_factory=set)
    may_be_old: bool = False
    """Whether the group may have had samples that are no longer remembered."""


class UsedNames:
    """Numbers the samples of each group, and tells whether an episode's name may have been used before."""

    def __init__(self, forgotten_visit: int | None = None) -> None:
        """Any name with a visit up to `forgotten_visit` may have been used."""
        self._groups: dict[tuple[str, int], _Group] = {}
        self._forgotten_visit = forgotten_visit

    def use(self, task: str, visit: int, sample: int | None) -> tuple[int, bool]:
        """Return the sample, which by default is the group's next, and whether the name is surely new."""
        may_be_old = self._forgotten_visit is not None and visit <= self._forgotten_visit
        # Taking the group out and putting it back keeps the dict in the order of last use.
        group = self._groups.pop((task, visit), None) or _Group(may_be_old=may_be_old)
        self._groups[task, visit] = group
        if len(self._groups) > REMEMBERED_GROUPS:
            self._forget_oldest()
        if sample is None:
            sample = len(group.samples)
        is_new = not group.may_be_old and sample not in group.samples
        group.samples.add(sample)
        return sample, is_new

    def _forget_oldest(self) -> None:
        task, visit = next(iter(self._groups))
        del self._groups[task, visit]
        self._forgotten_visit = later_visit(self._forgotten_visit, visit)


def later_visit(known: int | None, visit: int) -> int:
    return visit if known is None else max(known, visit)
