"""The cluster of scripts/ray-sandbox, from inside its network namespace."""

import ctypes
import fcntl
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "ray-sandbox"
FOLDER = Path(os.environ.get("RAY_SANDBOX_DIR", "/tmp/ray-sandbox"))
ADDRESS = "http://127.0.0.1:8265"
TOKEN = FOLDER / "home" / ".ray" / "auth_token"
VARIABLES = {"ORCH_BACKEND": "ray", "RAY_ADDRESS": ADDRESS, "RAY_AUTH_TOKEN_PATH": str(TOKEN)}
TIMEOUT = 900
"""Of a test, which may have to wait for one that has the cluster to itself."""


def is_up():
    return subprocess.run([SCRIPT, "run", "true"], capture_output=True).returncode == 0


def sandbox(command):
    subprocess.run([SCRIPT, command], check=True, stdout=subprocess.DEVNULL)


def _join(namespace):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())


@contextmanager
def entered(alone):
    """Enter the cluster's network in this thread. `alone` waits until no other test uses it."""
    holder = (FOLDER / "network.pid").read_text().strip()
    with (
        open(FOLDER / "tests.lock", "w") as lock,
        open("/proc/thread-self/ns/net") as outside,
        open(f"/proc/{holder}/ns/net") as inside,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        _join(inside)
        try:
            yield
        finally:
            _join(outside)
            if alone:
                sandbox("start-node")


def ask(path, body=None):
    headers = {"Authorization": f"Bearer {TOKEN.read_text()}", "Content-Type": "application/json"}
    with urlopen(
        Request(ADDRESS + path, body and json.dumps(body).encode(), headers), timeout=60
    ) as response:
        return json.load(response)


def ray_state(job_id):
    return ask(f"/api/jobs/{job_id}")["status"]
