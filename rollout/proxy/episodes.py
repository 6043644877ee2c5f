"""Keeps the open episodes, each with its session. Every one ends exactly once: rewarded, aborted or lost."""

import asyncio
import time
import uuid
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import NamedTuple

from ..gating import Gate, Outcome, Session
from ..gating.adapting import task_name
from ..gating.answers import MOST_ANSWERS
from ..gating.draws import REMEMBERED_GROUPS, stable_hash
from ..gating.outcome import is_success
from ..gating.types import Metrics
from ..transcripts.limits import LARGEST_RECORD, MIB
from ..transcripts.types import Message
from . import restarts
from .conversation import Conversation, count_replies
from .dialects import Request
from .errors import RefusalError, abort_error, warn_once, without_text
from .folder import Ending, Folder
from .memory import Memory
from .recording import Recording

COUNTS = ("requests", "ungated", "repeats", "gate_errors")
DISK_SECONDS = 20.0
"""An agent's answer waits this long for its transcript to be written."""
LARGEST_TRANSCRIPT = LARGEST_RECORD // 4
"""This leaves room for the last turn, so that every line of the log can be read back."""
COPIES = 2
"""A message is held in the episode's last request, and in its transcript."""
_NO_GROUP = (
    "/doomcut/wants was asked about this task, so the request needs the same group's name in "
    "X-Doomcut-Group. Without it, the gradient would be biased."
)


class Names(NamedTuple):
    """What a request's headers say of it. All but the episode may be empty."""

    episode: str
    task: str = ""
    group: str = ""
    attempt: str = ""

    def contradict(self, others: "Names") -> bool:
        return any(own and other and own != other for own, other in zip(self, others, strict=True))


@dataclass
class Episode:
    names: Names
    task: str
    """The task that the headers name, or else the one that the first prompt does."""
    conversation: Conversation
    replaced: list[Message] | None = None
    """The last request of the attempt whose name this one took."""
    session: Session | None = None
    """It is None if the gate has failed."""
    calls_in_flight: int = 0
    held: int = 0
    """The bytes that the proxy's memory counts for it."""
    last_active: float = field(default_factory=time.monotonic)


class Episodes:
    """Only the event loop's thread may use it."""

    def __init__(self, gate: Gate, folder: Folder, memory: Memory) -> None:
        self.gate = gate
        self.memory = memory
        self.counts = Counter[str]()
        self.open: dict[str, Episode] = {}
        self.ended = folder.endings
        self._folder = folder
        # This must forget a group no later than the gate forgets how many samples it had. Otherwise a group's
        # name that came back would repeat its draws.
        self._visit = lru_cache(maxsize=REMEMBERED_GROUPS)(lambda _task, _group: gate.take_visits(1)[0])
        self._asked_visits: OrderedDict[int, int] = OrderedDict()
        """The visits of the groups that were asked about, which must last as long as the gate's answers."""
        self._writing: dict[str, asyncio.Future[None]] = {}
        """The writes of transcripts that are under way, by episode."""

    def wants(self, task: str, group: str) -> bool:
        with self._surviving():
            visit = self._visit_of(task, group)
            self._asked_visits[stable_hash(task, group)] = visit
            if len(self._asked_visits) > MOST_ANSWERS:
                self._asked_visits.popitem(last=False)
            return self.gate.wants(task, visit)
        return True

    def admit(self, names: Names, request: Request, recording: Recording, *, retried: bool) -> Episode | None:
        """Return the open episode that a request belongs to, if any. Raises `RefusalError` to stop it."""
        episode = self.open.get(names.episode)
        if episode is None:
            return self._admit_to_closed(names, request, recording)
        conversation = episode.conversation
        self.memory.check(COPIES * (request.footprint.size - conversation.last_request.footprint.size))
        if self._restarts(episode, names, request.messages):
            successor = self._start_again(episode, names, request, [recording])
            successor.replaced = conversation.last_request.messages
            return successor
        if not names.attempt and restarts.began_with_last_request(conversation, request.messages):
            calls = conversation.take_last_calls()
            episode = self._start_again(episode, names, conversation.last_request, calls)
        is_new = episode.conversation.add(request, recording, retried=retried)
        self._hold(episode, episode.conversation.held)
        if not is_new:
            self.counts["repeats"] += 1
        elif episode.conversation.size > LARGEST_TRANSCRIPT:
            self.lose(names, f"its transcript grew over the limit of {LARGEST_TRANSCRIPT // MIB} MiB")
            return None
        else:
            self._check(episode)
        return episode

    def finish(
        self, episode: Episode, reward: float | None, *, success: bool | None = None, stop: str = ""
    ) -> None:
        """End an episode with its reward, or with the gate's reason to stop it."""
        messages = self._last_messages(episode)
        outcome = None
        if episode.session:
            with self._surviving():
                episode.session.finish(reward, messages, success=success)
            outcome = episode.session.outcome
        if outcome is None:  # the gate has failed, but the reward must still be stored
            if reward is not None and success is None:
                success = is_success(reward, self.gate.settings.success_at)
            outcome = Outcome(
                task=episode.task,
                turns=count_replies(messages),
                reward=reward,
                success=None if reward is None else success,
                aborted=bool(stop),
            )
        self._end(episode, outcome, stop=stop, success=None if reward is None else success)

    def lose(self, names: Names, loss: str) -> None:
        """Give up an episode of which a turn goes unseen. Its other turns would get wrong advantages."""
        warn_once("An episode is lost, and its requests are passed on ungated, since %s", loss)
        ending = self.ended.get(names.episode)
        if names.episode in self.open:
            self._end(self.open[names.episode], outcome=None, loss=loss).collected = False
        elif ending is None or ending.collected:
            ending = Ending(names.episode, examples=0, collected=False, loss=loss, task=names.task)
            self._folder.remember(ending)
            self._folder.write_start(ending)

    def expire(self, idle_seconds: float) -> None:
        """Give up the episodes that have been idle for this long."""
        deadline = time.monotonic() - idle_seconds
        for episode in list(self.open.values()):
            if not episode.calls_in_flight and episode.last_active <= deadline:
                with self._surviving():
                    self._end(episode, outcome=None)

    async def wait_for_disk(self, name: str) -> None:
        """Wait for the transcript of an episode that has ended. If its write failed, try again."""
        writing = self._writing.get(name)
        ending = self.ended.get(name)
        if writing is None and ending and not ending.stored and not ending.dropped:
            writing = self._folder.sync()
        if writing:
            await asyncio.wait([writing], timeout=DISK_SECONDS)

    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        with self._surviving():
            metrics |= self.gate.metrics()
        metrics |= {f"proxy/{name}": self.counts[name] for name in COUNTS}
        metrics["proxy/open_episodes"] = len(self.open)
        metrics["proxy/disk_errors"] = self._folder.errors
        metrics["proxy/transcripts_dropped"] = self._folder.dropped
        return metrics

    def _admit_to_closed(self, names: Names, request: Request, recording: Recording) -> Episode | None:
        ending = self.ended.get(names.episode)
        if ending is None or _begins_another(ending, names, request.messages):
            self.memory.check(COPIES * request.footprint.size, opens_episode=True)
            return self._start(names, request, [recording])
        if ending.stop:
            raise abort_error(ending.stop)
        warn_once("Requests of episodes that have been rewarded or lost are passed on ungated")
        return None

    def _restarts(self, episode: Episode, names: Names, request: list[Message]) -> bool:
        """Whether a request begins another episode under this one's name. Refuses it if that is unclear."""
        conversation = episode.conversation
        if episode.replaced and restarts.is_from_replaced_attempt(conversation, episode.replaced, request):
            if names.contradict(episode.names):  # the new attempt is known apart, and can go on
                raise _name_in_use(names, "Another agent has taken it.")
            self.lose(names, "two agents used its name at once")
            raise _name_in_use(names, "Two agents are using it at once, so the episode is lost.")
        if names.contradict(episode.names):
            if count_replies(request) > conversation.examples:
                raise _name_in_use(names, "It is open with another task, group or attempt.")
            return True
        if names.attempt and episode.names.attempt:
            return False
        start = restarts.classify(conversation, request)
        if start == "unclear":
            raise _name_in_use(
                names,
                "It is open, and this request has another prompt and none of its history. If the request "
                "does belong to it, send one value in X-Doomcut-Attempt with all its requests.",
            )
        return start == "restarts"

    def _start_again(
        self, episode: Episode, names: Names, request: Request, calls: list[Recording]
    ) -> Episode:
        warn_once("An agent started again under an open episode's name. Its earlier attempt is lost")
        self._end(episode, outcome=None)
        return self._start(names, request, calls)

    def _start(self, names: Names, request: Request, calls: list[Recording]) -> Episode:
        task = names.task or task_name(request.sent)
        if not names.group and self.gate.needs_visit(task):
            raise RefusalError(400, "doomcut_bad_request", _NO_GROUP)
        episode = Episode(names=names, task=task, conversation=Conversation(request, calls))
        with self._surviving():
            visit = self._visit_of(task, names.group) if names.group else None
            episode.session = self.gate.start(task, visit=visit)
        self.open[names.episode] = episode
        self._hold(episode, episode.conversation.held)
        self.ended.pop(names.episode, None)
        # Without this mark, a restarted proxy would take the episode's turns so far for a prompt.
        self._folder.write_start(_ending(episode, outcome=None))
        return episode

    def _visit_of(self, task: str, group: str) -> int:
        asked = self._asked_visits.get(stable_hash(task, group))
        return self._visit(task, group) if asked is None else asked

    def _hold(self, episode: Episode, size: int) -> None:
        self.memory.held += size - episode.held
        episode.held = size

    def _check(self, episode: Episode) -> None:
        decision = None
        if episode.session:
            with self._surviving():
                decision = episode.session.check(episode.conversation.messages)
        if decision and decision.stop:
            self.finish(episode, None, stop=decision.reason)
            raise abort_error(decision.reason)

    def _last_messages(self, episode: Episode) -> list[Message]:
        with self._surviving():
            episode.conversation.close()
        return episode.conversation.messages

    def _end(
        self,
        episode: Episode,
        outcome: Outcome | None,
        *,
        stop: str = "",
        success: bool | None = None,
        loss: str = Ending.loss,
    ) -> Ending:
        """`success` is what the agent said of the episode, apart from its reward."""
        names = episode.names
        del self.open[names.episode]
        self._hold(episode, 0)
        episode.session = None  # the gate counts a session that is let go unfinished as lost
        if outcome is None:
            stop_reason = "lost"
        elif stop:
            stop_reason = "aborted"
        else:
            stop_reason = "error" if outcome.reward is None else "rewarded"
        transcript = {
            "episode": names.episode,
            # A name may come back with the same messages, and the log's reader must not take that for a copy.
            "uuid": uuid.uuid4().hex,
            "task": episode.task,
            "unit": episode.task,
            "group": names.group or None,
            "reward": outcome.reward if outcome else None,
            **({} if success is None else {"success": success}),
            "stop_reason": stop_reason,
            "outcome": vars(outcome) if outcome else None,
            "messages": episode.conversation.messages if outcome else self._last_messages(episode),
        }
        ending = replace(_ending(episode, outcome), stop=stop, collected=not stop, loss=loss)
        writing = self._folder.write_end(ending, transcript)
        self._writing[names.episode] = writing
        writing.add_done_callback(partial(self._written, names.episode))
        return ending

    def _written(self, name: str, writing: asyncio.Future[None]) -> None:
        if self._writing.get(name) is writing:
            del self._writing[name]

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A failure of the gate must not fail the agent's request."""
        try:
            yield
        except Exception as error:
            self.counts["gate_errors"] += 1
            warn_once("The gate failed, and episodes run on without it: %s", without_text(error))


def _begins_another(ending: Ending, names: Names, request: list[Message]) -> bool:
    """Whether a request under the name of an episode that has ended is the first of a new one."""
    if names.contradict(Names(names.episode, task=ending.task, attempt=ending.attempt)):
        return True
    if not ending.collected or count_replies(request) > ending.examples:
        return False
    return not ending.opening or ending.opening == restarts.fingerprint(request)


def _ending(episode: Episode, outcome: Outcome | None) -> Ending:
    conversation = episode.conversation
    may_go_on_unseen = outcome is None and not conversation.sends_replies
    return Ending(
        episode=episode.names.episode,
        examples=conversation.examples,
        outcome=outcome,
        task=episode.names.task,
        attempt=episode.names.attempt,
        opening=restarts.fingerprint(conversation.opening) if may_go_on_unseen else "",
    )


def _name_in_use(names: Names, cause: str) -> RefusalError:
    advice = "Give each episode a name of its own."
    return RefusalError(
        409, "doomcut_name_in_use", f"The name {names.episode!r:.80} is in use. {cause} {advice}"
    )
