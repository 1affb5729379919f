"""The dashboard's routes: the page, its scripts, and the JSON that they ask for."""

import gzip
import hashlib
import html
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from ..errors import OrchError
from ..project.project import Project
from ..text import printable
from ..util import records
from .guard import Credentials, Guard
from .listings import Listings
from .pages import MediaFile, Pages
from .parallel import parallel_coordinates
from .parameters import Parameters

STATIC = Path(__file__).with_name("static")
VIEWS = ("/", "/table", "/curves", "/parallel", "/compare", "/xp/{sig}")
"""The paths of the page. Its script tells them apart."""
MIN_COMPRESSED_BYTES = 1000
_ASSET_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_MEDIA_HEADERS = {
    "content-security-policy": "default-src 'none'; sandbox",
    "cache-control": "private, max-age=3600",
}

Answer = Callable[[Parameters], dict[str, Any] | MediaFile]


def make_app(project: Project, credentials: Credentials, plotly: Path) -> Guard:
    """Return the ASGI application. `plotly` is the script that the page draws its charts with."""
    listings, pages = Listings(project), Pages(project)
    answers: dict[str, Answer] = {
        "grids": listings.grids,
        "table": listings.table,
        "curves": listings.curves,
        "parallel": lambda parameters: parallel_coordinates(listings, parameters),
        "overview": pages.overview,
        "config": pages.config,
        "changes": pages.changes,
        "defaults": pages.defaults,
        "compare": pages.compare,
        "log": pages.log,
        "media": pages.media,
        "medium": pages.medium,
    }
    assets = {
        path.name: (path.read_bytes(), _ASSET_TYPES[path.suffix])
        for path in STATIC.iterdir()
        if path.suffix in _ASSET_TYPES
    }
    template = (STATIC / "index.html").read_text(encoding="utf-8")
    scripts = [name for name in assets if name.endswith(".js")]
    blanks = {
        "project": html.escape(printable(project.root.name)),
        "plotly": f"/plotly.js?v={plotly.stat().st_mtime_ns}",
        "preloads": "".join(f'<link rel="modulepreload" href="/static/{js}" />' for js in scripts),
    }

    def page(request: Request) -> Response:
        return HTMLResponse(template.format(key=request.state.key, **blanks))

    def asset(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in assets:
            return PlainTextResponse("Not Found", 404)
        return _respond(request, *assets[name])

    def plotly_script(request: Request) -> Response:
        forever = "max-age=31536000, immutable"
        return _respond(request, plotly.read_bytes(), _ASSET_TYPES[".js"], forever)

    routes = [
        *(Route(path, page) for path in VIEWS),
        *(Route(f"/api/{name}", _endpoint(answer)) for name, answer in answers.items()),
        Route("/static/{name}", asset),
        Route("/plotly.js", plotly_script),
    ]
    return Guard(Starlette(routes=routes), credentials)


def _respond(request: Request, body: bytes, media_type: str, caching: str = "no-cache") -> Response:
    """Send the body compressed, or not at all if the browser has it: it is often behind ssh."""
    tag = f'W/"{hashlib.sha1(body).hexdigest()}"'
    headers = {"etag": tag, "cache-control": f"private, {caching}", "vary": "accept-encoding"}
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    if len(body) > MIN_COMPRESSED_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        body = gzip.compress(body, compresslevel=6, mtime=0)
        headers["content-encoding"] = "gzip"
    return Response(body, headers=headers, media_type=media_type)


def _endpoint(answer: Answer) -> Callable[[Request], Response]:
    """Serve an answer. A mistake, as in a filter, is sent as `{"error": ...}` for the page."""

    def endpoint(request: Request) -> Response:
        try:
            result = answer(Parameters(request.query_params))
        except (OrchError, OSError) as error:
            result = {"error": printable(str(error), keep="\n")}
        if isinstance(result, MediaFile):
            return FileResponse(result.path, media_type=result.media_type, headers=_MEDIA_HEADERS)
        text = json.dumps(records.strict(result), separators=(",", ":"), default=str)
        return _respond(request, text.encode(), "application/json")

    return endpoint
