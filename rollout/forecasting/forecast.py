"""Replays logs through the real online gate, and goes on with simulated steps where the logs are short."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...calibration.training_forecast import TrainingForecast
from ...calibration.types import Promise
from ..gating import Gate
from ..gating.background import inline
from ..gating.examples import Example
from ..gating.settings import Settings
from .figures import run_figures
from .rules import replay_gate, tally_outcomes
from .simulation import SimulatedJob
from .steps import Group, Step, dealt_steps, filled_steps, groups_in, logged_steps, revisit_share

USUAL_EPISODES = 3000
USUAL_STEPS = 10
"""Unless a length is asked for, logs are extended until the run has both this many episodes and steps."""
MOST_USUAL_TURNS = 60_000
"""That extension ends sooner if the run has so many turns, which take about 20 seconds to replay."""
MOST_SIMULATED = 20_000
"""The gate's warm-up is long over after so many episodes, and more of them would only take time."""
LEAST_RECENT = 512
"""The simulation imitates the later half of logs that have steps, but at least so many of their episodes."""


def forecast_training(
    examples: Sequence[Example],
    steps: Sequence[int] | None,
    settings: Settings,
    episodes: int | None = None,
    promise: Promise = "new_tasks",
) -> TrainingForecast:
    """Say what a new online gate with these settings would do to a training run like the logged one.

    The `examples` ran to their end, and have rewards. `steps` gives the step of each, if the logs know them.
    `episodes` is the length of the run to forecast. All the logs are replayed, even if it is shorter.
    `promise` says whether the run goes on with new tasks, or returns to the logged ones.
    """
    if not examples:
        raise ValueError("the logs hold no episodes")
    if any(example.outcome.reward is None for example in examples):
        raise ValueError("a forecast of training needs episodes that ran to their end, each with its reward")
    if episodes is not None and episodes < 1:
        raise ValueError(f"the run to forecast needs at least one episode, not {episodes}")
    rng = np.random.default_rng(settings.seed)
    # Few trainers pass hidden states, and a probe would learn the simulation's repeated ones by heart.
    examples = [example.with_layers(()) for example in examples]
    if steps is None:
        logged = dealt_steps(examples, rng)
        model = logged
    else:
        logged = logged_steps(examples, steps)
        model = _recent(logged)
    revisits = float(promise == "pool")
    if steps is not None and abs(revisit_share(logged) - revisits) < 0.5:
        revisits = revisit_share(logged)  # the logs agree with the promise, and are more exact

    step_episodes = round(np.median([sum(map(len, step)) for step in model]))
    wanted = _usual_length(examples, step_episodes) if episodes is None else episodes
    groups = []
    if wanted > len(examples):
        job = SimulatedJob(groups_in(model), rng)
        groups = _first(job.groups(revisit_share=revisits), min(MOST_SIMULATED, wanted - len(examples)))
    run = logged + filled_steps(groups, step_episodes)

    aborting = settings.model_copy(update={"mode": "abort"})
    replayed = replay_gate(Gate(spawn=inline, **aborting.model_dump()), run)
    gate = tally_outcomes(run, replayed.outcomes)
    baseline_only = tally_outcomes(run, replayed.without_aborts)
    longer = None
    if groups:
        longer = run_figures(
            run,
            gate=gate,
            baseline_only=baseline_only,
            recall=settings.recall,
            simulated=sum(map(len, groups)),
        )
    return TrainingForecast(
        recall=settings.recall,
        has_steps=steps is not None,
        logged=run_figures(
            logged,
            gate=gate.first(len(examples)),
            baseline_only=baseline_only.first(len(examples)),
            recall=settings.recall,
        ),
        longer=longer,
        revisit_share=revisits,
    )


def _usual_length(examples: Sequence[Example], step_episodes: int) -> int:
    turns = np.mean([len(example.tokens) for example in examples])
    # The gate learns only between steps, so a few large ones would show little but its warm-up.
    length = max(USUAL_EPISODES, USUAL_STEPS * step_episodes)
    length = min(length, int(MOST_USUAL_TURNS / turns))
    # A few simulated steps would add a second table, and tell nothing new.
    return length if length > 1.25 * len(examples) else len(examples)


def _recent(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the last steps, whose policy is nearest to the one that goes on."""
    sizes = [sum(map(len, step)) for step in steps]
    wanted = max(LEAST_RECENT, sum(sizes) / 2)
    return steps[-1 - int(np.searchsorted(np.cumsum(sizes[::-1]), wanted)) :]


def _first(groups: Iterable[Group], episodes: int) -> list[Group]:
    """Take whole groups until they hold so many episodes."""
    taken = []
    for group in groups:
        if episodes <= 0:
            break
        taken.append(group)
        episodes -= len(group)
    return taken
