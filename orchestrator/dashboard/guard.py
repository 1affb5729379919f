"""Who may ask: only a browser that has been given the token, at a name of this machine's loopback.

A browser sends a cookie to every port of a host, so a neighbour's server on 127.0.0.1 can learn it. So the token is
exchanged for two secrets: a cookie, which opens only the page's own code, and a key, which the page keeps in storage
that belongs to its port alone. Data needs both.
"""

import re
import secrets
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

KEY_HEADER = "x-orch-key"
_LOOPBACK = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::([0-9]{1,5}))?", re.IGNORECASE)
_HEADERS = {
    # Plotly sets styles inline, and makes a chart's PNG from a blob.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; media-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cache-control": "no-store",
}


def _secret() -> str:
    return secrets.token_hex(24)


@dataclass(frozen=True, repr=False)
class Secrets:
    token: str = field(default_factory=_secret)
    cookie: str = field(default_factory=_secret)
    key: str = field(default_factory=_secret)


def _matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest((given or "").encode(errors="replace"), secret.encode())


class Guard:
    """Stands before every route. `request.state.key` is the key if the request had the token, and else empty."""

    def __init__(self, app: ASGIApp, own: Secrets) -> None:
        self.app, self.own = app, own

    def _refusal(self, request: Request, cookie_name: str) -> Response | None:
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("The dashboard is read-only.", 405, {"allow": "GET, HEAD"})
        if request.state.key:
            return None
        key = request.headers.get(KEY_HEADER) or request.query_params.get(
            "key"
        )  # An <img> can't send a header.
        wants_data = request.scope["path"].startswith("/api/")
        if _matches(request.cookies.get(cookie_name), self.own.cookie) and (
            not wants_data or _matches(key, self.own.key)
        ):
            return None
        return PlainTextResponse(
            "Open the URL that `orch ui` printed. It has a token, which is new each time.", 401
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        host = _LOOPBACK.fullmatch(",".join(request.headers.getlist("host")))
        # The port that the browser sees: two tunnels may end at the same port of two machines.
        cookie_name = f"orch-{host and host[1]}"
        has_token = host and _matches(request.query_params.get("token"), self.own.token)
        request.state.key = self.own.key if has_token else ""

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
                if has_token:
                    headers.append(
                        "set-cookie",
                        f"{cookie_name}={self.own.cookie}; HttpOnly; SameSite=Lax; Path=/",
                    )
            await send(message)

        refusal = (
            self._refusal(request, cookie_name)
            if host
            else PlainTextResponse(
                "The dashboard answers only at 127.0.0.1 or localhost. Use `ssh -L`.", 403
            )
        )
        await (refusal or self.app)(scope, receive, send_guarded)
