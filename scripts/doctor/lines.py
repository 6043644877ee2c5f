"""What a check says."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["pass", "warn", "skip", "FAIL"]


@dataclass(frozen=True)
class Line:
    status: Status
    text: str
    remedy: str = ""
    """A failure without one gets that of its check."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the JSON file."""


@dataclass(frozen=True)
class Result:
    check: str
    lines: list[Line]
    """One, or one for each node."""
    seconds: float = 0.0
    log: str = ""
    """After a failure: what doctor's processes printed during the check."""

    @property
    def failed(self) -> bool:
        return any(line.status == "FAIL" for line in self.lines)


class Skip(Exception):
    """The check cannot be made, for this reason."""


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
