"""Composing today's defaults in a process of its own.

Hydra's state is global, so only a program's main thread may compose. The dashboard judges results in other threads.
"""

import json
import os
import subprocess
import sys

from ...errors import OrchError
from ...project.discovery import find_project
from ...project.project import Project
from ...snapshot.inputs import Change
from ...util import records

TIMEOUT_SECONDS = 600


def default_changes_of_all(project: Project) -> dict[str, list[Change]]:
    """For each digest of defaults that the project's XPs have."""
    variables = project.selecting_variables
    command = [sys.executable, "-P", "-m", __name__, *([] if variables else [str(project.root)])]
    try:
        done = subprocess.run(
            command,
            cwd=project.root,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise OrchError(f"composing took over {TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise OrchError(done.stderr.strip().rpartition("\n")[2])
    found = json.loads(done.stdout.splitlines()[-1])
    return {digest: [Change(*change) for change in changes] for digest, changes in found.items()}


if __name__ == "__main__":
    from .today import Today

    today = Today(judged := find_project(*sys.argv[1:]))
    for sig in judged.store.sigs():
        names = records.names_in(judged.store.xp(sig).folder / "attempts")
        today.judge(sig, number=max(map(int, filter(str.isdecimal, names)), default=0))
    print("\n" + json.dumps(today.by_defaults))
