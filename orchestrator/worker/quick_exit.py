"""Ending a fork without taking apart what it has inherited, which for torch costs 0.3 s."""

import atexit
import ctypes
import gc
import io
import os
import sys
import threading
from contextlib import suppress

import psutil

from ..util.memory import users_modules


def _flush_files() -> None:
    for file in [sys.stdout, sys.stderr, *gc.get_objects()]:
        if issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(OSError, ValueError):
                file.flush()


def _is_writing_a_file() -> bool:
    """Whether a file other than a log is open to write. An archive needs more than a flush."""
    files = psutil.Process().open_files()
    return any(file.mode != "r" and not file.path.endswith(".log") for file in files)


class QuickExit:
    """Once it has a `status`, it ends the process after its threads and its later exit handlers.

    The user's modules are emptied first. If a file is left open, Python ends as it always does.
    """

    def __init__(self) -> None:
        self.status: int | None = None
        atexit.register(self._exit)

    def _exit(self) -> None:
        if self.status is None:
            return
        threading.excepthook = lambda _: None  # Python would stop daemon threads by now.
        _flush_files()  # The collector may close a file before its buffer.
        if sys.platform != "linux" or _is_writing_a_file():
            return
        for module in reversed(list(users_modules())):
            names = vars(module)
            for name in reversed(list(names)):
                names[name] = None
        gc.collect()
        _flush_files()
        ctypes.CDLL(None).fflush(None)
        os._exit(self.status)
