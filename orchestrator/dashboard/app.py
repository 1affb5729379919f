"""The dashboard's routes."""

import functools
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
from .asking import Asked
from .guard import Guard, Secrets
from .listings import Listings
from .pages import File, Pages

STATIC = Path(__file__).with_name("static")
VIEWS = ("/", "/table", "/curves", "/parallel", "/compare", "/xp/{sig}")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_compress = functools.partial(gzip.compress, compresslevel=6, mtime=0)


def _respond(
    request: Request,
    body: bytes,
    media_type: str,
    caching: str = "no-cache",
    compress: Callable = _compress,
) -> Response:
    """Compressed, and empty if the browser has it already: most users are at the far end of ssh."""
    tag = f'W/"{hashlib.sha1(body).hexdigest()}"'
    headers = {"etag": tag, "cache-control": f"private, {caching}", "vary": "accept-encoding"}
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers=headers)
    if len(body) > 1000 and "gzip" in request.headers.get("accept-encoding", ""):
        body, headers["content-encoding"] = compress(body), "gzip"
    return Response(body, headers=headers, media_type=media_type)


def _api(answer: Callable[[Asked], dict[str, Any] | File]) -> Callable[[Request], Response]:
    """A mistake, such as in a filter, is an answer like any other: `{"error": message}`, for the page to show."""

    def endpoint(request: Request) -> Response:
        try:
            found = answer(Asked(request.query_params))
        except (OrchError, OSError) as error:
            found = {"error": printable(str(error), keep="\n")}
        if isinstance(found, File):
            headers = {
                "content-security-policy": "default-src 'none'; sandbox",
                "cache-control": "private, max-age=3600",
            }
            return FileResponse(found.path, media_type=found.media_type, headers=headers)
        text = json.dumps(
            records.strict(found), separators=(",", ":"), allow_nan=False, default=str
        )
        return _respond(request, text.encode(), "application/json")

    return endpoint


def make_app(project: Project, own: Secrets, plotly: Path) -> Guard:
    assets = {
        path.name: (path.read_bytes(), _TYPES[path.suffix])
        for path in STATIC.iterdir()
        if path.suffix in _TYPES
    }
    template = (STATIC / "index.html").read_text(encoding="utf-8")
    blanks = {
        "project": html.escape(printable(project.root.name)),
        "plotly": f"/plotly.js?v={plotly.stat().st_mtime_ns}",
        "preloads": "".join(
            f'<link rel="modulepreload" href="/static/{name}" />'
            for name in assets
            if name[-3:] == ".js"
        ),
    }
    compress_once = functools.cache(_compress)

    def page(request: Request) -> Response:
        return HTMLResponse(template.format(key=request.state.key, **blanks))

    def asset(request: Request) -> Response:
        found = assets.get(request.path_params["name"])
        return _respond(request, *found) if found else PlainTextResponse("Not Found", 404)

    def plotly_script(request: Request) -> Response:
        return _respond(
            request,
            plotly.read_bytes(),
            _TYPES[".js"],
            "max-age=31536000, immutable",
            compress_once,
        )

    listings, pages = Listings(project), Pages(project)
    answers: list[Callable[[Asked], Any]] = [
        listings.grids,
        listings.table,
        listings.curves,
        listings.parallel,
    ]
    answers += [pages.overview, pages.config, pages.changes, pages.defaults, pages.compare]
    answers += [pages.log, pages.media, pages.medium]
    routes = [Route(path, page) for path in VIEWS] + [
        Route(f"/api/{one.__name__}", _api(one)) for one in answers
    ]
    return Guard(
        Starlette(
            routes=[*routes, Route("/static/{name}", asset), Route("/plotly.js", plotly_script)]
        ),
        own,
    )
