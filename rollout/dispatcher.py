"""Keeps every slot of every worker supplied with episodes.

Invariants:
- A slot is one coroutine, and plays one episode at a time. It takes the next the moment the last returns.
- An episode stays on one worker, where its prefix is cached. The driver hears of it once, at its end.
- Every episode that is started is delivered exactly once, whether it finished, failed or was cancelled.
- Slots run on a thread of their own, so they refill while the caller is busy, up to `LEAD` episodes a slot
  ahead of it. That bounds memory.
"""

import asyncio
import itertools
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .config import WorkersConfig
from .link import Link
from .metrics import Meter
from .plan import Plan
from .types import Episode, EpisodeSpec, StopReason

LEAD = 16
ERRORS_IN_A_ROW = 20
RESTARTS = 2
"""How often a worker may die again while it reloads."""
GRACE_SECONDS = 30.0
"""Added to a worker's own deadlines, for its answer to arrive."""


class Dispatcher:
    def __init__(
        self,
        workers: list[Any],
        config: WorkersConfig,
        plan: Plan,
        specs: Iterable[EpisodeSpec] | None,
        meter: Meter,
    ) -> None:
        """Without `specs`, the slots wait for what `add` brings, until `stop`."""
        self._workers, self._config, self.plan, self._meter = workers, config, plan, meter
        self._specs = None if specs is None else enumerate(specs)
        self._added: asyncio.Queue[tuple[int, EpisodeSpec] | None] = asyncio.Queue()
        self._numbers = itertools.count()
        self._delivered: queue.SimpleQueue[tuple[int, Episode] | None] = queue.SimpleQueue()
        self._lead = asyncio.Semaphore(LEAD * config.slots * len(workers))
        self._stopping = asyncio.Event()
        self._failure: BaseException | None = None
        self._errors = self._playing = 0
        self._idle = threading.Condition()
        self._pause: Future[None] | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._main, name="doomcut-dispatcher", daemon=True)
        self._thread.start()

    def episodes(self, in_order: bool) -> Iterator[Episode]:
        """As they finish, or in the order in which they started."""
        held: dict[int, Episode] = {}
        wanted = 0
        while item := self._delivered.get():
            held[item[0] if in_order else wanted] = item[1]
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

    def add(self, specs: Iterable[EpisodeSpec]) -> None:
        items = [(next(self._numbers), spec) for spec in specs]
        self._loop.call_soon_threadsafe(lambda: [self._added.put_nowait(item) for item in items])

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the episodes in progress finish, and start no other meanwhile. `plan` may then be changed."""
        pause: Future[None] = Future()
        pause.set_running_or_notify_cancel()  # so that a slot that is cancelled cannot cancel it
        try:
            with self._idle:
                self._pause = pause
                self._idle.wait_for(lambda: not self._playing)
            yield
        finally:
            self._pause = None
            pause.set_result(None)

    def stop(self) -> None:
        """Cancel what is still playing, and wait for the slots to be free."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()
            self._loop.close()

    def _main(self) -> None:
        try:
            self._loop.run_until_complete(self._run())
        except BaseException as error:
            self._failure = error
        finally:
            self._delivered.put(None)

    async def _run(self) -> None:
        links = [Link(worker) for worker in self._workers]
        # Interleaved, so that a few episodes spread over all the workers.
        slots = [asyncio.create_task(self._slot(link)) for _ in range(self._config.slots) for link in links]
        done = asyncio.create_task(asyncio.wait(slots))
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([done, stopping], return_when=asyncio.FIRST_COMPLETED)
        self._stopping.set()
        for _ in slots:
            self._lead.release()
            self._added.put_nowait(None)
        deadline = time.monotonic() + GRACE_SECONDS
        # Repeated, since an episode may reach a worker after the call to cancel.
        while not done.done() and time.monotonic() < deadline:
            for worker in self._workers:
                worker.cancel.remote()
            await asyncio.wait([done], timeout=0.5)
        for slot in slots:
            slot.cancel()
        await asyncio.wait([done, stopping])
        await asyncio.gather(*(link.close() for link in links))

    async def _slot(self, link: Link) -> None:
        since = time.monotonic()
        try:
            while await self._lead.acquire() and not self._stopping.is_set():
                item = await self._added.get() if self._specs is None else next(self._specs, None)
                if item is None:
                    self._lead.release()
                    return
                self._meter.start_episode()
                episode = await self._play_unpaused(link, item[1])
                now = time.monotonic()
                self._meter.add(episode, offered_seconds=now - since)
                since = now
                self._delivered.put((item[0], episode))
                self._errors = self._errors + 1 if episode.stop_reason == StopReason.ERROR else 0
                if self._errors >= ERRORS_IN_A_ROW:
                    raise RuntimeError(
                        f"{ERRORS_IN_A_ROW} episodes in a row failed; the last: {episode.error}"
                    )
        except Exception as error:
            self._fail(error)

    async def _play_unpaused(self, link: Link, spec: EpisodeSpec) -> Episode:
        while True:
            with self._idle:
                if not (pause := self._pause):
                    self._playing += 1
                    break
            await asyncio.wrap_future(pause)
        try:
            return await self._play(link, spec)
        finally:
            with self._idle:
                self._playing -= 1
                self._idle.notify()

    async def _play(self, link: Link, spec: EpisodeSpec) -> Episode:
        attempts = 0
        while True:
            attempts += 1
            try:
                episode = await self._attempt(link, spec)
            except asyncio.CancelledError:
                episode = Episode(spec, StopReason.CANCELLED)
            if (
                episode.stop_reason != StopReason.ERROR
                or attempts > self._config.retries
                or self._stopping.is_set()
            ):
                return replace(episode, attempts=attempts)

    async def _attempt(self, link: Link, spec: EpisodeSpec) -> Episode:
        from ray.exceptions import RayActorError, RayError

        try:
            async with asyncio.timeout(self._config.episode_timeout + GRACE_SECONDS):
                return await link.play(spec, self.plan)
        except (RayError, TimeoutError) as error:
            if isinstance(error, RayActorError):
                await self._await_restart(link.worker)
            return Episode(spec, StopReason.ERROR, error=f"worker: {last_line(error)}")

    async def _await_restart(self, worker: Any) -> None:
        try:
            await asyncio.wait_for(
                worker.prepare.options(max_task_retries=RESTARTS).remote(self.plan),
                self._config.start_timeout,
            )
        except Exception as error:
            self._fail(RuntimeError(f"a worker died and did not come back: {last_line(error)}"))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._stopping.set()


def last_line(error: BaseException) -> str:
    """Ray's errors quote a remote traceback, whose last line is the cause."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
