"""A progress bar for long work: one line on stderr, only on a terminal, and only once the work has taken a moment."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO, TypeVar

DELAY_SECONDS = 0.5
REDRAW_SECONDS = 0.1
BAR_WIDTH = 30
_ERASE = "\r\x1b[K"

T = TypeVar("T")

_hidden = 0
"""How many bars and `no_bars` blocks are open. Only the outermost bar is drawn."""


def _terminal() -> TextIO | None:
    with suppress(AttributeError, ValueError):  # stderr may be missing or closed.
        if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
            return sys.stderr
    return None


def _line(label: str, done: int, total: int, seconds: float, columns: int) -> str:
    done = min(done, total)
    filled = BAR_WIDTH * done // max(1, total)
    left = f", {seconds * (total - done) / done:.0f} s left" if done else ""
    counts = f"{done:,}/{total:,}{left}"
    line = f"{label} [{'#' * filled:-<{BAR_WIDTH}}] {counts}"
    return (
        line if len(line) < columns else f"{label} {counts}"[: columns - 1]
    )  # A line that wraps can't be erased.


class _Bar:
    def __init__(self, stream: TextIO, label: str, total: int) -> None:
        self.stream, self.label, self.total = stream, label, total
        self.done, self.is_drawn = 0, False
        self.started = time.monotonic()
        self.due = self.started + DELAY_SECONDS

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        if (now := time.monotonic()) >= self.due:
            self.due, self.is_drawn, columns = now + REDRAW_SECONDS, True, 0
            with suppress(OSError):
                columns = os.get_terminal_size(self.stream.fileno()).columns
            self.write(_line(self.label, self.done, self.total, now - self.started, columns or 80))

    def write(self, line: str) -> None:
        with suppress(OSError):  # A terminal that has gone away must not end the work.
            self.stream.write(_ERASE + line)
            self.stream.flush()

    def erase(self) -> None:
        if self.is_drawn:
            self.is_drawn = False
            self.write("")


_current: _Bar | None = None


def erase_bar() -> None:
    """Make room for a message. The bar comes back as the work goes on."""
    if _current:
        _current.erase()


@contextmanager
def no_bars(when: bool = True) -> Iterator[None]:
    """For a silent call, or while something else draws on the terminal."""
    global _hidden
    _hidden += when
    try:
        yield
    finally:
        _hidden -= when


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Gives a function to call after each step, or with a number of steps. The bar is erased at the end."""
    global _current
    stream = None if _hidden else _terminal()
    if stream is None:
        yield lambda steps=1: None
        return
    _current = bar = _Bar(stream, label, total)
    try:
        with no_bars():
            yield bar.advance
    finally:
        _current = None
        bar.erase()


@contextmanager
def tracked(label: str, items: Collection[T]) -> Iterator[Iterator[T]]:
    """`with tracked("Reading", xps) as each: for xp in each: ...`. An error inside erases the bar before it shows."""

    def each(advance: Callable[[], None]) -> Iterator[T]:
        for item in items:
            yield item
            advance()

    with progress_bar(label, len(items)) as advance:
        yield each(advance)
