"""The driver's side of an online gate: it starts in shadow mode, refits, and sets each batch's rule."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from ...calibration.files import read_versioned, write_atomically, write_json
from ...calibration.methods.online import Controller, Grant, steered_threshold
from ..config import Config
from ..metrics.meter import Metrics
from ..runtime.recovery import last_line
from ..storage.records import from_parquet, to_parquet
from ..types import VALIDATION, Episode, StopReason
from .accounts import Accounts
from .online_scorer import Rule
from .refit import Predictor, refit

log = logging.getLogger(__name__)

LEAST_OF_EACH_OUTCOME = 20
"""Episodes of more than one round, before a scorer is fitted."""
RECENT_SUCCESSES = 500
"""Those that the threshold is set on."""
STATE, WINDOW = "gate.json", "window.parquet"

Spawn = Callable[..., Future[Any]]


class GateState(BaseModel):
    format_version: int = 1
    controller: Controller
    accounts: Accounts = Accounts()
    predictor: Predictor | None = None
    layer: int | None = None
    """The first fit chooses it, and later ones keep to it."""
    peaks: list[tuple[float, float]] = []
    """Each recent success's highest priority, and its audit weight."""
    fits: int = 0
    next_fit: int = 0
    """In episodes."""
    next_rule: int = 0
    next_visit: int = 0


@dataclass(frozen=True)
class Ticket:
    """A batch that is out. Without a rule, its episodes are not gated."""

    grant: Grant
    rule: Rule | None


def on_ray(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """In a process of its own, which shares neither the trainer's interpreter lock nor its thread pools."""
    import ray

    return ray.remote(function).options(num_cpus=0).remote(*arguments).future()


class OnlineGate:
    """`open` a ticket for each batch, and `close` the tickets in the same order."""

    def __init__(self, config: Config, layers: tuple[int, ...] = (), spawn: Spawn = on_ray) -> None:
        """`layers` are those that the episodes record. `spawn` starts a fit, as `Executor.submit` does."""
        self.config, self.layers, self._spawn = config, layers, spawn
        self.mode = config.gate.mode or "abort"
        if config.probes.scorer == "auditor":
            raise ValueError("probes.scorer=auditor cannot be refitted in training; choose another scorer")
        if self.mode == "abort" and not config.gate.audit_probability:
            raise ValueError("training needs gate.audit_probability above 0, for its gradient and its recall")
        self.state = GateState(controller=Controller(**self._terms()))
        self._window: deque[Episode] = deque(maxlen=config.training.window)
        self._fitting: Future[Any] | None = None
        self._metrics: Metrics = {}

    def open(self, episodes: int) -> Ticket:
        self._adopt_fit()
        state, rule = self.state, None
        grant = state.controller.grant(episodes, 1 + self.config.training.max_staleness)
        if state.predictor and self.mode != "off":
            threshold = steered_threshold(np.reshape(state.peaks, (-1, 2)), grant.flag_share)
            aborts = grant.aborts if self.mode == "abort" else 0
            rule = Rule(
                state.next_rule, state.predictor, self.layers, threshold, grant.audit_probability, aborts
            )
            state.next_rule += 1
        return Ticket(grant, rule)

    def close(
        self, ticket: Ticket, episodes: Sequence[Episode], seconds: float = 0, devices: float = 0
    ) -> None:
        """`seconds` and `devices` are the time that the batch took, and the GPUs that it used."""
        if any(episode.spec.phase == VALIDATION for episode in episodes):
            raise ValueError("validation episodes must not enter the gate's fit or its budget")
        state = self.state
        aborted = sum(episode.stop_reason == StopReason.ABORTED for episode in episodes)
        # An audit that ended in an error may have been a success.
        audited = [
            e for e in episodes if (e.audit_probability or 1) < 1 and e.stop_reason != StopReason.ABORTED
        ]
        state.controller.settle(
            ticket.grant,
            successes=sum(bool(episode.success) for episode in episodes),
            flagged=sum(episode.flag_round is not None for episode in episodes),
            aborted=aborted,
            audited_successes=sum(episode.success is not False for episode in audited),
        )
        self._metrics = state.accounts.add(self.config, episodes, seconds, devices) | self._figures(ticket)
        if self.mode == "off":
            return
        known = [episode for episode in episodes if episode.success is not None]
        self._window.extend(map(self._slimmed, known))
        if ticket.rule:
            peaks = [
                (_peak(ticket.rule, episode), episode.audit_weight) for episode in known if episode.success
            ]
            state.peaks = (state.peaks + peaks)[-RECENT_SUCCESSES:]
        self._start_fit()

    def cancel(self, ticket: Ticket) -> None:
        """For a batch that will not be trained on."""
        self.state.controller.release(ticket.grant)

    def metrics(self) -> Metrics:
        """Of the last batch that was closed, and under `total/` of the whole run."""
        return dict(self._metrics)

    def abandon_fit(self) -> None:
        """Before Ray goes away. The next batch starts another."""
        if self._fitting:
            self._fitting, self.state.next_fit = None, 0

    def forget_activations(self) -> None:
        """Go on with the behaviour scorer, while no batch is out."""
        self.layers, self._fitting = (), None
        self.state.predictor, self.state.layer, self.state.next_fit = None, None, 0
        slim = [replace(episode, layers=(), activations=None) for episode in self._window]
        self._window = deque(slim, self._window.maxlen)

    def save(self, folder: str | PathLike[str]) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, WINDOW), to_parquet(list(self._window)))
        state = self.state.model_copy(update={"next_fit": 0} if self._fitting else {})
        write_json(Path(folder, STATE), state.model_dump(mode="json"))

    def load(self, folder: str | PathLike[str]) -> None:
        state = read_versioned(Path(folder, STATE), GateState, "gate state")
        for name, value in self._terms().items():
            if (before := getattr(state.controller, name)) != value and name != "audit_probability":
                raise ValueError(f"cannot resume from {folder}: the {name} is {value!r}, but was {before!r}")
        if self.mode != "off" and state.layer is not None and state.layer not in self.layers:
            raise ValueError(
                f"cannot resume from {folder}: its probe reads layer {state.layer}, which is not recorded"
            )
        state.controller.audit_probability = self.config.gate.audit_probability or 1
        self._window = deque(from_parquet(Path(folder, WINDOW)), self.config.training.window)
        self.state, self._fitting = state, None

    def _terms(self) -> dict[str, Any]:
        settings = self.config.calibration.model_dump(include={"recall", "delta"})
        chance = self.config.gate.audit_probability or 1
        return settings | {"audit_probability": chance, "guarantee": self.config.training.guarantee}

    def _figures(self, ticket: Ticket) -> Metrics:
        controller, rule = self.state.controller, ticket.rule
        bounded = controller.guarantee == "anytime"
        return {
            "gate/audit_probability": rule and rule.audit_probability,
            "gate/aborts_allowed": rule.aborts if rule else 0,
            "gate/threshold": rule.threshold if rule and abs(rule.threshold) < 1e300 else None,
            "total/fits": self.state.fits,
            "total/aborted": controller.aborted,
            "total/succeeded": controller.successes,
            "total/recall_estimated": controller.recall_at(controller.lost_estimate),
            "total/recall_bound": controller.recall_at(controller.lost_bound) if bounded else None,
        }

    def _slimmed(self, episode: Episode) -> Episode:
        """What a fit reads of it."""
        steps, layer = [replace(turn, observation="") for turn in episode.steps], self.state.layer
        slim = replace(episode, token_ids=[], first_observation="", steps=steps, scores=[], gate_seconds=[])
        if layer not in episode.layers or layer is None or episode.activations is None:
            return slim
        return replace(
            slim, layers=(layer,), activations=episode.activations[:, [episode.layers.index(layer)]]
        )

    def _start_fit(self) -> None:
        seen, config = self.state.accounts.episodes, self.config
        outcomes = [bool(episode.success) for episode in self._window if episode.calls > 1]
        if self._fitting or seen < self.state.next_fit:
            return
        if min(outcomes.count(True), outcomes.count(False)) >= LEAST_OF_EACH_OUTCOME:
            self.state.next_fit = seen + min(seen, config.training.refit_every)
            kind = None if config.probes.scorer == "auto" or not self.layers else config.probes.scorer
            self._fitting = self._spawn(refit, list(self._window), kind, config.calibration.cost, config.seed)

    def _adopt_fit(self) -> None:
        if not (self._fitting and self._fitting.done()):
            return
        fitting, self._fitting, state = self._fitting, None, self.state
        try:
            state.predictor, peaks, state.layer = fitting.result()
        except Exception as error:
            log.warning("Refitting the scorer failed, so the last one stays: %s", last_line(error))
            return
        state.peaks = [(peak, weight) for peak, weight in peaks[-RECENT_SUCCESSES:].tolist()]
        state.fits += 1


def _peak(rule: Rule, episode: Episode) -> float:
    """An episode that was never scored cannot be flagged by any threshold."""
    lowest, scores = -np.finfo(float).max, np.array([episode.scores])
    if not scores.size:
        return float(lowest)
    tokens = np.array([[turn.tokens for turn in episode.steps[: scores.size]]])
    return float(np.fmax.reduce(rule.predictor.priority(scores, tokens)[0], initial=lowest))
