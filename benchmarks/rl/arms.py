"""The arms of the comparison, and the search that tunes each on seeds of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .job import GROUP
from .run import Run

TUNING_SEED = 100
PLAIN, OURS, OUR_PPO = "plain GRPO", "doomcut", "PPO with doomcut"


@dataclass(frozen=True)
class Arm:
    changes: dict[str, Any]
    """To a `Run`. The rate, the batch and the cap are where the search starts."""
    settings: tuple[str, ...] = ()
    like: str | None = None
    """The arm whose tuned values it starts from."""
    knobs: tuple[str, ...] = ("rate", "episodes")
    rate_factor: float = 1
    batch_factor: float = 1
    """Both are on the values of that arm."""

    def run(self, base: Run) -> Run:
        return base.model_copy(update=self.changes | {"settings": (*base.settings, *self.settings)})


_OFF = ("gate.mode=off",)
_GRPO_KNOBS = ("rate", "episodes", "advantages")
CONTROLS = {
    # To average over the batch's tokens instead lets the long failures drown the rest, and learns far less.
    PLAIN: Arm({"advantages": "grpo_by_sequence", "rate": 2e-4, "episodes": 64}, _OFF, knobs=_GRPO_KNOBS),
    "half the batch": Arm({}, like=PLAIN, knobs=("rate",), rate_factor=0.5, batch_factor=0.5),
    "dynamic sampling": Arm(
        {"advantages": "grpo_by_sequence", "rate": 2e-4, "episodes": 64, "dynamic": True},
        _OFF,
        knobs=_GRPO_KNOBS,
    ),
    "token cap": Arm(
        {"advantages": "grpo_by_sequence", "rate": 2e-4, "episodes": 64, "token_cap": 60},
        _OFF,
        knobs=("token_cap", *_GRPO_KNOBS),
    ),
    "shadow mode": Arm({"rate": 2e-4, "episodes": 128}, ("gate.mode=shadow",)),
    OURS: Arm({"rate": 2e-4, "episodes": 64}),
}
ABLATIONS = {
    name: Arm({}, (f"training.{setting}",), OURS, ())
    for name, setting in {
        "the group's baseline": "baseline=group",
        "one random draw": "stopping=one_coin",
        "no choice of tasks": "choose_tasks=false",
        "no skipping learner": "skip_below=0",
    }.items()
}
PPO = {
    "plain PPO": Arm({"rate": 1e-4, "episodes": 64}, _OFF),
    OUR_PPO: Arm({"rate": 1e-4, "episodes": 64}),
}
ARMS = CONTROLS | ABLATIONS | PPO


def climb(start: Run, knobs: tuple[str, ...], reward: Callable[[Run], float], trials: int) -> Run:
    """Move to the first neighbour that does better, until none does or `trials` others have been tried."""
    best, seen = start, {start}
    while len(seen) <= trials and (other := next((n for n in _near(best, knobs) if n not in seen), None)):
        seen.add(other)
        best = max(best, other, key=reward)
    return best


def _near(run: Run, knobs: tuple[str, ...]) -> Iterator[Run]:
    cap = run.token_cap or 0
    steps = {
        "rate": (run.rate * 2, run.rate / 2),
        "episodes": (run.episodes * 2, max(GROUP, run.episodes // 2)),
        "token_cap": (round(cap * 1.5), round(cap / 1.5)),
        "advantages": ("grpo", "grpo_by_sequence"),
    }
    return (run.model_copy(update={knob: steps[knob][side]}) for side in (0, 1) for knob in knobs)
