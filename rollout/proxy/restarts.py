"""Tells an agent that has started again under its episode's name from one that has compacted its history.

Both send a request without any of the replies so far. Merging two attempts would give one's reward to the
other's turns, and splitting an episode would lose its first turns.
"""

import re
from typing import Literal

from ...calibration.files import digest
from ..transcripts.messages import prompt_of
from ..transcripts.parts import text_of
from ..transcripts.types import Message
from .conversation import TELLING_CHARACTERS, Conversation, count_replies, quotes

Start = Literal["continues", "restarts", "unclear"]

ALIKE_SHARE = 0.7
"""Two texts that share this much of their words are taken for one prompt, with other details."""
COMPARED_CHARACTERS = 2**16
_WORD = re.compile(r"[\w-]+")
_FROM_A_DIGIT = re.compile(r"\d[\w-]*")
_FROM_A_ZERO = re.compile(r"0[\w-]*")
_SUMMARY = re.compile(r"summar|compact|condens|continu|previous|earlier|so far", re.IGNORECASE)


def classify(conversation: Conversation, request: list[Message]) -> Start:
    opening = conversation.opening
    # An agent that never sends its history may well come back to its first observation.
    if not conversation.sends_history or count_replies(request) > conversation.examples:
        return "continues"
    if request == opening:
        return "restarts"
    same_shape = [each["role"] for each in request] == [each["role"] for each in opening]
    if not same_shape:
        return "continues"
    if not conversation.sends_replies:  # its history is in its prompt, so all its requests are alike
        return "restarts" if fingerprint(request) == fingerprint(opening) else "continues"
    alike = [_is_alike(_text(first), _text(second)) for first, second in zip(opening, request, strict=True)]
    if all(alike):
        return "restarts"
    if opening[0]["role"] == "system" and not alike[0]:  # this is a sub-agent, or a side call
        return "continues"
    return "continues" if _refers_back(conversation, prompt_of(request)) else "unclear"


def began_with_last_request(conversation: Conversation, request: list[Message]) -> bool:
    """Whether a request shows that the one before it was a first request, though turns had been counted.

    An agent that starts again during its first turn looks like one that sends no history, until it does.
    """
    if conversation.sends_replies or not conversation.turns:
        return False
    last = conversation.last_request.messages
    if count_replies(request) != conversation.examples + 1 or request[: len(last)] != last:
        return False
    pairs = zip(conversation.opening, last, strict=False)
    return all(_is_alike(_text(first), _text(second)) for first, second in pairs)


def fingerprint(request: list[Message]) -> str:
    """Return a short text that is the same for one prompt with other details, in every process."""
    return digest([_without_details(_text(message)) for message in request])


def is_from_replaced_attempt(
    conversation: Conversation, replaced: list[Message], request: list[Message]
) -> bool:
    """Whether a request goes on from `replaced`, the last request of an attempt that was taken for dead."""
    skips_turns = count_replies(request) > count_replies(conversation.last_request.messages) + 1
    return skips_turns and request[: len(replaced)] == replaced


def _refers_back(conversation: Conversation, prompt: str) -> bool:
    """Whether a prompt holds the first one, the last answer or the last reply, or speaks of a summary."""
    first = prompt_of(conversation.opening)
    if first.strip() in prompt:
        return True
    last_answer = text_of(conversation.last_request.messages[-1]["content"]).strip()
    if prompt.strip() == last_answer or (len(last_answer) >= TELLING_CHARACTERS and last_answer in prompt):
        return True
    if any(quotes(prompt, reply) for reply in conversation.latest_replies()):
        return True
    return len(_SUMMARY.findall(prompt)) > len(_SUMMARY.findall(first))


def _is_alike(first: str, second: str) -> bool:
    words = _words(first)
    others = _words(second)
    if words < others:  # something was only added, such as a summary
        return False
    return len(words & others) >= ALIKE_SHARE * len(words | others)


def _text(message: Message) -> str:
    text = text_of(message["content"])
    half = COMPARED_CHARACTERS // 2
    return text if len(text) <= COMPARED_CHARACTERS else f"{text[:half]} {text[-half:]}"


def _words(text: str) -> set[str]:
    return set(_WORD.findall(_without_details(text)))


def _without_details(text: str) -> str:
    """Replace each word that has a digit by 0, since it is often a time, a counter or a random name."""
    # Cutting a word's end and then, backwards, its start is several times faster than trying every word.
    backwards = _FROM_A_DIGIT.sub("0", text)[::-1]
    return _FROM_A_ZERO.sub("0", backwards)[::-1]
