"""Learns how a model marks its reasoning, if not by `<think>` tags, and finds the answer after it."""

import re
from dataclasses import dataclass

from .template import TAGS, Template

_CHANNEL = "<|channel|>"
_OTHER_CHANNEL = re.compile(r"<\|channel\|>(?!final)")
_BLOCKS = {
    "<|channel>": "<channel|>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
"""The tokens of Gemma, Mistral and Command, some of whose templates leave out the reasoning of an answer."""


@dataclass(frozen=True)
class Reasoning:
    closer: str
    """The control token that ends the reasoning."""
    opener: str | None = None
    """The control token that starts it, if it is a block inside the answer's message."""
    answer_header: str | None = None
    """The text that opens the answer, if reasoning is a message of its own, as for gpt-oss."""

    def answer_in(self, reply: str) -> str | None:
        """Return the reply's answer, or None if it has only reasoned."""
        if self.answer_header is None:
            answer = reply.rpartition(self.closer)[2]
            return None if self.opener and self.opener in answer else answer
        before, found, answer = reply.rpartition(self.answer_header)
        if not found or _OTHER_CHANNEL.search(before.rpartition(self.closer)[2]):
            return None
        return answer.partition(self.closer)[0]


def find_reasoning(template: Template, end_of_turn: str | None, ends_on_eos: bool) -> Reasoning | None:
    """Return how the model marks reasoning. `ends_on_eos` says whether an EOS closes earlier replies."""
    header = template.answer_header()
    if TAGS.search(header) or not template.control.search(header):
        header = None
    before, between = template.around_thought()
    closers = template.control.findall(between)
    if closers and not TAGS.search(between):
        if header and between.endswith(header):
            return Reasoning(closer=closers[0], answer_header=header)
        if closers[0] == end_of_turn:
            return Reasoning(closer=closers[0], answer_header=between)
        openers = template.control.findall(before)
        return Reasoning(closer=closers[0], opener=openers[-1] if openers else None)
    # The template renders no reasoning. But where the model writes a message's header itself, and no EOS
    # closes the message, it may write several.
    if header and end_of_turn and (_CHANNEL in template.controls.values() or not ends_on_eos):
        return Reasoning(closer=end_of_turn, answer_header=header)
    for opener, closer in _BLOCKS.items():
        if closer in template.controls.values():
            return Reasoning(closer=closer, opener=opener)
    return None
