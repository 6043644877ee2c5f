"""Says in a few figures, and in one line, whether a training run gains by its gate."""

from dataclasses import dataclass

from .accounts import Estimate, with_interval
from .outcome import Outcome
from .state import GateState
from .timing import Step, Timing, Work
from .types import Metrics, Mode

FEWEST_SPARED = 100
"""Until so many episodes have been aborted or passed over, it is too early for a verdict."""
WINDOWS_OF_PAUSE = 4
"""Aborts that were not paying are tried again after this many of the gate's windows."""


@dataclass(frozen=True)
class RunVerdict:
    """Whether to keep the gate. Print it for one line, or log its `metrics()`.

    [The verdict](#the-verdict) explains each figure.
    """

    mode: Mode
    is_paused: bool
    episodes_spared: float
    """Those that were aborted, or that never started."""
    speedup: Estimate | None
    baseline_gain: float | None
    seconds_saved: float
    gpu_hours_saved: float
    groups_passed_over: int
    tokens_saved: float
    variance_added: float
    recall: float | None
    recall_bound: float | None

    @property
    def status(self) -> str:
        if self.mode != "abort":
            return "is only watching" if self.mode == "shadow" else "is off"
        if self.is_paused:
            return "has paused its aborts, which were not paying, and is still watching"
        if self.episodes_spared < FEWEST_SPARED or self.speedup is None:
            return "is warming up"
        if self.speedup.low > 1:
            return "is paying"
        return "is not paying" if self.speedup.high < 1 else "has shown no clear gain or loss"

    def metrics(self) -> Metrics:
        return {
            **with_interval("verdict/speedup_estimated", self.speedup),
            "verdict/baseline_gain_estimated": self.baseline_gain,
            "verdict/seconds_saved_estimated": self.seconds_saved,
            "verdict/gpu_hours_saved_estimated": self.gpu_hours_saved,
            "verdict/groups_passed_over": self.groups_passed_over,
            "verdict/tokens_saved_estimated": self.tokens_saved,
            "verdict/variance_added_estimated": self.variance_added,
            "verdict/recall_estimated": self.recall,
            "verdict/recall_bound": self.recall_bound,
            "verdict/aborts_paused": float(self.is_paused),
        }

    def __str__(self) -> str:
        line = f"doomcut {self.status}."
        if self.speedup is None or self.mode != "abort" or not self.episodes_spared:
            return line
        value, low, high = self.speedup
        line += (
            f" Estimated net speed-up {value:.2f}x ({low:.2f} to {high:.2f}):"
            f" {self.seconds_saved:,.0f} s and {self.tokens_saved:,.0f} tokens saved,"
            f" {self.groups_passed_over:,} groups passed over, variance {self.variance_added:+.0%}"
        )
        if self.recall is not None:
            line += f", recall {self.recall:.3f}"
        if self.recall_bound is not None:
            line += f" (at least {self.recall_bound:.3f})"
        if self.baseline_gain is not None:
            line += f". Its baseline is worth a further {self.baseline_gain:.2f}x"
        return line + "."


class StepClock:
    """Pairs each step that a trainer times with what the gate has counted since the step before."""

    def __init__(self, state: GateState) -> None:
        self._state = state
        self._counted = work_so_far(state)
        self._longest = 0

    def see(self, outcome: Outcome) -> None:
        self._longest = max(self._longest, outcome.tokens)

    def record(self, timing: Timing) -> None:
        state = self._state
        so_far = work_so_far(state)
        # One step has few audits, so what it saved is what it adds to the estimate for the whole run.
        work = so_far.since(self._counted)
        state.step_log.add(Step(timing, work, self._longest), decides=state.settings.mode == "abort")
        self._counted = so_far
        self._longest = 0
        self._pause_or_resume(timing)

    def _pause_or_resume(self, timing: Timing) -> None:
        state = self._state
        step_log = state.step_log
        if state.aborts_are_paused:
            # A pause may show that only the aborts kept an asynchronous trainer from waiting.
            if timing.token_seconds and not step_log.aborts_clearly_lose():
                state.aborts_paused_until = 0
        elif state.aborts_paused_until:  # the pause has run its course, and a new trial begins
            state.aborts_paused_until = 0
            step_log.steps_on_trial = 0
        elif step_log.aborts_clearly_lose():
            state.aborts_paused_until = state.accounts.episodes + WINDOWS_OF_PAUSE * state.settings.window

    def verdict(self) -> RunVerdict:
        state = self._state
        step_log = state.step_log
        work = work_so_far(state).since(step_log.earlier_work)
        recall = state.accounts.recall()
        bound = state.budget.recall_bound
        if recall and bound is not None:  # the bound has yet to see the batches that are open
            bound = min(bound, recall.value)
        seconds_saved = step_log.seconds_saved()
        decides = state.settings.mode == "abort"
        return RunVerdict(
            mode=state.settings.mode,
            is_paused=state.aborts_are_paused,
            episodes_spared=work.aborted + work.passed_over_episodes,
            speedup=step_log.speedup() if decides else None,
            baseline_gain=state.payoff.metrics()["payoff/baseline_gain_estimated"] if decides else None,
            seconds_saved=seconds_saved,
            gpu_hours_saved=seconds_saved * step_log.devices / 3600,
            groups_passed_over=round(work.passed_over_groups),
            tokens_saved=work.aborted_tokens + work.passed_over_tokens,
            variance_added=step_log.variance_added(),
            recall=recall.value if recall else None,
            recall_bound=bound,
        )


def work_so_far(state: GateState) -> Work:
    accounts = state.accounts
    variances = state.payoff.unfaded
    saved = accounts.tokens_saved()
    return Work(
        episodes=accounts.episodes,
        aborted=accounts.aborted,
        passed_over_groups=accounts.passed_over_groups,
        passed_over_episodes=accounts.passed_over_episodes(),
        tokens=accounts.generated,
        aborted_tokens=saved.value if saved else 0.0,
        passed_over_tokens=accounts.passed_over_tokens(),
        variance=variances.get("variance_before_skips", 0.0),
        variance_without_aborts=variances.get("variance_without_aborts", 0.0),
        variance_without_decisions=variances.get("variance_of_baseline", 0.0),
    )
