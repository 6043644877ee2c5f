"""Checks what an environment's `reset` and `step` return, and turns it into an `Answer`."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MAX_OBSERVATION_LENGTH = 1_000_000
"""In characters. A longer one would hold up the worker's other episodes while it is tokenised."""


@dataclass(frozen=True)
class Answer:
    observation: str
    actions: tuple[str, ...] | None
    """The valid actions. With None, the last list that was given still holds."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    rejected: bool = False
    info: dict[str, Any] = field(default_factory=dict, compare=False)
    success: bool | None = None


def read_reset(result: Any) -> Answer:
    observation, info = _parts(result, "reset", ("observation", "info"))
    return Answer(_text(observation), _actions(info), info=info)


def read_step(result: Any) -> Answer:
    names = "observation", "reward", "terminated", "truncated", "info"
    observation, reward, terminated, truncated, info = _parts(result, "step", names)
    if not hasattr(reward, "__float__") or not math.isfinite(float(reward)):
        raise ValueError(f"a reward must be a finite number, not {reward!r:.60}")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if not isinstance(flag, int | np.bool_):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    success = info.get("success", info.get("is_success"))
    is_verdict = isinstance(success, int | float | np.bool_ | np.number) and success in (0, 1)
    return Answer(
        observation=_text(observation),
        actions=_actions(info),
        reward=float(reward),
        terminated=bool(terminated),
        truncated=bool(truncated),
        rejected=bool(info.get("rejected")),
        info=info,
        success=bool(success) if is_verdict else None,
    )


def storable(text: str) -> str:
    """Replace lone surrogates, as from `os.fsdecode` or JSON, by `?`. They cannot be tokenised or stored."""
    return str.encode(text, errors="replace").decode()


def _parts(result: Any, method: str, names: tuple[str, ...]) -> Any:
    sequence = isinstance(result, tuple | list)
    if not sequence or len(result) != len(names):
        found = f"{len(result)} values" if sequence else type(result).__name__
        raise TypeError(f"{method} must return ({', '.join(names)}), not {found}")
    if not isinstance(result[-1], dict):
        raise TypeError(f"the info of {method} must be a dict, not {type(result[-1]).__name__}")
    return result


def _text(observation: object) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"an observation must be text, not {type(observation).__name__}")
    if len(observation) > MAX_OBSERVATION_LENGTH:
        raise ValueError(
            f"an observation has {len(observation):,} characters, and may have {MAX_OBSERVATION_LENGTH:,}"
        )
    return storable(observation)


def _actions(info: dict[str, Any]) -> tuple[str, ...] | None:
    """Anything but a list of texts is the environment's own use of so common a key."""
    actions = info.get("actions")
    if isinstance(actions, list | tuple | set | frozenset) and all(isinstance(one, str) for one in actions):
        return tuple(map(storable, actions))
    return None
