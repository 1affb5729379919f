"""Looking at the local queue's runners and private files, and killing the runners."""

import json
import os
from pathlib import Path

import psutil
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
    return [path for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()]


def stored_environments():
    return [path for path in private_files() if path.parent.name == "environments"]
