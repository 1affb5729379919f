"""The project's defaults as they are now. An XP's folder says which keys were changed, but not from what.

They are composed in a process of its own: Hydra's state is global, and the server may share a notebook's process.
"""

import json
import subprocess
import sys
from typing import Any

from ..experiment.config import leaves
from ..project.discovery import find_project
from ..project.project import Project
from .asking import cell

TIMEOUT_SECONDS = 60


def current_defaults(project: Project) -> dict[str, Any] | None:
    """Each key's value and each group's option. None if they don't compose, or it would mean importing torch."""
    if not project.composes_without_torch:
        return None
    command = [sys.executable, "-P", "-m", __name__, str(project.root)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS
        )
        return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        return None


if __name__ == "__main__":
    composed = find_project(sys.argv[1]).composer().compose([])
    print(
        "\n"
        + json.dumps(
            {
                key: cell(value)
                for key, value in [*leaves(composed.config), *composed.choices.items()]
            }
        )
    )
