"""## Requests

Chat completions, completions and the Responses API are gated, streamed or not. These headers, in ASCII or
UTF-8, tell the proxy what a request belongs to:

- `X-Doomcut-Episode` names the episode. Without it, the request is passed on ungated.
- `X-Doomcut-Task` names the task. Without it, the first prompt does.
- `X-Doomcut-Group` optionally names the episodes that are compared with each other. Give each group a new
  name: the gate keeps a group out of [its own task's history](scorers.md#a-tasks-history), so a name that
  comes back every epoch hides that history.

A request of an aborted episode gets status 400 with the code `doomcut_aborted`, which OpenAI's clients do not
retry.

Otherwise, methods, paths, bodies, statuses and headers pass unchanged, chunk by chunk. The proxy removes only
its own headers and those that describe one connection, and adds `Date`, `Server` or `Content-Type` to a
response that lacks them. A query in `--upstream` is added to each request, and a `user:password@` in it
replaces the client's `Authorization`.

A client that disconnects ends its upstream call. An upstream that cannot be reached gives 502. WebSockets are
refused, and `HTTPS_PROXY` is not used.
"""

import json
import time

import aiohttp
from aiohttp import web

from ..types import Metrics
from . import endpoints
from .access import Access
from .dialects import Dialect, UngatedError, dialect_of
from .episodes import Episode, Episodes, Names
from .errors import RefusalError, warn_once, without_text
from .recording import Recording, decompressed
from .upstream import Upstream

HEADERS = ("X-Doomcut-Episode", "X-Doomcut-Task", "X-Doomcut-Group")
_POSTED = {"/doomcut/reward": endpoints.reward, "/doomcut/advantages": endpoints.group_advantages}


class Proxy:
    def __init__(
        self, upstream: Upstream, client: aiohttp.ClientSession, access: Access, episodes: Episodes
    ) -> None:
        self._upstream, self._client, self._access, self.episodes = upstream, client, access, episodes

    def metrics(self) -> Metrics:
        return self.episodes.metrics() | {"proxy/upstream_errors": self._upstream.errors}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._access.check(request)
            if (
                not request.raw_path.startswith("/")
                or request.headers.get("Upgrade", "").lower() == "websocket"
            ):
                unsupported = "Use the proxy as the client's base URL. It opens no tunnels or WebSockets."
                raise RefusalError(400, "doomcut_unsupported", unsupported)
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            # A client whose base URL ends in /v1 puts that before every path.
            if (path := request.path.removeprefix("/v1")).startswith("/doomcut/"):
                return await self._answer(request, path.rstrip("/"))
            return await self._pass_on(request)
        except RefusalError as refusal:
            return refusal.response()

    async def _answer(self, request: web.BaseRequest, path: str) -> web.Response:
        if request.method == "POST" and path in _POSTED:
            return web.json_response(await _POSTED[path](self.episodes, await request.content.read()))
        if request.method == "GET" and path == "/doomcut/metrics":
            return web.json_response(self.metrics())
        known = f"The proxy answers POST {', POST '.join(_POSTED)} and GET /doomcut/metrics."
        raise RefusalError(405 if path in (*_POSTED, "/doomcut/metrics") else 404, "doomcut_path", known)

    async def _pass_on(self, request: web.BaseRequest) -> web.StreamResponse:
        names, counts = (
            Names(*(request.headers.get(each, "").strip() for each in HEADERS)),
            self.episodes.counts,
        )
        counts["requests"] += 1
        dialect, body = dialect_of(request.path) if request.method == "POST" else None, None
        if names.episode and dialect:
            body, recording = await request.content.read(), Recording(dialect)
            try:
                episode = self._admit(request, names, dialect, body, recording)
            except RefusalError:
                await self.episodes.stored(names.episode)
                raise
            if episode:
                episode.calls += 1
                try:
                    return await self._upstream.relay(self._client, request, body, recording)
                finally:
                    episode.calls, episode.active = episode.calls - 1, time.monotonic()
                    recording.end()
        elif dialect:
            warn_once("Requests without the header %s are passed on ungated", HEADERS[0])
        elif names.episode and request.method == "POST":
            warn_once("Only chat completions, completions and responses are gated; other calls are passed on")
        counts["ungated"] += 1
        return await self._upstream.relay(self._client, request, body)

    def _admit(
        self, request: web.BaseRequest, names: Names, dialect: Dialect, body: bytes, recording: Recording
    ) -> Episode | None:
        try:
            messages = dialect.messages(
                json.loads(decompressed(body, request.headers.get("Content-Encoding")))
            )
            retried = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # OpenAI's clients set it
            return self.episodes.admit(names, messages, recording, retried)
        except RefusalError:
            raise
        except UngatedError as error:
            warn_once("Some requests are passed on ungated: %s", str(error))
        except Exception as error:  # the upstream will tell the client what is wrong with it
            warn_once("Requests that cannot be read are passed on ungated: %s", without_text(error))
        return None
