"""A stand-in for a model's endpoint, and the proxy in front of it. Both listen on loopback."""

import asyncio
import json
import re
import subprocess
import threading
import time
from contextlib import asynccontextmanager, contextmanager

import httpx
from aiohttp import web

from doomcut.rollout.config import WandbConfig
from doomcut.rollout.proxy.access import Access
from doomcut.rollout.proxy.running import Options, serving
from doomcut.rollout.proxy.upstream import Upstream

from .commands import DOOMCUT


@contextmanager
def in_thread(context):
    """Enters an async context on an event loop of its own."""
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        value = asyncio.run_coroutine_threadsafe(context.__aenter__(), loop).result()
        try:
            yield value
        finally:
            asyncio.run_coroutine_threadsafe(context.__aexit__(None, None, None), loop).result(60)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def completion(*messages, tokens=5):
    choices = [
        {"index": index, "message": {"role": "assistant", **each}, "finish_reason": "stop"}
        for index, each in enumerate(messages)
    ]
    return {"object": "chat.completion", "choices": choices, "usage": {"completion_tokens": tokens}}


def events(*values):
    return b"".join(f"data: {json.dumps(each)}\n\n".encode() for each in values)


def anthropic_message(blocks, tokens=5):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": blocks,
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 3, "output_tokens": tokens},
    }


def anthropic_events(message):
    """Return a message as Anthropic streams it, four characters at a time."""
    opening = message | {"content": [], "stop_reason": None, "usage": {"input_tokens": 3, "output_tokens": 1}}
    stream = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty = block | {"input": {}}
            kind = "input_json_delta"
            field = "partial_json"
            text = json.dumps(block["input"], separators=(",", ":")) if block["input"] else ""
        else:
            field = block["type"]
            empty = block | {field: ""}
            kind = f"{field}_delta"
            text = block[field]
        stream.append({"type": "content_block_start", "index": index, "content_block": empty})
        for start in range(0, len(text) + 1, 4):
            delta = {"type": kind, field: text[start : start + 4]}
            stream.append({"type": "content_block_delta", "index": index, "delta": delta})
        stream.append({"type": "content_block_stop", "index": index})
    usage = {"output_tokens": message["usage"]["output_tokens"]}
    stream.append({"type": "message_delta", "delta": {"stop_reason": message["stop_reason"]}, "usage": usage})
    stream.append({"type": "message_stop"})
    return b"".join(f"event: {each['type']}\n".encode() + events(each) for each in stream)


class Model:
    """It keeps each request with its body, and answers by `respond`, which a test may replace."""

    def __init__(self):
        self.requests, self.url = [], None

    async def respond(self, request, body):
        return web.json_response(completion({"content": f"reply {len(self.requests)}"}))

    def answers(self, body, **options):
        async def respond(*_):
            return web.Response(
                body=body if isinstance(body, bytes) else json.dumps(body).encode(), **options
            )

        self.respond = respond

    @asynccontextmanager
    async def listening(self):
        async def handle(request):
            self.requests.append((request, body := await request.content.read()))
            return await self.respond(request, body)

        server = web.Server(handle, handler_cancellation=True, auto_decompress=False, access_log=None)
        await (runner := web.ServerRunner(server, shutdown_timeout=0.1)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield self
        await runner.cleanup()


class Client(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, verify=False, timeout=30, **options)

    def ask(self, episode, *messages, path="/v1/chat/completions", headers=None, **fields):
        names = {"X-Doomcut-Episode": episode, "X-Doomcut-Task": "task"} | (headers or {})
        return self.post(path, json=({"messages": messages} if messages else {}) | fields, headers=names)

    def reward(self, episode, reward):
        return self.post("/doomcut/reward", json={"episode": episode, "reward": reward})

    def metrics(self):
        return self.get("/doomcut/metrics").json()


@contextmanager
def proxied(upstream, out, token=None, **options):
    """In this process."""
    options = Options(out=out, wandb=WandbConfig(mode="disabled", interval=0.05), **options)
    running = serving(Upstream(upstream), Access(token=token), options)
    with in_thread(running) as served, Client(served.url) as client:
        yield client


@contextmanager
def served(upstream, out, *flags, **options):
    """As a user runs it. The process has its `url`, and in the end all that it `said`."""
    command = [DOOMCUT, "serve", "--upstream", upstream, "--port", "0", "--out", out, *flags]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as run:
        try:
            run.said = ""
            while not (found := re.search(r"Serving (\S+)/v1", run.said)):
                run.said += (line := run.stdout.readline())
                assert line, run.said
            run.url = found[1]
            yield run
        finally:
            run.terminate()
            run.said += run.stdout.read()
    assert "Traceback" not in run.said


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}
