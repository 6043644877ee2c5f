"""A simulation: thousands of episodes at once through the real actors, with an engine that only waits.

TextCraft, the tokenizer, the episode loop, the gate, the scorer and the collector are real. The replies, the
activations and the probe's weights are made up, so this measures the plumbing and says nothing of a model.
"""

import asyncio
import time
from typing import Annotated

import numpy as np
import typer
from rich import box
from rich.table import Table
from scipy.special import log_expit

from doomcut.calibration import Cascade
from doomcut.calibration.methods.expected import ThresholdRule
from doomcut.calibration.priority import FEATURES, Priority
from doomcut.probes import Scorer
from doomcut.probes.features import BEHAVIOUR_FEATURES
from doomcut.probes.scorer import TurnModels
from doomcut.rollout import Collector, Config, load_config
from doomcut.rollout.agent.loading import load_chat
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.engines import Generation, Request
from doomcut.rollout.runtime.cluster import connected
from doomcut.rollout.runtime.process import collect_garbage_seldom
from doomcut.scripts.console import results

WIDTH = 3584
"""That of Qwen2.5-7B."""
REPLY = "Thought: I should see what I hold before I craft anything else from the list.\nAction: inventory"
WAVES = 5
"""The clock runs from two finished episodes a slot to this many, to time a full and steady fleet."""
SETTINGS = {
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},  # for its tokenizer
    "env": {"type": "textcraft"},
    "engine": {"type": "custom", "factory": f"{__package__}.scale:SimulatedEngine", "device": "cpu"},
    "workers": {"count": 2, "slots": 2048},
}


class SimulatedEngine:
    """Takes `engine.options.seconds` for a turn, give or take a half."""

    def __init__(self, config: Config, model_path: str) -> None:
        self._seconds = config.engine.options["seconds"]
        self._reply = load_chat(config, model_path).write(REPLY)
        self._activations = np.random.default_rng(0).standard_normal((1024, 1, WIDTH), dtype=np.float32)

    async def generate(self, request: Request) -> Generation:
        draw, row = divmod(request.seed, len(self._activations))
        await asyncio.sleep(self._seconds * (0.5 + draw % 1000 / 1000))
        logprobs = [-(row + index) / 1000 for index in range(len(self._reply))]
        return Generation(list(self._reply), logprobs, False, 0, self._activations[row])

    def release(self, episode_id: str) -> None:
        """It keeps nothing for an episode."""


def simulated_cascade() -> Cascade:
    """The costliest kind, with both a probe and behaviour. It flags about one round in twenty."""
    rng, others = np.random.default_rng(1), [0.0] * (len(FEATURES) - 1)
    probe = TurnModels(weights=rng.normal(0, WIDTH**-0.5, (7, WIDTH + 1)).tolist())
    head = TurnModels(weights=[[0.0] * len(BEHAVIOUR_FEATURES) + [1.0, 0.0]] * 7)
    priority = Priority(features=FEATURES, success_logit=(-1, *others, 0), log_remaining=(0, *others, 0))
    return Cascade(
        method="expected",
        promise="pool",
        recall=0.9,
        rule=ThresholdRule(priority=priority, threshold=-log_expit(-0.84)),
        scorer=Scorer(layer=1, probe=probe, features=tuple(BEHAVIOUR_FEATURES), head=head).model_dump(
            mode="json"
        ),
    )


def measure(config: Config) -> list[str]:
    slots = config.workers.count * config.workers.slots
    latencies: list[float] = []
    marks: list[float] = []
    with Collector(config, simulated_cascade()) as collector:
        collect_garbage_seldom()  # as the `doomcut` command does
        for count, episode in enumerate(collector.play(draw_episodes(config, range(2 * WAVES * slots)))):
            if episode.error:
                raise RuntimeError(episode.error)
            if marks:
                latencies += episode.gate_seconds
            if count in (slots * 2, slots * WAVES):
                marks.append(time.perf_counter())
            if len(marks) == 2:
                metrics = collector.metrics()
                return [
                    f"{config.engine.options['seconds']:g} s",
                    f"{metrics['slots/active']:,}",
                    f"{len(latencies) / (marks[1] - marks[0]):,.0f}",
                    *(f"{1000 * value:.0f} ms" for value in np.percentile(latencies, [50, 90, 99])),
                    f"{metrics['gate/unanswered']:,}",
                ]
    raise RuntimeError("the episodes ran out")


def main(
    overrides: Annotated[list[str] | None, typer.Argument(help="Settings as key=value.")] = None,
    seconds: Annotated[
        list[float] | None, typer.Option(help="A simulated turn's time; may be repeated.")
    ] = None,
) -> None:
    config = load_config(SETTINGS, overrides or ())
    table = Table("Turn", "Episodes", "Decisions/s", "p50", "p90", "p99", "Unanswered", box=box.SIMPLE_HEAD)
    with connected(config.ray.address):
        for each in seconds or (1.0, 0.6, 0.1):
            table.add_row(*measure(load_config(config, [f"engine.options.seconds={each}"])))
    results.print("SIMULATED engine; real actors. Latency is from a turn's end to its verdict.", style="bold")
    results.print(table)
