"""One episode, told turn by turn: its scores, where it went wrong, and why it was stopped."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from ...rollout.gating.dataset import Example, example_of, messages_of
from ...rollout.gating.transcript import Message, prompt_of, read_reply, text_of
from ...rollout.types import Episode

SAMPLES = 3
"""Of the stopped failures, in a report. It has every success that was lost."""
EXCERPT = 400
"""Characters of a message, in a report."""
LEAST_RISE = 0.05


class Verdicts(NamedTuple):
    scores: Sequence[float] = ()
    flag_turn: int | None = None
    cause: str = ""


class Step(BaseModel, frozen=True):
    reply: str
    answer: str
    score: float | None


class Story(BaseModel, frozen=True):
    name: str
    """By which `doomcut show` finds it."""
    title: str
    success: bool | None
    prompt: str
    steps: list[Step]
    flag_turn: int | None
    wrong_turn: int | None
    explanation: list[str]


class Stories(BaseModel, frozen=True):
    """Those of a report."""

    format_version: int = 1
    stopped: list[Story] = []
    lost: list[Story] = []
    note: str = ""


def tell(
    name: str,
    source: str,
    messages: Sequence[Message],
    example: Example,
    verdicts: Verdicts,
    live: bool = False,
    most: int | None = EXCERPT,
) -> Story:
    """With `live`, the verdicts are those that the episode got, and not a replay's."""
    outcome, scores = example.outcome, [each if math.isfinite(each) else None for each in verdicts.scores]
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    steps = [
        Step(
            reply=_shorten(read_reply(messages[start])[1].reply, most),
            answer=_shorten(
                "\n".join(text_of(each.get("content")) for each in messages[start + 1 : end]), most
            ),
            score=scores[index] if index < len(scores) else None,
        )
        for index, (start, end) in enumerate(pairwise([*starts, len(messages)]))
    ]
    wrong_turn, wrong = _wrong_turn(scores[: verdicts.flag_turn])
    if outcome.success and not verdicts.flag_turn:
        wrong_turn, wrong = None, ""
    return Story(
        name=name,
        title=f"Episode {name}, task {_shorten(outcome.task, 80)}: {ending(example)}"
        + (source and f" ({source})"),
        success=outcome.success,
        prompt=_shorten(prompt_of(messages[: min(starts, default=len(messages))]), most and 3 * most),
        steps=steps,
        flag_turn=verdicts.flag_turn,
        wrong_turn=wrong_turn,
        explanation=list(filter(None, [wrong, _why(example, verdicts, live) if any(scores) else ""])),
    )


def tell_episode(episode: Episode, verdicts: Verdicts | None = None, most: int | None = EXCERPT) -> Story:
    """Of our collector. Without `verdicts`, by those that it got."""
    messages = messages_of(episode.first_observation, episode.steps)
    for index, turn in enumerate(episode.steps):
        if turn.action is None:
            messages[1 + 2 * index] = {"role": "assistant", "content": f"({turn.status})"}
    own = verdicts or Verdicts(episode.scores, episode.flag_round)
    return tell(episode.spec.episode_id, "", messages, example_of(episode), own, verdicts is None, most)


def ending(example: Example) -> str:
    outcome = example.outcome
    if outcome.reward is None:
        return "aborted" if outcome.aborted else "no reward"
    return f"{'success' if outcome.success else 'failure'}, reward {outcome.reward:g}"


def _wrong_turn(scores: list[float | None]) -> tuple[int | None, str]:
    """The turn of the largest rise in the score. The first counts as a rise from an even chance."""
    if not (known := [(turn, score) for turn, score in enumerate(scores, 1) if score is not None]):
        return None, ""
    rises = np.diff([0.5, *(score for _, score in known)])
    if rises[index := int(rises.argmax())] < LEAST_RISE:
        return None, "No one turn made it look worse."
    turn, score = known[index]
    if not index:
        return turn, f"It looked wrong from turn {turn}, with a failure score of {score:.2f}."
    return (
        turn,
        f"It went wrong at turn {turn}: its failure score rose from {known[index - 1][1]:.2f} to "
        f"{score:.2f}.",
    )


def _why(example: Example, verdicts: Verdicts, live: bool) -> str:
    if not (turn := verdicts.flag_turn):
        return "It never passed the gate's threshold, and so ran to its end."
    checkpoint, outcome = example.checkpoints[turn - 1], example.outcome
    unit = "characters" if checkpoint.characters else "tokens"
    action = (
        "The gate would stop it"
        if not live
        else "The gate stopped it"
        if outcome.aborted
        else "The gate flagged it"
    )
    why = f"{action} after turn {turn}, at a failure score of {verdicts.scores[turn - 1]:.2f}"
    why += f": {verdicts.cause}." if verdicts.cause else ", which passed its threshold."
    if text := checkpoint.text:
        counts = _count(text.errors, "error"), _count(text.repeats, "repeated action")
        why += f" So far: {checkpoint.tokens:,} {unit}, {', '.join(counts)}."
    if outcome.aborted:
        return why
    spared = sum(example.tokens[turn:])
    why += f" It ran on for {_count(outcome.turns - turn, 'more turn')} and {spared:,} {unit}"
    return why + {True: ", and succeeded.", False: ", and failed.", None: "."}[outcome.success]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _shorten(text: str, most: int | None) -> str:
    if most is None or len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"
