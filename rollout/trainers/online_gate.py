"""An online `Gate` as our trainers use it: set up from a config, and fed whole batches of `Episode`s."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from ...calibration.methods.online import Grant
from ..config import Config
from ..gating import Gate
from ..gating.controller import OnlineController
from ..gating.dataset import example_of
from ..gating.gate import Spawn, describe_rule, inline
from ..gating.refitting import Refit
from ..gating.rule import Rule
from ..gating.settings import Settings
from ..metrics import Meter
from ..runtime.actors import Actor
from ..runtime.shared_gate import SharedGate
from ..types import VALIDATION, Episode, Metrics, Terms, ratio

_TOTALS = {
    "episodes": "episodes/total",
    "succeeded": "episodes/succeeded",
    "aborted": "episodes/aborted",
    "fits": "gate/fits",
    "tokens_generated": "tokens/generated",
    "recall_estimated": "recall/estimated",
    "recall_bound": "recall/bound",
    "saved_fraction_estimated": "saved/fraction_estimated",
    **{f"saved_tokens_estimated{end}": f"saved/tokens_estimated{end}" for end in ("", "_low", "_high")},
}
"""The gate's own metrics, by their names under `total/`."""
_OF_ADVANTAGES = ("payoff/net_gain", "payoff/variance", "payoff/learner")


def without_gain(metrics: Metrics) -> Metrics:
    """For a job that does not train on `doomcut.advantages`: less the figures that assume that it does."""
    return {key: value for key, value in metrics.items() if not key.startswith(_OF_ADVANTAGES)}


@dataclass(frozen=True)
class Ticket:
    """A batch that is out. Without a `rule`, its episodes are not scored."""

    grant: Grant | None
    rule: Rule | None
    batch: Rule
    terms: Terms

    @property
    def unlimited(self) -> bool:
        """Whether the budget would let every episode be aborted, and so cannot run out midway."""
        return bool(self.grant and self.batch.aborts >= self.grant.episodes)

    def terms_for(self, task: str, visit: int) -> Terms:
        return replace(self.batch.terms_for(task, visit), keep=self.terms.keep)


def on_ray(function: Callable[..., Refit], *arguments: object) -> Future[Refit]:
    """In a process of its own, which shares neither the trainer's interpreter lock nor its thread pools."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return inline(function, *arguments)
    return ray.remote(function).options(num_cpus=0).remote(*arguments).future()


class OnlineGate:
    """`open` a ticket for each batch, and `close` the tickets in the same order."""

    def __init__(self, config: Config, layers: tuple[int, ...] = (), spawn: Spawn = on_ray) -> None:
        """`layers` are those that episodes can record. `spawn` starts a fit, as `Executor.submit` does."""
        if (scorer := config.probes.scorer) in ("auditor", "stack"):
            raise ValueError(f"probes.scorer={scorer} cannot be refitted in training; choose another scorer")
        self.config, self.layers, self.mode = config, layers, config.gate.mode or "abort"
        self.core = Gate(spawn=spawn, **self._settings())
        self._metrics: Metrics = {}
        self._seconds = 0.0
        """Spent in this process on the gate, since the last batch was closed."""

    @property
    def state(self) -> OnlineController:
        assert isinstance(self.core.controller, OnlineController)
        return self.core.controller

    def open(self, episodes: int) -> Ticket:
        started = time.perf_counter()
        rule = self.core.open_batch(episodes, 1 + self.config.training.max_staleness)
        self._seconds += time.perf_counter() - started
        terms = replace(rule.terms, keep=(rule.terms.keep or self.layers) if self.layers else ())
        return Ticket(rule.grant, rule if rule.predictor else None, rule, terms)

    def publish(
        self,
        ticket: Ticket,
        replicas: Sequence[Actor],
        still_out: Sequence[Ticket] = (),
        tasks: Iterable[str] | None = None,
    ) -> None:
        """The replicas share the aborts. One that does not answer costs the batch its aborts, and no more.

        Given the batch's `tasks`, only their history is sent.
        """
        rule, used = ticket.batch, [each.batch.number for each in still_out]
        tasks = tasks if tasks is None else list(tasks)
        for index, actor in enumerate(replicas if ticket.rule else ()):
            share = rule.share(index, len(replicas), tasks)
            SharedGate(actor, self.core.settings, self.config.gate.timeout).attempt("follow", share, used)

    def close(
        self, ticket: Ticket, episodes: Sequence[Episode], seconds: float = 0, devices: float = 0
    ) -> None:
        """`seconds` and `devices` are the time that the batch took, and the GPUs that it used."""
        if any(episode.spec.phase == VALIDATION for episode in episodes):
            raise ValueError("validation episodes must not enter the gate's fit or its budget")
        started = time.perf_counter()
        meter, accounts = Meter(self.config, devices, weighted=True), self.state.accounts
        meter.seconds, before = seconds, accounts.saved
        for episode in episodes:
            meter.add(episode)
        examples = [example_of(each, self.mode != "off" and each.reward is not None) for each in episodes]
        self.core.close_batch(ticket.batch, examples)
        _, gpu_seconds, money = meter.net_savings(accounts.saved - before)
        accounts.saved_gpu_seconds += gpu_seconds
        accounts.saved_money += money or 0
        totals = self.core.metrics()
        self._metrics = {
            **{key: value for key, value in meter.snapshot().items() if not key.startswith("slots/")},
            **describe_rule(ticket.batch),
            **{key: value for key, value in totals.items() if key.startswith("payoff/")},
            "payoff/tokens_saved_estimated": accounts.saved - before,
            **{f"total/{name}": totals[key] for name, key in _TOTALS.items()},
            "total/saved_gpu_seconds_estimated": accounts.saved_gpu_seconds,
            "total/saved_money_estimated": None if money is None else accounts.saved_money,
        }
        spent, self._seconds = self._seconds + time.perf_counter() - started, 0.0
        saved, variance = gpu_seconds / (devices or 1) - spent, totals["payoff/variance_ratio_estimated"]
        self._metrics |= {
            "payoff/gate_seconds": spent,
            "payoff/seconds_saved_estimated": saved,
            "payoff/net_gain_by_clock_estimated": variance
            and ratio(seconds + spent + saved, (seconds + spent) * variance),
        }

    def cancel(self, ticket: Ticket) -> None:
        """For a batch that will not be trained on."""
        self.core.cancel_batch(ticket.batch)

    def metrics(self) -> Metrics:
        """Of the last batch that was closed, and under `total/` of the whole run."""
        return dict(self._metrics)

    def abandon_fit(self) -> None:
        """Before Ray goes away. The next batch starts another."""
        self.core.abandon_fit()

    def forget_activations(self) -> None:
        """Go on with a scorer that needs none, while no batch is out."""
        self.layers, state = (), self.state
        state.settings = state.settings.model_copy(update={"scorer": "behaviour"})
        state.predictor, state.layer, state.next_fit = None, None, 0
        state.window = deque(map(state.slimmed, state.window))
        state.settings = state.settings.model_copy(update={"scorer": self._settings()["scorer"]})
        self.core = Gate(spawn=self.core.spawn, controller=state)

    def save(self, folder: str | PathLike[str]) -> None:
        self.core.save(folder)

    def load(self, folder: str | PathLike[str]) -> None:
        core = Gate.load(folder, spawn=self.core.spawn, **self._settings())
        if not isinstance(state := core.controller, OnlineController):
            raise ValueError(f"cannot resume from {folder}: it holds a cascade, and not an online gate")
        layer = (state.predictor and state.predictor.layer) or state.layer
        if self.mode != "off" and layer is not None and layer not in self.layers:
            raise ValueError(
                f"cannot resume from {folder}: its probe reads layer {layer}, which is not recorded"
            )
        self.core = core

    def _settings(self) -> dict[str, Any]:
        config, scorer = self.config, self.config.probes.scorer
        return {
            **config.calibration.model_dump(include={"recall", "delta", "cost"}),
            **config.training.model_dump(include=set(Settings.model_fields)),
            "audit_probability": config.gate.audit_probability,
            "success_at": config.env.success_reward,
            "scorer": scorer if self.layers or scorer in ("auto", "combined") else "behaviour",
            "mode": self.mode,
            # The biased estimators stand for a gate that simply aborts at its flag.
            **(
                {}
                if config.training.estimator == "unbiased"
                else {"stopping": "one_coin", "skip_tasks": False}
            ),
            "seed": config.seed,
        }
