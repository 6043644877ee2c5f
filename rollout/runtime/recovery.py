"""What becomes of an episode when it or its worker fails.

- A worker that has died or hangs is restarted. Until it is back, its episodes play on the others.
- An episode that has outlived two workers may be what kills them. Such episodes take their last attempt one
  at a time, so that the guilty one does not take the others with it.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from ..config import WorkersConfig
from ..types import Episode, EpisodeSpec, StopReason, last_line
from .actors import Actor, ActorDied, ActorError
from .plan import Plan
from .transport import Link

log = logging.getLogger(__name__)

ERRORS_IN_A_ROW = 20
RESTARTS = 2
"""How often a worker may die again while it reloads."""
GRACE_SECONDS = 30.0
"""Added to a worker's own deadlines, for its answer to arrive."""


T = TypeVar("T")


async def through_restarts(attempt: Callable[[], Awaitable[T]], back: Callable[[], Awaitable[None]]) -> T:
    """Make a call again if its actor dies, once the actor is `back`."""
    for _ in range(RESTARTS):
        with suppress(ActorDied):
            return await attempt()
        await back()
    return await attempt()


async def with_retries(attempt: Callable[[bool], Awaitable[Episode]], retries: int) -> Episode:
    """Run an episode again while it ends in an error. `attempt` is told whether it is the last."""
    attempts = 1
    while (
        episode := await attempt(attempts > retries)
    ).stop_reason == StopReason.ERROR and attempts <= retries:
        attempts += 1
    return replace(episode, attempts=attempts)


class Supervisor:
    def __init__(
        self,
        workers: list[Actor],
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
        link, deaths = home, 0

        async def attempt(last: bool) -> Episode:
            nonlocal link, deaths
            try:
                async with self._last_attempt if last and deaths > 1 else nullcontext():
                    link = await self._working(home)
                    episode = await self._attempt(link, spec)
            except asyncio.CancelledError:
                return Episode(spec, StopReason.CANCELLED)
            deaths += link in self._down
            return episode

        episode = await with_retries(attempt, self._config.retries)
        self._count(link, episode)
        return episode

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
        try:
            async with self._plan() as plan, asyncio.timeout(self._config.episode_timeout + GRACE_SECONDS):
                return await link.play(spec, plan)
        except (ActorError, TimeoutError) as error:
            # A worker ends an episode at its deadline by itself, unless its event loop is stuck.
            hangs = isinstance(error, TimeoutError)
            cause = "it stopped answering" if hangs else str(error)
            if (hangs or isinstance(error, ActorDied)) and link not in self._down:
                log.warning("Worker %d is being restarted: %s", self.links.index(link), cause)
                self._down[link] = asyncio.create_task(self._revive(link, hangs))
            return Episode(spec, StopReason.ERROR, error=f"worker: {cause}")

    async def _revive(self, link: Link, hangs: bool) -> None:
        async def reload() -> None:
            async with self._plan() as plan, asyncio.timeout(self._config.start_timeout):
                await link.worker.call("prepare", plan)

        try:
            if hangs:
                link.worker.kill(restart=True)
            await self._placed(link)
            await through_restarts(reload, lambda: self._placed(link))
        except Exception as error:
            self._fail(RuntimeError(f"a worker died and did not come back: {last_line(error)}"))
        finally:
            del self._down[link]

    async def _placed(self, link: Link) -> None:
        seconds, running = self._config.start_timeout, asyncio.ensure_future(link.worker.running())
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


async def first_of(event: asyncio.Event, *tasks: asyncio.Task[None]) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
