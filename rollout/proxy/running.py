"""The proxy from its start to its end, and what it does between requests."""

import asyncio
import logging
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web
from pydantic import BaseModel
from yarl import URL

from ...envs.hosting.host import allow_open_files
from ..config import WandbConfig
from ..gating import files
from ..metrics.tracking import Tracker
from ..runtime.process import collect_garbage_seldom
from .access import Access
from .episodes import Episodes
from .errors import server_log, warn_once, without_text
from .folder import GATE, Folder
from .learning import Fitter, ServedGate
from .server import Proxy
from .upstream import Upstream

log = logging.getLogger(__name__)

SAVE_SECONDS = 30.0
DRAIN_SECONDS = 5.0
"""For the calls in flight, after a signal."""


class Options(BaseModel, frozen=True):
    """W&B is shown all of these, so the upstream's address and the token are not among them."""

    out: Path
    port: int = 0
    cascade: Path | None = None
    gate: dict[str, Any] = {"mode": "shadow"}
    lost_after: float = 1800.0
    wandb: WandbConfig = WandbConfig()


class Served(NamedTuple):
    url: str
    proxy: Proxy
    wandb_location: str | None


def serve(upstream: Upstream, access: Access, options: Options) -> None:
    """Until SIGINT, SIGTERM or SIGHUP."""

    async def run() -> None:
        signalled = asyncio.Event()
        async with serving(upstream, access, options) as served:
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
                asyncio.get_running_loop().add_signal_handler(number, signalled.set)
            collect_garbage_seldom()
            log.info("Serving %s/v1 in %s mode, for %s", served.url, options.gate["mode"], upstream.origin)
            if served.wandb_location:
                log.info("W&B: %s", served.wandb_location)
            await signalled.wait()

    allow_open_files()  # each call in flight takes two
    asyncio.run(run())


@asynccontextmanager
async def serving(upstream: Upstream, access: Access, options: Options) -> AsyncIterator[Served]:
    with Folder(options.out, options.gate["mode"] == "abort") as folder, closing(Fitter()) as fitter:
        gate = ServedGate.resume(options.out / GATE, options.cascade, options.gate)
        gate.spawn = fitter.submit
        shown = options.model_copy(update={"gate": gate.settings.model_dump()})
        with Tracker(options.out, shown) as tracker:
            async with upstream.client() as client:
                proxy = Proxy(upstream, client, access, Episodes(gate, folder))
                keeper, ended = _Keeper(proxy, gate, folder, tracker), asyncio.Event()
                async with _listening(proxy, access.host, options.port) as url:
                    keeping = asyncio.create_task(keeper.run(options, ended))
                    try:
                        yield Served(url, proxy, tracker.location)
                    finally:
                        ended.set()
                await keeping
                await keeper.tick(lost_after=0, save=True)


@asynccontextmanager
async def _listening(proxy: Proxy, host: str, port: int) -> AsyncIterator[str]:
    quiet: dict[str, Any] = {"access_log": None, "logger": server_log()}
    limits: dict[str, Any] = {"max_line_size": 2**16, "max_field_size": 2**16}
    server = web.Server(proxy.handle, handler_cancellation=True, auto_decompress=False, **quiet, **limits)
    runner = web.ServerRunner(server, shutdown_timeout=DRAIN_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
        yield str(URL.build(scheme="http", host=host or "0.0.0.0", port=runner.addresses[0][1]))
    finally:
        await runner.cleanup()


class _Keeper:
    """Lets lost episodes go, logs the metrics and saves the gate. Threads wait for the disk and for W&B."""

    def __init__(self, proxy: Proxy, gate: ServedGate, folder: Folder, tracker: Tracker) -> None:
        self._proxy, self._gate, self._folder, self._tracker = proxy, gate, folder, tracker
        self._logged = self._saved = None

    async def run(self, options: Options, ended: asyncio.Event) -> None:
        due = time.monotonic() + SAVE_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), min(options.wandb.interval, options.lost_after))
                return
            await self.tick(options.lost_after, save := time.monotonic() >= due)
            due = time.monotonic() + SAVE_SECONDS if save else due

    async def tick(self, lost_after: float, save: bool) -> None:
        attempt = self._folder.attempt
        try:
            self._proxy.episodes.expire(lost_after)
            await self._proxy.episodes.sync()
            metrics = self._proxy.metrics()
            if metrics != self._logged:
                self._logged = metrics
                await asyncio.to_thread(attempt, self._tracker.log, metrics)
            if save and metrics != self._saved:
                state = self._gate.snapshot(), self._folder.path / GATE
                self._saved = metrics if await asyncio.to_thread(attempt, files.save, *state) else None
        except Exception as error:
            warn_once("The gate or the metrics could not be saved: %s", without_text(error))
