"""Looking at the local queue's runners and private files, and killing the runners."""

import json
import os
from contextlib import chdir
from pathlib import Path
from unittest import mock

import psutil
from in_process import orch
from support import wait_for


def runners(sandbox):
    processes = psutil.process_iter(["cmdline"])
    return [
        p
        for p in processes
        if "local.runner" in (line := " ".join(p.info["cmdline"] or []))
        and str(sandbox.root) in line
    ]


def environment(status):
    path = status.folder / "environment0.json"
    return json.loads(wait_for(lambda: path.exists() and path.read_text()))


def kill_runners(sandbox):
    for runner in runners(sandbox):
        runner.kill()
    wait_for(lambda: not runners(sandbox))


def private_files():
    """The files in the local back end's private folder."""
    paths = Path(os.environ["XDG_STATE_HOME"]).glob("orch-[0-9]*/**/*")
    return [path for path in paths if path.is_file()]


def stored_environments():
    return [path for path in private_files() if path.parent.name == "environments"]


def orch_in(sandbox, *arguments, **variables):
    """Run a command in this process, in the sandbox's folder and with more variables."""
    with chdir(sandbox.root), mock.patch.dict(os.environ, variables):
        return orch(*arguments)
