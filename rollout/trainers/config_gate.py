"""The online gate of a job that has a doomcut config, as `TrainingCollector` and verl's trainer drive it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike

from ...envs import GymSuite, ToolSuite
from ..config import Config
from ..gating import Gate
from ..gating.accounts import ratio
from ..gating.background import refit_in_background
from ..gating.batches import GateBatch
from ..gating.outcome import pool_rewards
from ..gating.settings import Settings
from ..gating.types import Metrics, SessionSetup
from ..metrics.meter import Meter
from ..types import VALIDATION, Episode

_TOTALS = {
    "total/episodes": "episodes/total",
    "total/succeeded": "episodes/succeeded",
    "total/aborted": "episodes/aborted",
    "total/groups_passed_over": "groups/passed_over",
    "total/fits": "gate/fits",
    "total/tokens_generated": "tokens/generated",
    "total/recall_estimated": "recall/estimated",
    "total/recall_bound": "recall/bound",
    "total/saved_fraction_estimated": "saved/fraction_estimated",
    "total/saved_tokens_estimated": "saved/tokens_estimated",
    "total/saved_tokens_estimated_low": "saved/tokens_estimated_low",
    "total/saved_tokens_estimated_high": "saved/tokens_estimated_high",
}
"""A step's keys for the whole run, each with its name among the gate's own metrics."""

_ZERO_BEFORE_AN_AUDIT = (
    "total/saved_fraction_estimated",
    "total/saved_tokens_estimated",
    "total/saved_tokens_estimated_low",
)
"""Training loops print these at every step, so they claim no saving while no audit has shown one."""

_NOT_FOR_A_STEP = ("slots/", "saved/", "audits/", "recall/")
"""One batch has too few audits for these estimates, and its meter does not see the slots."""

_OF_ADVANTAGES = (
    "payoff/net_",
    "payoff/abort_",
    "payoff/choice_",
    "payoff/baseline_",
    "payoff/variance",
    "payoff/learner",
    "verdict/baseline_",
)


def gate_from_config(config: Config) -> Gate:
    """Make a job's online gate.

    On Ray, a seed does not repeat a run in any case, so no step waits for a refit to end.
    """
    settings = {
        **config.calibration.model_dump(include={"recall", "delta", "cost"}),
        **config.training.model_dump(include=set(Settings.model_fields)),
        "audit_probability": config.gate.audit_probability,
        "scorer": config.probes.scorer,
        "mode": config.gate.mode or "abort",
        "seed": config.seed,
    }
    # Our own environments define their successes. A user's may have only a reward with partial credit.
    if not isinstance(config.env, GymSuite | ToolSuite) or "success_reward" in config.env.model_fields_set:
        settings["success_at"] = config.env.success_reward
    return Gate(spawn=refit_in_background if config.runtime == "ray" else None, **settings)


def restore_gate(
    gate: Gate, folder: str | PathLike[str], layers: tuple[int, ...] = (), *, is_new_job: bool = False
) -> None:
    """Load a checkpoint into the gate, unless its scorer reads a layer that is not among `layers`.

    A new job does not take over the timings of the one that saved it.
    """
    saved = Gate.load(folder)
    if saved.cascade is not None:
        raise ValueError(f"cannot resume from {folder}: it holds a cascade, and not an online gate")
    if gate.settings.mode != "off" and saved.layer is not None and saved.layer not in layers:
        raise ValueError(
            f"cannot resume from {folder}: its probe reads layer {saved.layer}, which is not recorded"
        )
    gate.restore(saved.snapshot() if is_new_job else folder)


def setup_for(batch: GateBatch, task: str, visit: int, layers: tuple[int, ...] = ()) -> SessionSetup:
    """Return a group's setup. Its episodes record all of `layers`, unless the gate has chosen one or none."""
    setup = batch.setup(task, visit)
    if (layers and setup.keep_layers) or not setup.keeps_states:
        return setup
    return replace(setup, keep_layers=layers)


def close_step(
    gate: Gate,
    batch: GateBatch,
    episodes: Sequence[Episode],
    config: Config,
    *,
    seconds: float = 0,
    devices: float = 0,
    gate_seconds: float = 0,
    lost: int = 0,
) -> Metrics:
    """Close a batch with its episodes, and return its metrics, with the whole run's under `total/`.

    The batch took `seconds` on `devices` GPUs. `gate_seconds` is what the caller spent on opening it.
    `lost` counts its episodes that never came back.
    """
    if any(episode.spec.phase == VALIDATION for episode in episodes):
        raise ValueError("validation episodes must not enter the gate's fit or its budget")
    started = time.perf_counter()
    meter = Meter(config, devices)
    meter.seconds = seconds
    examples = []
    for episode in episodes:
        meter.add(episode)
        fitted_on = gate.settings.mode != "off" and episode.reward is not None
        examples.append(episode.example(checkpoints=fitted_on))
    # One batch has few audits, so its saving is what it adds to the estimate for the whole run.
    saved_before = _tokens_saved(gate)
    gate.close_batch(batch, examples, lost=lost)
    tokens_saved = _tokens_saved(gate) - saved_before
    saving = meter.net_saving(tokens_saved)
    gate.record_saving(gpu_seconds=saving.gpu_seconds, money=saving.money or 0)
    totals = gate.metrics()
    metrics = {key: value for key, value in meter.snapshot().items() if not key.startswith(_NOT_FOR_A_STEP)}
    if metrics["reward/mean_estimated"] is None:
        # The batch has aborts and no audit. A training curve still needs a point, so forecasts stand in.
        outcomes = [each.outcome for each in episodes if not each.outcome.errored]
        metrics["reward/mean_estimated"] = ratio(sum(pool_rewards(outcomes)), len(outcomes))
        metrics["success/rate_estimated"] = ratio(
            sum(each.group_weight for each in outcomes if each.success),
            sum(each.group_weight for each in outcomes),
        )
    metrics |= batch.metrics()
    metrics |= {key: value for key, value in totals.items() if key.startswith("payoff/")}
    metrics |= {key: totals[name] for key, name in _TOTALS.items()}
    for key in _ZERO_BEFORE_AN_AUDIT:
        metrics[key] = metrics[key] or 0.0
    metrics["total/saved_gpu_seconds_estimated"] = gate.accounts.saved_gpu_seconds
    metrics["total/saved_money_estimated"] = None if saving.money is None else gate.accounts.saved_money

    metrics["payoff/tokens_saved_estimated"] = tokens_saved
    metrics["payoff/gate_seconds"] = gate_seconds + time.perf_counter() - started
    return metrics


def _tokens_saved(gate: Gate) -> float:
    estimate = gate.accounts.tokens_saved()
    return estimate.value if estimate else 0.0


def without_gain(metrics: Metrics) -> Metrics:
    """Leave out the figures that hold only for a job that trains on `doomcut.advantages`."""
    return {key: value for key, value in metrics.items() if not key.startswith(_OF_ADVANTAGES)}
