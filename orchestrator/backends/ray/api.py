"""Ray's Jobs API, over its REST routes.

Ray's own client takes a second to import, sets no timeouts, and prefers RAY_ADDRESS to the address that it is given.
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

TIMEOUT_SECONDS = 60
EXAMPLE = "the address of its dashboard, such as http://127.0.0.1:8265"

_RESOLVE = (
    "from ray.job_submission import JobSubmissionClient as Client; print(Client().get_address())"
)


class NoAnswer(BackendError):
    """The request may or may not have arrived."""


class Refused(BackendError):
    """The cluster is there, and wants other credentials."""


def address_from_environment() -> str | None:
    return os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")


def dashboard_of(address: str) -> str:
    """The URL for any of Ray's forms. For `auto`, `host:6379` and `ray://host:10001`, Ray has to ask the cluster."""
    address = address.strip()
    if address.endswith(":8265") and "://" not in address:  # The dashboard's usual port.
        address = f"http://{address}"
    if address.startswith(("http://", "https://")):
        address = address.partition("/#/")[0]  # A page of the dashboard, as a browser shows it.
        try:
            parts = urlsplit(address)
            is_sound = (
                parts.hostname
                and parts.port != 0
                and not (parts.query or parts.fragment or " " in address)
            )
        except ValueError:
            is_sound = False
        if "@" in address:
            raise UsageError(
                "Ray's address holds a password, which would be stored. Put it in RAY_JOB_HEADERS."
            )
        if not (is_sound and address.isascii() and address.isprintable()):
            raise UsageError(
                f"Ray's address is {shorten(repr(address))}, which is no URL. Give {EXAMPLE}."
            )
        return address.rstrip("/")
    require("ray", "ray", f"Ray's address {shorten(repr(address))}")
    environment = os.environ | {"RAY_API_SERVER_ADDRESS": address, "RAY_USAGE_STATS_ENABLED": "0"}
    try:
        command = [sys.executable, "-P", "-c", _RESOLVE]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
        if not done.returncode:
            return done.stdout.split()[-1].rstrip("/")
        cause = _last_line(done.stderr)
    except subprocess.TimeoutExpired:
        cause = "No answer in 30 s"
    raise BackendError(
        f"No Ray cluster was found at {shorten(repr(address))}: {cause.rstrip('.')}. Give {EXAMPLE}."
    )


def _last_line(text: str) -> str:
    return shorten((text.strip().splitlines() or ["no cause given"])[-1].strip(), 300)


def _credentials() -> dict[str, str]:
    """As Ray's own commands find them."""
    try:
        headers = {
            str(name): str(value)
            for name, value in json.loads(os.getenv("RAY_JOB_HEADERS") or "{}").items()
        }
    except (ValueError, AttributeError):
        raise UsageError(
            'RAY_JOB_HEADERS must be a JSON object, such as {"Cookie": "name=value"}.'
        ) from None
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    with suppress(OSError):  # A cluster that wants one says so.
        path = os.path.expanduser(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token")
        token = token or Path(path).read_text(encoding="utf-8-sig", errors="replace")
    if token.strip() and os.environ.get("RAY_AUTH_MODE", "").lower() != "disabled":
        return {"Authorization": f"Bearer {token.strip()}"} | headers
    return headers


@dataclass
class Cluster:
    url: str
    is_trusted: bool = True
    """Whether it is sent the user's credentials."""

    def _call(self, path: str, body: Any = None, may_be_missing: bool = False) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        for name, value in _credentials().items() if self.is_trusted else ():
            request.add_unredirected_header(name, value)
        try:
            with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code == 404 and may_be_missing:
                return None
            if error.code in (401, 403):
                raise Refused(
                    f"Ray at {self.url} refuses the request ({error.code}). "
                    "Put its token in ~/.ray/auth_token or RAY_AUTH_TOKEN, or a proxy's headers in RAY_JOB_HEADERS."
                ) from None
            kind = NoAnswer if error.code >= 500 else BackendError
            cause = _last_line(error.read(1 << 16).decode(errors="replace"))
            raise kind(f"Ray at {self.url} answers {error.code}: {cause.rstrip('.')}.") from None
        except BadStatusLine as error:
            what = (
                "doesn't answer"
                if isinstance(error, ConnectionError)
                else "doesn't speak HTTP, so it is no dashboard"
            )
            raise NoAnswer(f"Ray at {self.url} {what}.") from None
        except (OSError, HTTPException) as error:
            why = getattr(error, "reason", error)
            raise NoAnswer(
                f"Ray at {self.url} doesn't answer: {getattr(why, 'strerror', 0) or why}."
            ) from None
        except ValueError:  # Its text could quote a header.
            raise NoAnswer(
                f"{self.url} doesn't answer as Ray does, or a header for it is malformed."
            ) from None

    @cached_property
    def session(self) -> str:
        """Names this life of the cluster, whatever the address that leads to it."""
        answer = self._call("/api/version")
        if not (isinstance(answer, dict) and isinstance(answer.get("session_name"), str)):
            raise BackendError(f"{self.url} doesn't answer as Ray does.")
        return answer["session_name"]

    def nodes(self) -> list[dict[str, Any]]:
        """Those that are alive."""
        answer = self._call(
            "/api/v0/nodes?limit=10000&filter_keys=state&filter_predicates=%3D&filter_values=ALIVE"
        )
        return answer["data"]["result"]["result"]

    def submit(self, request: dict[str, Any]) -> None:
        self._call("/api/jobs/", request)

    def job(self, job_id: str) -> dict[str, Any] | None:
        return self._call(f"/api/jobs/{job_id}", may_be_missing=True)

    def jobs(self) -> dict[str, dict[str, Any]]:
        return {job["submission_id"]: job for job in self._call("/api/jobs/")}

    def stop(self, job_id: str) -> None:
        self._call(f"/api/jobs/{job_id}/stop", {}, may_be_missing=True)
