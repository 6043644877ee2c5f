"""Handles each request: answers it, stops its episode, or passes it on to the upstream."""

import time
from functools import partial

import aiohttp
from aiohttp import web

from ..gating.types import Metrics
from ..transcripts.limits import LimitError
from . import endpoints
from .access import Access
from .bodies import held_body, parse_request
from .dialects import GATED, dialect_of
from .episodes import Episode, Episodes, Names
from .errors import RefusalError, cause_of, warn_once
from .recording import Recording
from .upstream import Upstream

EPISODE_HEADER = "X-Doomcut-Episode"
METRICS_ROUTE = "/doomcut/metrics"
POST_ROUTES = {
    "/doomcut/wants": endpoints.wants,
    "/doomcut/reward": endpoints.reward,
    "/doomcut/advantages": endpoints.group_advantages,
}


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
        except LimitError as error:
            return RefusalError(413, "doomcut_limit", f"The request is refused, since {error}.").response()

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response:
        if request.method == "POST" and path in POST_ROUTES:
            try:
                async with held_body(request, self.episodes.memory) as sent:
                    body = parse_request(request, sent)
            except LimitError:
                raise
            except ValueError as error:
                raise RefusalError(400, "doomcut_bad_request", f"The body is not JSON ({error}).") from None
            return web.json_response(await POST_ROUTES[path](self.episodes, body))
        if request.method == "GET" and path == METRICS_ROUTE:
            return web.json_response(self.metrics())
        status = 405 if path in POST_ROUTES or path == METRICS_ROUTE else 404
        message = f"The proxy answers POST {', POST '.join(POST_ROUTES)} and GET {METRICS_ROUTE}."
        raise RefusalError(status, "doomcut_path", message)

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        names = Names(
            episode=_header(request, EPISODE_HEADER),
            task=_header(request, "X-Doomcut-Task"),
            group=_header(request, "X-Doomcut-Group"),
            attempt=_header(request, "X-Doomcut-Attempt"),
        )
        self.episodes.counts["requests"] += 1
        dialect = dialect_of(request.path) if request.method == "POST" else None
        if names.episode and dialect:
            async with held_body(request, self.episodes.memory) as body:
                return await self._gate(request, names, body, Recording(dialect))
        if dialect:
            warn_once("Requests without the header %s are passed on ungated", EPISODE_HEADER)
        elif names.episode and request.method == "POST":
            warn_once("Only %s are gated; other calls are passed on", GATED)
        self.episodes.counts["ungated"] += 1
        return await self._upstream.relay(self._client, request)

    async def _gate(
        self, request: web.BaseRequest, names: Names, body: bytes, recording: Recording
    ) -> web.StreamResponse:
        try:
            episode = self._admit(request, names, body, recording)
        except RefusalError:
            await self.episodes.wait_for_disk(names.episode)  # so that a kill cannot lose a known abort
            raise
        if episode is None:
            self.episodes.counts["ungated"] += 1
            watched = recording if recording.on_begin else None
            return await self._upstream.relay(self._client, request, body, watched)
        episode.calls_in_flight += 1
        try:
            return await self._upstream.relay(self._client, request, body, recording)
        finally:
            episode.calls_in_flight -= 1
            episode.last_active = time.monotonic()
            recording.end()

    def _admit(
        self, request: web.BaseRequest, names: Names, body: bytes, recording: Recording
    ) -> Episode | None:
        retried = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # the official clients set it
        episode = self.episodes.open.get(names.episode)
        earlier = episode.conversation.last_request if episode else None
        try:
            read = recording.dialect.read_request(parse_request(request, body), earlier)
            return self.episodes.admit(names, read, recording, retried=retried)
        except (RefusalError, LimitError):
            raise
        except Exception as error:
            # If the upstream refuses the request too, no turn goes unseen, and the episode can go on.
            loss = f"one of its requests could not be read: {cause_of(error)}"
            recording.on_begin = partial(self.episodes.lose, names, loss)
            return None


def _header(request: web.BaseRequest, name: str) -> str:
    """Return a header's text. httpx sends UTF-8, while requests and urllib send Latin-1."""
    sent = request.headers.get(name, "").encode(errors="surrogateescape")
    try:
        return sent.decode().strip()
    except UnicodeDecodeError:
        return sent.decode("latin-1").strip()
