"""Decides who may use the proxy: anyone on this machine, or else those who send its token."""

import hmac
from ipaddress import ip_address

from aiohttp import web

from .errors import RefusalError

TOKEN_HEADER = "X-Doomcut-Token"
"""The token cannot travel in `Authorization`, which carries the user's own key to the upstream."""


class Access:
    def __init__(self, host: str = "127.0.0.1", token: str | None = None) -> None:
        if token and not all("!" <= character <= "~" for character in token):
            raise ValueError("the token must be printable ASCII without spaces, since it travels in a header")
        if not token and not _is_loopback(host):
            raise ValueError(
                f"--host {host!r} is not a loopback address, so other machines could use the upstream and "
                "post rewards. Set a token in DOOMCUT_TOKEN, or pass --token"
            )
        self.host = host
        self._token = (token or "").encode()

    def check(self, request: web.BaseRequest) -> None:
        given = request.headers.get(TOKEN_HEADER, "").encode(errors="replace")
        if self._token and not hmac.compare_digest(given, self._token):
            raise RefusalError(401, "doomcut_token", f"Send the proxy's token in the header {TOKEN_HEADER}.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
