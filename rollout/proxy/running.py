"""Starts and ends the proxy, and does its work between requests."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web
from pydantic import BaseModel
from yarl import URL

from ...envs.hosting.host import allow_open_files
from ..config import WandbConfig
from ..gating import files
from ..gating.background import stop_refits
from ..metrics.tracking import Tracker
from ..runtime.process import collect_garbage_seldom
from .access import Access
from .episodes import Episodes
from .errors import server_log
from .folder import GATE, Folder
from .memory import DEFAULT_GIB, Memory
from .opening import open_gate
from .server import Proxy
from .upstream import Upstream

log = logging.getLogger(__name__)

SAVE_SECONDS = 30.0
DRAIN_SECONDS = 5.0
"""After a signal, the calls in flight get this long to end."""


class Options(BaseModel, frozen=True):
    """W&B is shown all of these, so the upstream's address and the token are not among them."""

    out: Path
    port: int = 0
    cascade: Path | None = None
    gate: dict[str, Any] = {"mode": "shadow"}
    lost_after: float = 1800.0
    memory: float = DEFAULT_GIB
    wandb: WandbConfig = WandbConfig()


class Served(NamedTuple):
    url: str
    wandb_location: str | None


def serve(upstream: Upstream, access: Access, options: Options) -> None:
    """Run the proxy until SIGINT, SIGTERM or SIGHUP. Raises `OSError` if it then cannot save everything."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signals.append(signal.SIGHUP)

    async def run() -> None:
        signalled = asyncio.Event()
        async with serving(upstream, access, options) as served:
            for number in signals:
                asyncio.get_running_loop().add_signal_handler(number, signalled.set)
            collect_garbage_seldom()
            log.info("Serving %s/v1 in %s mode, for %s", served.url, options.gate["mode"], upstream.origin)
            if served.wandb_location:
                log.info("W&B: %s", served.wandb_location)
            await signalled.wait()

    options.out.parent.mkdir(parents=True, exist_ok=True)
    os.umask(0o077)  # whatever the proxy and W&B write from here on is the user's alone
    allow_open_files()  # each call in flight takes two
    try:
        asyncio.run(run())
    finally:
        stop_refits()  # Python would wait for one that is running


@asynccontextmanager
async def serving(upstream: Upstream, access: Access, options: Options) -> AsyncIterator[Served]:
    with Folder(options.out, aborts=options.gate["mode"] == "abort") as folder:
        gate = open_gate(options.out / GATE, options.cascade, options.gate)
        shown = options.model_copy(update={"gate": gate.settings.model_dump()})
        with Tracker(options.out, shown) as tracker:
            async with upstream.client() as client:
                proxy = Proxy(upstream, client, access, Episodes(gate, folder, Memory(options.memory)))
                upkeep = _Upkeep(proxy, folder, tracker)
                ended = asyncio.Event()
                async with _listening(proxy, access.host, options.port) as url:
                    ticking = asyncio.create_task(upkeep.run(options, until=ended))
                    try:
                        yield Served(url, tracker.location)
                    finally:
                        ended.set()
                await ticking
                await upkeep.tick(lost_after=0, save=True)


@asynccontextmanager
async def _listening(proxy: Proxy, host: str, port: int) -> AsyncIterator[str]:
    server = web.Server(
        proxy.handle,
        handler_cancellation=True,  # a client that leaves ends its call to the upstream
        auto_decompress=False,
        access_log=None,
        logger=server_log(),
        max_line_size=2**16,
        max_field_size=2**16,
    )
    runner = web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield str(URL.build(scheme="http", host=host or "0.0.0.0", port=runner.addresses[0][1]))
    finally:
        await runner.cleanup()


class _Upkeep:
    """Lets lost episodes go, logs the metrics and saves the gate. Threads wait for the disk and for W&B."""

    def __init__(self, proxy: Proxy, folder: Folder, tracker: Tracker) -> None:
        self._proxy = proxy
        self._folder = folder
        self._tracker = tracker
        # The metrics at the last log and at the last save. While they stay the same, there is nothing new.
        self._logged = None
        self._saved = None

    async def run(self, options: Options, until: asyncio.Event) -> None:
        save_at = time.monotonic() + SAVE_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(until.wait(), min(options.wandb.interval, options.lost_after))
                return
            save = time.monotonic() >= save_at
            await self.tick(lost_after=options.lost_after, save=save)
            if save:
                save_at = time.monotonic() + SAVE_SECONDS

    async def tick(self, *, lost_after: float, save: bool) -> None:
        episodes = self._proxy.episodes
        episodes.expire(lost_after)
        await self._folder.sync()
        metrics = self._proxy.metrics()
        if metrics != self._logged:
            self._logged = metrics
            await asyncio.to_thread(self._folder.attempt, "the metrics", self._tracker.log, metrics)
        if save and metrics != self._saved:
            saved = await asyncio.to_thread(self._folder.attempt, "the gate", self._save_gate)
            self._saved = metrics if saved else None

    def _save_gate(self) -> None:
        # `Gate.save` would hold the gate's lock, and with it every request, while it writes.
        files.save(self._proxy.episodes.gate.snapshot(), self._folder.path / GATE)
