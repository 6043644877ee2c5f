"""One episode's decisions, its random draw and its weight. It lives in the process that runs the episode."""

import itertools
import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ...calibration.priority import NO_TREND
from ..types import EpisodeSpec, Terms, reaches
from .course import Course
from .dataset import Example
from .outcome import Counted, Outcome
from .predictor import START, Query, Verdict
from .settings import Settings
from .transcript import Checkpoint, Messages, Signal, Transcript

log = logging.getLogger(__name__)
warn_once = lru_cache(maxsize=64)(log.warning)

REMEMBERED_GROUPS = 4096
"""The latest groups, within which sessions are numbered when their caller gives no `sample`."""


@dataclass(frozen=True)
class Decision:
    """The answer of `Session.check`."""

    stop: bool
    """Whether to abort the episode now."""
    flagged: bool
    """Whether the episode has been flagged, now or earlier. It is true for an audit too, which runs on."""
    score: float | None
    """The predicted chance of failure, or None if the gate has none to give."""
    reason: str
    """The decision and its cause, in plain words."""
    counted: Counted
    """How tokens were counted: `tokens` (from your signals), `usage` (from the reply) or `characters`."""


class SessionSource(ABC):
    """What a session needs of a gate, whether that is in this process or in another."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.dropped: deque[tuple[int, int | None]] = deque()
        """The rule and the audit of each session never finished. A destructor may not lock, or call Ray."""
        self._samples = lru_cache(maxsize=REMEMBERED_GROUPS)(lambda _task, _visit: itertools.count())

    def start(
        self,
        task: str,
        visit: int | None = None,
        sample: int | None = None,
        *,
        seed: int | None = None,
        terms: Terms | None = None,
    ) -> "Session":
        """Begin an episode of `task`, and return its `Session`.

        - `visit` is the number of the episode's group (the rollouts of one task that are compared with each
          other), and must rise over time. It keeps a group out of
          [its own task's history](scorers.md#a-tasks-history).
        - `sample` is the episode's number in its group. By default, it is the order in which this process
          starts them.

        The random draw that chooses between abort and audit follows from the seed, `task`, `visit` and
        `sample`. To give two runs the same draws, pass both numbers, and use each pair only once in a run.
        `seed` replaces the gate's seed. `terms` is for the trainer integrations, which get it from
        `open_batch` and report the episode to `close_batch`.
        """
        named = None if visit is None else int(visit)
        joined, number = (terms, 0) if terms else self.admit(str(task), named)
        if sample is None:
            sample = 0 if visit is None else next(self._samples(str(task), visit))
        visit, seed = number if named is None else named, self.settings.seed if seed is None else seed
        spec = EpisodeSpec(str(task), visit, int(sample), seed)
        return Session(self, spec, joined, reports=terms is None, numbered=named is not None)

    @abstractmethod
    def admit(self, task: str, visit: int | None = None) -> tuple[Terms, int]:
        """A new episode's terms, and a visit number that has not been used."""

    @abstractmethod
    def decide(self, queries: list[Query]) -> list[Verdict]: ...

    async def adecide(self, query: Query) -> Verdict:
        return self.decide([query])[0]

    @abstractmethod
    def observe(self, example: Example) -> None: ...


class Session:
    """One episode, made by `Gate.start`. Call `check` between turns, and `finish` at the end.

    A session that is never finished is counted in `episodes/lost`. The gate learns nothing from it.
    """

    def __init__(
        self, gate: SessionSource, spec: EpisodeSpec, terms: Terms, reports: bool, numbered: bool = True
    ) -> None:
        self.spec, self.terms = spec, terms
        self._group, self._before = (spec.visit, spec.visit) if numbered else (terms.period, terms.period - 1)
        self.outcome: Outcome | None = None
        self._gate, self._reports = gate, reports
        self._transcript, self._trend = Transcript(terms.characters, terms.text), NO_TREND
        self._decisions: dict[int, Decision] = {}
        self._course = Course(terms)
        self._stop: Decision | None = None
        self._audit: int | None = None

    def __del__(self) -> None:
        if self._reports and self.outcome is None:
            self._gate.dropped.append((self.terms.rule, self._audit))

    @property
    def may_stop(self) -> bool:
        """Whether the next check could abort. If not, the next reply can start before `acheck` returns."""
        return self.terms.aborts and self._course.may_fall

    @property
    def peak(self) -> float | None:
        """The highest [priority](calibration.md#methods) so far, which is what the threshold is compared
        with.
        """
        return self._course.peak

    def check_start(self) -> Decision:
        """Optional, before the first reply: ask whether to skip the episode. `acheck_start` is async.

        The gate skips some episodes of [tasks that always end the same way](advantages.md#settled-tasks). If
        `stop` is true, call `finish(None)`, and pass that outcome to `advantages` with the rest of its group.
        """
        asked = self._ask_start()
        return self._take(asked, self._gate.decide([asked])[0]) if isinstance(asked, Query) else asked

    async def acheck_start(self) -> Decision:
        asked = self._ask_start()
        return self._take(asked, await self._gate.adecide(asked)) if isinstance(asked, Query) else asked

    def check(self, messages: Messages, **signals: Signal) -> Decision:
        """Decide whether the episode goes on. Call it wherever another reply would follow, even after a flag.

        `messages` is the whole episode so far, as dicts in OpenAI's or Anthropic's format, or as one string
        that grows. A gate that was fitted on dicts does not score a string, nor the other way round. Set
        `is_error` on a tool's message if its text does not read as an error.

        Every assistant message counts as a turn, so leave out few-shot examples. Asking again about the same
        turn gives the same answer, so retries are safe.

        The `signals` are optional, and describe the last turn:

        - `tokens`: how many it generated. Without this, the gate counts `logprobs`, then tries the reply's
          `usage.completion_tokens`, and then counts characters.
        - `logprobs`: one for each generated token.
        - `activation`: a hidden state as a flat array, or a dict of them by layer number.
        - `error`, `malformed`, `context_tokens`: these replace what the gate would guess from the messages.
        - Any other name: a number of your own, such as a critic's value. A cascade made from
          [a table of scores](calibration.md#from-a-table-of-scores) needs `score`.

        The gate uses the signals that it was fitted with, so pass the same ones at every turn. If one is
        missing or not finite, the episode runs on, `reason` names the signal, and `gate/unanswered` counts
        it.
        """
        asked = self._ask(messages, signals)
        return self._take(asked, self._gate.decide([asked])[0]) if isinstance(asked, Query) else asked

    async def acheck(self, messages: Messages, **signals: Signal) -> Decision:
        """The async form of `check`, which does not block the event loop on a `SharedGate`.

        Await it before the next check and before `finish`. A late answer is not used, which biases the
        advantages.
        """
        asked = self._ask(messages, signals)
        return self._take(asked, await self._gate.adecide(asked)) if isinstance(asked, Query) else asked

    def finish(self, reward: float | None, messages: Messages | None = None, **signals: Signal) -> Outcome:
        """End the episode, let the gate learn from it, and return its `Outcome`.

        Pass the final `messages` and `signals`, as for `check`. After an abort or an error, pass None as the
        reward: an error is never a reward of 0. Any reward that comes after an abort is ignored.
        """
        if self.outcome:
            return self.outcome
        reward, transcript = None if reward is None or self._stopped else float(reward), self._transcript
        if reward is not None and not math.isfinite(reward):
            raise ValueError(f"the reward must be a finite number, or None if it is unknown, not {reward}")
        if messages is not None and not (self._stopped and isinstance(messages, str)):
            transcript.read(messages, signals)
        elif reward is not None:
            transcript.read_last(signals)
        success = None if reward is None else reaches(reward, self._gate.settings.success_at)
        task, tokens, skip_below = self.spec.task, transcript.tokens, self.terms.skip_below
        self.outcome = Outcome(
            *(task, len(tokens), reward, success, self._stopped),
            **self._course.fields(),
            tokens=sum(tokens),
            counted=transcript.counted,
            rule=self.terms.rule,
            skip_below=skip_below,
            skip_draw=skip_below and self._draws[1],
        )
        if self._reports:
            self._gate.observe(self.example())
        return self.outcome

    def if_it_ended(self, reward: float) -> Outcome:
        """The forecasts and weights that it would have if it ended now with this reward. Nothing changes."""
        return Outcome(self.spec.task, len(self._transcript.tokens), reward, None, **self._course.fields())

    def example(self) -> Example:
        """After `finish`, for `Gate.close_batch`. It can be pickled, and `rewarded` adds a late reward.

        A session that was started with `terms` keeps no activations for it.
        """
        if self.outcome is None:
            raise RuntimeError("finish the session before you ask for its example")
        transcript, scores = self._transcript, self.scores if self.terms.scored else []
        asked = [each for each in transcript.checkpoints if each.turn in self._decisions]
        read = transcript.tokens, transcript.prefilled, asked, scores
        places = self._audit, self._group, self._before
        return Example(self.outcome, self.spec.task, *read, *places, peak=self.peak)

    @property
    def scores(self) -> list[float | None]:
        """The score after each turn, up to the last that was checked."""
        turns = range(1, max(self._decisions, default=0) + 1)
        return [decision and decision.score for decision in map(self._decisions.get, turns)]

    @cached_property
    def _draws(self) -> list[float]:
        """For the audit, and for the learner's skip."""
        return self.spec.stream("audit").random(2).tolist()

    @property
    def _coin(self) -> float:
        return self._draws[0]

    @property
    def _stopped(self) -> bool:
        return self._stop is not None

    def _ask_start(self) -> Query | Decision:
        if self.outcome or self._transcript.tokens:
            raise RuntimeError("check_start belongs before the episode's first reply")
        if 0 in self._decisions:
            return self._decisions[0]
        if not self.terms.settled:
            return Decision(
                False, False, None, "The gate is not skipping this task.", self._transcript.counted
            )
        return self._query(START)

    def _ask(self, messages: Messages, signals: dict[str, Signal]) -> Query | Decision:
        if self.outcome:
            raise RuntimeError("this session is finished; start another for the next episode")
        turn = self._transcript.read(messages, signals)
        if self._stop and self._decisions.get(turn, self._stop).stop:
            return self._stop
        if turn and turn in self._decisions:
            return self._decisions[turn]
        if not turn or turn < len(self._transcript.tokens):
            return Decision(False, False, None, "There is no new reply to score.", self._transcript.counted)
        checkpoint, layer = self._transcript.checkpoints[-1], self.terms.layer
        if checkpoint.activations and not self._reports:  # they are large, and the caller has them
            self._transcript.checkpoints[-1] = checkpoint._replace(activations={})
        if not self.terms.scored:
            return self._decided(turn, None, self.terms.note)
        if len(checkpoint.activations) > 1:  # the others are kept for fitting, and need not travel
            wanted = {key: state for key, state in checkpoint.activations.items() if key == layer}
            checkpoint = checkpoint._replace(activations=wanted)
        return self._query(checkpoint)

    def _query(self, checkpoint: Checkpoint) -> Query:
        course, task = self._course, (self.spec.task, self._before)
        coin = self._coin if course.may_fall else None
        so_far = course.flag_turn is not None, course.chance, self._audit
        return Query(self.terms.rule, checkpoint, self._trend, coin, *task, *so_far)

    def _take(self, query: Query, verdict: Verdict) -> Decision:
        turn, forecast, course = query.checkpoint.turn, verdict.forecast, self._course
        if turn in self._decisions:  # a retry overtook this call
            return self._decisions[turn]
        if forecast is None:
            warn_once("An episode runs on without a score, since %s", verdict.problem)
            return self._decided(turn, None, f"It runs on without a score, since {verdict.problem}.")
        self._trend = forecast.trend
        if self.terms.prior and (self.outcome or turn < max(self._decisions, default=0)):
            warn_once("An answer came late, which biases the advantages; await each acheck")
        if not self.outcome and not self._stop:
            course.add(turn, verdict)
            self._audit = verdict.audit if self._audit is None else self._audit
        action = "It goes on"
        if self._coin >= course.chance:
            action = "Aborted"
        elif course.flag_turn is not None:
            why = "as an audit" if course.chance < 1 else "since the gate is not allowed to abort it now"
            action = f"Flagged at turn {course.flag_turn}, it runs on {why}"
        unit = "characters" if query.checkpoint.characters else "tokens"
        seen = (
            f"after turn {turn} and {query.checkpoint.tokens:,} {unit}" if turn else "before its first turn"
        )
        found = f"its failure score is {forecast.score:.2f}" + (verdict.cause and f"; {verdict.cause}")
        return self._decided(turn, forecast.score, f"{action}: {seen}, {found}.")

    def _decided(self, turn: int, score: float | None, reason: str) -> Decision:
        flagged = self._course.flag_turn is not None
        stop = flagged and self._coin >= self._course.chance
        self._decisions[turn] = decision = Decision(stop, flagged, score, reason, self._transcript.counted)
        self._stop = self._stop or (decision if stop else None)
        return decision
