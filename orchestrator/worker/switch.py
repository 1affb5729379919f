"""Switching a worker to its code snapshot, before it imports anything that might be the project's.

That includes orch, when the project is orch's own checkout. So this uses only the standard library.
"""

import json
import os
import sys
from contextlib import suppress

from .redirect import PROJECT_VARIABLE, SNAPSHOT_VARIABLE, WORKSPACE_VARIABLE, Redirect, active

STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
"""The folder whose sitecustomize.py every Python runs that a job starts."""
VARIABLES = (SNAPSHOT_VARIABLE, PROJECT_VARIABLE, WORKSPACE_VARIABLE, "PYTHONPATH")
"""The environment variables that a switch changes."""
_PACKAGE = os.path.dirname(os.path.dirname(STARTUP))
_RESTARTED = "ORCH_JOB_RESTARTED"


def python_path() -> list[str]:
    """The entries of PYTHONPATH."""
    text = os.environ.get("PYTHONPATH")
    return text.split(os.pathsep) if text else []


def is_startup(folder: str) -> bool:
    """Whether this is the `startup` folder of any copy of orch."""
    return folder.endswith("/orchestrator/worker/startup")


def _export(redirect: Redirect | None, startup: str = STARTUP) -> None:
    """Set the variables that make child Pythons follow this redirect, or none."""
    folders = [folder for folder in python_path() if not is_startup(folder)]
    for name in VARIABLES:
        os.environ.pop(name, None)
    if redirect:
        os.environ[SNAPSHOT_VARIABLE] = redirect.orch_snapshot
        os.environ[PROJECT_VARIABLE] = redirect.root
    if redirect or "ORCH_JOB_LENT" in os.environ:
        folders.insert(0, startup)
    if folders:
        os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def use_snapshot(redirect: Redirect) -> None:
    """Import the project from the snapshot from here on, in child processes too."""
    orch_copy = redirect.copy_of(_PACKAGE)
    if orch_copy and not os.path.isdir(orch_copy):  # orch is in the project, which ignores it.
        redirect.live.add(os.path.relpath(orch_copy, redirect.orch_snapshot))
    redirect.install()
    _export(redirect)


def use_workspace(redirect: Redirect, root: str) -> None:
    """Load the snapshot's modules from their copies in a workspace, in child processes too."""
    os.environ[WORKSPACE_VARIABLE] = root
    redirect.use_workspace(root)


def _redirect_for(submission: str, index: int) -> Redirect | None:
    """The job's redirect. A bad record is left to the code that can record a failure."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        with open(os.path.join(submission, "manifest.json"), "rb") as file:
            attempt = json.load(file)["attempts"][index]
        with open(os.path.join(attempt, "attempt.json"), "rb") as file:
            spec = json.load(file)
        store = os.path.normpath(os.path.join(attempt, "../../../.."))
        return Redirect(spec["project"], os.path.join(store, "snapshots", spec["snapshot"]))
    return None


def _startup_in(redirect: Redirect | None) -> str | None:
    """The snapshot's own `startup` folder, if it holds a copy of orch."""
    startup = redirect.copy_of(STARTUP) if redirect else None
    if startup and os.path.isfile(os.path.join(startup, "sitecustomize.py")):
        return startup
    return None


def switch(submission: str, index: int) -> None:
    """Use the job's snapshot, or none. The process starts afresh if it has imported other code."""
    wanted, current = _redirect_for(submission, index), active()
    if wanted and current and wanted.orch_snapshot == current.orch_snapshot:
        return
    own_startup = _startup_in(wanted)
    _export(wanted, own_startup or STARTUP)
    pid = str(os.getpid())
    # With -E or -I, a new start would know no more than this one.
    may_restart = not sys.flags.ignore_environment and os.environ.get(_RESTARTED) != pid
    if (current or own_startup) and may_restart:
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {_RESTARTED: pid})
    if wanted:
        use_snapshot(wanted)
