"""How an online gate sorts sessions into batches, so that no slow episode holds up the others' aborts.

A session is flagged by the rule of the batch in which it started. Its coin is tossed at the chance, and
booked to the budget, of the batch that is filling when it is first tossed. A full batch thus takes on no
more, and can be settled once its audits have ended. That keeps the order of the tosses, which the guarantee
needs.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from typing import Self

from .controller import OnlineController
from .outcome import Outcome
from .predictor import Query
from .rule import Rule

LEAST_BATCH = 16
MOST_BATCHES = 32
"""After so many more, a session that is still open counts as lost, and its audit as a success."""


class Batches:
    def __init__(self, controller: OnlineController) -> None:
        self.filling: Rule | None = None
        self.rules: dict[int, Rule] = {}
        """Of the batches that are filling, or that have sessions open."""
        self._controller = controller
        self._open: Counter[int] = Counter()
        self._unsettled: dict[int | None, Rule] = {}
        self._task, self._size, self._peak = "", LEAST_BATCH, 0
        """Of the batch that is filling: its last task, its room, and the most sessions open at once."""

    def join(self, task: str) -> Rule:
        """A batch holds about as many sessions as run at once. It waits for a group's end, within limits."""
        rule = self.filling
        started = rule.tally["episodes"] if rule else 0
        full = started >= (self._size if self._open else LEAST_BATCH)
        if rule is None or (full and (task != self._task or started >= self._size + 3 * LEAST_BATCH)):
            self.seal()
            self._size, self._peak = max(LEAST_BATCH, self._peak), 0
            rule = self.filling = self._controller.open(self._size)
            self.rules[rule.number] = rule
        rule.tally["episodes"] += 1
        self._open[rule.number] += 1
        self._task, self._peak = task, max(self._peak, self._open.total())
        return rule

    def payer(self, query: Query) -> Rule | None:
        return self.filling if query.audit is None else self._booked(query.audit)

    def _booked(self, audit: int | None) -> Rule | None:
        filling = self.filling
        return filling if filling and filling.number == audit else self._unsettled.get(audit)

    def leave(self, number: int, audit: int | None, outcome: Outcome | None) -> bool:
        """`audit` is the batch that its audit was booked to. False if it has been counted as lost."""
        if rule := self._booked(audit):
            rule.end_audit(outcome)
        known = number in self._open
        self._open -= Counter([number])
        return known

    def seal(self) -> None:
        """End the batch that is filling, give back the aborts that it did not use, and settle what can be."""
        controller = self._controller
        if (rule := self.filling) and rule.grant:
            tally = rule.tally  # an audit that is still running may yet be aborted
            rule.aborts = min(rule.aborts, tally["aborts"] + tally["audits"] - tally["ended_audits"])
            controller.budget.release(replace(rule.grant, aborts=rule.grant.aborts - rule.aborts))
            rule.grant = replace(rule.grant, aborts=rule.aborts)
            self.filling, self._unsettled[rule.number] = None, rule
        overdue = controller.next_rule - MOST_BATCHES
        for number, rule in list(self._unsettled.items()):
            if rule.number >= overdue and rule.tally["ended_audits"] < rule.tally["audits"]:
                break
            controller.close(self._unsettled.pop(number))
        controller.accounts.lost += sum(
            self._open.pop(number) for number in list(self._open) if number < overdue
        )
        self.rules = {number: self.rules[number] for number in self._open}

    def detached(self) -> Self:
        """A copy, with a controller of its own. It shares the scorers, which settling does not change."""
        live = self._controller
        rules = [*self.rules.values(), *self._unsettled.values(), *filter(None, [self.filling])]
        shared = {id(each): each for each in (live.history, *(rule.predictor for rule in rules))}
        return deepcopy(self, shared | {id(live): live.detached()})

    def settled(self) -> OnlineController:
        """A copy of the controller, as it would be if no open session were ever to finish."""
        self.seal()
        parts = {name: getattr(self._controller, name).model_copy() for name in ("budget", "accounts")}
        copy = self._controller.model_copy(update=parts)
        copy.accounts.lost += self._open.total()
        for rule in self._unsettled.values():
            copy.close(rule)
        return copy
