"""Hearing of each source file that Python loads. A job's child Pythons run this, so it imports nothing of orch."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import CodeType

VARIABLE = "ORCH_JOB_READS"
"""As JSON: the file in which an attempt's other processes note what they use, then the folders that hold its code."""


def listen(hear: Callable[[str], None]) -> Callable[[], None]:
    """Call `hear` with the path of each module as it is loaded, however it was found. Returns what undoes this."""
    earlier = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        hear(os.path.abspath(loader.path))
        return earlier(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign,assignment]
    return lambda: setattr(SourceFileLoader, "get_code", earlier)


def append_note(notes: str, kind: str, path: str) -> None:
    with suppress(OSError), open(notes, "a", encoding="ascii") as file:
        file.write(json.dumps([kind, path]) + "\n")


def report_to_attempt() -> None:
    """In a Python that a job has started: note its script, and each module that it loads from the project."""
    notes, *homes = json.loads(os.environ[VARIABLE])

    def hear(path: str) -> None:
        if path.startswith(tuple(homes)) and "-packages/" not in path:
            append_note(notes, "code", path)

    if os.path.isfile(sys.argv[0]):
        hear(os.path.abspath(sys.argv[0]))
    listen(hear)
