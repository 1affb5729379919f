"""The `orch` command. Each module parses, calls one public function, and prints.

Commands import what they need when they run, so that `--help` and the read-only commands start quickly.
"""

import os
import sys
from contextlib import suppress
from typing import NoReturn

from ..errors import OrchError
from ..text import say
from . import quick


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["__complete"]:
        from .shells.protocol import answer

        answer(arguments[1:])
    elif not quick.run(arguments):
        from .app import app
        from .modes import spread

        try:
            app(spread(arguments), prog_name="orch")
        except SystemExit as stop:  # typer always ends so.
            if stop.code:
                raise
    if sys.stdout:
        sys.stdout.flush()  # Output that can't be written is a failure of the command.


def _exit(status: int | str, message: str | None = None) -> NoReturn:
    """End with this status, even if the output can't be written. Python would try that again, and print its error."""
    if message:
        with suppress(OSError):
            say(f"error: {message}")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _run(sys.argv[1:])
    except SystemExit as stop:
        _exit(stop.code or 0)
    except OrchError as error:
        _exit(error.exit_status, str(error))
    except OSError as error:
        from ..util.os_errors import explain, is_raised_by_user

        if is_raised_by_user(error):
            raise
        _exit(
            1, None if isinstance(error, BrokenPipeError) else explain(error)
        )  # `| head` has read enough.
