"""Passes one request on, and its response back, as they are."""

import re
from base64 import b64encode
from collections.abc import Mapping

import aiohttp
from aiohttp import web
from yarl import URL

from .errors import RefusalError, warn_once
from .recording import Recording

_HOP_BY_HOP = re.compile(
    "connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|host"
    "|proxy-connection|proxy-authenticate|proxy-authorization"
)
"""These headers describe one connection, and are not passed on."""
_API = re.compile(
    r"/(v1|chat|completions|responses|conversations|models|embeddings|moderations|audio|images|files|uploads"
    r"|batches|messages|fine_tuning|vector_stores)(?=[/?]|$)"
)
"""Other paths, such as /health and /tokenize, lie beside /v1 and not under it."""
CONNECT_SECONDS = 30
IDLE_SECONDS = 4
"""vLLM closes an idle connection after 5 seconds, and a request that is sent just then would fail."""


class Upstream:
    def __init__(self, address: str) -> None:
        try:
            url = URL(address.strip())
            if url.scheme not in ("http", "https") or not url.host:
                raise ValueError
            self.origin = str(url.origin())
            """This is all of the address that may be shown. A key could be in any other part."""
        except ValueError:
            raise ValueError("--upstream must be a URL such as http://127.0.0.1:8000/v1") from None
        base = url.raw_path.rstrip("/")
        self._root = base.removesuffix("/v1")
        self._api = base if re.search(r"/v\d", base) else None
        self._query = url.raw_query_string
        login = f"{url.user or ''}:{url.password or ''}"
        self._login = None if login == ":" else f"Basic {b64encode(login.encode()).decode()}"
        self.errors = 0

    def target(self, path: str) -> URL:
        """Return the URL for a client's path. Its base URL and the upstream's may each end in /v1, or not."""
        known = _API.match(path)
        if known and self._api:
            path = self._api + (path[known.end() :] if known[1] == "v1" else path)
        else:
            path = self._root + path
        if self._query:
            path += ("&" if "?" in path else "?") + self._query
        return URL(self.origin + path, encoded=True)

    @staticmethod
    def client() -> aiohttp.ClientSession:
        """Return a client that adds no header, keeps no cookie, and limits neither connections nor time."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_field_size=2**16,
        )

    async def relay(
        self,
        client: aiohttp.ClientSession,
        request: web.BaseRequest,
        body: bytes | None = None,
        recording: Recording | None = None,
    ) -> web.StreamResponse:
        """Without `body`, the request's is streamed. A cancelled relay closes its call to the upstream."""
        headers = [each for each in _passed(request.headers) if not each[0].lower().startswith("x-doomcut-")]
        if self._login:
            headers = [each for each in headers if each[0].lower() != "authorization"]
            headers.append(("Authorization", self._login))
        data = None
        if request.body_exists:
            data = request.content if body is None else body
        target = self.target(request.raw_path)
        response = None
        try:
            async with client.request(
                request.method, target, headers=headers, data=data, allow_redirects=False
            ) as answer:
                if not 200 <= answer.status < 300:  # an error is not a turn
                    recording = None
                if recording:
                    recording.begin(answer.headers)
                self.errors += answer.status >= 500
                response = web.StreamResponse(
                    status=answer.status, reason=answer.reason, headers=_passed(answer.headers)
                )
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    if recording:
                        recording.add(chunk)
                        # With a Content-Length, the agent can go on as soon as it has the last chunk.
                        recording.complete = answer.content.at_eof()
                    await response.write(chunk)
                if recording:
                    recording.complete = True
                await response.write_eof()
                return response
        except (aiohttp.ClientError, OSError) as error:
            if request.transport and not request.transport.is_closing():  # or else the client has left
                self.errors += 1
                if recording:
                    recording.broken = True
                warn_once("A call to %s failed with %s", self.origin, type(error).__name__)
            if response is None:
                failure = f"The call to {self.origin} failed with {type(error).__name__}."
                raise RefusalError(502, "doomcut_upstream", failure) from None
            if request.transport:  # closing without a last chunk shows the client that the reply is cut off
                request.transport.close()
            return response


def _passed(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    also_dropped = headers.get("Connection", "").lower().replace(",", " ").split()
    return [
        (name, value)
        for name, value in headers.items()
        if not _HOP_BY_HOP.fullmatch(name.lower()) and name.lower() not in also_dropped
    ]
