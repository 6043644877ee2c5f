"""Finds an episode's turns in its requests and their replies.

An agent may repeat a request, trim or rewrite its history, or send one growing prompt. So the proxy keeps a
transcript of its own, which only grows. A reply enters it when the next request comes, since only then is it
known whether the agent kept it, and which choice or which retry.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..transcripts.messages import convert, read_reply
from ..transcripts.types import Message
from .dialects import Request
from .memory import Footprint
from .recording import Recording
from .replies import Reply, is_blank

QUOTED_CHARACTERS = 40
"""A text that holds this much of a reply's start is taken to quote it."""
TELLING_CHARACTERS = 20
"""A shorter text may be found in another by chance."""


def count_replies(messages: Iterable[Message]) -> int:
    return sum(message["role"] == "assistant" for message in messages)


class _Sequel(NamedTuple):
    """What a request shows of the agent's use of the last reply. A reward shows nothing."""

    echo: Message | None = None
    """The agent's own copy of the reply."""
    new_text: str = ""
    """What it has added to a prompt into which it writes its history."""
    has_no_reply: bool = False
    """Whether it has no new reply, though earlier requests had theirs."""
    only_appends: bool = False
    """Whether it is the last request with more messages, none of which is a reply."""


class Conversation:
    def __init__(self, request: Request, calls: list[Recording]) -> None:
        """`calls` are those that were made with the first request."""
        self._set_opening(request)
        self.examples = count_replies(request.messages)
        """The number of assistant messages in a few-shot prompt. They are not turns."""
        self.last_request = request
        self.sends_history = False
        """Whether a request has been seen to hold an earlier one, or its reply."""
        self.sends_replies = False
        """Whether a request has been seen to hold a reply as an assistant's message."""
        self._rewrites_history = False
        self._prompt_grew = False
        key = request.key
        self._seen = {key}
        self._waiting = {key: calls}
        """For each request whose reply is not yet a turn, this holds the calls that were made with it."""
        self._rewound: tuple[int, Recording] | None = None
        """The latest call that repeated an earlier turn's request."""

    def add(self, request: Request, recording: Recording, *, retried: bool) -> bool:
        """Add the turn that a request reports. Returns False for a repeat, which adds nothing."""
        key = request.key
        messages = request.messages
        # An assistant message at the very end is the opening of the reply that is being asked for.
        end = len(messages)
        while end and messages[end - 1]["role"] == "assistant":
            end -= 1
        after_reply = end
        while after_reply and messages[after_reply - 1]["role"] != "assistant":
            after_reply -= 1
        echo = messages[after_reply - 1] if after_reply else None

        if key in self._seen and (retried or not self._has_looped(key, echo)):
            if key in self._waiting:  # its reply may take the place of the earlier one
                self._waiting[key].append(recording)
            else:
                self._rewound = (key, recording)
            return False

        last = self.last_request.messages
        unchanged = _common_length(last, messages)
        start = after_reply if unchanged == len(messages) else max(after_reply, unchanged)
        answers = [dict(message) for message in messages[start:end]]
        has_replies = count_replies(messages) > self.examples
        history_in_prompt = bool(answers) and after_reply <= unchanged and not has_replies
        earlier = _text(last[start]) if start < len(last) else ""
        has_new_reply = count_replies(messages[unchanged:]) > 0
        sequel = _Sequel(
            echo=echo,
            new_text=_new_text(_text(answers[0]), earlier) if history_in_prompt else "",
            has_no_reply=self.sends_replies and not has_new_reply,
            only_appends=unchanged == len(last) < len(messages) and not has_new_reply,
        )

        self._follow_rewind(echo)
        replies = self._take_replies(sequel)
        if replies and history_in_prompt:
            self._note_growth(replies[-1], earlier=earlier, now=_text(answers[0]), new_text=sequel.new_text)
            answers[0]["content"] = sequel.new_text.removeprefix(_text(replies[-1]).strip()).lstrip()
        if not (replies or has_replies or self._waiting or self.turns):
            self._set_opening(request)  # the first prompt got no reply that was kept
        elif replies or sequel.only_appends:  # otherwise the answers are old ones, trimmed after a failure
            self._extend(replies + answers)
        self.sends_replies |= has_replies
        self.sends_history |= has_replies or (sequel.only_appends and bool(replies))
        self._rewrites_history |= unchanged < len(last)
        self.last_request = request
        self._waiting[key] = [recording]
        self._seen.add(key)
        return True

    @property
    def held(self) -> int:
        """The bytes of memory that the transcript and the last request take, if they share no text."""
        return self._footprint.size + self.last_request.footprint.size

    def close(self) -> None:
        """Add the last replies, which no request has answered."""
        self._extend(self._take_replies(_Sequel(), closing=True))

    def take_last_calls(self) -> list[Recording]:
        """Give up the calls of the last request, which turn out to be another episode's."""
        return self._waiting.pop(self.last_request.key, [])

    def latest_replies(self) -> list[Message]:
        """Return the replies that are not yet turns."""
        calls = (call for calls in self._waiting.values() for call in calls)
        return [choice for call in calls for choice in call.reply().choices]

    def _set_opening(self, request: Request) -> None:
        self.opening = request.messages
        self.messages = convert(request.messages, prompt=len(request.messages))
        self._footprint = Footprint().plus(self.messages)
        self.size = _size(self.messages)
        self.turns = 0

    def _note_growth(self, reply: Message, *, earlier: str, now: str, new_text: str) -> None:
        """Learn whether the agent writes its history into its prompt, or sends only its observation."""
        grew = len(now) > len(earlier) > 0 and now.startswith(earlier)
        telling = grew or len(_text(reply)) >= TELLING_CHARACTERS
        self.sends_history |= (grew and self._prompt_grew) or (telling and quotes(new_text, reply))
        self._prompt_grew = grew

    def _extend(self, messages: list[Message]) -> None:
        self.messages += messages
        self.turns += count_replies(messages)
        self.size += _size(messages)
        self._footprint = self._footprint.plus(messages)

    def _has_looped(self, key: int, echo: Message | None) -> bool:
        """An agent that trims its history and is stuck sends the same request again, as a new turn."""
        if not self._rewrites_history:
            return False
        if key not in self._waiting:
            return True
        return any(_is_echo(echo, call.reply().choices) for call in self._waiting[key])

    def _follow_rewind(self, echo: Message | None) -> None:
        """If the agent went back to an earlier turn and goes on from there, that new reply is a turn too."""
        if self._rewound is None:
            return
        key, call = self._rewound
        self._rewound = None
        if _is_echo(echo, call.reply().choices) and not _is_echo(echo, self.latest_replies()):
            self._waiting[key] = [call]

    def _take_replies(self, sequel: _Sequel, *, closing: bool = False) -> list[Message]:
        """Return one reply for each waiting request that has been answered, if the agent kept it."""
        taken = []
        alone = len(self._waiting) == 1
        for key, calls in list(self._waiting.items()):
            kept = [
                call.reply()
                for call in reversed(calls)
                if call.begun and _was_kept(call, sequel, alone=alone, closing=closing)
            ]
            if kept:
                taken.append(_kept_choice(kept, sequel))
                del self._waiting[key]
            elif all(call.ended or call.reply().whole for call in calls):  # a retry is now a new request
                del self._waiting[key]
                self._seen.remove(key)
        return taken


def _was_kept(call: Recording, sequel: _Sequel, *, alone: bool, closing: bool) -> bool:
    """Whether a call's reply is a turn. `alone` says that no other request of the episode was waiting."""
    reply = call.reply()
    dropped = alone and sequel.has_no_reply and sequel.only_appends
    if reply.whole and not reply.failed:
        return not dropped
    if all(map(is_blank, reply.choices)):
        return False
    if not sequel.only_appends and _uses_start_of(reply, sequel):
        return True
    if reply.failed or not (call.ended or closing):
        return False
    if call.complete:  # some servers never send a reason for finishing
        return not dropped
    # The agent stopped reading, either at a stop word of its own or because it gave up waiting.
    return not (sequel.has_no_reply or sequel.only_appends)


def _uses_start_of(reply: Reply, sequel: _Sequel) -> bool:
    """Whether the agent has gone on with the start of a stream, which it may never close."""
    kept = _text(sequel.echo).strip() if sequel.echo else ""
    for choice in reply.choices:
        text = _text(choice).strip()
        if kept and text.startswith(kept):
            return True
        if text and sequel.new_text.startswith(text[:QUOTED_CHARACTERS]):
            return True
    return _is_echo(sequel.echo, reply.choices)


def _kept_choice(replies: list[Reply], sequel: _Sequel) -> Message:
    """Return the choice that the agent kept, or else the first of a whole reply, with its count of tokens."""
    choices = []
    for reply in sorted(replies, key=lambda reply: not reply.whole):
        usage = {} if reply.tokens is None else {"usage": {"completion_tokens": reply.tokens}}
        choices += [choice | usage for choice in reply.choices]
    if not choices:  # the proxy could not read the reply
        return sequel.echo or {"role": "assistant", "content": ""}
    if len(choices) > 1 and sequel.echo:
        said = _said(sequel.echo)
        choices.sort(key=lambda choice: _said(choice) != said)
    elif len(choices) > 1:
        choices.sort(key=lambda choice: not quotes(sequel.new_text, choice))
    return choices[0]


def _text(message: Message) -> str:
    return message.get("content") or ""


def _size(messages: list[Message]) -> int:
    return len(json.dumps(messages))


def _said(message: Message) -> tuple[str, str]:
    """Return a reply's text and its action, which survive whatever form an agent stores it in."""
    return _text(message).strip(), "".join(read_reply(message).action.split())


def _is_echo(echo: Message | None, choices: list[Message]) -> bool:
    return echo is not None and any(_said(choice) == _said(echo) for choice in choices)


def quotes(text: str, reply: Message) -> bool:
    start = _text(reply).strip()[:QUOTED_CHARACTERS]
    return bool(start) and start in text


def _new_text(text: str, earlier: str) -> str:
    """For an agent that writes its history into one message, return what is new in it."""
    if text.startswith(earlier) and text != earlier:
        return text[len(earlier) :].lstrip()
    lines = text.splitlines(keepends=True)
    unchanged = _common_length(lines[:-1], earlier.splitlines(keepends=True))
    return "".join(lines[unchanged:]).lstrip()


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
