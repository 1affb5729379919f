"""Switching a worker to its snapshot, before it imports anything that might be the project's.

That includes orch, when the project is orch's own checkout. So this too uses only the standard library.
"""

import json
import os
import sys
from contextlib import suppress

from .redirect import PROJECT_VARIABLE, SNAPSHOT_VARIABLE, Redirect, active

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_PACKAGE = os.path.dirname(os.path.dirname(_STARTUP))


def _export(redirect: Redirect | None, startup: str = _STARTUP) -> None:
    """Set the variables that make each Python that this one starts follow it."""
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    entries = [entry for entry in entries if not entry.endswith("/orchestrator/worker/startup")]
    for name in (SNAPSHOT_VARIABLE, PROJECT_VARIABLE, "PYTHONPATH"):
        os.environ.pop(name, None)
    if redirect:
        os.environ.update(
            {SNAPSHOT_VARIABLE: redirect.orch_snapshot, PROJECT_VARIABLE: redirect.root}
        )
    if redirect or "ORCH_JOB_LENT" in os.environ:
        entries.insert(0, startup)
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)


def use_snapshot(redirect: Redirect) -> None:
    """From now on, import the project from the snapshot, here and in child processes."""
    if (own := redirect.copy_of(_PACKAGE)) and not os.path.isdir(own):
        redirect.live.add(
            os.path.relpath(own, redirect.orch_snapshot)
        )  # A copy of orch that the project ignores.
    redirect.install()
    _export(redirect)


def _redirect_for(submission: str, index: int) -> Redirect | None:
    # Whatever is wrong with these records is reported later, by the code that can record a failure.
    with suppress(OSError, ValueError, LookupError, TypeError):
        with open(os.path.join(submission, "manifest.json"), "rb") as file:
            attempt = json.load(file)["attempts"][index]
        with open(os.path.join(attempt, "attempt.json"), "rb") as file:
            request = json.load(file)
        store = os.path.normpath(os.path.join(attempt, "../../../.."))
        return Redirect(request["project"], os.path.join(store, "snapshots", request["snapshot"]))
    return None


def switch(submission: str, index: int) -> None:
    """Use the job's own snapshot, or none if it has none. The process starts afresh if it has imported other code."""
    wanted, current = _redirect_for(submission, index), active()
    if wanted and current and wanted.orch_snapshot == current.orch_snapshot:
        return
    startup = wanted.copy_of(_STARTUP) if wanted else None
    has_own_orch = startup is not None and os.path.isfile(os.path.join(startup, "sitecustomize.py"))
    _export(wanted, startup if startup and has_own_orch else _STARTUP)
    # With -E or -I, a new start would know no more than this one.
    if (
        (current or has_own_orch)
        and not sys.flags.ignore_environment
        and os.environ.get("ORCH_JOB_RESTARTED") != _me()
    ):
        os.execve(
            sys.executable,
            [sys.executable, *sys.orig_argv[1:]],
            os.environ | {"ORCH_JOB_RESTARTED": _me()},
        )
    if wanted:
        use_snapshot(wanted)


def _me() -> str:
    return str(os.getpid())
