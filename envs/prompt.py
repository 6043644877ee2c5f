"""What the policy is told, and how its reply becomes an action."""

import re
from dataclasses import dataclass
from typing import Literal

ActionFormat = Literal["react", "bare"]

REMINDERS: dict[ActionFormat, str] = {
    "react": "Reply with 'Thought:' and your reasoning, then exactly one line that starts with 'Action:'.",
    "bare": "Reply with one action on one line.",
}
CUT_OFF_NOTICE = "Your reply was too long, so nothing was done."

_ACTION_LINE = re.compile(r"Action:\s*(.*)")


@dataclass(frozen=True)
class Prompt:
    """The chat before an episode's first observation."""

    instructions: str
    action_format: ActionFormat
    examples: tuple[tuple[str, str], ...] = ()
    """(observation, reply) pairs, shown as earlier turns."""

    @property
    def reminder(self) -> str:
        """The answer to a reply that does not parse."""
        return REMINDERS[self.action_format]

    def messages(self) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for observation, reply in self.examples:
            messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": reply}]
        return messages


def parse_action(reply: str, action_format: ActionFormat) -> str | None:
    """The action in a reply, or None when it holds none or more than one."""
    # Some chat templates open the thinking block in the prompt, so only its end is certain to be here.
    answer = reply.rpartition("</think>")[2].strip()
    if answer.startswith("<think>"):
        return None
    candidates = _ACTION_LINE.findall(answer) if action_format == "react" else answer.split("\n")[:1]
    if len(candidates) != 1:
        return None
    return candidates[0].strip() or None
