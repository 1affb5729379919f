"""Ray's Jobs API, over its REST routes.

Ray's own client takes a second to import, sets no timeouts, and prefers RAY_ADDRESS to the address
that it is given.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from http.client import BadStatusLine, HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from ...errors import BackendError, UsageError
from ...text import shorten
from ...util.extras import require
from ..base import NoAnswer

TIMEOUT_SECONDS = 60
EXAMPLE = "the address of its dashboard, such as http://127.0.0.1:8265"

_RESOLVE = (
    "from ray.job_submission import JobSubmissionClient as Client; print(Client().get_address())"
)


class Unauthorized(BackendError):
    """The cluster is there, and wants other credentials."""


def address_from_environment() -> str | None:
    return os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")


def is_url(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def dashboard_of(address: str) -> str:
    """The URL of the dashboard, from an address in any of Ray's forms."""
    address = address.strip()
    if address.endswith(":8265") and "://" not in address:  # The dashboard's usual port.
        address = f"http://{address}"
    if not is_url(address):
        return _ask_ray_for_dashboard(address)
    url = address.partition("/#/")[0]  # Less a page of the dashboard, as a browser shows it.
    if "@" in url:
        raise UsageError(
            "Ray's address holds a password, which would be stored. Put it in RAY_JOB_HEADERS."
        )
    if not _is_well_formed(url):
        raise UsageError(f"Ray's address is {shorten(repr(url))}, which is no URL. Give {EXAMPLE}.")
    return url.rstrip("/")


def _is_well_formed(url: str) -> bool:
    if " " in url or not url.isascii() or not url.isprintable():
        return False
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        return False


def _ask_ray_for_dashboard(address: str) -> str:
    """For `auto`, `host:6379` and `ray://host:10001`, only Ray's own client can find it."""
    shown = shorten(repr(address))
    require("ray", "ray", f"Ray's address {shown}")
    environment = os.environ | {"RAY_API_SERVER_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"}
    command = [sys.executable, "-P", "-c", _RESOLVE]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
        if not done.returncode:
            return done.stdout.split()[-1].rstrip("/")
        cause = _last_line(done.stderr)
    except subprocess.TimeoutExpired:
        cause = "No answer in 30 s"
    raise BackendError(f"No Ray cluster was found at {shown}: {cause}. Give {EXAMPLE}.")


def _last_line(text: str) -> str:
    """The end of an error's text, to quote in a sentence."""
    lines = text.strip().splitlines() or ["no cause given"]
    return shorten(lines[-1].strip(), 300).rstrip(".")


def _credentials() -> dict[str, str]:
    """The headers that Ray's own commands would send."""
    try:
        given = json.loads(os.getenv("RAY_JOB_HEADERS") or "{}")
        headers = {str(name): str(value) for name, value in given.items()}
    except (ValueError, AttributeError):
        raise UsageError(
            'RAY_JOB_HEADERS must be a JSON object, such as {"Cookie": "name=value"}.'
        ) from None
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    if not token:
        path = os.path.expanduser(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token")
        with suppress(OSError):  # A cluster that wants one says so.
            token = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if token.strip() and os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled":
        return {"Authorization": f"Bearer {token.strip()}"} | headers
    return headers


@dataclass
class RayCluster:
    """A client of the cluster whose dashboard is at `url`."""

    url: str
    is_trusted: bool = True
    """Whether it is sent the user's credentials."""

    @cached_property
    def session(self) -> str:
        """Names this life of the cluster, whatever the address that leads to it."""
        answer = self._call("/api/version")
        if not (isinstance(answer, dict) and isinstance(answer.get("session_name"), str)):
            raise BackendError(f"{self.url} doesn't answer as Ray does.")
        return answer["session_name"]

    def nodes(self) -> list[dict[str, Any]]:
        """The nodes that are alive."""
        alive = "filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        return self._call(f"/api/v0/nodes?limit=10000&{alive}")["data"]["result"]["result"]

    def node_resources(self) -> list[dict[str, float]]:
        """What each of those has in all."""
        return [node["resources_total"] for node in self.nodes()]

    def submit(self, request: dict[str, Any]) -> None:
        self._call("/api/jobs/", request)

    def job(self, job_id: str) -> dict[str, Any] | None:
        return self._call(f"/api/jobs/{job_id}", may_be_missing=True)

    def jobs(self) -> dict[str, dict[str, Any]]:
        """Every job that the cluster has had, by its id."""
        return {job["submission_id"]: job for job in self._call("/api/jobs/")}

    def stop(self, job_id: str) -> None:
        self._call(f"/api/jobs/{job_id}/stop", {}, may_be_missing=True)

    def _call(self, path: str, body: Any = None, may_be_missing: bool = False) -> Any:
        """GET a route, or POST `body` to it, and return the JSON answer."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self.is_trusted:
            for name, value in _credentials().items():
                request.add_unredirected_header(name, value)
        try:
            with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code == 404 and may_be_missing:
                return None
            raise self._error_for_status(error) from None
        except (OSError, HTTPException) as error:
            raise NoAnswer(f"Ray at {self.url} {_describe_silence(error)}.") from None
        except ValueError:  # Its text could quote a header.
            raise NoAnswer(
                f"{self.url} doesn't answer as Ray does, or a header for it is malformed."
            ) from None

    def _error_for_status(self, error: HTTPError) -> BackendError:
        if error.code in (401, 403):
            return Unauthorized(
                f"Ray at {self.url} refuses the request ({error.code}). Put its token in "
                "~/.ray/auth_token or RAY_AUTH_TOKEN, or a proxy's headers in RAY_JOB_HEADERS."
            )
        cause = _last_line(error.read(1 << 16).decode(errors="replace"))
        message = f"Ray at {self.url} answers {error.code}: {cause}."
        return NoAnswer(message) if error.code >= 500 else BackendError(message)


def _describe_silence(error: Exception) -> str:
    if not isinstance(error, BadStatusLine):
        cause = getattr(error, "reason", error)
        return f"doesn't answer: {getattr(cause, 'strerror', None) or cause}"
    if isinstance(error, ConnectionError):
        return "doesn't answer"
    return "doesn't speak HTTP, so it is no dashboard"
