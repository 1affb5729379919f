"""The `orch` command. Each module parses, calls one public function, and prints.

Commands import what they need when they run, so that `--help` and the read-only commands start quickly.
"""

import sys

from ..errors import OrchError
from ..text import say
from . import quick


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["__complete"]:
        from .shells.protocol import answer

        return answer(sys.argv[2:])
    try:
        if not quick.run(sys.argv[1:]):
            from .app import app
            from .modes import spread

            app(spread(sys.argv[1:]), prog_name="orch")
    except OrchError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        if error.filename is None:
            raise
        say(f"error: {error.filename}: {error.strerror}. Check the path, its permissions and the free space.")
        sys.exit(1)
