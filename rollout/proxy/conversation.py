"""## What counts as a turn

A *turn* is one reply of the upstream, with whatever the next request adds after the agent's last assistant
message. The gate decides before that request is passed on.

- Assistant messages in the first request are a few-shot prompt, and are not turns.
- A request that repeats the same messages adds no turn, and gets the same decision. The exception is an agent
  that trims its history, and is seen to have looped back to an earlier request.
- The agent may trim or rewrite its history, or send one growing prompt. The proxy keeps its own transcript,
  which only grows.
- With `n` above 1, the turn is the choice that the agent kept, or else the first. It counts the tokens of all
  the choices.
- If one episode sends different requests at once, each reply is a turn. So send side calls, such as a
  grader's, without the headers.
- An error from the upstream is not a turn, even under status 200. A stream that is cut off, or that the agent
  stops reading, is one, unless the request is repeated.
- A reply without `usage` is counted in characters. For streams, ask for
  `stream_options={"include_usage": true}`.
- Where the proxy cannot read a reply, it takes the agent's copy from the next request, and the last reply
  stays empty.
- Other paths, prompts of token ids, and requests with `conversation` or `background` are passed on ungated,
  with one notice.
"""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq

from ..gating.transcript import read_reply, text_of
from ..transcripts.messages import convert
from ..transcripts.types import Message
from .dialects import Reply
from .recording import Recording

_UNKNOWN: Message = {"role": "assistant", "content": ""}


def count_replies(request: Iterable[Message]) -> int:
    return sum(message["role"] == "assistant" for message in request)


class Conversation:
    def __init__(self, request: list[Message]) -> None:
        self.messages = convert(request, prompt=len(request))
        """In the form that `read_transcripts` gives, so that a gate sees the same live as in the logs."""
        self.examples = count_replies(request)
        """The assistant messages of a few-shot prompt, which are not turns."""
        self._last, self._forgets = request, False
        self._seen = {key := _key(request)}
        self._waiting: dict[int, list[Recording]] = {key: []}
        """For each request whose reply is not yet a turn: the calls that were made with it."""

    def take(self, request: list[Message], recording: Recording, retried: bool = False) -> bool:
        """False for a repeat, which adds nothing. Its reply takes the place of the earlier one."""
        key = _key(request)
        # An assistant message at the very end is the opening of the reply that is asked for.
        end = len(request) - count_replies(takewhile(_is_reply, reversed(request)))
        after = next((index + 1 for index in reversed(range(end)) if _is_reply(request[index])), 0)
        echo = request[after - 1] if after else None
        if key in self._seen and (retried or not self._loops(key, echo)):
            self._waiting.get(key, []).append(recording)
            return False
        common = sum(1 for _ in takewhile(bool, map(eq, self._last, request)))
        start = after if common == len(request) else max(after, common)
        answers = convert(request[start:end])
        if replies := self._replies(echo):
            if answers and after <= common and count_replies(request) <= self.examples:
                earlier = text_of(self._last[start].get("content")) if start < len(self._last) else ""
                answers[0]["content"] = _added(answers[0]["content"] or "", earlier, replies[-1])
            self.messages += [*replies, *answers]
        self._forgets |= common < len(self._last)
        self._last, self._waiting[key] = request, [recording]
        self._seen.add(key)
        return True

    def close(self) -> list[Message]:
        """With the last replies, which no request has answered."""
        self.messages += self._replies(None, closing=True)
        return self.messages

    def _loops(self, key: int, echo: Message | None) -> bool:
        """An agent that trims its history and is stuck sends the same request again, as a new turn."""
        if not self._forgets:
            return False
        if key not in self._waiting:
            return True
        choices = (choice for each in self._waiting[key] for choice in each.reply().choices)
        return echo is not None and any(_said(choice) == _said(echo) for choice in choices)

    def _replies(self, echo: Message | None, closing: bool = False) -> list[Message]:
        """One for each request that has been answered. Of several, it is the one that the agent kept."""
        replies = []
        for key, calls in list(self._waiting.items()):
            read = [(each.reply(), each.ended) for each in reversed(calls) if each.begun]
            over = (reply for reply, ended in read if reply.whole or ended or closing or _left(reply, echo))
            if not (done := [reply for reply in over if not reply.failed]):
                if all(each.ended for each in calls):  # they failed, and a retry is a new request
                    del self._waiting[key]
                    self._seen.remove(key)
                continue
            done.sort(key=lambda reply: not reply.whole)
            choices = [(choice, reply.tokens) for reply in done for choice in reply.choices]
            if echo and len(choices) > 1:
                choices.sort(key=lambda each: _said(each[0]) != _said(echo))
            chosen, tokens = choices[0] if choices else (echo or _UNKNOWN, None)
            replies.append(chosen | {"usage": {"completion_tokens": tokens}})
            del self._waiting[key]
        return convert(replies)


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _key(request: list[Message]) -> int:
    """Requests that differ only in how they sample ask for the same turn."""
    return hash(tuple(str(value) for message in request for value in message.values()))


def _said(message: Message) -> tuple[str, str]:
    [plain] = convert([message])
    return (plain["content"] or "").strip(), read_reply(plain)[1].action.strip()


def _left(reply: Reply, echo: Message | None) -> bool:
    """Whether the agent has gone on with the start of this stream, which it may never close."""
    kept = _said(echo)[0] if echo else ""
    return bool(kept) and any(_said(choice)[0].startswith(kept) for choice in reply.choices)


def _added(text: str, earlier: str, reply: Message) -> str:
    """For an agent that writes its history into one message: what is new in it, less the reply."""
    if text.startswith(earlier) and text != earlier:
        text = text[len(earlier) :]
    else:
        lines = text.splitlines(keepends=True)
        shared = sum(1 for _ in takewhile(bool, map(eq, lines[:-1], earlier.splitlines(keepends=True))))
        text = "".join(lines[shared:])
    return text.lstrip().removeprefix((reply["content"] or "").strip()).lstrip()
