"""Noting each source file that Python loads. Child Pythons run this, so it imports nothing else."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType

VARIABLE = "ORCH_JOB_READS"
"""A JSON list: the file where an attempt's processes note what they use, then its code folders."""


def listen(on_load: Callable[[str], None]) -> Callable[[], None]:
    """Call `on_load` with the path of each module that is loaded. Returns what undoes this."""
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        on_load(os.path.abspath(loader.path))
        return original(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    return lambda: setattr(SourceFileLoader, "get_code", original)


def append_note(notes: str, kind: str, path: str) -> None:
    """Tell rank 0, through the file `notes`, of a path of "code" or "data"."""
    with suppress(OSError), open(notes, "a", encoding="ascii") as file:
        file.write(json.dumps([kind, path]) + "\n")


def report_to_attempt() -> None:
    """In a Python that a job has started: note its script, and the project's modules it loads."""
    notes, *code_folders = json.loads(os.environ[VARIABLE])

    def on_load(path: str) -> None:
        if path.startswith(tuple(code_folders)) and "-packages/" not in path:
            append_note(notes, "code", path)

    if os.path.isfile(sys.argv[0]):
        on_load(os.path.abspath(sys.argv[0]))
    listen(on_load)
