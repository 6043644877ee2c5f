"""Invented agents and a model that only waits. They share a process, and so a clock."""

import asyncio
import itertools
import json
import random
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np
from aiohttp import web

from .check import prose

PROMPT, REPLY, OBSERVATION = 4000, 400, 2000
"""Characters."""
_ENVELOPE = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion", "created": 1800000000, "model": "m"}


class Model:
    """A reply takes from half of `latency` to one and a half. A stream spreads its chunks over that time."""

    def __init__(self, chunks: int) -> None:
        self.latency, self.text = 0.0, prose(REPLY, np.random.default_rng(0))
        self.spent: dict[str, tuple[float, float]] = {}
        """By request: the seconds from its arrival to the first chunk, and to the last."""
        usage, size = {"usage": {"completion_tokens": REPLY // 4}}, -(-REPLY // chunks)
        choice = {"index": 0, "message": {"role": "assistant", "content": self.text}, "finish_reason": "stop"}
        self._plain = [json.dumps(_ENVELOPE | {"choices": [choice]} | usage).encode()]
        deltas = [{"delta": {"content": self.text[start : start + size]}} for start in range(0, REPLY, size)]
        events = [{"choices": [{"index": 0, **each}]} for each in (*deltas, {"finish_reason": "stop"})]
        lines = [f"data: {json.dumps(_ENVELOPE | each)}\n\n".encode() for each in (*events, usage)]
        self._stream = [*lines[:-3], b"".join(lines[-3:]) + b"data: [DONE]\n\n"]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        stream = (await request.content.read()).endswith(b"true}")
        chunks, response, times = self._stream if stream else self._plain, web.StreamResponse(), []
        arrived, gap = time.perf_counter(), self.latency * random.uniform(0.5, 1.5) / len(chunks)
        response.content_type = "text/event-stream" if stream else "application/json"
        response.content_length = None if stream else len(chunks[0])
        for number, chunk in enumerate(chunks, 1):
            await asyncio.sleep(arrived + number * gap - time.perf_counter())
            times.append(time.perf_counter() - arrived)
            self.spent[request.headers["X-Call"]] = times[0], times[-1]
            await response.prepare(request)
            await (response.write_eof if number == len(chunks) else response.write)(chunk)
        return response


@dataclass
class Timings:
    first: list[float] = field(default_factory=list)
    last: list[float] = field(default_factory=list)
    """Each request's seconds to its first chunk and to its last, less those that the model spent."""
    sent: int = 0
    """Bytes."""


class Agents:
    """A success has 4 to 16 turns. A failure has 20, and more of its observations are errors."""

    def __init__(self, client: aiohttp.ClientSession, model: Model) -> None:
        self._client, self._model, self._numbers = client, model, itertools.count()
        rng = np.random.default_rng(0)
        self._prompt = json.dumps({"role": "user", "content": prose(PROMPT, rng)})
        reply = json.dumps({"role": "assistant", "content": model.text})
        self._turns = {
            word: [
                f",{reply},{json.dumps({'role': 'user', 'content': f'{word} {prose(OBSERVATION, rng)}'})}"
                for _ in range(200)
            ]
            for word in ("Found", "Error")
        }

    async def run(self, url: str, episodes: int, stream: bool, seconds: float, gated: bool) -> Timings:
        """Only the requests that end within `seconds` count, once every agent has sent its first."""
        start = time.perf_counter() + 1.5 * self._model.latency + 0.5
        timings, window = Timings(), (start, start + seconds)
        await asyncio.gather(*(self._agent(url, stream, gated, window, timings) for _ in range(episodes)))
        return timings

    async def _agent(
        self, url: str, stream: bool, gated: bool, window: tuple[float, float], timings: Timings
    ) -> None:
        await asyncio.sleep(random.uniform(0, window[0] - time.perf_counter()))
        begun = random.random()  # its first episode is under way, so that lengths are as in a long run
        while time.perf_counter() < window[1]:
            name, wins, messages = str(next(self._numbers)), random.random() < 0.4, self._prompt
            turns, reward = random.randint(4, 16) if wins else 20, float(wins)
            names = {"X-Doomcut-Episode": name, "X-Doomcut-Task": str(random.randrange(500))}
            for turn in range(turns):
                if turn >= int(begun * turns):
                    body = f'{{"model":"m","messages":[{messages}],"stream":{json.dumps(stream)}}}'.encode()
                    first, last = await self._ask(url, body, names)
                    if (now := time.perf_counter()) > window[1]:
                        reward = None
                        break
                    if now > window[0]:
                        timings.first.append(first)
                        timings.last.append(last)
                        timings.sent += len(body)
                messages += random.choice(
                    self._turns["Error" if random.random() > 0.3 + 0.4 * wins else "Found"]
                )
            if gated:
                async with self._client.post(
                    f"{url}/doomcut/reward", json={"episode": name, "reward": reward}
                ):
                    pass
            begun = 0

    async def _ask(self, url: str, body: bytes, names: dict[str, str]) -> tuple[float, float]:
        call, started = str(next(self._numbers)), time.perf_counter()
        headers = names | {"X-Call": call, "Content-Type": "application/json"}
        async with self._client.post(f"{url}/v1/chat/completions", data=body, headers=headers) as response:
            times = [time.perf_counter() - started async for _ in response.content.iter_any()]
        first, last = self._model.spent.pop(call)
        return times[0] - first, times[-1] - last
