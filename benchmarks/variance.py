"""Replay a stored collection through real gates, for each estimator's variance times its cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from doomcut.rollout import Episode
from doomcut.rollout.gating import Gate, Outcome, Session, advantages
from doomcut.rollout.gating.dataset import describe, opening, outcome_of
from doomcut.rollout.gating.settings import Settings as GateSettings
from doomcut.rollout.gating.transcript import Signal

from .rl.job import GROUP
from .sheets import Sheet
from .sketches import Sketched

Settings = Mapping[str, Any]
"""A gate's, and perhaps `signals`: `tokens` (the default), `logprobs`, or `activation` as well as those.

With `one_number`, every turn gets the episode's corrected reward, less the mean of the group's others.
"""

_PLAIN_LOOP = {"skip_tasks": False}
"""As in a loop that never calls `check_start`."""
_WHOLE = _PLAIN_LOOP | {"skip_below": 0}
GATES: dict[str, Settings] = {
    "One random draw at the flag": _WHOLE | {"baseline": "group", "stopping": "one_coin"},
    "A baseline for each turn, no aborts": _WHOLE | {"mode": "shadow"},
    "That, and one random draw": _WHOLE | {"stopping": "one_coin"},
    "That, and gradual stopping instead": _WHOLE,
    "The default: that, and a learner that skips": _PLAIN_LOOP,
    "The default, with `check_start`": {},
    "The default, with `check_start` and `stop_successes`": {"stop_successes": True},
    "The default, with the group's baseline": _PLAIN_LOOP | {"baseline": "group"},
    "The default, with log-probabilities": _PLAIN_LOOP | {"signals": "logprobs"},
    "The default, with activations too": _PLAIN_LOOP | {"signals": "activation"},
    "One number for the episode": _WHOLE | {"one_number": True},
    "One number, and one random draw": _WHOLE | {"one_number": True, "stopping": "one_coin"},
}
CAPS = (4, 6, 8)


def read_settings(text: str) -> Settings:
    """From `key=value` words. Each is typed by its setting, since YAML would read `mode=off` as false."""
    kinds: dict[str, Any] = {
        name: field.rebuild_annotation() for name, field in GateSettings.model_fields.items()
    }
    kinds |= {"signals": Literal["tokens", "logprobs", "activation"], "one_number": bool}
    del kinds["seed"]  # --seeds sets it
    settings = {}
    for word in text.split():
        name, equals, value = word.partition("=")
        if not equals or name not in kinds:
            raise ValueError(f"--gate takes key=value, not {word!r}. The keys are {', '.join(kinds)}")
        try:
            settings[name] = TypeAdapter(kinds[name]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"--gate {word}: {error.errors()[0]['msg']}") from None
    return settings


class Replayed(NamedTuple):
    """Each has a row for each group."""

    gradients: np.ndarray
    tokens: np.ndarray
    learnt: np.ndarray
    """The tokens that a learner reads, prompts and observations included."""
    successes: np.ndarray

    def against(self, plain: "Replayed", rows: slice) -> np.ndarray:
        """Variance, tokens, their product, the learner's tokens and the recall, each over the plain one."""
        variance = self.gradients[rows].var(axis=0).sum() / plain.gradients[rows].var(axis=0).sum()
        tokens, learnt, recall = (
            a[rows].sum() / b[rows].sum() for a, b in zip(self[1:], plain[1:], strict=True)
        )
        return np.array([variance, tokens, variance * tokens, learnt, recall])


def run_through(session: Session, episode: Episode, signals: str = "tokens") -> Outcome:
    """A stored episode, as if it were live."""
    messages, given = opening(episode.first_observation), dict[str, Signal]()
    if session.check_start().stop:
        return session.finish(None)
    for index, turn in enumerate(episode.steps):
        added, known = describe(turn)
        messages += added
        given = dict[str, Signal](tokens=turn.tokens) if signals == "tokens" else known
        if signals == "activation" and episode.activations is not None:
            given["activation"] = dict(zip(episode.layers, episode.activations[index], strict=True))
        if index + 1 < episode.calls and session.check(messages, **given).stop:
            return session.finish(None)
    return session.finish(episode.reward, messages, **given)


def gated(data: Sketched, settings: Settings, seed: int) -> tuple[Gate, list[Outcome]]:
    own = {name: value for name, value in settings.items() if name not in ("signals", "one_number")}
    gate = Gate(**own, seed=seed)
    signals = settings.get("signals", "tokens")
    return gate, [
        run_through(gate.start(each.spec.task, each.spec.visit, each.spec.sample), each, signals)
        for each in data.episodes
    ]


def capped(data: Sketched, turns: float) -> list[Outcome]:
    """An episode that needs more turns fails."""
    return [
        outcome_of(
            each
            if each.calls <= turns
            else replace(each, steps=each.steps[: int(turns)], reward=0, success=False)
        )
        for each in data.episodes
    ]


def one_number_each(group: Sequence[Outcome]) -> list[list[float]]:
    """What RLOO makes of the corrected rewards."""
    rewards = np.array([each.corrected_reward for each in group], dtype=float)
    centred = rewards - (rewards.sum() - rewards) / (len(group) - 1)
    return [[value] * each.turns for value, each in zip(centred.tolist(), group, strict=True)]


def measure(data: Sketched, outcomes: Sequence[Outcome], one_number: bool = False) -> Replayed:
    rows, credit_of = [], one_number_each if one_number else advantages
    credits = (row for at in range(0, len(outcomes), GROUP) for row in credit_of(outcomes[at : at + GROUP]))
    for episode, sketch, outcome, row in zip(data.episodes, data.sketches, outcomes, credits, strict=True):
        ends = (turn.start + turn.tokens for turn, credit in zip(episode.steps, row, strict=False) if credit)
        rows.append((row @ sketch[: len(row)], outcome.tokens, max(ends, default=0), bool(outcome.success)))
    columns = map(np.array, zip(*rows, strict=True))
    return Replayed(*(each.reshape(-1, GROUP, *each.shape[1:]).sum(axis=1) for each in columns))


def compare(data: Sketched, gates: Mapping[str, Settings], seeds: int) -> Sheet:
    plain = measure(data, capped(data, np.inf))
    later, rows = slice(len(plain.tokens) // 2, None), []

    def add(name: str, replays: list[Replayed], estimates: list[float | None]) -> None:
        warm, whole = (
            np.array([each.against(plain, part) for each in replays]) for part in (later, slice(None))
        )
        variance, tokens, product, learnt, _ = (f"{each:.3f}" for each in warm.mean(axis=0))
        spread = f" ({warm[:, 2].min():.3f} to {warm[:, 2].max():.3f})" * (len(replays) > 1)
        estimate = f"{np.mean([1 / each for each in estimates if each]):.3f}" if any(estimates) else ""
        start, recall = (f"{each:.3f}" for each in whole.mean(axis=0)[[2, 4]])
        rows.append([name, variance, tokens, product + spread, estimate, learnt, start, recall])

    for name, settings in gates.items():
        runs = [
            gated(data, settings, seed) for seed in range(1 if settings.get("mode") == "shadow" else seeds)
        ]
        one_number = bool(settings.get("one_number"))  # the gate's own estimate is for a number each turn
        estimates = [gate.metrics()["payoff/net_gain_estimated"] for gate, _ in runs if not one_number]
        add(name, [measure(data, outcomes, one_number) for _, outcomes in runs], estimates)
    for turns in CAPS:
        add(f"A cap of {turns} turns (biased)", [measure(data, capped(data, turns))], [])
    header = [
        "Estimator",
        "Variance",
        "Tokens",
        "Product",
        "Own estimate",
        "Learner",
        "From the start",
        "Recall",
    ]
    note = (
        "Ratios to plain RLOO over the second half, while the gate goes on learning. The product from the "
        f"start, and the recall, are over all. {plain.successes.mean() / GROUP:.0%} of the episodes succeed."
    )
    return Sheet(f"A replay of {len(data.episodes):,} episodes", header, rows, note)
