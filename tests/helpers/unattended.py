"""Waiting for a grid without running any of orch, which might help it along."""

import json

import psutil
from support import wait_for


def wait_for_end(sandbox, name="g", seconds=400):
    """Wait until the last job of a launch has ended it, and return the grid's statuses."""
    folder = sandbox.root / "outputs" / "launches"
    try:
        wait_for(lambda: not list(folder.glob(f"*/{name}/launch.json")), seconds)
    except AssertionError as error:
        logs = [path.read_text() for path in sorted(folder.rglob("log"))]
        raise AssertionError("\n".join([str(sandbox.statuses()), *logs])) from error
    return sandbox.statuses(name)


def worker_of(status):
    """The process of an XP's first attempt, once that has begun."""
    return psutil.Process(wait_for(status.attempt.heartbeat).process["pid"])


def environment_of(status):
    """For an XP of fixtures/plain.py."""
    return json.loads((status.folder / "environment0.json").read_text())
