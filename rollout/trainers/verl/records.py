"""What the trainer sends to an agent loop with each row, and what the loop sends back."""

import base64
import pickle
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from pydantic import BaseModel

from ...gating.examples import Example
from ...gating.types import SessionSetup
from ...runtime.actors import RayActor
from ...runtime.shared_gate import ScorerClient
from ...types import Episode

ASSIGNMENT = "doomcut"
"""The column of a training batch that holds each row's `Assignment`. Validation batches do not have it."""
RECORD = "doomcut"
"""The key in a loop's `extra_fields` that holds its `Record`."""
ERROR = "doomcut_error"
"""The key in `extra_fields` and `reward_extra_info` that says why an environment's episode failed."""
LACKS_ROUTES = "doomcut_lacks_routes"
"""The key in `extra_fields` that is true if an environment's episode has no `routed_experts`."""


class Assignment(BaseModel, frozen=True):
    """All that a loop needs to gate the episodes of one row. It travels as a dict of plain values."""

    task: str
    visit: int
    setup: SessionSetup
    scorer: str
    """The name of the Ray actor that scores the step's episodes."""
    timeout: float
    """The seconds that an episode waits for a score, before it runs on."""
    observer: str | None
    """The name of the Ray actor that computes hidden states, if there is one."""


@lru_cache(maxsize=1)
def scorer_client(name: str, timeout: float) -> ScorerClient:
    """Return this process's one client, so that the queries of all its episodes travel together."""
    return ScorerClient(RayActor(name), timeout)


@dataclass(frozen=True)
class Record:
    """A finished episode, on its way back to the trainer."""

    episode: Example | Episode
    turn_starts: list[int]
    """The position in verl's `responses` of each reply's first token."""
    awaits_reward: bool
    """Whether the reward is the one that verl computes after the loop has ended."""
    gate_seconds: float
    """How long the episode waited for the gate."""

    def encode(self) -> str:
        # Reward functions are handed `extra_fields` too, and may write them as JSON, so this is text.
        return base64.b64encode(pickle.dumps(self)).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        return pickle.loads(base64.b64decode(text))
