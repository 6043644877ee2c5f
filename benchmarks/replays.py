"""Replay a stored collection through real gates, for each estimator's variance times its cost."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from doomcut import Gate, Outcome, Session, advantages
from doomcut.rollout import Episode
from doomcut.rollout.gating.settings import Settings as GateSettings
from doomcut.rollout.gating.types import Signal

from .rl.job import GROUP
from .sheets import Sheet
from .sketches import Sketched

Settings = Mapping[str, Any]
"""A gate's, and perhaps `signals`: `tokens` (the default), `logprobs`, or `activation` as well as those.

With `one_number`, every turn gets the episode's corrected reward, less the mean of the group's others.
"""

_WHOLE = {"skip_below": 0}
GATES: dict[str, Settings] = {
    "One random draw at the flag": _WHOLE | {"baseline": "group", "stopping": "one_coin"},
    "A baseline for each turn, no aborts": _WHOLE | {"mode": "shadow"},
    "That, and one random draw": _WHOLE | {"stopping": "one_coin"},
    "That, and gradual stopping instead": _WHOLE,
    "The default: that, and a learner that skips": {},
    "The default, with the group's baseline": {"baseline": "group"},
    "The default, with log-probabilities": {"signals": "logprobs"},
    "The default, with activations too": {"signals": "activation"},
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


class Ratios(NamedTuple):
    """Each is an estimator's figure over that of plain RLOO."""

    variance: float
    tokens: float
    product: float
    learnt: float
    recall: float


class Replayed(NamedTuple):
    """Each has a row for each group."""

    gradients: np.ndarray
    tokens: np.ndarray
    learnt: np.ndarray
    """The tokens that a learner reads, prompts and observations included."""
    successes: np.ndarray

    def against(self, plain: "Replayed", rows: slice) -> Ratios:
        variance = self.gradients[rows].var(axis=0).sum() / plain.gradients[rows].var(axis=0).sum()
        tokens = self.tokens[rows].sum() / plain.tokens[rows].sum()
        return Ratios(
            variance=variance,
            tokens=tokens,
            product=variance * tokens,
            learnt=self.learnt[rows].sum() / plain.learnt[rows].sum(),
            recall=self.successes[rows].sum() / plain.successes[rows].sum(),
        )


def run_through(session: Session, episode: Episode, signals: str = "tokens") -> Outcome:
    """Shows a stored episode to the session, as if it were live."""
    messages = [{"role": "user", "content": episode.first_observation}]
    given: dict[str, Signal] = {}
    for index, turn in enumerate(episode.steps):
        messages += turn.messages()
        given = {"tokens": turn.tokens} if signals == "tokens" else turn.signals()
        if signals == "activation" and episode.activations is not None:
            given["activation"] = dict(zip(episode.layers, episode.activations[index], strict=True))
        if index + 1 < episode.calls and session.check(messages, **given).stop:
            return session.finish(None)
    return session.finish(episode.reward, messages, success=None, **given)


def gated(episodes: Sequence[Episode], settings: Settings, seed: int) -> tuple[Gate, list[Outcome]]:
    own = {name: value for name, value in settings.items() if name not in ("signals", "one_number")}
    gate = Gate(**own, seed=seed)
    outcomes = []
    for episode in episodes:
        session = gate.start(episode.spec.task, episode.spec.visit, episode.spec.sample)
        outcomes.append(run_through(session, episode, settings.get("signals", "tokens")))
    return gate, outcomes


def capped(episode: Episode, turns: int) -> Outcome:
    """Returns its outcome under a cap, with which an episode that needs more turns fails."""
    if episode.calls <= turns:
        return episode.outcome
    tokens = sum(turn.tokens for turn in episode.steps[:turns])
    return replace(episode.outcome, turns=turns, tokens=tokens, reward=0, success=False)


def one_number_each(group: Sequence[Outcome]) -> list[list[float]]:
    """Returns the advantages that RLOO makes of the corrected rewards."""
    rewards = np.array([each.corrected_reward for each in group], dtype=float)
    centred = rewards - (rewards.sum() - rewards) / (len(group) - 1)
    return [[value] * each.turns for value, each in zip(centred.tolist(), group, strict=True)]


def measure(data: Sketched, outcomes: Sequence[Outcome], one_number: bool = False) -> Replayed:
    advantages_of = one_number_each if one_number else advantages
    rows = []
    for start in range(0, len(outcomes), GROUP):
        rows += advantages_of(outcomes[start : start + GROUP])
    gradients = []
    learnt = []
    for episode, sketch, row in zip(data.episodes, data.sketches, rows, strict=True):
        gradients.append(row @ sketch[: len(row)])
        # A learner reads an episode up to its last turn with an advantage.
        ends = [turn.start + turn.tokens for turn, value in zip(episode.steps, row, strict=False) if value]
        learnt.append(max(ends, default=0))

    def by_group(values: list) -> np.ndarray:
        return np.add.reduceat(np.array(values, dtype=float), np.arange(0, len(values), GROUP))

    return Replayed(
        gradients=by_group(gradients),
        tokens=by_group([outcome.tokens for outcome in outcomes]),
        learnt=by_group(learnt),
        successes=by_group([bool(outcome.success) for outcome in outcomes]),
    )


def figures(replays: list[Replayed], plain: Replayed, gains: Sequence[float | None] = ()) -> list[str]:
    """Returns a row of the table, for an estimator's replays and the net gains that their gates estimated."""
    second_half = [each.against(plain, slice(len(plain.tokens) // 2, None)) for each in replays]
    warm = Ratios(*np.mean(second_half, axis=0))
    whole = Ratios(*np.mean([each.against(plain, slice(None)) for each in replays], axis=0))
    product = f"{warm.product:.3f}"
    if len(replays) > 1:
        products = [each.product for each in second_half]
        product += f" ({min(products):.3f} to {max(products):.3f})"
    estimates = [1 / gain for gain in gains if gain]
    return [
        f"{warm.variance:.3f}",
        f"{warm.tokens:.3f}",
        product,
        f"{np.mean(estimates):.3f}" if estimates else "",
        f"{warm.learnt:.3f}",
        f"{whole.product:.3f}",
        f"{whole.recall:.3f}",
    ]


def compare(data: Sketched, gates: Mapping[str, Settings], seeds: int) -> Sheet:
    plain = measure(data, [episode.outcome for episode in data.episodes])
    rows = []
    for name, settings in gates.items():
        one_number = bool(settings.get("one_number"))
        replays = []
        gains = []
        for seed in range(1 if settings.get("mode") == "shadow" else seeds):
            gate, outcomes = gated(data.episodes, settings, seed)
            replays.append(measure(data, outcomes, one_number))
            if not one_number:  # the gate's own estimate is for a number each turn
                gains.append(gate.metrics()["payoff/net_gain_estimated"])
        rows.append([name, *figures(replays, plain, gains)])
    for turns in CAPS:
        replay = measure(data, [capped(episode, turns) for episode in data.episodes])
        rows.append([f"A cap of {turns} turns (biased)", *figures([replay], plain)])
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
