"""Handles each request: answers it, stops its episode, or passes it on to the upstream."""

import json
import time

import aiohttp
from aiohttp import web

from ..gating.types import Metrics
from . import endpoints
from .access import Access
from .dialects import UngatedError, dialect_of
from .episodes import Episode, Episodes, Names
from .errors import RefusalError, warn_once, without_text
from .recording import Recording, decompressed
from .upstream import Upstream

EPISODE_HEADER = "X-Doomcut-Episode"
METRICS_ROUTE = "/doomcut/metrics"
POST_ROUTES = {"/doomcut/reward": endpoints.reward, "/doomcut/advantages": endpoints.group_advantages}


class Proxy:
    def __init__(
        self, upstream: Upstream, client: aiohttp.ClientSession, access: Access, episodes: Episodes
    ) -> None:
        self._upstream = upstream
        self._client = client
        self._access = access
        self.episodes = episodes

    def metrics(self) -> Metrics:
        return self.episodes.metrics() | {"proxy/upstream_errors": self._upstream.errors}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._access.check(request)
            websocket = request.headers.get("Upgrade", "").lower() == "websocket"
            if websocket or not request.raw_path.startswith("/"):
                message = "Use the proxy as the client's base URL. It opens no tunnels or WebSockets."
                raise RefusalError(400, "doomcut_unsupported", message)
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            # A client whose base URL ends in /v1 puts that before every path.
            path = request.path.removeprefix("/v1")
            if path.startswith("/doomcut/"):
                return await self._answer(request, path.rstrip("/"))
            return await self._pass_on(request)
        except RefusalError as refusal:
            return refusal.response()

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response:
        if request.method == "POST" and path in POST_ROUTES:
            return web.json_response(await POST_ROUTES[path](self.episodes, await request.content.read()))
        if request.method == "GET" and path == METRICS_ROUTE:
            return web.json_response(self.metrics())
        status = 405 if path in POST_ROUTES or path == METRICS_ROUTE else 404
        message = f"The proxy answers POST {', POST '.join(POST_ROUTES)} and GET {METRICS_ROUTE}."
        raise RefusalError(status, "doomcut_path", message)

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        names = Names(
            episode=request.headers.get(EPISODE_HEADER, "").strip(),
            task=request.headers.get("X-Doomcut-Task", "").strip(),
            group=request.headers.get("X-Doomcut-Group", "").strip(),
        )
        self.episodes.counts["requests"] += 1
        dialect = dialect_of(request.path) if request.method == "POST" else None
        body = None
        if names.episode and dialect:
            body = await request.content.read()
            recording = Recording(dialect)
            episode = await self._admit(request, names, body, recording)
            if episode:
                episode.calls_in_flight += 1
                try:
                    return await self._upstream.relay(self._client, request, body, recording)
                finally:
                    episode.calls_in_flight -= 1
                    episode.last_active = time.monotonic()
                    recording.end()
        elif dialect:
            warn_once("Requests without the header %s are passed on ungated", EPISODE_HEADER)
        elif names.episode and request.method == "POST":
            warn_once("Only chat completions, completions and responses are gated; other calls are passed on")
        self.episodes.counts["ungated"] += 1
        return await self._upstream.relay(self._client, request, body)

    async def _admit(
        self, request: web.BaseRequest, names: Names, body: bytes, recording: Recording
    ) -> Episode | None:
        try:
            fields = json.loads(decompressed(body, request.headers.get("Content-Encoding")))
            retried = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # OpenAI's clients set it
            return self.episodes.admit(
                names, recording.dialect.read_request(fields), recording, retried=retried
            )
        except RefusalError:
            await self.episodes.stored(names.episode)  # an agent learns of an abort only once it is on disk
            raise
        except UngatedError as error:
            warn_once("Some requests are passed on ungated: %s", str(error))
        except Exception as error:  # the upstream will tell the client what is wrong with the request
            warn_once("Requests that cannot be read are passed on ungated: %s", without_text(error))
        return None
