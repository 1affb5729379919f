"""Print, as JSON, how the defaults have changed under a project's XPs. See `defaults.py`."""

import json
import sys

from ...project.discovery import find_project
from .checker import StalenessChecker


def main() -> None:
    project = find_project(*sys.argv[1:])
    checker = StalenessChecker(project)
    for sig in project.store.sigs():
        checker.check(project.store.xp(sig))
    print("\n" + json.dumps(checker.defaults.by_digest))  # The project may have printed too.


if __name__ == "__main__":
    main()
