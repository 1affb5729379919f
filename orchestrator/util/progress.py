"""A progress bar on stderr. It shows only on a terminal, and once the work has taken a while."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

DELAY_SECONDS = 0.5
REDRAW_SECONDS = 0.1

T = TypeVar("T")

_hiding = 0
"""How many bars and `no_bars` blocks are open. Only the outermost bar is drawn."""


def _is_on_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # stderr may be missing or closed.
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


@contextmanager
def no_bars(when: bool = True) -> Iterator[None]:
    """Hide the bars of the block: for a silent call, or while something else draws."""
    global _hiding
    _hiding += when
    try:
        yield
    finally:
        _hiding -= when


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar during the block, and yield the function that advances it by one or more steps.

    What the block writes to stderr appears above the bar, which is erased at the end.
    """
    if _hiding or not _is_on_terminal():
        yield lambda steps=1: None
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    bar = Progress(
        label,
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(file=sys.stderr, soft_wrap=True),
        auto_refresh=False,  # That takes a thread, and some of the work forks.
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total)
    next_draw = time.monotonic() + DELAY_SECONDS

    def advance(steps: int = 1) -> None:
        nonlocal next_draw
        bar.advance(task, steps)
        if time.monotonic() < next_draw:
            return
        next_draw = time.monotonic() + REDRAW_SECONDS
        with suppress(OSError):  # A terminal that has gone away must not end the work.
            bar.start()
            bar.console.show_cursor()  # A command that is killed would leave it hidden.
            bar.refresh()

    try:
        with no_bars():
            yield advance
    finally:
        with suppress(OSError):
            bar.live.stop()


@contextmanager
def tracked(label: str, items: Collection[T]) -> Iterator[Iterator[T]]:
    """Yield an iterator over the items that advances a bar.

    It is a `with` block so that the bar is erased before an error in the loop is shown.
    """
    with progress_bar(label, len(items)) as advance:

        def advancing() -> Iterator[T]:
            for item in items:
                yield item
                advance()

        yield advancing()
