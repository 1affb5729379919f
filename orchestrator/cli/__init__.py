"""The `orch` command: its entry point, which turns errors into messages and exit statuses.

Each command is a module of `commands`, which says how to add one.
"""

import os
import sys
from contextlib import nullcontext, suppress
from typing import NoReturn

from ..errors import OrchError
from ..text import say
from ..util.memory import collecting_seldom, skip_collections_at_exit
from .commands import load_app

_SHORT_COMMANDS = {"status", "info", "ls", "logs", "diff", "plot", "cancel", "grid"}


def _command_in(arguments: list[str]) -> str | None:
    """The first word, after any that choose a Dora package."""
    while arguments[:1] in (["-P"], ["--package"], ["--main_module"], ["--main-module"]):
        arguments = arguments[2:]
    return arguments[0] if arguments else None


def _is_short(arguments: list[str]) -> bool:
    """Whether the command trains nothing, so that collecting garbage is a quarter of its time."""
    return _command_in(arguments) in _SHORT_COMMANDS


def _run(arguments: list[str]) -> None:
    if _is_short(arguments):
        skip_collections_at_exit()
    app = load_app(_command_in(arguments))
    if arguments[:1] == ["__complete"]:
        from .shells.protocol import answer

        answer(app, arguments[1:])
        return
    try:
        app(arguments, prog_name="orch")
    except SystemExit as stop:  # typer always ends so.
        if stop.code:
            raise
    if sys.stdout:
        sys.stdout.flush()  # Output that can't be written is a failure of the command.


def _exit(status: int | str, message: str | None = None) -> NoReturn:
    """End with this status, even if the output can't be written."""
    if message:
        with suppress(OSError):
            say(f"error: {message}")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and print that error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def main() -> None:
    """Run the command that `sys.argv` gives."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with collecting_seldom() if _is_short(sys.argv[1:]) else nullcontext():
            _run(sys.argv[1:])
    except SystemExit as stop:
        _exit(stop.code or 0)
    except OrchError as error:
        _exit(error.exit_status, str(error))
    except OSError as error:
        from ..util.os_errors import explain, is_raised_by_user

        if is_raised_by_user(error):
            raise
        is_output_closed = isinstance(error, BrokenPipeError)  # `| head` has read enough.
        _exit(1, None if is_output_closed else explain(error))
