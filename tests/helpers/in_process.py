"""The `orch` command without the cost of a new interpreter, for tests that start few jobs."""

import functools
import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import typer.main

from orchestrator.cli import main

_built_once = functools.cache(typer.main.get_command)


def orch(*arguments, status=0):
    """Run the command in the current folder, and check its exit status. A traceback fails."""
    stdout, stderr, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["orch", *map(str, arguments)]),
        mock.patch.dict(os.environ),
        mock.patch.object(typer.main, "get_command", _built_once),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
    assert code == status, f"exit status {code}\n{stdout.getvalue()}\n{stderr.getvalue()}"
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


def files_under(root):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
        for path in root.rglob("*")
    }


def refusal(sandbox, *arguments):
    """Return the short error of a command that must exit with 2 and change no file."""
    before = files_under(sandbox.root)
    done = orch(*arguments, status=2)
    assert done.stdout == "" and "Traceback" not in done.stderr and len(done.stderr) < 900
    assert files_under(sandbox.root) == before
    return done.stderr
