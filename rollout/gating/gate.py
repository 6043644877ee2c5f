"""The gate: a controller, the rules that it has issued, and a lock around both."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import NoReturn, Self

from ...calibration import Cascade, Replay
from ...calibration.methods.online import RecallBudget
from ...calibration.types import Method, Promise
from ..types import Metrics, Terms, last_line
from . import files
from .batches import Batches
from .controller import Controller, FrozenController, OnlineController
from .dataset import Example
from .logs import Log, fit_logs, replay_logs
from .predictor import Query, Verdict
from .refitting import Refit, refit
from .rule import Rule
from .session import SessionSource
from .settings import Settings

log = logging.getLogger(__name__)

Spawn = Callable[..., Future]
"""Starts a fit, as `Executor.submit` does."""

PATIENCE = 100
"""Episodes without a success, before the gate says so."""

_FORGOTTEN = Verdict(None, problem="the gate has already closed this episode's batch")


def inline(function: Callable[..., Refit], *arguments: object) -> Future[Refit]:
    future: Future[Refit] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future


class Gate(SessionSource):
    """Decides between turns whether an episode should go on.

    Threads and asyncio tasks may share one gate. It cannot be pickled, so use `SharedGate` across processes.
    """

    def __init__(
        self,
        recall: float = 0.9,
        *,
        spawn: Spawn = inline,
        controller: Controller | None = None,
        **settings: float | str,
    ) -> None:
        """`Gate(...)` makes an online gate. Its other keyword arguments are the fields of
        [`Settings`](#settings).

        The scorer is refitted inside whichever `finish` call is due, which takes longer with wide
        activations. To refit in the background, pass an executor's `submit` as `spawn`; a seed then no longer
        repeats a run exactly. `controller` is for internal use.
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
                raise ValueError(
                    "training needs audit_probability above 0: audits, the flagged episodes that run on, "
                    "correct the gradient and measure the recall"
                )
            self._online.budget.audit_probability = self.settings.audit_probability or 1
        self._rules: dict[int, Rule] = {} if self._online else {0: controller.open(0)}
        """Those from `open_batch` and `follow`, or a frozen gate's only one."""
        self._batches = self._online and Batches(self._online)
        self._latest = self._rules.get(0)
        self._fitting: tuple[Future[Refit] | None, bool] | None = None
        self._warned = False

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "copies of a gate would not share what they learn; use SharedGate.of, or save and load"
        )

    @classmethod
    def fit(
        cls,
        logs: Iterable[Log],
        recall: float = 0.9,
        method: Method = "expected",
        promise: Promise = "new_tasks",
        **settings: float | str,
    ) -> Self:
        """Make a frozen gate from logs. Half of them fit the scorer, and half set its threshold.

        Each log is an episode from [`doomcut.read_transcripts`](logs.md) or `doomcut.rollout.read_episodes`,
        or a dict with `task`, `reward`, `messages` (a list, not plain text), and optionally `unit` and
        `group`. Every episode must have run to its end. [Calibration](calibration.md) explains `method` and
        `promise`.
        """
        chosen = Settings.model_validate({"recall": recall} | settings)
        cascade = fit_logs(list(logs), method, promise, chosen)
        return cls(controller=FrozenController(cascade=cascade, settings=chosen))

    @classmethod
    def load(
        cls, path: str | PathLike[str] | Cascade, *, spawn: Spawn = inline, **settings: float | str
    ) -> Self:
        """Open a saved gate, a cascade, or a run's folder that holds a cascade.

        `settings` override the saved ones, such as `mode`. The recall promise rests on `recall`, `delta`,
        `guarantee` and `success_at`, so changing a saved value of those raises `ValueError`.
        """
        controller = files.frozen(path) if isinstance(path, Cascade) else files.load(Path(path))
        before = controller.settings.model_dump()
        for name in controller.settings.model_fields_set & {"recall", "delta", "guarantee", "success_at"}:
            if settings.get(name, before[name]) != before[name]:
                raise ValueError(
                    f"cannot resume from {path}: the {name} is {settings[name]!r}, but was {before[name]!r}"
                )
        controller.settings = Settings.model_validate(before | settings)
        return cls(spawn=spawn, controller=controller)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the gate to a folder, which `Gate.load` opens.

        In the saved copy, open sessions count as lost, and audits that are still running count as successes.
        That costs some aborts after a resume.
        """
        with self._lock:
            self._count_dropped()
            self._adopt_fit()
            controller = self._batches.settled() if self._batches else self.controller
            unfitted = {"next_fit": 0} if self._fitting else {}
            files.save(controller.model_copy(update=unfitted), Path(folder))

    def snapshot(self) -> Controller:
        """What `save` would write. It is quick to take, and another thread may write it with `files.save`.

        Unlike `save`, it leaves open the batch that is filling, whose episodes could else not be aborted.
        """
        with self._lock:
            self._count_dropped()
            self._adopt_fit()
            copy = self._batches.detached().settled() if self._batches else self.controller.detached()
            return copy.model_copy(update={"next_fit": 0} if self._fitting else {})

    def replay(self, logs: Iterable[Log]) -> Replay:
        """Return [the recall and saving](calibration.md#replay) that the gate would have had on logs.

        Each episode stops at its first flag, with no audits. An online gate uses the threshold that it would
        have under `stopping="one_coin"`.
        """
        with self._lock:
            self._adopt_fit()
            rule = self.controller.preview()
        return replay_logs(list(logs), rule, self.settings.success_at)

    def metrics(self) -> Metrics:
        """Totals since the gate was made, as a flat dict for `wandb.log`. See [the keys](metrics.md).

        The intervals of the saving are normal approximations, which are too narrow with few audits.
        """
        with self._lock:
            self._count_dropped()
            return self.controller.metrics() | describe_rule(self._latest)

    def open_batch(self, episodes: int, concurrent: int = 1) -> Rule:
        """For a loop whose episodes end elsewhere. `concurrent` batches may be out, and share the budget."""
        with self._lock:
            self._adopt_fit()
            rule = self.controller.open(episodes, concurrent)
            return self._rules.setdefault(rule.number, rule)

    def take_visits(self, groups: int) -> range:
        """Numbers for the groups of a batch. None is used twice, after `save` and `load` either."""
        with self._lock:
            self.controller.next_visit += groups
            return range(self.controller.next_visit - groups, self.controller.next_visit)

    def close_batch(self, rule: Rule, examples: Iterable[Example]) -> None:
        """Close batches in the order in which they were opened."""
        with self._lock:
            rule.tally.clear()
            rule.survivors.clear()
            for example in examples:
                self.controller.observe(rule, example)
                rule.count(example.outcome)
            self.controller.close(rule)
            self._latest = self._rules.pop(rule.number, rule) if self._online else rule
            self._check_successes()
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

    def admit(self, task: str, visit: int | None = None) -> tuple[Terms, int]:
        with self._lock:
            controller = self.controller
            self._count_dropped()
            if self._batches:
                self._adopt_fit()
                self._latest = self._batches.join(task)
            elif isinstance(controller, FrozenController):
                controller.accounts.unseen_tasks += not controller.cascade.has_seen(task)
            assert self._latest
            controller.next_visit += 1
            return self._latest.terms_for(task, visit), controller.next_visit - 1

    def decide(self, queries: list[Query]) -> list[Verdict]:
        with self._lock:
            answers = {}
            for number in {query.rule for query in queries}:
                own = [query for query in queries if query.rule == number]
                if rule := self._rules.get(number):
                    answers[number] = iter(rule.decide(own, rule))
                elif self._batches and (rule := self._batches.rules.get(number)):
                    answers[number] = iter(rule.decide(own, self._batches.payer))
        return [next(answers[query.rule]) if query.rule in answers else _FORGOTTEN for query in queries]

    def observe(self, example: Example) -> None:
        with self._lock:
            number, accounts = example.outcome.rule, self.controller.accounts
            batches = self._batches
            self.controller.observe(batches and batches.rules.get(number), example)
            if batches and not batches.leave(number, example.audit, example.outcome) and number >= 0:
                accounts.lost -= 1
            self._check_successes()
        self._learn()

    def _check_successes(self) -> None:
        accounts = self.controller.accounts
        if accounts.episodes >= PATIENCE and not accounts.succeeded and not self._warned:
            self._warned = True
            log.warning(
                "No reward in %d episodes reached %g; if a lower reward is a success, set success_at "
                "(env.success_reward in a job's config)",
                accounts.episodes,
                self.settings.success_at,
            )

    def _count_dropped(self) -> None:
        while self.dropped:
            number, audit = self.dropped.popleft()
            self.controller.accounts.lost += not self._batches or self._batches.leave(number, audit, None)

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
                log.warning("Refitting failed, so the gate keeps its last scorer: %s", last_line(error))


def describe_rule(rule: Rule | None) -> Metrics:
    rule = rule if rule and rule.predictor else None
    limit = math.inf if rule is None else rule.threshold if rule.ramp is None else rule.ramp
    return {
        "gate/audit_probability": rule and rule.audit_probability,
        "gate/aborts_allowed": 0 if rule is None else rule.aborts if rule.aborts < math.inf else None,
        "gate/threshold": limit if abs(limit) < 1e300 else None,
    }
