"""The project's defaults as they are now. An XP's folder says which keys changed, not from what.

They are composed in a process of their own, since Hydra's state is global and the server may share
a notebook's process.
"""

import json
import subprocess
import sys
from typing import Any

from ..experiment.config import leaves
from ..project.discovery import find_project
from ..project.project import Project
from .values import cell

TIMEOUT_SECONDS = 60


def current_defaults(project: Project) -> dict[str, Any] | None:
    """Return each key's value and each group's option. None if that fails or would need torch."""
    if not project.composes_without_torch:
        return None
    command = [sys.executable, "-P", "-m", __name__, str(project.root)]
    try:
        output = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=TIMEOUT_SECONDS
        )
        return json.loads(output.splitlines()[-1])
    except (subprocess.SubprocessError, ValueError, IndexError):
        return None


def _print_defaults(root: str) -> None:
    """Print the defaults as the last line, after whatever the project's own modules print."""
    composed = find_project(root).composer().compose([])
    defaults = dict(leaves(composed.config)) | composed.choices
    print("\n" + json.dumps({key: cell(value) for key, value in defaults.items()}))


if __name__ == "__main__":
    _print_defaults(sys.argv[1])
