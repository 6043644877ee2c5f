"""Finds an episode's turns in its requests and their replies.

An agent may repeat a request, trim or rewrite its history, or send one growing prompt. So the proxy keeps a
transcript of its own, which only grows. A reply enters it when the next request comes, since only then is it
known which choice or which retry the agent kept.
"""

from collections.abc import Iterable, Sequence

from ..transcripts.messages import convert, read_reply, text_of
from ..transcripts.types import Message
from .dialects import Reply
from .recording import Recording


def count_replies(messages: Iterable[Message]) -> int:
    return sum(message["role"] == "assistant" for message in messages)


class Conversation:
    def __init__(self, request: list[Message], recording: Recording) -> None:
        self.messages = convert(request, prompt=len(request))
        """These are in the form that `read_transcripts` gives, so a gate sees the same live as in logs."""
        self.examples = count_replies(request)
        """The number of assistant messages in a few-shot prompt. They are not turns."""
        self._last_request = request
        self._rewrites_history = False
        self._seen = {_key(request)}
        self._waiting = {_key(request): [recording]}
        """For each request whose reply is not yet a turn, this holds the calls that were made with it."""

    def add(self, request: list[Message], recording: Recording, *, retried: bool) -> bool:
        """Add the turn that a request reports. Returns False for a repeat, which adds nothing."""
        key = _key(request)
        # An assistant message at the very end is the opening of the reply that is being asked for.
        end = len(request)
        while end and request[end - 1]["role"] == "assistant":
            end -= 1
        after_reply = end
        while after_reply and request[after_reply - 1]["role"] != "assistant":
            after_reply -= 1
        # The echo is the agent's own copy of the last reply.
        echo = request[after_reply - 1] if after_reply else None

        if key in self._seen and (retried or not self._has_looped(key, echo)):
            if key in self._waiting:  # its reply may take the place of the earlier one
                self._waiting[key].append(recording)
            return False

        unchanged = _common_length(self._last_request, request)
        start = after_reply if unchanged == len(request) else max(after_reply, unchanged)
        answers = convert(request[start:end])
        replies = self._take_replies(echo)
        history_in_prompt = after_reply <= unchanged and count_replies(request) <= self.examples
        if replies and answers and history_in_prompt:
            earlier = self._last_request[start].get("content") if start < len(self._last_request) else ""
            answers[0]["content"] = _new_text(answers[0]["content"] or "", text_of(earlier), replies[-1])
        if replies:
            self.messages += replies + answers
        if unchanged < len(self._last_request):
            self._rewrites_history = True
        self._last_request = request
        self._waiting[key] = [recording]
        self._seen.add(key)
        return True

    def close(self) -> None:
        """Add the last replies, which no request has answered."""
        self.messages += self._take_replies(echo=None, closing=True)

    def _has_looped(self, key: int, echo: Message | None) -> bool:
        """An agent that trims its history and is stuck sends the same request again, as a new turn."""
        if not self._rewrites_history:
            return False
        if key not in self._waiting:
            return True
        choices = (choice for call in self._waiting[key] for choice in call.reply().choices)
        return echo is not None and any(_said(choice) == _said(echo) for choice in choices)

    def _take_replies(self, echo: Message | None, *, closing: bool = False) -> list[Message]:
        """Return one reply for each waiting request that has been answered."""
        taken = []
        for key, calls in list(self._waiting.items()):
            replies = []
            for call in reversed(calls):
                reply = call.reply()
                over = reply.whole or call.ended or closing or _was_abandoned(reply, echo)
                if call.begun and over and not reply.failed:
                    replies.append(reply)
            if replies:
                taken.append(_kept_choice(replies, echo))
                del self._waiting[key]
            elif all(call.ended for call in calls):  # they all failed, so a retry is a new request
                del self._waiting[key]
                self._seen.remove(key)
        return convert(taken)


def _kept_choice(replies: list[Reply], echo: Message | None) -> Message:
    """Return the choice that the agent kept, or else the first of a whole reply, with its count of tokens."""
    choices = []
    for reply in sorted(replies, key=lambda reply: not reply.whole):
        choices += [choice | {"usage": {"completion_tokens": reply.tokens}} for choice in reply.choices]
    if not choices:  # the proxy could not read the reply
        return (echo or {"role": "assistant", "content": ""}) | {"usage": {"completion_tokens": None}}
    if echo and len(choices) > 1:
        choices.sort(key=lambda choice: _said(choice) != _said(echo))
    return choices[0]


def _key(request: list[Message]) -> int:
    """Requests that differ only in how they sample ask for the same turn, and get the same key."""
    return hash(tuple(str(value) for message in request for value in message.values()))


def _said(message: Message) -> tuple[str, str]:
    """Return a reply's text and its action, which survive whatever form an agent stores it in."""
    [plain] = convert([message])
    return (plain["content"] or "").strip(), read_reply(plain).action.strip()


def _was_abandoned(reply: Reply, echo: Message | None) -> bool:
    """Whether the agent has gone on with the start of this stream, which it may never close."""
    if not echo:
        return False
    kept = _said(echo)[0]
    return bool(kept) and any(_said(choice)[0].startswith(kept) for choice in reply.choices)


def _new_text(text: str, earlier: str, reply: Message) -> str:
    """For an agent that writes its history into one message, return what is new in it, less the reply."""
    if text.startswith(earlier) and text != earlier:
        text = text[len(earlier) :]
    else:
        lines = text.splitlines(keepends=True)
        unchanged = _common_length(lines[:-1], earlier.splitlines(keepends=True))
        text = "".join(lines[unchanged:])
    return text.lstrip().removeprefix((reply["content"] or "").strip()).lstrip()


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
