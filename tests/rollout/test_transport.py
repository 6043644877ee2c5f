"""Both ends of a link in one process. test_collector.py drives them through Ray."""

import asyncio

import pytest

from doomcut.rollout import EpisodeSpec, StopReason
from doomcut.rollout.runtime.plan import Plan
from doomcut.rollout.runtime.transport import Link, Tray
from support.episodes import make_episode

PLAN = Plan("model", ())


class Worker:
    def __init__(self):
        self.tray, self.calls = Tray(), 0

    def send(self, method):
        getattr(self.tray, method)()

    async def call(self, _method, orders):
        self.calls += 1
        self.tray.follow(orders)
        for number, spec in orders.specs.items():
            self.tray.start(number, spec, run(spec))
        return await self.tray.fetch()


async def run(spec):
    if spec.task == "endless":
        await asyncio.Event().wait()
    if spec.task == "raises":
        raise KeyError("a bug")
    return make_episode(spec, StopReason.SUCCEEDED, 1.0, True)


def test_episodes_share_calls_and_each_gets_its_own_record():
    async def main():
        worker, specs = Worker(), [EpisodeSpec("wins", visit) for visit in range(100)]
        link = Link(worker)
        *episodes, broken = await asyncio.gather(
            *(link.run(spec, PLAN) for spec in [*specs, EpisodeSpec("raises", 0)])
        )
        assert [episode.spec for episode in episodes] == specs
        assert broken.stop_reason == StopReason.ERROR and "a bug" in broken.error
        assert worker.calls == 1

    asyncio.run(main())


def test_an_episode_starts_while_a_call_waits_for_a_straggler():
    async def main():
        worker = Worker()
        link = Link(worker)
        straggler = asyncio.create_task(link.run(EpisodeSpec("endless", 0), PLAN))
        await asyncio.sleep(0.01)
        assert worker.calls == 1
        late = await asyncio.wait_for(link.run(EpisodeSpec("wins", 1), PLAN), 10)
        assert late.stop_reason == StopReason.SUCCEEDED
        worker.tray.cancel()
        assert (await straggler).stop_reason == StopReason.CANCELLED

    asyncio.run(main())


def test_a_restart_between_two_calls_is_noticed():
    async def main():
        worker = Worker()
        link = Link(worker)
        lost = asyncio.create_task(link.run(EpisodeSpec("endless", 0), PLAN))
        await asyncio.sleep(0.01)
        worker.tray.hurry()
        worker.tray = Tray()
        with pytest.raises(RuntimeError, match="restarted"):
            await asyncio.wait_for(lost, 10)
        assert (await link.run(EpisodeSpec("wins", 1), PLAN)).stop_reason == StopReason.SUCCEEDED

    asyncio.run(main())
