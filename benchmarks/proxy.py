"""What `doomcut serve` adds to a request, against the same load sent directly, and where it saturates."""

import asyncio
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import aiohttp
import numpy as np
import psutil
from aiohttp import web

from doomcut.rollout.runtime.process import collect_garbage_seldom

from .proxy_load import Agents, Model
from .sheets import Sheet, print_sheet


@contextmanager
def started(upstream: str) -> Iterator[tuple[str, psutil.Process]]:
    """With its defaults: an online gate in shadow mode, which scores every turn, refits and is saved."""
    with TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-c",
            "from doomcut.scripts.cli import main; main()",
            "serve",
            "--no-wandb",
        ]
        command += ["--upstream", upstream, "--port", "0", "--out", out]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            try:
                if not (found := re.search(r"Serving (\S+)/v1", line := process.stderr.readline())):
                    raise RuntimeError(f"the proxy did not start: {line}")
                yield found[1], psutil.Process(process.pid)
            finally:
                process.terminate()
                sys.stderr.write(process.stderr.read())


async def measure(episodes: int, latency: float, chunks: int, seconds: float) -> list[Sheet]:
    model = Model(chunks)
    await (runner := web.ServerRunner(web.Server(model.handle, access_log=None))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    direct, kinds = f"http://127.0.0.1:{runner.addresses[0][1]}", {"Plain": False, "Streamed": True}
    delays, limits, scored, sizes = [], [], 0, []
    with started(direct) as (url, process):
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
        ) as client:

            async def metrics() -> dict[str, int]:
                async with client.get(f"{url}/doomcut/metrics") as response:
                    return await response.json()

            agents, model.latency = Agents(client, model), 0.03
            while (await metrics())["gate/fits"] < 1:
                await agents.run(url, 32, False, 2, gated=True)
            model.latency = latency
            for kind, stream in kinds.items():
                alone = await agents.run(direct, episodes, stream, seconds, gated=False)
                before = await metrics()
                through = await agents.run(url, episodes, stream, seconds, gated=True)
                after = await metrics()
                if any(after[key] for key in ("proxy/ungated", "proxy/gate_errors")):
                    raise RuntimeError(f"some requests were not gated: {after}")
                scored += after["gate/decisions"] - before["gate/decisions"]
                scored -= after["gate/unanswered"] - before["gate/unanswered"]
                sizes.append(through.sent / len(through.last))
                rate = len(through.last) / seconds
                if stream:
                    delays.append(_row("Stream, start", rate, alone.first, through.first))
                delays.append(_row("Stream, end" if stream else kind, rate, alone.last, through.last))
            for kind, stream in kinds.items():
                model.latency = latency / 20
                before, cpu, clock = await metrics(), sum(process.cpu_times()[:2]), time.perf_counter()
                full = await agents.run(url, episodes, stream, seconds / 3, gated=True)
                cpu, clock = sum(process.cpu_times()[:2]) - cpu, time.perf_counter() - clock
                each = 1000 * cpu / ((await metrics())["proxy/requests"] - before["proxy/requests"])
                limits.append(
                    [kind, f"{3 * len(full.last) / seconds:,.0f}", f"{cpu / clock:.0%}", f"{each:.2f}"]
                )
    await runner.cleanup()
    note = (
        f"{episodes} episodes in flight; a reply takes {latency:g} s on average, in {chunks} chunks if "
        f"streamed; a request has {np.mean(sizes) / 1000:.0f} kB on average.\n"
        f"The gate scored {scored:,} turns."
    )
    header = [
        "",
        "Req/s",
        *(f"{way}\n{share}" for share in ("p50", "p99") for way in ("Direct", "Proxy", "Added")),
    ]
    return [
        Sheet("Milliseconds a request takes beyond the model's own time", header, delays, note),
        Sheet(
            f"Saturation: the same agents, with replies that take {latency / 20:g} s",
            ["", "Requests/s", "Proxy's share of a core", "CPU ms a request"],
            limits,
        ),
    ]


def _row(name: str, rate: float, direct: list[float], proxied: list[float]) -> list[str]:
    cells = [name, f"{rate:,.0f}"]
    for share in (0.5, 0.99):
        alone, through = (1000 * np.quantile(each, share) for each in (direct, proxied))
        cells += [f"{each:.2f}" for each in (alone, through, through - alone)]
    return cells


def main(episodes: int = 256, latency: float = 2.0, chunks: int = 50, seconds: float = 20) -> None:
    collect_garbage_seldom()
    for sheet in asyncio.run(measure(episodes, latency, chunks, seconds)):
        print_sheet(sheet)
