"""## Access

By default the proxy listens on loopback, where any program on the machine can use it. Any other `--host`
needs a token. Set it in `DOOMCUT_TOKEN`, which unlike `--token` does not show in `ps`. Clients send it in
`X-Doomcut-Token`, beside their own key, and it is not passed on.

The proxy never logs or stores a key or a query string. Of the headers, it keeps only the names of the
episode, task and group. Transcripts do hold the messages. It speaks plain HTTP, so put TLS in front of it on
a network that you do not trust.
"""

import hmac
from ipaddress import ip_address

from aiohttp import web

from .errors import RefusalError

TOKEN_HEADER = "X-Doomcut-Token"
"""Not `Authorization`, which carries the user's own key to the upstream."""


class Access:
    def __init__(self, host: str = "127.0.0.1", token: str | None = None) -> None:
        if token and not all("!" <= character <= "~" for character in token):
            raise ValueError("the token must be printable ASCII without spaces, since it travels in a header")
        if not token and not _is_loopback(host):
            raise ValueError(
                f"--host {host!r} is not a loopback address, so other machines could use the upstream and "
                "post rewards. Set a token in DOOMCUT_TOKEN, or pass --token"
            )
        self.host, self._token = host, (token or "").encode()

    def check(self, request: web.BaseRequest) -> None:
        given = request.headers.get(TOKEN_HEADER, "").encode(errors="replace")
        if self._token and not hmac.compare_digest(given, self._token):
            raise RefusalError(401, "doomcut_token", f"Send the proxy's token in the header {TOKEN_HEADER}.")


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
