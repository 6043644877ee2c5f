"""The prompt before an episode, and the formats in which a reply gives its action."""

import json
import re
import textwrap
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ValidationError

ActionFormat = Literal["react", "bare", "json"]

FORMAT = "{format}"
"""In instructions, stands for the request to reply in the action format."""
ANY_TEXT = "<any text>"
"""In an action that an environment offers, stands for whatever the policy writes there."""

_REQUESTS: dict[ActionFormat, str] = {
    "react": "Reply in exactly this form:\nThought: your reasoning, in a sentence or two\nAction: one action",
    "bare": "Reply with one action.",
    "json": 'Reply with JSON alone: {"thought": "your reasoning, in a sentence", "action": "one action"}',
}
REMINDERS: dict[ActionFormat, str] = {
    "react": "Reply with 'Thought:' and your reasoning, then exactly one line that starts with 'Action:'.",
    "bare": "Reply with one action on one line.",
    "json": 'Reply with one JSON object that has the keys "thought" and "action", and nothing else.',
}
CUT_OFF_NOTICE = "Your reply was too long, so nothing was done."

_ACTION_LINE = re.compile(r"Action:\s*(.*)")
_QUOTED = re.compile(
    r"""(?s:```.*?```|\"{3}.*?\"{3})|`[^`\n]*+`|(?<![\d\\])"(?:[^"\\\n]|\\.)*+"|(?<!\w)'[^'\n]*+'(?!\w)"""
)
_NEXT_PART = re.compile(r"^(?:Observation|Thought):", re.MULTILINE)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


@dataclass(frozen=True)
class Prompt:
    """The chat before an episode's first observation."""

    instructions: str
    action_format: ActionFormat
    examples: tuple[tuple[str, str], ...] = ()
    """(observation, reply) pairs, shown as earlier turns."""
    own_reminder: str | None = None

    @property
    def reminder(self) -> str:
        """The answer to a reply that does not parse."""
        return self.own_reminder or REMINDERS[self.action_format]

    def messages(self) -> list[dict[str, str]]:
        instructions = self.instructions.replace(FORMAT, _REQUESTS[self.action_format])
        messages = [{"role": "system", "content": instructions}] if instructions else []
        for observation, reply in self.examples:
            messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": reply}]
        return messages

    def in_format(self, action_format: ActionFormat | None) -> "Prompt":
        """Return the prompt with its examples written in another format. None keeps its own."""
        if action_format is None or action_format == self.action_format:
            return self
        examples = tuple(
            (observation, write_reply(parse_action(reply, self.action_format) or "", action_format))
            for observation, reply in self.examples
        )
        return Prompt(self.instructions, action_format, examples)


class _JsonReply(BaseModel):
    action: str


def after_thinking(reply: str) -> str | None:
    """Return what follows the thinking block, or None if the reply never stopped thinking."""
    # A reply may end a block that it did not open. One that quotes the tag, as in code, does not end it.
    ends = _unquoted(reply, "</think>")
    answer = reply
    if ends:
        answer = reply[ends[-1] :]
    elif reply.lstrip().startswith("<think>"):
        answer = reply.rpartition("</think>")[2]  # a stray quotation mark may have hidden the end
    return None if answer.lstrip().startswith("<think>") else answer


def _unquoted(text: str, marker: str) -> list[int]:
    """Return where the marker ends, each time that it stands outside quotation marks and code."""
    if marker not in text:
        return []
    blanked = _QUOTED.sub(lambda quoted: " " * len(quoted[0]), text)
    return [found.end() for found in re.finditer(re.escape(marker), blanked)]


def parse_action(reply: str, action_format: ActionFormat, one_line: bool = True) -> str | None:
    """The action in a reply, or None when it holds none or more than one.

    Unless `one_line`, what follows `Action:` runs to the reply's end, or to an observation that it makes up.
    """
    answer = (after_thinking(reply) or "").strip()
    if not answer:
        return None
    if action_format == "json":
        fenced = _FENCED.fullmatch(answer)
        try:
            return _JsonReply.model_validate_json(fenced[1] if fenced else answer).action.strip() or None
        except ValidationError:
            return None
    if action_format == "bare":
        return answer.partition("\n")[0].strip()
    starts = [found.start() + len("Action:") for found in _ACTION_LINE.finditer(answer)]
    if len(starts) > 1:
        starts = _unquoted(answer, "Action:")
    if len(starts) != 1:
        return None
    action = answer[starts[0] :]
    if one_line:
        return action.lstrip().partition("\n")[0].strip() or None
    return textwrap.dedent(_NEXT_PART.split(action)[0].lstrip(" ")).strip() or None


def write_reply(action: str, action_format: ActionFormat) -> str:
    """Write a reply that holds the action, for examples and demonstrations."""
    thought = f"I should {action}."
    if action_format == "json":
        return json.dumps({"thought": thought, "action": action}, ensure_ascii=False)
    return f"Thought: {thought}\nAction: {action}" if action_format == "react" else action
