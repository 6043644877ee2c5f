"""The arms of the comparison, with the values that were tried for each on each job."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .job import GROUP
from .learner import Advantages
from .run import Run

PLAIN = "plain GRPO"
CAP = "token cap"
DYNAMIC = "cap and dynamic sampling"
OURS = "doomcut"


class Knobs(NamedTuple):
    """What is tuned. doomcut's gate has none: it keeps its defaults."""

    rate: float
    episodes: int = 64
    token_cap: int | None = None


TRIED: dict[str, dict[str, list[Knobs]]] = {
    "textcraft": {
        PLAIN: [Knobs(2e-4), Knobs(5e-4)],
        CAP: [Knobs(2e-4, token_cap=60), Knobs(2e-4, token_cap=40)],
        DYNAMIC: [Knobs(2e-4, episodes=32, token_cap=60), Knobs(2e-4, token_cap=60)],
        OURS: [Knobs(2e-4), Knobs(5e-4)],
    },
    "deep": {
        PLAIN: [Knobs(2e-4), Knobs(5e-4)],
        CAP: [Knobs(2e-4, token_cap=60), Knobs(2e-4, token_cap=90)],
        DYNAMIC: [Knobs(2e-4, token_cap=60), Knobs(2e-4, episodes=32, token_cap=60)],
        OURS: [Knobs(2e-4), Knobs(5e-4)],
    },
    "webshop": {
        PLAIN: [Knobs(2e-4), Knobs(5e-4)],
        CAP: [Knobs(2e-4, token_cap=55), Knobs(2e-4, token_cap=35)],
        DYNAMIC: [Knobs(2e-4, episodes=32, token_cap=55), Knobs(2e-4, token_cap=55)],
        OURS: [Knobs(2e-4), Knobs(5e-4)],
    },
}
"""Every arm of a job has as many trials as the others. The first of each did best, and is the default.

The capped arms start from plain GRPO's best rate, and dynamic sampling from the best cap too. In each job,
the first cap spares at least 98% of the starting policy's successes.
"""


@dataclass(frozen=True)
class Arm:
    tuned_as: str
    """The arm whose trials give its knobs."""
    settings: tuple[str, ...] = ()
    advantages: Advantages = "doomcut"
    dynamic: bool = False
    is_ppo: bool = False

    def run(self, base: Run, knobs: Knobs, *, rate_factor: float = 1, batch_factor: float = 1) -> Run:
        changes: dict[str, Any] = {
            "settings": (*base.settings, *self.settings),
            "advantages": self.advantages,
            "dynamic": self.dynamic,
            "ppo": base.ppo if self.is_ppo else None,
            # PPO takes two steps on each batch.
            "rate": knobs.rate * rate_factor / (2 if self.is_ppo else 1),
            "episodes": GROUP * max(1, round(knobs.episodes * batch_factor / GROUP)),
            "token_cap": knobs.token_cap,
        }
        return base.model_copy(update=changes)


_OFF = ("gate.mode=off",)
CONTROLS = {
    PLAIN: Arm(PLAIN, _OFF, advantages="grpo"),
    CAP: Arm(CAP, _OFF, advantages="grpo"),
    DYNAMIC: Arm(DYNAMIC, _OFF, advantages="grpo", dynamic=True),
    OURS: Arm(OURS),
}
ABLATIONS = {
    "the group's baseline": Arm(OURS, ("training.baseline=group",)),
    "one random draw": Arm(OURS, ("training.stopping=one_coin",)),
    "no choice of tasks": Arm(OURS, ("training.choose_tasks=false",)),
    "no skipping learner": Arm(OURS, ("training.skip_below=0",)),
}
PPO = {
    "plain PPO": Arm(PLAIN, _OFF, is_ppo=True),
    "PPO with doomcut": Arm(PLAIN, is_ppo=True),
}
WATCHED = {"plain GRPO, watched": Arm(PLAIN, ("gate.mode=shadow",), advantages="grpo")}
"""It runs plain GRPO's episodes and updates, so all its further time is the gate's."""
ARMS = CONTROLS | ABLATIONS | PPO | WATCHED
