"""Keeps the open episodes, each with its session. Every one ends exactly once: rewarded, aborted or lost."""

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
from ..gating.draws import REMEMBERED_GROUPS
from ..gating.outcome import is_success
from ..gating.types import Metrics
from ..transcripts.types import Message
from .conversation import Conversation, count_replies
from .errors import abort_error, warn_once, without_text
from .folder import REMEMBERED_EPISODES, Ending, Folder
from .recording import Recording

COUNTS = ("requests", "ungated", "repeats", "gate_errors")
DISK_SECONDS = 2.0
"""An agent's answer waits this long for its transcript to be written."""


class Names(NamedTuple):
    """What a request's headers say of it. The task and the group may be empty."""

    episode: str
    task: str
    group: str


@dataclass
class Episode:
    names: Names
    conversation: Conversation
    session: Session | None = None
    """It is None if the gate has failed."""
    calls_in_flight: int = 0
    last_active: float = field(default_factory=time.monotonic)


class Episodes:
    """Only the event loop's thread may use it."""

    def __init__(self, gate: Gate, folder: Folder) -> None:
        self.gate = gate
        self.counts = Counter[str]()
        self.open: dict[str, Episode] = {}
        self.ended = folder.endings
        self._folder = folder
        # This must forget a group no later than the gate forgets how many samples it had. Otherwise a group's
        # name that came back would repeat its draws.
        self._visit = lru_cache(maxsize=REMEMBERED_GROUPS)(lambda _task, _group: gate.take_visits(1)[0])
        self._writing: dict[str, asyncio.Future[bool]] = {}
        """The transcripts that are not known to be on disk, by episode."""

    def admit(
        self, names: Names, request: list[Message], recording: Recording, *, retried: bool
    ) -> Episode | None:
        """Return the open episode that a request belongs to, if any. Raises `RefusalError` to abort it."""
        episode = self.open.get(names.episode)
        if episode is None:
            ending = self.ended.get(names.episode)
            # Once its outcome has been collected, a name may begin another episode.
            if ending is None or (ending.collected and count_replies(request) <= ending.examples):
                return self._start(names, request, recording)
            if ending.stop:
                raise abort_error(ending.stop)
            warn_once("Requests of episodes that have been rewarded or lost are passed on ungated")
            return None
        if episode.conversation.add(request, recording, retried=retried):
            self._check(episode)
        else:
            self.counts["repeats"] += 1
        if names.task not in ("", episode.names.task):
            warn_once("An open episode was named with another task; give each episode a name of its own")
        return episode

    def finish(self, episode: Episode, reward: float | None, stop: str = "") -> None:
        """End an episode with its reward, or with the gate's reason to stop it."""
        messages = self._last_messages(episode)
        outcome = None
        if episode.session:
            with self._surviving():
                episode.session.finish(reward, messages)
            outcome = episode.session.outcome
        if outcome is None:  # the gate has failed, but the reward must still be stored
            outcome = Outcome(
                task=episode.names.task,
                turns=count_replies(messages),
                reward=reward,
                success=None if reward is None else is_success(reward, self.gate.settings.success_at),
                aborted=bool(stop),
            )
        self._end(episode, messages, outcome, stop)

    def expire(self, idle_seconds: float) -> None:
        """Give up the episodes that have been idle for this long."""
        deadline = time.monotonic() - idle_seconds
        for episode in list(self.open.values()):
            if not episode.calls_in_flight and episode.last_active <= deadline:
                self._end(episode, self._last_messages(episode), outcome=None)

    async def stored(self, name: str) -> bool:
        """Whether the transcript of an episode that has ended is in the file."""
        writing = self._writing.get(name)
        if writing is None:
            return True
        await asyncio.wait([writing], timeout=DISK_SECONDS)
        return writing.done() and writing.result()

    async def sync(self) -> None:
        """Write whatever an earlier failure of the disk left waiting."""
        earlier = list(self._writing.items())
        if await self._folder.sync():
            for name, writing in earlier:
                if self._writing.get(name) is writing:
                    del self._writing[name]

    def metrics(self) -> Metrics:
        metrics: Metrics = {}
        with self._surviving():
            metrics |= self.gate.metrics()
        metrics |= {f"proxy/{name}": self.counts[name] for name in COUNTS}
        metrics["proxy/open_episodes"] = len(self.open)
        metrics["proxy/disk_errors"] = self._folder.errors
        metrics["proxy/transcripts_dropped"] = self._folder.dropped
        return metrics

    def _start(self, names: Names, request: list[Message], recording: Recording) -> Episode:
        task = names.task or task_name(request)
        episode = Episode(names._replace(task=task), Conversation(request, recording))
        with self._surviving():
            visit = self._visit(task, names.group) if names.group else None
            episode.session = self.gate.start(task, visit=visit)
        self.open[names.episode] = episode
        self.ended.pop(names.episode, None)
        # After a restart, this marks the episode as lost. Its turns so far would else be taken for a prompt.
        self._folder.write_ending(Ending(names.episode, examples=episode.conversation.examples))
        return episode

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
        self, episode: Episode, messages: list[Message], outcome: Outcome | None, stop: str = ""
    ) -> None:
        name, task, group = episode.names
        del self.open[name]
        episode.session = None  # the gate counts a session that is let go unfinished as lost
        if outcome is None:
            stop_reason = "lost"
        elif stop:
            stop_reason = "aborted"
        else:
            stop_reason = "error" if outcome.reward is None else "rewarded"
        transcript = {
            "episode": name,
            "task": task,
            "unit": task,
            "group": group or None,
            "reward": outcome.reward if outcome else None,
            "stop_reason": stop_reason,
            "outcome": vars(outcome) if outcome else None,
            "messages": messages,
        }
        self._writing[name] = self._folder.write_transcript(transcript)
        if len(self._writing) > REMEMBERED_EPISODES:
            del self._writing[next(iter(self._writing))]
        examples = episode.conversation.examples
        ending = Ending(name, examples=examples, outcome=outcome, stop=stop, collected=not stop)
        self._folder.remember(ending)
        self._folder.write_ending(ending)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A failure of the gate must not fail the agent's request."""
        try:
            yield
        except Exception as error:
            self.counts["gate_errors"] += 1
            warn_once("The gate failed, and episodes run on without it: %s", without_text(error))
