"""Defines `Gate`, which opens batches, learns from how their episodes end, and refits its scorer."""

import logging
import sys
import threading
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NoReturn, Self

from ...calibration import Cascade, Replay
from ...calibration.replay import replay as replay_flags
from ...calibration.types import Method, Promise
from ...probes.history import Past
from . import files
from .accounts import Accounts
from .answers import Answers
from .background import Spawn
from .batches import (
    NO_BATCH_METRICS,
    BatchQueue,
    GateBatch,
    online_policy,
    open_frozen_batch,
    open_online_batch,
)
from .budget import Allowance, RecallBudget
from .draws import UsedNames, fresh_entropy, group_draw, later_visit
from .examples import Example, Log, examples_of
from .fitting import fit_on_logs, replay
from .outcome import is_all_or_nothing
from .policy import Forecaster, Policy
from .scale import Scale
from .schedule import RECENT_SUCCESSES, RefitSchedule
from .session import Admission, SessionSource, warn_once
from .settings import Settings
from .state import GateState
from .timing import StepLog, Timing
from .types import Metrics, Query, Verdict
from .verdict import RunVerdict, StepClock, work_so_far

log = logging.getLogger(__name__)

PATIENCE = 100
"""The gate warns if this many episodes hold no success."""

PARTIAL_CREDIT = (
    "Some rewards are neither 0 nor 1, and nothing says which episodes are successes. So the recall is the "
    "share of the total reward that aborts keep, with each reward counted between 0 and 1. To protect whole "
    "successes instead, give success= with each reward, or set success_at= (env.success_reward in a config)"
)

OLD_VISIT = (
    "`wants` was asked about a group that is older than one that its task has run. A visit, or a group's "
    "name in the proxy, that is used again gets its first answer again, which biases the gradient. Give each "
    "group a new one, also after a resume, as `take_visits` does"
)

ONLINE_ONLY = (
    'aim="collection" needs an online gate, and a frozen one keeps a recall instead. Make it with '
    'Gate(aim="collection"), which needs no logs and no cascade'
)


class Gate(SessionSource):
    """Decides between turns whether an episode should go on.

    Threads and asyncio tasks may share one gate. It cannot be pickled, so across processes use `open_batch`
    or `SharedGate`.
    """

    def __init__(
        self, recall: float | None = None, *, spawn: Spawn | None = None, **settings: float | str
    ) -> None:
        """`Gate(...)` makes an online gate. `recall`, which is 0.9 unless you give it, and the other keyword
        arguments are the fields of [`Settings`](#settings).

        The scorer is [refitted in the background](#refits), so `check` and `finish` never wait for it. To
        run the refits on an executor of your own, pass its `submit` as `spawn`; a seed then no longer repeats
        a run exactly.
        """
        super().__init__()
        self._spawn = spawn
        self._lock = threading.RLock()
        self._saving = threading.Lock()
        self._warned = False
        if recall is not None:
            settings["recall"] = recall
        chosen = Settings.model_validate(settings)
        guarantee = chosen.guarantee if chosen.aim == "training" else None
        budget = RecallBudget(recall=chosen.recall, delta=chosen.delta, guarantee=guarantee)
        self._set_state(GateState(settings=chosen, given=sorted(settings), budget=budget))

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
        """Make a frozen gate from logs, which both fit its scorer and set its threshold.

        Each log is an episode from [`doomcut.read_transcripts`](logs.md) or `doomcut.rollout.read_episodes`,
        or a dict with `task`, `reward`, `messages` (a list, not plain text), and optionally `success`,
        `unit` and `group`. Every episode must have run to its end. [Calibration](calibration.md) explains
        `method` and `promise`.
        """
        chosen = Settings.model_validate({"recall": recall} | settings)
        if chosen.aim == "collection":
            raise ValueError(ONLINE_ONLY)
        cascade = fit_on_logs(list(logs), chosen, method=method, promise=promise)
        return cls.load(GateState(settings=chosen, given=sorted(settings), cascade=cascade))

    @classmethod
    def load(
        cls,
        path: str | PathLike[str] | Cascade | GateState,
        *,
        spawn: Spawn | None = None,
        **settings: float | str,
    ) -> Self:
        """Open a saved gate, a cascade, or a run's folder that holds a cascade.

        `settings` override the saved ones, such as `mode`. The recall promise rests on `aim`, `recall`,
        `delta`, `guarantee` and `success_at`, so changing a saved value of those raises `ValueError`.
        """
        gate = cls(spawn=spawn)
        state = files.load(path, settings)
        if not isinstance(path, GateState):  # these two went by the clock of the trainer that saved it
            state.aborts_paused_until = 0
            state.step_log = StepLog(earlier_work=work_so_far(state))
        gate._set_state(state)
        return gate

    def restore(self, folder: str | PathLike[str] | GateState) -> None:
        """Load a saved gate into this object, which keeps its own settings. No session may be open."""
        if (files.load(folder).cascade is None) != (self.cascade is None):
            raise ValueError(f"of the gate in {folder} and the given gate, only one is frozen")
        with self._lock:
            state = files.load(folder, self.settings.model_dump())
            state.given = self._state.given
            self._set_state(state)

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Write the gate to a folder, which `Gate.load` opens.

        It replaces its own earlier saves, and those of the gates that it descends from. If the folder holds
        another gate, it raises `FileExistsError`, unless you pass `overwrite`.

        In the saved copy, open sessions count as lost, and audits that are still running count as successes.
        That costs some aborts after a resume.
        """
        with self._saving:  # two threads must not mix their files
            state = self.snapshot()
            if not overwrite:
                files.check_replaceable(state, Path(folder))
            files.save(state, Path(folder))

    def snapshot(self) -> GateState:
        """Return a copy of what `save` would write. It changes nothing in this gate."""
        self._refits.wait()
        with self._lock:
            self._refits.adopt_early()
            accounts = self.accounts
            accounts.lost += self._queue.open_sessions
            copy = self._state.model_copy()
            copy.accounts = accounts
            copy.payoff = copy.payoff.model_copy(deep=True)
            copy.step_log = copy.step_log.model_copy()
            copy.budget = self._queue.settled_budget()
            copy.history = copy.history.copy()
            copy.choice = copy.choice.model_copy()
            copy.answers = copy.answers.copy()
            copy.window = copy.window.copy()
            self._refits.hand_over(copy)
            return copy

    @property
    def settings(self) -> Settings:
        return self._state.settings

    @property
    def cascade(self) -> Cascade | None:
        """A frozen gate's cascade, or None for an online gate."""
        return self._state.cascade

    @property
    def layer(self) -> int | None:
        """The layer whose hidden state the gate needs, if it needs one."""
        policy = self.policy()
        if policy and policy.forecaster.layer is not None:
            return policy.forecaster.layer
        return self._state.kept_layer

    @property
    def accounts(self) -> Accounts:
        """A copy of the totals behind `metrics`."""
        with self._lock:
            self._count_dropped()
            accounts = self._state.accounts.model_copy(deep=True)
            accounts.lost += self._queue.lost
            return accounts

    def metrics(self) -> Metrics:
        """Return [the totals](metrics.md) since the gate was made, as a flat dict for `wandb.log`."""
        with self._lock:
            return {
                **self.accounts.metrics(),
                **self._state.payoff.metrics(),
                **(self._latest.metrics() if self._latest else NO_BATCH_METRICS),
                "recall/bound": self._state.budget.recall_bound,
                "gate/fits": self._state.fits,
            }

    def scale(self) -> Scale | None:
        """Return [what your loss would have divided by](advantages.md#keeping-your-scale) without the gate.

        Call it before the episodes that it is for have finished. It is None until two rewards have differed.
        """
        with self._lock:
            return self._state.payoff.scale()

    def verdict(self) -> RunVerdict:
        """Return [whether the gate is paying](advantages.md#the-verdict) in the trainer that it serves."""
        with self._lock:
            return self._clock.verdict()

    def record_step(self, timing: Timing) -> RunVerdict:
        """Take in a trainer's timing of the step that has just ended, and pause aborts that do not pay."""
        with self._lock:
            self._clock.record(timing)
            if self._frozen:
                self._frozen = open_frozen_batch(self._state)
            return self._clock.verdict()

    def close_groups(self) -> None:
        """Say that no group with a finished episode is waiting for any other."""
        with self._lock:
            self._state.payoff.flush()

    def record_saving(self, *, gpu_seconds: float, money: float) -> None:
        """Add to two totals that are saved with the gate. Only the caller knows the devices' cost."""
        with self._lock:
            self._state.accounts.saved_gpu_seconds += gpu_seconds
            self._state.accounts.saved_money += money

    def policy(self) -> Policy | None:
        """Return the next batch's policy, as it would be under `one_coin`, or None before any fit."""
        with self._lock:
            if self._frozen:
                return self._frozen.policy
            self._refits.adopt_early()
            allowance = self._state.budget.model_copy().allow(episodes=1)
            return online_policy(self._state, allowance.flag_share, gradual=False)

    def replay(self, logs: Iterable[Log]) -> Replay:
        """Return [the recall and saving](calibration.md#replay) that the gate would have had on logs.

        Each episode stops at its first flag, with no audits. An online gate uses the threshold that it would
        have under `stopping="one_coin"`.
        """
        policy = self.policy()
        examples = examples_of(
            list(logs),
            self.settings.success_at,
            characters=policy is not None and policy.forecaster.characters,
            errors_by_status=self.cascade is not None and self.cascade.errors_by_status,
            relabel="success_at" in self._state.given,
        )
        replayed = replay(examples, policy)
        return replay_flags(replayed.flags, replayed.table)

    def weigh_group(self, task: str, visit: int) -> float:
        with self._lock:
            state = self._state
            if state.history.has_later_group(task, visit):
                warn_once(OLD_VISIT)
            weight = state.answers.of(task, visit)
            if weight is not None:
                return weight
            if not self.chooses_tasks:
                return 1.0
            # The chance is set before the draw is read, as an episode's is.
            chance = state.choice.chance(state.history.of(task), floor=state.settings.audit_probability)
            weight = 1 / chance if group_draw(state.settings.seed, task, visit) < chance else 0.0
            state.answers.add(task, visit, weight)
            state.accounts.add_answer(weight)
            return weight

    @property
    def counts_partial_credit(self) -> bool:
        return self._state.counts_partial_credit

    @property
    def chooses_tasks(self) -> bool:
        """Whether `wants` can ever say no."""
        settings = self.settings
        is_training = self.cascade is None and settings.aim == "training"
        return is_training and settings.mode == "abort" and settings.choose_tasks

    # Batches that the caller opens and closes, for episodes that run in other processes.

    @property
    def next_visit(self) -> int:
        """A number above every visit that the gate has given out or seen."""
        highest = self._state.highest_visit
        return self._state.next_visit if highest is None else max(self._state.next_visit, highest + 1)

    def take_visits(self, groups: int) -> range:
        """Return a `visit` for each of so many groups. None is given twice, even after `save` and `load`."""
        with self._lock:
            first = self.next_visit
            self._state.next_visit = first + groups
            return range(first, first + groups)

    def open_batch(self, episodes: int, concurrent: int = 1) -> GateBatch:
        """Fix the scorer, the threshold and the allowed aborts for so many episodes.

        Send each process its `part` of the batch. `concurrent` batches may be open at once, and share the
        budget of aborts.
        """
        self._check_process()
        self._refits.before_batch()
        with self._lock:
            batch = self._frozen
            if batch is None:
                batch = open_online_batch(self._state, episodes, concurrent)
                self._opened.add(batch.number)
            return replace(batch, earlier_visit=self._state.highest_visit, serial=self._take_serial())

    def close_batch(self, batch: GateBatch, examples: Iterable[Example], lost: int = 0) -> None:
        """Learn from the `example()` of each episode of a batch. Close batches in the order of opening.

        `lost` counts the episodes that were started and never came back.
        """
        with self._lock:
            if not self._frozen and batch.number not in self._opened:
                raise ValueError("this batch is not open: it was closed or cancelled, or is another gate's")
            examples = list(examples)
            _check_draws_differ(examples)
            _check_group_weights(examples, self._state.answers)
            self._opened.discard(batch.number)
            # The parts did the counting, in other processes, so the outcomes are counted again here.
            spent = Allowance(batch.audit_probability, batch.allowance.most_aborts)
            for example in examples:
                self._learn_from(example, scored=batch.scored)
                if example.group is not None:
                    self._state.highest_visit = later_visit(self._state.highest_visit, example.group)
                outcome = example.outcome
                spent.episodes += 1
                spent.flagged += outcome.flag_turn is not None
                spent.aborted += outcome.aborted
                if (outcome.audit_probability or 1) < 1:
                    spent.end_audit(outcome)
            self._state.accounts.lost += lost
            self._state.payoff.flush()
            self._latest = batch
            if not self._frozen:
                self._state.budget.settle(spent)
        self._refits.start_if_due()

    def cancel_batch(self, batch: GateBatch) -> None:
        """Give back the aborts of an open batch that will not be trained on."""
        with self._lock:
            if batch.number in self._opened:
                self._opened.remove(batch.number)
                self._state.budget.shrink(batch.allowance, 0)

    # Batches that the gate opens and closes by itself, for the sessions of `start`.

    def admit(self, task: str, visit: int | None, sample: int | None) -> Admission:
        self._refits.before_batch()
        with self._lock:
            self._count_dropped()
            if self._frozen and self.cascade:
                self._state.accounts.unseen_tasks += not self.cascade.has_seen(task)
                batch = self._frozen
            else:
                batch = self._queue.join(task)
            self._latest = batch
            setup = batch.setup(task, visit)
            is_named = visit is not None and sample is not None
            unused_visit = self.take_visits(1)[0]
            if visit is None:
                visit = unused_visit
            self._state.highest_visit = later_visit(self._state.highest_visit, visit)
            sample, is_new = self._names.use(task, visit, sample)
            if not is_new:
                setup = replace(setup, repeat=(self._take_serial(),))
            # Another process's gate counts visits and samples alike, and may run the rest of this group.
            if not is_named and "seed" not in self._state.given:
                setup = replace(setup, entropy=self._entropy)
            return Admission(setup, visit, sample)

    def decide(self, queries: list[Query]) -> list[Verdict]:
        with self._lock:
            if self._frozen:
                return self._frozen.decide(queries)
            return [self._queue.decide(query) for query in queries]

    def observe(self, example: Example) -> None:
        with self._lock:
            batch = self._queue.scoring.get(example.outcome.rule)
            self._learn_from(example, scored=batch is not None and batch.scored)
            if not self._frozen:
                self._queue.leave(example.outcome.rule, example.audit_batch, example.outcome)
                self._state.payoff.close_groups(open_batches=self._queue.scoring)
        self._refits.start_if_due()

    def _count_dropped(self) -> None:
        while self.dropped:
            session = self.dropped.popleft()
            self._state.accounts.lost += 1
            if not self._frozen:
                self._queue.leave(session.batch, session.audit_batch, outcome=None)

    # What both kinds of batch share.

    def _set_state(self, state: GateState) -> None:
        settings = state.settings
        if settings.aim == "collection":
            _check_collection(state)
        if state.budget.has_partial_credit and not state.counts_partial_credit:
            raise ValueError(
                "this gate was saved without a success_at, and its recall so far counts partial credit. To "
                "protect whole successes instead, start a new gate"
            )
        if state.cascade is None:
            if settings.mode == "abort" and not settings.audit_probability:
                raise ValueError(
                    "training needs audit_probability above 0: audits, the flagged episodes that run on, "
                    "correct the gradient and measure the recall"
                )
            if settings.scorer == "stack":
                raise ValueError("the scorer `stack` cannot be refitted in training; choose another scorer")
            state.budget.audit_probability = settings.audit_probability or 1
        self._state = state
        if not self.chooses_tasks:  # it may have been saved by a gate that did
            state.answers = Answers()
        self._frozen = open_frozen_batch(state) if state.cascade else None
        self._latest = self._frozen
        self._queue = BatchQueue(state)
        self._clock = StepClock(state)
        self._entropy = fresh_entropy()
        self._names = UsedNames(state.highest_visit)
        self._opened: set[int] = set()
        self._refits = RefitSchedule(state, self._lock, self._spawn)

    def _take_serial(self) -> int:
        self._state.next_serial += 1
        return self._state.next_serial

    def _learn_from(self, example: Example, *, scored: bool) -> None:
        state = self._state
        outcome = example.outcome
        state.accounts.add(outcome, example.tokens)
        state.accounts.add_decisions(example)
        state.payoff.add(example)
        self._clock.see(outcome)
        self._warn_without_successes()
        if self._frozen:
            return
        # Partial credits are sampled: the episode that completes a whole success stands for that success.
        whole_before = int(state.budget.successes)
        state.budget.add(outcome.credit)
        completes_a_success = int(state.budget.successes) > whole_before
        if state.settings.mode == "off":
            return
        if (
            outcome.counts_partial_credit
            and outcome.reward is not None
            and not is_all_or_nothing(outcome.reward)
        ):
            warn_once(PARTIAL_CREDIT)
        if scored and completes_a_success:
            # No threshold can flag a success that was never scored. JSON has no infinity to say so.
            highest = -sys.float_info.max if example.highest_priority is None else example.highest_priority
            earlier = state.success_priorities[1 - RECENT_SUCCESSES :]
            state.success_priorities = [*earlier, (highest, outcome.weight)]
        past = self._add_to_history(example)
        if past:
            state.choice.add(outcome, example.tokens, past)
        # An abort hides the reward, but shows a collection how many tokens passed without a success.
        teaches = not outcome.errored if state.settings.aim == "collection" else outcome.reward is not None
        if teaches and outcome.turns:
            kept = replace(example, past=past, scores=())
            if state.settings.scorer == "behaviour" or not state.keeps_states:
                kept = kept.with_layers(())
            state.window.add(kept, most_episodes=state.settings.window, layer=state.kept_layer)

    def _add_to_history(self, example: Example) -> Past | None:
        """Add the episode to its task's history, and return that history as the episode could see it."""
        outcome = example.outcome
        if example.group is None:
            return None
        history = self._state.history
        before = example.group if example.history_before is None else example.history_before
        past = history.of(outcome.task, before)
        if outcome.reward is not None:
            reward = self._state.choice.clipped(outcome.reward)
            added = Past(
                episodes=1,
                successes=outcome.credit,
                finished=1,
                tokens=outcome.tokens,
                turns=outcome.turns,
                rewarded=1,
                reward=reward,
                squared_reward=reward**2,
            )
            history.add(outcome.task, example.group, added)
        elif outcome.aborted:
            history.add(outcome.task, example.group, _as_forecast(example, self._state.forecaster))
        return past

    def _warn_without_successes(self) -> None:
        accounts = self._state.accounts
        if accounts.episodes >= PATIENCE and not accounts.credit and not self._warned:
            self._warned = True
            log.warning(
                "No reward in %d episodes reached %g; if a lower reward is a success, set success_at "
                "(env.success_reward in a job's config)",
                accounts.episodes,
                self.settings.success_at,
            )

    # Refits.

    def drop_activations(self) -> None:
        """Forget all hidden states, and go on with a scorer that needs none. No batch may be open."""
        with self._lock:
            self._refits.cancel()
            state = self._state
            state.forecaster = None
            state.kept_layer = None
            state.next_fit_at = 0
            state.window.drop_states()


def _as_forecast(aborted: Example, forecaster: Forecaster | None) -> Past:
    """Count an aborted episode by its last forecast, or else a task's few survivors would speak for all."""
    scores = [score for score in aborted.scores if score is not None]
    failure = scores[-1] if scores else 1.0
    past = Past(episodes=1, successes=1 - failure)
    if forecaster is None:
        return past
    reward = forecaster.reward(failure)
    variances = aborted.outcome.variances
    variance = variances[-1] if variances else forecaster.variance(failure)
    return past._replace(rewarded=1, reward=reward, squared_reward=reward**2 + variance)


def _check_collection(state: GateState) -> None:
    if state.cascade is not None:
        raise ValueError(ONLINE_ONLY)
    for name in ("recall", "guarantee", "delta"):
        if name in state.given:
            raise ValueError(
                f'aim="collection" keeps whatever recall yields most for each token, so leave out {name}. To '
                'save the most tokens at a recall of your choice, use Gate(recall, stopping="one_coin")'
            )
    if not state.settings.audit_probability:
        raise ValueError(
            'aim="collection" needs audit_probability above 0, or else it could never find out that it stops '
            "too early"
        )


def _check_draws_differ(examples: list[Example]) -> None:
    """Each part knows only its own episodes, so only here can two of them be found to share a name."""
    draws = [example.draw for example in examples if example.draw is not None]
    if len(set(draws)) < len(draws):
        raise ValueError(
            "two episodes of this batch had the same task, visit and sample, and so the same random draw, "
            "which biases their advantages. Number a group's samples across all the parts"
        )


def _check_group_weights(examples: list[Example], answers: Answers) -> None:
    for example in examples:
        outcome = example.outcome
        if not outcome.errored and answers.of(outcome.task, example.group) not in (
            None,
            outcome.group_weight,
        ):
            raise ValueError(
                "a group of this batch lacks the weight that `wants` gave it, which biases its advantages. "
                "Ask `wants` about every group before you send out the batch's parts"
            )
