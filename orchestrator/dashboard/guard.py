"""Who may ask: only a browser that has been given the token, at a name of this machine's loopback.

A browser sends a cookie to every port of a host, so a neighbour's server on 127.0.0.1 can learn it.
The token is therefore exchanged for two secrets: a cookie, which opens only the page's own code,
and a key, which the page keeps in storage that belongs to its port alone. Data needs both.
"""

import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

KEY_HEADER = "x-orch-key"
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_HEADERS = {
    # Plotly sets styles inline, and makes a chart's PNG from a blob.
    "content-security-policy": "default-src 'none'; script-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; media-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}


class Credentials:
    """The three secrets of one run of the server."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(24)
        self.cookie = secrets.token_hex(24)
        self.key = secrets.token_hex(24)


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())


class Guard:
    """Middleware before every route. `request.state.key` is the key if the token came, else ""."""

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self._app, self._credentials = app, credentials

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, credentials = Request(scope), self._credentials
        host = _LOOPBACK.fullmatch(",".join(request.headers.getlist("host")))
        # By the port that the browser sees: two tunnels may end at the same port of two machines.
        cookie_name = f"orch-{host and host[1]}"
        has_token = host and _matches(request.query_params.get("token"), credentials.token)
        request.state.key = credentials.key if has_token else ""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if has_token:
                    cookie = f"{cookie_name}={credentials.cookie}; HttpOnly; SameSite=Lax; Path=/"
                    headers.append("set-cookie", cookie)
            await send(message)

        answer: ASGIApp | Response = self._app
        if not host:
            answer = PlainTextResponse(
                "The dashboard answers only at 127.0.0.1 or localhost. Use `ssh -L`.", 403
            )
        elif request.method not in ("GET", "HEAD"):
            answer = PlainTextResponse("The dashboard is read-only.", 405, {"allow": "GET, HEAD"})
        elif not (has_token or self._has_had_token(request, cookie_name)):
            answer = PlainTextResponse(
                "Open the URL that `orch ui` printed. It has a token, which is new each time.", 401
            )
        await answer(scope, receive, send_with_headers)

    def _has_had_token(self, request: Request, cookie_name: str) -> bool:
        """Whether the request has the cookie, and the key too if it asks for data."""
        if not _matches(request.cookies.get(cookie_name), self._credentials.cookie):
            return False
        if not request.scope["path"].startswith("/api/"):
            return True
        # An <img> can't send a header.
        key = request.headers.get(KEY_HEADER) or request.query_params.get("key")
        return _matches(key, self._credentials.key)
