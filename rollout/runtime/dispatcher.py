"""Keeps every slot of every worker supplied with episodes.

Invariants:
- A slot is one coroutine, and runs one episode at a time. It takes the next the moment the last returns.
- An episode stays on one worker, where its prefix is cached. The driver hears of it once, at its end.
- Every episode that is started is delivered exactly once, whether it finished, failed or was cancelled.
- Slots run on a thread of their own, so they refill while the caller is busy, up to `LEAD` episodes a slot
  ahead of it. That bounds memory.
"""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager

from ..config import WorkersConfig
from ..metrics.meter import Meter
from ..types import Episode, EpisodeSpec
from .actors import Actor
from .plan import Plan
from .recovery import GRACE_SECONDS, Supervisor, first_of
from .transport import Link

log = logging.getLogger(__name__)

LEAD = 16
"""How many episodes each slot may run ahead of the caller."""
RECENT_GROUPS = 256
"""How many groups are remembered, to check that the episodes of each begin alike."""


class Dispatcher:
    def __init__(
        self,
        workers: list[Actor],
        config: WorkersConfig,
        plan: Plan,
        specs: Iterable[EpisodeSpec] | None,
        meter: Meter,
    ) -> None:
        """Without `specs`, the slots wait for what `add` brings, until `stop`."""
        self.plan = plan
        self._workers = workers
        self._config = config
        self._meter = meter
        self._specs = None if specs is None else enumerate(specs)
        self._added: asyncio.Queue[tuple[int, EpisodeSpec] | None] = asyncio.Queue()
        self._numbers = itertools.count()
        self._delivered: queue.SimpleQueue[tuple[int, Episode] | None] = queue.SimpleQueue()
        self._lead = asyncio.Semaphore(LEAD * config.slots * len(workers))
        self._stopping = asyncio.Event()
        self._no_more = asyncio.Event()
        self._supervisor = Supervisor(
            workers, config, plan=self._held_plan, stopping=self._stopping, fail=self._fail
        )
        self._failure: BaseException | None = None
        self.on_finish: Callable[[Episode], None] | None = None
        """Called on the slots' thread, before the episode is delivered and its slot is filled again."""
        self._running = 0
        self._idle = threading.Condition()
        self._pause: Future[None] | None = None
        self._loop = asyncio.new_event_loop()
        self._ended = threading.Event()
        self._openings: dict[tuple[str, int], int] | None = {}
        """Of the latest groups, a hash of the first observation. None once two have differed."""
        self._thread = threading.Thread(target=self._main, name="doomcut-dispatcher", daemon=True)
        self._thread.start()

    def episodes(self, in_order: bool) -> Iterator[Episode]:
        """Yield the episodes as they finish, or in the order in which they were given."""
        held: dict[int, Episode] = {}
        wanted = 0
        for number, episode in iter(self._delivered.get, None):
            held[number if in_order else wanted] = episode
            while wanted in held:
                yield held.pop(wanted)
                if self._loop.is_closed():
                    raise RuntimeError("this iterator was ended by a later call to the collector")
                wanted += 1
                self._loop.call_soon_threadsafe(self._lead.release)
        if self._failure:
            raise self._failure

    @property
    def takes_more(self) -> bool:
        return self._specs is None and not self._stopping.is_set()

    def add(self, specs: Sequence[EpisodeSpec], first: Callable[[EpisodeSpec], bool] | None = None) -> None:
        """Queue episodes. Those that are `first` start before the others, yet are delivered in order."""
        items = [(next(self._numbers), spec) for spec in specs]
        if first:
            items.sort(key=lambda item: not first(item[1]))

        def enqueue() -> None:
            for item in items:
                self._added.put_nowait(item)

        self._loop.call_soon_threadsafe(enqueue)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the episodes in progress finish, and start no other meanwhile. `plan` may then be changed."""
        pause: Future[None] = Future()
        pause.set_running_or_notify_cancel()  # so that a slot that is cancelled cannot cancel it
        try:
            with self._idle:
                self._pause = pause
                self._idle.wait_for(lambda: not self._running)
            yield
        finally:
            self._pause = None
            pause.set_result(None)

    def stop(self) -> None:
        """Cancel what is still running, and wait for the slots to be free."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._ended.wait()  # once a signal has interrupted `join`, it returns at once
            self._thread.join()
            self._loop.close()

    def _main(self) -> None:
        try:
            self._loop.run_until_complete(self._run())
        except BaseException as error:
            self._failure = error
        finally:
            self._delivered.put(None)
            self._ended.set()

    async def _run(self) -> None:
        self._supervisor.start()
        links = self._supervisor.links
        # Interleaved, so that a few episodes spread over all the workers.
        slots = [asyncio.create_task(self._slot(link)) for _ in range(self._config.slots) for link in links]
        done = asyncio.create_task(asyncio.wait(slots))
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([done, stopping], return_when=asyncio.FIRST_COMPLETED)
        self._stopping.set()
        self._no_more.set()
        for _ in slots:
            self._lead.release()
            self._added.put_nowait(None)
        deadline = time.monotonic() + self._config.close_timeout + GRACE_SECONDS
        # Repeated, since an episode may reach a worker after the call to cancel.
        while not done.done() and time.monotonic() < deadline:
            for worker in self._workers:
                worker.send("cancel")
            await asyncio.wait([done], timeout=0.5)
        for slot in slots:
            slot.cancel()
        await asyncio.wait([done, stopping])
        await self._supervisor.close()

    async def _slot(self, link: Link) -> None:
        since = time.monotonic()
        try:
            while await self._may_start(link):
                item = await self._added.get() if self._specs is None else next(self._specs, None)
                if item is None:
                    self._lead.release()
                    self._no_more.set()
                    return
                number, spec = item
                self._meter.start_episode()
                episode = await self._supervisor.run(link, spec)
                now = time.monotonic()
                self._meter.add(episode, offered_seconds=now - since)
                since = now
                self._compare_opening(episode)
                on_finish = self.on_finish  # read once, since the caller's thread may clear it
                if on_finish:
                    on_finish(episode)
                self._delivered.put((number, episode))
        except Exception as error:
            self._fail(error)

    def _compare_opening(self, episode: Episode) -> None:
        openings = self._openings
        spec = episode.spec
        if openings is None or not episode.first_observation:
            return
        own = hash(episode.first_observation)
        if openings.setdefault((spec.task, spec.visit), own) != own:
            self._openings = None
            log.warning(
                "The episodes of one group of the task %r began differently, so their rewards cannot be "
                "compared. Its seed must fix an environment; `doomcut check` finds the usual causes.",
                spec.task,
            )
        elif len(openings) > RECENT_GROUPS:
            del openings[next(iter(openings))]

    async def _may_start(self, link: Link) -> bool:
        revival = self._supervisor.revival(link)
        if revival:
            await first_of(self._no_more, revival)
        await self._lead.acquire()
        return not self._stopping.is_set()

    @asynccontextmanager
    async def _held_plan(self) -> AsyncIterator[Plan]:
        """Give the plan once any pause has ended, and hold off the next pause meanwhile."""
        while True:
            with self._idle:
                pause = self._pause
                if pause is None:
                    self._running += 1
                    break
            await asyncio.wrap_future(pause)
        try:
            yield self.plan
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify()

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._stopping.set()
