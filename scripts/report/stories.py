"""Tells one episode turn by turn: its scores, where it went wrong, and why it was stopped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, BaseModel

from ...envs.masking import mask_secrets
from ...rollout.gating.examples import Example
from ...rollout.gating.types import Message
from ...rollout.transcripts.messages import prompt_of, read_reply, text_of
from ...rollout.types import Episode

SAMPLES = 3
"""A report shows this many stopped failures, and every success that was lost."""
EXCERPT = 400
"""A report shows this many characters of a message."""
LEAST_RISE = 0.05

Masked = Annotated[str, AfterValidator(mask_secrets)]
"""People share stories, and those that an earlier release stored may hold keys."""


@dataclass(frozen=True, eq=False)
class Record:
    """An episode from any source, with what people need to find it and to read it."""

    name: str
    """Its number in the logs, or its id in a run."""
    example: Example
    messages: Sequence[Message]
    origin: str = ""
    """For logs, this is its file and line."""
    stand_ins: dict[int, str] = field(default_factory=dict)
    """The text to show for each reply, by its index, in which the collector found no action."""


@dataclass(frozen=True)
class Verdict:
    """What a gate made of an episode."""

    scores: Sequence[float] = ()
    flag_turn: int | None = None
    cause: str = ""
    live: bool = False
    """Whether the episode got this verdict while it ran, and not in a replay."""


class Step(BaseModel, frozen=True):
    reply: Masked
    answer: Masked
    score: float | None


class Story(BaseModel, frozen=True):
    name: str
    """`doomcut show` finds the episode by this name."""
    title: Masked
    success: bool | None
    prompt: Masked
    steps: list[Step]
    flag_turn: int | None
    wrong_turn: int | None
    explanation: list[Masked]


class Stories(BaseModel, frozen=True):
    """The episodes that a report shows."""

    format_version: int = 1
    stopped: list[Story] = []
    lost: list[Story] = []
    note: str = ""


def record_of(episode: Episode, example: Example | None = None) -> Record:
    return Record(
        name=episode.spec.episode_id,
        example=example or episode.example(),
        messages=episode.gate_messages(),
        stand_ins={
            index: f"({turn.status})" for index, turn in enumerate(episode.steps) if turn.action is None
        },
    )


def live_verdict(episode: Episode) -> Verdict:
    return Verdict(scores=episode.scores, flag_turn=episode.flag_round, live=True)


def tell(record: Record, verdict: Verdict, most: int | None = EXCERPT) -> Story:
    """Each message is shortened to `most` characters."""
    outcome = record.example.outcome
    messages = record.messages
    scores = [score if math.isfinite(score) else None for score in verdict.scores]
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    steps = []
    for index, (start, end) in enumerate(pairwise([*starts, len(messages)])):
        reply = record.stand_ins.get(index) or read_reply(messages[start]).text
        answer = "\n".join(text_of(each.get("content")) for each in messages[start + 1 : end])
        score = scores[index] if index < len(scores) else None
        steps.append(Step(reply=_shorten(reply, most), answer=_shorten(answer, most), score=score))

    wrong_turn = None
    explanation = []
    if any(score is not None for score in scores):
        if verdict.flag_turn or not outcome.success:
            wrong_turn, sentence = _wrong_turn(scores[: verdict.flag_turn])
            explanation.append(sentence)
        explanation.append(_why(record.example, verdict))
    title = f"Episode {record.name}, task {_shorten(outcome.task, 80)}: {ending(record.example)}"
    if record.origin:
        title += f" ({record.origin})"
    prompt = prompt_of(messages[: min(starts, default=len(messages))])
    return Story(
        name=record.name,
        title=title,
        success=outcome.success,
        prompt=_shorten(prompt, None if most is None else 3 * most),
        steps=steps,
        flag_turn=verdict.flag_turn,
        wrong_turn=wrong_turn,
        explanation=explanation,
    )


def ending(example: Example) -> str:
    outcome = example.outcome
    if outcome.reward is None:
        return "aborted" if outcome.aborted else "no reward"
    return f"{'success' if outcome.success else 'failure'}, reward {outcome.reward:g}"


def _wrong_turn(scores: list[float | None]) -> tuple[int | None, str]:
    """Find the turn of the largest rise in the score. The first counts as a rise from an even chance."""
    turns = [turn for turn, score in enumerate(scores, 1) if score is not None]
    known = [score for score in scores if score is not None]
    rises = np.diff(known, prepend=0.5)
    if rises.max(initial=0) < LEAST_RISE:
        return None, "No one turn made it look worse."
    index = int(rises.argmax())
    turn = turns[index]
    if index == 0:
        return turn, f"It looked wrong from turn {turn}, with a failure score of {known[0]:.2f}."
    rise = f"from {known[index - 1]:.2f} to {known[index]:.2f}"
    return turn, f"It went wrong at turn {turn}: its failure score rose {rise}."


def _why(example: Example, verdict: Verdict) -> str:
    turn = verdict.flag_turn
    if not turn:
        return "It never passed the gate's threshold, and so ran to its end."
    checkpoint = example.checkpoints[turn - 1]
    outcome = example.outcome
    unit = "characters" if checkpoint.characters else "tokens"
    action = "would stop"
    if verdict.live:
        action = "stopped" if outcome.aborted else "flagged"
    why = f"The gate {action} it after turn {turn}, at a failure score of {verdict.scores[turn - 1]:.2f}"
    why += f": {verdict.cause}." if verdict.cause else ", which passed its threshold."
    if checkpoint.text:
        errors = _count(checkpoint.text.errors, "error")
        repeats = _count(checkpoint.text.repeats, "repeated action")
        why += f" So far: {checkpoint.tokens:,} {unit}, {errors}, {repeats}."
    if outcome.aborted:
        return why
    spared = sum(example.tokens[turn:])
    why += f" It ran on for {_count(outcome.turns - turn, 'more turn')} and {spared:,} {unit}"
    return why + {True: ", and succeeded.", False: ", and failed.", None: "."}[outcome.success]


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _shorten(text: str, most: int | None) -> str:
    text = mask_secrets(text)  # first, since half a key would not be recognised
    if most is None or len(text) <= most:
        return text
    return f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"
