"""Watching XPs until they end: a live table on a terminal, or else a line for each change."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..experiment.state import State
from ..reports.info import metrics_text
from ..reports.summary import MAX_ROWS, SUMMARY_ROWS, summarize
from ..reports.table import Table, progress
from ..states.status import Status
from ..text import printable, say, shorten
from ..util.progress import no_bars

Show = Callable[[list[Status]], None]
MAX_PAUSE_SECONDS = 30


def _line(status: Status) -> str:
    parts = [status.sig, shorten(status.name)]
    parts.append(f"{status.state} ({status.reason})" if status.reason else status.state)
    if status.epoch:
        parts.append(f"epoch {progress(status)}")
    for stage, metrics in status.metrics.items():
        if text := metrics_text(metrics):
            parts.append(f"{stage} {text}")
    return printable(" | ".join(filter(None, parts)))


class _ChangeLog:
    """Prints a line for each XP that changes. Of a large grid, the failures and the counts."""

    def __init__(self) -> None:
        self._last_seen: dict[tuple[str, str], tuple[State, int]] = {}
        self._last_counts = ""

    def show(self, statuses: list[Status]) -> None:
        changed = []
        for status in statuses:
            is_watched = status.live or status.key in self._last_seen
            if is_watched and self._last_seen.get(status.key) != (status.state, status.epoch):
                self._last_seen[status.key] = status.state, status.epoch
                changed.append(status)
        if len(changed) > MAX_ROWS:
            changed = [status for status in changed if status.state is State.FAILED][:SUMMARY_ROWS]
        for status in changed:
            say(_line(status))
        if len(statuses) > MAX_ROWS:
            counts = summarize(statuses)
            if counts != self._last_counts:
                say(counts)
            self._last_counts = counts


@contextmanager
def display(table: Callable[[list[Status]], Table], to_stdout: bool) -> Iterator[Show]:
    """Yield the function that shows changing statuses. It leaves room for the final table."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    if to_stdout and console.is_jupyter:
        from IPython.display import clear_output

        def redraw(statuses: list[Status]) -> None:
            clear_output(wait=True)
            print(table(statuses).plain(), flush=True)

        yield redraw
        clear_output(wait=True)
    elif to_stdout and sys.stdout.isatty() and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live, no_bars():

            def update(statuses: list[Status]) -> None:
                max_rows = max(1, console.height - 6)
                text = table(statuses).fitted(console.width, colour=True, max_rows=max_rows)
                live.update(Text.from_ansi(text), refresh=True)

            yield update
    else:
        yield _ChangeLog().show


def is_under_way(status: Status) -> bool:
    return status.live or status.is_waiting


def pause(started: float, rows: int, interval_minutes: float | None) -> None:
    """Sleep between two updates of a watch of so many rows."""
    if interval_minutes is None:
        minutes_watched = (time.monotonic() - started) / 60
        time.sleep(min(MAX_PAUSE_SECONDS, 0.5 + rows / 200 + minutes_watched))
    else:
        time.sleep(max(0.05, interval_minutes * 60))


def watch(
    refresh: Callable[[list[int]], list[Status]],
    statuses: list[Status],
    show: Show,
    interval_minutes: float | None = None,
) -> None:
    """Update `statuses` in place until none has a job or waits for one.

    Args:
        refresh: Returns the fresh statuses of some rows. Rows that have ended are not asked for.
        statuses: A status for each row.
        show: Gets all the statuses after each update.
        interval_minutes: The pause between updates. By default it is short while the user is
            likely to be looking, and then grows to spare the scheduler.
    """
    started, rows = time.monotonic(), list(range(len(statuses)))
    while rows := [row for row in rows if is_under_way(statuses[row])]:
        show(statuses)
        pause(started, len(rows), interval_minutes)
        for row, status in zip(rows, refresh(rows), strict=True):
            statuses[row] = status
    show(statuses)
