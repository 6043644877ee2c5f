"""The gate. It sorts sessions into batches, each of which is judged by one rule from its controller."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import Self

from ...calibration import Cascade, Replay
from ...calibration.methods.online import RecallBudget
from ...calibration.types import Method, Promise
from ..types import Metrics, Terms, last_line
from . import files
from .controller import Controller, FrozenController, OnlineController
from .dataset import Example
from .fitting import Refit, refit
from .logs import Log, fit_logs, replay_logs
from .predictor import Query, Rule, Verdict
from .session import SessionSource
from .settings import Settings

log = logging.getLogger(__name__)

Spawn = Callable[..., Future]
"""Starts a fit, as `Executor.submit` does."""

LEAST_BATCH = 16
MOST_BATCHES = 32
"""With more out, the oldest is closed, and its unfinished sessions count as lost."""
PATIENCE = 100
"""Episodes without a success, before the gate says so."""

_FORGOTTEN = Verdict(None, problem="the gate no longer has their rule")


def inline(function: Callable[..., Refit], *arguments: object) -> Future[Refit]:
    future: Future[Refit] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class Gate(SessionSource):
    """Decides between turns whether an episode should go on. Threads and asyncio tasks may share one."""

    def __init__(
        self,
        recall: float = 0.9,
        *,
        spawn: Spawn = inline,
        controller: Controller | None = None,
        **settings: float | str,
    ) -> None:
        """An online gate, which keeps the share `recall` of the successes. `Settings` lists the others.

        A refit runs inside the `finish` that is due one, so a seed repeats a run. To fit in the background
        instead, pass an executor's `submit` as `spawn`. A `controller` brings its own settings.
        """
        self.spawn, self._lock = spawn, threading.RLock()
        if controller is None:
            chosen = Settings.model_validate({"recall": recall} | settings)
            budget = RecallBudget(**chosen.model_dump(include=set(RecallBudget.model_fields)))
            controller = OnlineController(settings=chosen, budget=budget)
        super().__init__(controller.settings)
        self.controller = controller
        self._online = controller if isinstance(controller, OnlineController) else None
        if self._online:
            if self.settings.mode == "abort" and not self.settings.audit_probability:
                raise ValueError("training needs audit_probability above 0, for its gradient and its recall")
            self._online.budget.audit_probability = self.settings.audit_probability or 1
        self._rules: dict[int, Rule] = {} if self._online else {0: controller.open(0)}
        self._running: dict[int, int] = {}
        """The unfinished sessions of each batch that `start` has opened."""
        self._latest: Rule | None = self._rules.get(0)
        self._task, self._started, self._size, self._peak = "", 0, LEAST_BATCH, 0
        """Of the batch that is filling: its last task, its sessions, its room, and the most open at once."""
        self._fitting: tuple[Future[Refit] | None, bool] | None = None

    @classmethod
    def fit(
        cls,
        logs: Iterable[Log],
        recall: float = 0.9,
        method: Method = "expected",
        promise: Promise = "new_tasks",
        **settings: float | str,
    ) -> Self:
        """A frozen gate from episodes that all ran to their end. Half of them fit, and half calibrate."""
        chosen = Settings.model_validate({"recall": recall} | settings)
        cascade = fit_logs(list(logs), method, promise, chosen)
        return cls(controller=FrozenController(cascade=cascade, settings=chosen))

    @classmethod
    def load(
        cls, path: str | PathLike[str] | Cascade, *, spawn: Spawn = inline, **settings: float | str
    ) -> Self:
        """A saved gate, a cascade, or a run's folder. Settings that the promise rests on cannot change."""
        controller = files.frozen(path) if isinstance(path, Cascade) else files.load(Path(path))
        before = controller.settings.model_dump()
        for name in ("recall", "delta", "guarantee"):
            if settings.get(name, before[name]) != before[name]:
                raise ValueError(
                    f"cannot resume from {path}: the {name} is {settings[name]!r}, but was {before[name]!r}"
                )
        controller.settings = Settings.model_validate(before | settings)
        return cls(spawn=spawn, controller=controller)

    def save(self, folder: str | PathLike[str]) -> None:
        """An online gate counts the sessions that are still open as lost, and lets them run to their end."""
        with self._lock:
            self._settle(everything=True)
            self._adopt_fit()
            unfitted = {"next_fit": 0} if self._fitting else {}
            files.save(self.controller.model_copy(update=unfitted), Path(folder))

    def replay(self, logs: Iterable[Log]) -> Replay:
        """What it would have done to episodes that ran to their end: a stop at the first flag, no audits."""
        with self._lock:
            rule = self.open_batch(1)
            self.cancel_batch(rule)
        return replay_logs(list(logs), rule, self.settings.success_at)

    def metrics(self) -> Metrics:
        """Totals so far and the latest rule, under the keys that W&B gets."""
        with self._lock:
            self._settle()
            return self.controller.metrics() | describe_rule(self._latest)

    def open_batch(self, episodes: int, concurrent: int = 1) -> Rule:
        """For a loop whose episodes end elsewhere. `concurrent` batches may be out, and share the budget."""
        with self._lock:
            self._adopt_fit()
            rule = self.controller.open(episodes, concurrent)
            return self._rules.setdefault(rule.number, rule)

    def close_batch(self, rule: Rule, examples: Iterable[Example]) -> None:
        """Close batches in the order in which they were opened."""
        with self._lock:
            for example in examples:
                self.controller.observe(rule, example)
            self.controller.close(rule)
            self._latest = self._rules.pop(rule.number, rule) if self._online else rule
        self._learn()

    def cancel_batch(self, rule: Rule) -> None:
        """For a batch that will not be trained on."""
        with self._lock:
            if self._online and rule.grant and self._rules.pop(rule.number, None):
                self._online.budget.release(rule.grant)

    def follow(self, rule: Rule, still_used: Sequence[int]) -> None:
        """Judge by a rule that another gate has issued, and forget the rules that are not `still_used`."""
        with self._lock:
            self._rules = {number: each for number, each in self._rules.items() if number in still_used}
            self._rules[rule.number] = rule

    def abandon_fit(self) -> None:
        """Before the executor behind `spawn` goes away. The next episode starts another."""
        if self._fitting and self._online:
            self._fitting, self._online.next_fit = None, 0

    def admit(self, task: str) -> tuple[Terms, int]:
        with self._lock:
            controller = self.controller
            if self._online:
                self._join_batch(task)
            elif isinstance(controller, FrozenController):
                self._settle()
                controller.accounts.unseen_tasks += not controller.cascade.has_seen(task)
            assert self._latest
            controller.next_visit += 1
            return self._latest.terms, controller.next_visit - 1

    def decide(self, queries: list[Query]) -> list[Verdict]:
        with self._lock:
            answers = {
                number: iter(self._rules[number].decide([query for query in queries if query.rule == number]))
                for number in {query.rule for query in queries} & self._rules.keys()
            }
        return [next(answers[query.rule]) if query.rule in answers else _FORGOTTEN for query in queries]

    def observe(self, example: Example) -> None:
        with self._lock:
            number, accounts = example.outcome.rule, self.controller.accounts
            if number in self._running:
                self._running[number] -= 1
            elif self._online and number >= 0:
                accounts.lost -= 1  # it was counted when its batch closed
            self.controller.observe(self._rules.get(number), example)
            if accounts.episodes == PATIENCE and not accounts.succeeded:
                least = self.settings.success_at
                log.warning(
                    "No reward in %d episodes reached %g; if less is a success, set success_at",
                    PATIENCE,
                    least,
                )
        self._learn()

    def _join_batch(self, task: str) -> None:
        """A batch holds about as many sessions as run at once. It waits for a group's end, within limits."""
        rule, started = self._latest, self._started
        running = self._running.get(rule.number) if rule else None
        full = started >= self._size or (started >= LEAST_BATCH and not running)
        if running is None or (full and (task != self._task or started >= self._size + 3 * LEAST_BATCH)):
            self._latest = None
            self._settle()
            self._size, self._started, self._peak = max(LEAST_BATCH, self._peak), 0, 0
            self._latest = rule = self.open_batch(self._size, 2 if self._running else 1)
        assert rule
        self._running[rule.number] = self._running.get(rule.number, 0) + 1
        self._task, self._started = task, self._started + 1
        self._peak = max(self._peak, sum(self._running.values()))

    def _settle(self, everything: bool = False) -> None:
        """Count the dropped sessions, and close the oldest batches while they are finished or overdue."""
        accounts = self.controller.accounts
        while self.dropped:
            if (number := self.dropped.popleft()) in self._running:
                self._running[number] -= 1
            accounts.lost += number in self._running or not self._online
        for number in list(self._running):
            waits = self._running[number] or self._rules[number] is self._latest
            if waits and not everything and len(self._running) <= MOST_BATCHES:
                return
            accounts.lost += self._running.pop(number)
            self.controller.close(self._rules.pop(number))

    def _learn(self) -> None:
        with self._lock:
            self._adopt_fit()
            if self._fitting or not self._online or (examples := self._online.due_fit()) is None:
                return
            self._fitting = pending = None, self._online.survey_done
        try:  # outside the lock, so that other threads go on
            self._fitting = self.spawn(refit, examples, self.settings), pending[1]
        finally:
            if self._fitting is pending:
                self.abandon_fit()

    def _adopt_fit(self) -> None:
        future, surveyed = self._fitting or (None, False)
        if future and future.done() and self._online:
            self._fitting = None
            try:
                self._online.adopt(future.result(), surveyed)
            except Exception as error:
                log.warning("Refitting failed, so the last scorer stays: %s", last_line(error))


def describe_rule(rule: Rule | None) -> Metrics:
    rule = rule if rule and rule.predictor else None
    return {
        "gate/audit_probability": rule and rule.audit_probability,
        "gate/aborts_allowed": 0 if rule is None else rule.aborts if rule.aborts < math.inf else None,
        "gate/threshold": rule.threshold if rule and abs(rule.threshold) < 1e300 else None,
    }
