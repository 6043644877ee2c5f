"""The episodes that are open, each with its session. Every one ends once: rewarded, aborted or lost."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from ..gating import Gate, Outcome, Session
from ..gating.adapting import task_name
from ..gating.session import REMEMBERED_GROUPS
from ..transcripts.types import Message
from ..types import Metrics, reaches
from .conversation import Conversation, count_replies
from .endings import REMEMBERED, Ending, remember
from .errors import stopped, warn_once, without_text
from .folder import WAIT_SECONDS, Folder
from .recording import Recording

COUNTS = ("requests", "ungated", "repeats", "gate_errors")


class Names(NamedTuple):
    """From a request's headers. All but the episode's may be empty."""

    episode: str
    task: str
    group: str


@dataclass
class Episode:
    names: Names
    conversation: Conversation
    session: Session | None = None
    """None if the gate has failed."""
    calls: int = 0
    """In flight."""
    active: float = field(default_factory=time.monotonic)


class Episodes:
    """For the event loop's thread alone."""

    def __init__(self, gate: Gate, folder: Folder) -> None:
        self.gate, self.counts = gate, Counter[str]()
        self.open: dict[str, Episode] = {}
        self.ended, self._folder = folder.endings, folder
        self._visit = lru_cache(maxsize=REMEMBERED_GROUPS)(lambda _task, _group: gate.take_visits(1)[0])
        """No more than the gate counts samples for, or a name that came back would repeat its draws."""
        self._writing: dict[str, asyncio.Future[bool]] = {}
        """The transcripts that are not known to be on disk."""

    def admit(self, names: Names, request: list[Message], call: Recording, retried: bool) -> Episode | None:
        """Raises the stop of an aborted episode. None for a request that is no part of an open one."""
        if not (episode := self.open.get(names.episode)):
            ending = self.ended.get(names.episode)
            if ending and not (ending.collected and count_replies(request) <= ending.examples):
                if ending.stop:
                    raise stopped(ending.stop)
                warn_once("Requests of episodes that have been rewarded or lost are passed on ungated")
                return None
            episode = self._start(names, request)
            episode.conversation.take(request, call)
        elif not episode.conversation.take(request, call, retried):
            self.counts["repeats"] += 1
        elif stop := self._check(episode):
            self.finish(episode, None, stop)
            raise stopped(stop)
        if names.task not in ("", episode.names.task):
            warn_once("An open episode was named with another task; give each episode a name of its own")
        return episode

    def finish(self, episode: Episode, reward: float | None, stop: str = "") -> Ending:
        messages, session = self._close(episode), episode.session
        if session:
            with self._surviving():
                session.finish(reward, messages)
        if not (outcome := session and session.outcome):
            success = None if reward is None else reaches(reward, self.gate.settings.success_at)
            outcome = Outcome(episode.names.task, count_replies(messages), reward, success, bool(stop))
        return self._end(episode, outcome, stop)

    def expire(self, idle_seconds: float) -> None:
        since = time.monotonic() - idle_seconds
        for episode in [each for each in self.open.values() if not each.calls and each.active <= since]:
            self._close(episode)
            self._end(episode, None)

    async def stored(self, name: str) -> bool:
        """Whether the transcript of an episode that has ended is in the file."""
        if not (writing := self._writing.get(name)):
            return True
        await asyncio.wait([writing], timeout=WAIT_SECONDS)
        return writing.done() and writing.result()

    async def sync(self) -> None:
        names = list(self._writing.items())
        if await self._folder.sync():
            for name, writing in names:
                if self._writing.get(name) is writing:
                    del self._writing[name]

    def metrics(self) -> Metrics:
        own: Metrics = {}
        with self._surviving():
            own |= self.gate.metrics()
        own |= {f"proxy/{name}": self.counts[name] for name in COUNTS}
        own |= {"proxy/open_episodes": len(self.open), "proxy/disk_errors": self._folder.errors}
        return own | {"proxy/transcripts_dropped": self._folder.dropped}

    def _start(self, names: Names, request: list[Message]) -> Episode:
        conversation = Conversation(request)
        episode = Episode(names._replace(task=names.task or task_name(request)), conversation)
        with self._surviving():
            task = episode.names.task
            episode.session = self.gate.start(task, self._visit(task, names.group) if names.group else None)
        self.open[names.episode] = episode
        self.ended.pop(names.episode, None)
        # Without this, a proxy that is restarted would take the episode's turns so far for a prompt.
        self._folder.note(Ending(names.episode, conversation.examples))
        return episode

    def _check(self, episode: Episode) -> str:
        if episode.session:
            with self._surviving():
                decision = episode.session.check(episode.conversation.messages)
                return decision.reason if decision.stop else ""
        return ""

    def _close(self, episode: Episode) -> list[Message]:
        with self._surviving():
            episode.conversation.close()
        return episode.conversation.messages

    def _end(self, episode: Episode, outcome: Outcome | None, stop: str = "") -> Ending:
        (name, task, group), conversation = episode.names, episode.conversation
        del self.open[name]
        episode.session = None  # the gate counts one that is let go unfinished as lost
        reward = outcome and outcome.reward
        reason = "aborted" if stop else "lost" if not outcome else "error" if reward is None else "rewarded"
        record = {"episode": name, "task": task, "unit": task, "group": group or None, "reward": reward}
        record |= {"stop_reason": reason, "outcome": outcome and vars(outcome)}
        self._writing[name] = self._folder.write(record | {"messages": conversation.messages})
        if len(self._writing) > REMEMBERED:
            del self._writing[next(iter(self._writing))]
        remember(self.ended, ending := Ending(name, conversation.examples, outcome, stop, collected=not stop))
        self._folder.note(ending)
        return ending

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.counts["gate_errors"] += 1
            warn_once("The gate failed, and episodes run on without it: %s", without_text(error))
