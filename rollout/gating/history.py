"""Finds the turns that are new in the messages that a loop passes at each check.

Most loops only append, and then only the new messages are read. Others drop old messages, shorten them, or
put a summary in their place. The turns that have been counted are then recognised in what is left: by being
the same objects, or else by what they say. Whatever follows the last of them is new.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..transcripts.messages import read_messages, read_reply
from ..transcripts.types import Message

_COMPARED_TURNS = 16
"""Two runs of turns that agree for this long are taken to be the same turns."""


class Turn(NamedTuple):
    reply: Message
    answers: list[Message]
    source: object = None
    """The caller's own object for the reply. A turn whose reply was never seen has none."""


class News(NamedTuple):
    """What a list of messages adds to the episode."""

    last_turn: int
    """The number of the last turn in the messages."""
    turns: Sequence[Turn] = ()
    before: Sequence[Message] = ()
    """What comes before the first new reply: the prompt, or answers that came after the last check."""


class _Mark(NamedTuple):
    """What a turn is recognised by. Only hashes are kept, since a message can be a whole document."""

    action: int
    """This survives the usual edits, such as the removal of old reasoning."""
    text: int
    answer: int | None

    @classmethod
    def of(cls, turn: Turn) -> "_Mark":
        said = read_reply(turn.reply)
        call_ids = [call["id"] for call in turn.reply.get("tool_calls", [])]
        return cls(
            action=hash((said.action.rpartition("</think>")[2].strip(), *call_ids)),
            text=hash(said.text),
            answer=hash(turn.answers[0]["content"]) if turn.answers else None,
        )

    def agrees_with(self, known: "_Mark") -> bool:
        """Whether this is the same as a known turn, whose answers may have come after its check."""
        return self.action == known.action and self.text == known.text and known.answer in (None, self.answer)


class MessageHistory:
    """Remembers the turns of one episode, so that each of them counts once."""

    def __init__(self) -> None:
        self._marks: list[_Mark] = []
        self._sources: list[object] = []
        """These are kept alive, or another object could take the id of one."""
        self._turn_by_id: dict[int, int | None] = {}
        """An object that has stood for several turns tells nothing, and has None."""
        self._messages: list[Any] | None = None
        """The list that brought the last turn, unless that turn came alone."""
        self._last_answers = 0
        self._usual_turns = 1
        """How many turns the loop brings at a time."""

    @property
    def last_came_alone(self) -> bool:
        return bool(self._marks) and self._messages is None

    def add(self, turn: Turn) -> None:
        """Remember a turn that came alone."""
        self._marks.append(_Mark.of(turn))
        self._sources.append(turn.source)
        key = id(turn.source)
        self._turn_by_id[key] = None if key in self._turn_by_id else len(self._marks)
        self._last_answers = len(turn.answers)
        self._messages = None

    def follow(self, messages: list[Any], *, final: bool) -> News:
        """Return what is new in `messages`, and remember it. They are `final` if no reply will follow."""
        news = self._find_news(messages, final)
        if news.turns:
            # The first list may hold any number of turns, since a loop need not check from the start.
            self._usual_turns = len(news.turns) if self._marks else 1
            for turn in news.turns:
                self.add(turn)
            self._messages = messages
        return news

    def _find_news(self, messages: list[Any], final: bool) -> News:
        last = self._messages
        if not self._marks or (last and len(messages) > len(last) and _begins_with(messages, last)):
            before, turns = _split(messages, start=len(last or ()))
            # If all turns are alike, the whole history begins like a window over its end.
            if not any(self._number_of(turn.source) for turn in turns):
                return News(len(self._marks) + len(turns), turns, before)
        news = self._by_identity(messages)
        if news:
            return news
        before, turns = _split(messages, start=0)
        if final and self.last_came_alone and len(turns) == 1 and not before:
            return self._new(turns)  # a loop that uses `add` gives its last reply alone, even if it repeats
        if last and _begins_with(last, messages):
            if self._only_looks_like_a_retry(messages, turns, same=len(messages) == len(last), final=final):
                return self._new(turns[-1:])
            return News(len(self._marks) - len(_split(last, start=len(messages))[1]))
        if turns:
            return self._by_content(messages, turns, final)
        # A summary has taken the place of every reply. Between two checks, that includes one that was never
        # seen. At the end, the loop may just as well have summarised after its last check.
        return self._new([] if final or not last else [Turn(reply={}, answers=[])])

    def _number_of(self, source: object) -> int | None:
        number = self._turn_by_id.get(id(source))
        return number if number and self._sources[number - 1] is source else None

    def _by_identity(self, messages: list[Any]) -> News | None:
        """Go by the latest turn whose reply is among the caller's objects, if that settles it."""
        latest = 0
        start = 0
        for position in reversed(range(len(messages))):
            number = self._number_of(messages[position])
            if number and number > latest:
                latest = number
                start = position
            if latest == len(self._marks):
                break
        if not latest or sum(each is messages[start] for each in messages) > 1:
            return None
        _, turns = _split(messages, start=start)
        if latest < len(self._marks):
            return News(latest) if len(turns) == 1 else None
        if not turns:
            return None
        if len(turns) == 1 and self._was_refilled(messages):
            return self._new(turns)
        return self._after(turns[0], turns[1:])

    def _was_refilled(self, messages: list[Any]) -> bool:
        """Whether a loop that shows one turn has written the next reply into the object of the last."""
        if not self._messages or not _begins_with(messages, self._messages):
            return False
        _, turns = _split(messages, start=0)
        return len(turns) == 1 and _Mark.of(turns[0]).action != self._marks[-1].action

    def _keeps_objects(self, messages: list[Any]) -> bool:
        """Whether the list shares a message with the last, and so has not been built anew."""
        return not set(map(id, messages)).isdisjoint(map(id, self._messages or ()))

    def _only_looks_like_a_retry(
        self, messages: list[Any], turns: list[Turn], *, same: bool, final: bool
    ) -> bool:
        """An agent that repeats itself in a trimmed history gives the `same` list again, or its start."""
        if not 0 < len(turns) < len(self._marks):
            return False
        if any(turns[-1].source is source for source in self._sources):
            return False
        if same and len(turns) > 1:  # a window slides into an equal one only if all its turns are alike
            return not final and len(set(map(_Mark.of, turns))) == 1
        return self._keeps_objects(messages)

    def _by_content(self, messages: list[Any], turns: list[Turn], final: bool) -> News:
        marks = [_Mark.of(turn) for turn in turns]
        actions = [mark.action for mark in marks]
        known = [mark.action for mark in self._marks]
        count = len(known)
        if len(turns) > count and actions[:count] == known:
            return self._after(turns[count - 1], turns[count:])
        # These are the places at which the known turns may end. An agent may well repeat an action, so it
        # takes more than that to conclude that nothing is new.
        ends = [end for end in range(1, len(turns)) if actions[end - 1] == known[-1]]
        same_last_two = len(turns) > 1 and actions[-2:] == known[-2:]
        may_be_a_copy = not self._keeps_objects(messages)
        if len(turns) <= count and (
            same_last_two or (may_be_a_copy and marks[-1].agrees_with(self._marks[-1]))
        ):
            ends.append(len(turns))
        if ends:
            end = max(ends, key=lambda end: (self._evidence(marks, end, final), end))
            return self._after(turns[end - 1], turns[end:])
        if len(turns) > 1:
            for end in reversed(range(len(turns), count)):  # a late retry of an earlier check
                if actions == known[end - len(turns) : end]:
                    return News(end)
        # The last turn has been rewritten or dropped. What stands before the new turns may be a summary.
        if len(turns) > count:
            return self._new(turns[-max(self._usual_turns, len(turns) - count) :])
        return self._new(turns[-max(self._usual_turns, self._count_unknown(turns, marks)) :])

    def _count_unknown(self, turns: list[Turn], marks: list[_Mark]) -> int:
        """Count the last turns that are neither a known turn in other words, nor a summary."""
        actions = {mark.action for mark in self._marks}
        answers: Counter[int | None] = Counter(mark.answer for mark in self._marks if mark.answer is not None)
        unknown = 0
        for mark in reversed(marks):
            if mark.action in actions or answers[mark.answer] == 1:  # a usual answer identifies no turn
                break
            unknown += 1
        # A summary comes first, and no tool answers it.
        may_be_a_summary = not any(answer["role"] == "tool" for answer in turns[0].answers)
        return unknown - 1 if unknown == len(turns) and may_be_a_summary else unknown

    def _evidence(self, marks: list[_Mark], end: int, final: bool) -> float:
        """Weigh the guess that `marks[:end]` ends with the last known turn."""
        evidence = 0.0
        for mark, known in zip(reversed(marks[:end]), reversed(self._marks[-_COMPARED_TURNS:]), strict=False):
            if mark.action != known.action:
                break
            evidence += 1 + mark.agrees_with(known)
        # A list that has changed usually has new turns, which outweighs the agreement of as many old ones.
        may_be_repeated = final or len(marks) == len(self._marks)
        is_repeated = may_be_repeated and marks[-1].agrees_with(self._marks[-1])
        if len(marks) - end == self._usual_turns and not is_repeated:
            evidence += 2 * self._usual_turns + 0.5  # an old turn gives at most 2, and the half breaks a tie
        return evidence

    def _after(self, last_known: Turn, turns: list[Turn]) -> News:
        return News(len(self._marks) + len(turns), turns, before=last_known.answers[self._last_answers :])

    def _new(self, turns: list[Turn]) -> News:
        return News(len(self._marks) + len(turns), turns)


def _split(messages: list[Any], start: int) -> tuple[list[Message], list[Turn]]:
    """Read the messages from `start` on. Returns those before the first reply, and the turns."""
    before: list[Message] = []
    turns: list[Turn] = []
    for message, position in read_messages(messages, start=start, any_role=True):
        if message["role"] == "assistant":
            turns.append(Turn(reply=message, answers=[], source=messages[position]))
        elif turns:
            turns[-1].answers.append(message)
        else:
            before.append(message)
    return before, turns


def _begins_with(messages: list[Any], start: list[Any]) -> bool:
    """Lists compare their items by identity first, so this reads none of the messages that a loop keeps."""
    try:
        return messages[: len(start)] == start
    except (ValueError, RuntimeError):  # copies that hold arrays or tensors cannot be compared
        return False
