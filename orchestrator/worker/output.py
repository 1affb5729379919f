"""Each rank's output goes to its own log."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from ..text import without_colours


class _Tee(io.TextIOBase):
    """Writes to both, and otherwise passes for the first, so that a debugger still finds its terminal."""

    def __init__(self, shown: TextIO, log: TextIO) -> None:
        self._shown, self._log = shown, log

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A closed terminal or pipe must not stop the save that follows.
            self._shown.write(text)
            self._shown.flush()
        with suppress(OSError, ValueError):
            self._log.write(text)
            self._log.flush()
        return len(text)

    def fileno(self) -> int:
        return self._shown.fileno()

    def isatty(self) -> bool:
        return self._shown.isatty()

    def __getattribute__(self, name: str) -> Any:
        if name in ("encoding", "errors", "buffer", "reconfigure"):
            return getattr(self._shown, name)
        return super().__getattribute__(name)


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return without_colours(super().format(record))  # flashy's summaries come in bold.


@contextmanager
def _logging_to_stderr(level: str) -> Iterator[None]:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Plain("[%(asctime)s %(levelname)s] %(message)s", "%m-%d %H:%M:%S"))
    root = logging.getLogger()
    before = root.level
    root.addHandler(handler)
    root.setLevel(logging.getLevelNamesMapping().get(level.upper(), logging.INFO))
    try:
        yield
    finally:
        root.removeHandler(handler)
        root.setLevel(before)


@contextmanager
def capture(path: Path, level: str, shown: bool, own_process: bool) -> Iterator[None]:
    """Log to `path`, and to the terminal too if `shown`. `own_process`: nothing else runs here afterwards."""
    with open(path, "a", encoding="utf-8", errors="backslashreplace") as log:
        if not shown:
            for descriptor in (1, 2):  # At this level, so that what C code and child processes print is kept too.
                os.dup2(log.fileno(), descriptor)
            with _logging_to_stderr(level):
                yield
            return
        # Under torchrun, standard error is torchrun's log and only standard output reaches the terminal.
        terminal = sys.stdout if own_process else sys.stderr
        if own_process:
            os.dup2(log.fileno(), 2)
        out: Any = _Tee(sys.stdout, log)
        err: Any = _Tee(terminal, log)
        with redirect_stdout(out), redirect_stderr(err), _logging_to_stderr(level):
            yield
