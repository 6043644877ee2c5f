"""A dispatcher's workers, and what becomes of an episode when it or its worker fails.

- A worker that has died or hangs is restarted. Until it is back, its episodes play on the others.
- An episode that has outlived two workers may be what kills them. Such episodes take their last attempt one
  at a time, so that the guilty one does not take the others with it.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from ..config import WorkersConfig
from ..types import Episode, EpisodeSpec, StopReason
from .plan import Plan
from .transport import Link

log = logging.getLogger(__name__)

ERRORS_IN_A_ROW = 20
RESTARTS = 2
"""How often a worker may die again while it reloads."""
GRACE_SECONDS = 30.0
"""Added to a worker's own deadlines, for its answer to arrive."""


class Crew:
    def __init__(
        self,
        workers: list[Any],
        config: WorkersConfig,
        plan: Callable[[], AbstractAsyncContextManager[Plan]],
        stopping: asyncio.Event,
        fail: Callable[[Exception], None],
    ) -> None:
        """The plan does not change inside `plan()`. `fail` ends the collection, and sets `stopping`."""
        self.links = [Link(worker) for worker in workers]
        self._config, self._plan, self._stopping, self._fail = config, plan, stopping, fail
        self._down: dict[Link, asyncio.Task[None]] = {}
        self._turns = itertools.count()
        self._last_attempt = asyncio.Lock()
        self._errors: Counter[Link | None] = Counter()
        """Failed episodes in a row, for each worker and for all together."""

    def revival(self, link: Link) -> asyncio.Task[None] | None:
        """While a worker is down, what ends when it is back."""
        return self._down.get(link)

    async def play(self, home: Link, spec: EpisodeSpec) -> Episode:
        attempts = deaths = 0
        while True:
            attempts += 1
            last, link = attempts > self._config.retries, home
            try:
                async with self._last_attempt if last and deaths > 1 else nullcontext():
                    link = await self._working(home)
                    episode = await self._attempt(link, spec)
            except asyncio.CancelledError:
                episode = Episode(spec, StopReason.CANCELLED)
            if episode.stop_reason != StopReason.ERROR or last or self._stopping.is_set():
                self._count(link, episode)
                return replace(episode, attempts=attempts)
            deaths += link in self._down

    async def close(self) -> None:
        for revival in self._down.values():
            revival.cancel()
        await asyncio.gather(*self._down.values(), return_exceptions=True)
        await asyncio.gather(*(link.close() for link in self.links))

    async def _working(self, home: Link) -> Link:
        while not self._stopping.is_set():
            if home not in self._down:
                return home
            if others := [link for link in self.links if link not in self._down]:
                return others[next(self._turns) % len(others)]
            await first_of(self._stopping, *self._down.values())
        raise asyncio.CancelledError

    async def _attempt(self, link: Link, spec: EpisodeSpec) -> Episode:
        from ray.exceptions import RayActorError, RayError

        try:
            async with self._plan() as plan, asyncio.timeout(self._config.episode_timeout + GRACE_SECONDS):
                return await link.play(spec, plan)
        except (RayError, TimeoutError) as error:
            # A worker ends an episode at its deadline by itself, unless its event loop is stuck.
            hangs = not isinstance(error, RayError)
            cause = "it stopped answering" if hangs else last_line(error)
            if (hangs or isinstance(error, RayActorError)) and link not in self._down:
                log.warning("Worker %d is being restarted: %s", self.links.index(link), cause)
                self._down[link] = asyncio.create_task(self._revive(link, hangs))
            return Episode(spec, StopReason.ERROR, error=f"worker: {cause}")

    async def _revive(self, link: Link, hangs: bool) -> None:
        import ray
        from ray.exceptions import RayActorError

        if hangs:
            ray.kill(link.worker, no_restart=False)
        try:
            for restarts in range(RESTARTS, -1, -1):
                await self._placed(link)
                with suppress(RayActorError) if restarts else nullcontext():
                    async with self._plan() as plan, asyncio.timeout(self._config.start_timeout):
                        await link.worker.prepare.remote(plan)
                    return
        except Exception as error:
            self._fail(RuntimeError(f"a worker died and did not come back: {last_line(error)}"))
        finally:
            del self._down[link]

    async def _placed(self, link: Link) -> None:
        seconds, running = self._config.start_timeout, asyncio.ensure_future(running_again(link.worker))
        try:
            while not (await asyncio.wait([running], timeout=seconds))[0]:
                if len(self._down) == len(self.links):
                    raise TimeoutError(f"the cluster had no room in workers.start_timeout={seconds:g} s")
                log.warning("The cluster has no room for worker %d; the others go on", self.links.index(link))
            await running
        finally:
            running.cancel()

    def _count(self, link: Link, episode: Episode) -> None:
        for key, where in ((None, ""), (link, f" on worker {self.links.index(link)}")):
            self._errors[key] = self._errors[key] + 1 if episode.stop_reason == StopReason.ERROR else 0
            if self._errors[key] >= ERRORS_IN_A_ROW:
                failure = f"{ERRORS_IN_A_ROW} episodes in a row failed{where}; the last: {episode.error}"
                self._fail(RuntimeError(failure))


def running_again(worker: Any) -> Any:
    """A call that returns once a worker's process is up. Ray spends a retry on each second that it is not."""
    return worker.hurry.options(max_task_retries=-1).remote()


async def first_of(event: asyncio.Event, *tasks: asyncio.Task[None]) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()


def last_line(error: BaseException) -> str:
    """Ray's errors quote a remote traceback, whose last line is the cause."""
    return str(error).strip().rpartition("\n")[2] or type(error).__name__
