"""Runs failed episodes again, restarts workers that die or hang, and stops a job that cannot go on."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from ..config import WorkersConfig
from ..types import Episode, EpisodeSpec, StopReason, last_line
from .actors import Actor, ActorDied, ActorError, LocalActor
from .plan import Plan
from .streaks import ERRORS_IN_A_ROW, Streak
from .transport import Link

log = logging.getLogger(__name__)

RESTARTS = 2
"""How often a worker may die again while it reloads."""
GRACE_SECONDS = 10.0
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
    while True:
        last = attempts > retries
        episode = await attempt(last)
        if last or episode.stop_reason != StopReason.ERROR:
            return replace(episode, attempts=attempts)
        attempts += 1


class Supervisor:
    """Runs each episode on a worker that is up, and brings back the workers that are not."""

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
        self._config = config
        self._plan = plan
        self._stopping = stopping
        self._fail = fail
        self._down: dict[Link, asyncio.Task[None]] = {}
        self._turns = itertools.count()
        self._last_attempt = asyncio.Lock()

    def start(self) -> None:
        """Take up what an earlier collection, or an update, left undone. Call it on the event loop."""
        for link in self.links:
            if link.worker.absent or link.worker.spinning:
                self._down[link] = asyncio.create_task(self._revive(link, hangs=False))

    def revival(self, link: Link) -> asyncio.Task[None] | None:
        """Return the task that ends when a worker is back, or None if it is up."""
        return self._down.get(link)

    async def run(self, home: Link, spec: EpisodeSpec) -> Episode:
        """Run an episode on its slot's own worker, or on another while that one is down."""
        link = home
        deaths = 0
        streak = home.worker.streak
        place = streak.start(spec.visit)

        async def attempt(last: bool) -> Episode:
            nonlocal link, deaths
            # Episodes that have seen two workers die take their last attempt one at a time, so that only
            # the one that kills its worker fails.
            alone = last and deaths > 1
            try:
                async with self._last_attempt if alone else nullcontext():
                    link = await self._working(home)
                    episode = await self._attempt(link, spec)
            except asyncio.CancelledError:
                return Episode.without_outcome(spec, StopReason.CANCELLED)
            deaths += link.worker.absent
            return episode

        episode = await with_retries(attempt, self._config.retries)
        if streak.end(place, episode.stop_reason == StopReason.ERROR and link is home):
            where = f" on worker {self.links.index(home)}" if len(self.links) > 1 else ""
            self._fail(
                RuntimeError(f"{ERRORS_IN_A_ROW} episodes in a row failed{where}; the last: {episode.error}")
            )
            home.worker.streak = Streak()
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
            others = [link for link in self.links if link not in self._down]
            if others:
                return others[next(self._turns) % len(others)]
            await first_of(self._stopping, *self._down.values())
        raise asyncio.CancelledError

    async def _attempt(self, link: Link, spec: EpisodeSpec) -> Episode:
        seconds = self._config.episode_timeout + self._config.close_timeout + GRACE_SECONDS
        try:
            async with self._plan() as plan, asyncio.timeout(seconds):
                episode = await link.run(spec, plan)
            if episode.spinning:
                self._retire(link)
            return episode
        except (ActorError, TimeoutError) as error:
            # A worker ends an episode at its deadline by itself, unless its event loop is stuck.
            hangs = isinstance(error, TimeoutError)
            cause = "it stopped answering" if hangs else str(error)
            if (hangs or isinstance(error, ActorDied)) and link not in self._down:
                log.warning("Worker %d is being restarted: %s", self.links.index(link), cause)
                link.worker.absent = True
                self._down[link] = asyncio.create_task(self._revive(link, hangs))
            return Episode.without_outcome(spec, StopReason.ERROR, error=f"worker: {cause}")

    def _retire(self, link: Link) -> None:
        if isinstance(link.worker, LocalActor):
            log.warning(
                "An environment that timed out is still computing, and slows the others; "
                "set env.isolation=process"
            )
        elif link not in self._down:
            log.warning(
                "Worker %d will be replaced: an environment in it cannot be stopped", self.links.index(link)
            )
            link.worker.spinning = True
            self._down[link] = asyncio.create_task(self._revive(link, hangs=False))

    async def _revive(self, link: Link, hangs: bool) -> None:
        async def reload() -> None:
            async with self._plan() as plan, asyncio.timeout(self._config.start_timeout):
                await link.worker.call("prepare", plan)

        worker = link.worker
        try:
            if hangs:
                worker.kill(restart=True)
            elif worker.spinning:
                while link.busy:
                    await asyncio.sleep(0.05)
                worker.absent = True
                await worker.replace()
            worker.spinning = False
            await self._placed(link)
            await through_restarts(reload, lambda: self._placed(link))
            worker.absent = False
        except Exception as error:
            self._fail(RuntimeError(f"a worker died and did not come back: {last_line(error)}"))
        finally:
            del self._down[link]

    async def _placed(self, link: Link) -> None:
        """Wait until the worker's process is up. Give up only when no other worker is left."""
        seconds = self._config.start_timeout
        running = asyncio.ensure_future(link.worker.running())
        try:
            while not await ends_within(running, seconds):
                if len(self._down) == len(self.links):
                    raise TimeoutError(f"the cluster had no room in workers.start_timeout={seconds:g} s")
                log.warning("The cluster has no room for worker %d; the others go on", self.links.index(link))
            await running
        finally:
            running.cancel()


async def ends_within(task: asyncio.Future[None], seconds: float) -> bool:
    """Wait for a task, without cancelling it if it takes longer."""
    await asyncio.wait([task], timeout=seconds)
    return task.done()


async def first_of(event: asyncio.Event, *tasks: asyncio.Task[None]) -> None:
    waiting = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([waiting, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
