"""Counts what the simple rules read, for a loop that applies a limit which `doomcut evaluate` advised."""

from typing import NamedTuple

from .transcript import Transcript
from .types import Messages


class Counts(NamedTuple):
    """An episode's totals so far."""

    characters: int
    """The length of its replies, which a token cap counts in logs that have no counts of tokens."""
    errors: int
    """How many of its turns were answered with an error."""
    repeats: int
    """How many of its turns repeated an earlier action."""


def counts(messages: Messages) -> Counts:
    """Count an episode's messages so far, exactly as `doomcut evaluate` counts them in logs."""
    transcript = Transcript(characters=True)
    transcript.read(messages, signals={})
    text = transcript.checkpoints[-1].text if transcript.checkpoints else None
    return Counts(
        characters=sum(transcript.tokens),
        errors=text.errors if text else 0,
        repeats=text.repeats if text else 0,
    )
