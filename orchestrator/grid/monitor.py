"""Watching XPs until they end: a live table on a terminal, and a line for each change elsewhere."""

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
    state = status.state + (f" ({status.reason})" if status.reason else "")
    metrics = [
        f"{stage} {text}"
        for stage, values in status.metrics.items()
        if (text := metrics_text(values))
    ]
    parts = [
        status.sig,
        shorten(status.name),
        state,
        status.epoch and f"epoch {progress(status)}",
        *metrics,
    ]
    return printable(" | ".join(part for part in parts if part))


def _lines() -> Show:
    """A line for each XP that changes. If too many change at once, a line for each failure and one with the counts."""
    last: dict[tuple[str, str], object] = {}
    last_counts = ""

    def show(statuses: list[Status]) -> None:
        nonlocal last_counts
        changed = []
        for status in statuses:
            key, now = (status.sig, status.kind), (status.state, status.epoch)
            if last.get(key) != now and (status.live or key in last):
                last[key] = now
                changed.append(status)
        is_flood = len(changed) > MAX_ROWS
        for status in (
            [one for one in changed if one.state == State.FAILED][:SUMMARY_ROWS]
            if is_flood
            else changed
        ):
            say(_line(status))
        if len(statuses) > MAX_ROWS and (counts := summarize(statuses)) != last_counts:
            say(last_counts := counts)

    return show


@contextmanager
def display(table: Callable[[list[Status]], Table], to_stdout: bool) -> Iterator[Show]:
    """What shows the statuses while they change. It leaves a terminal clean for the final table."""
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
        yield _lines()


def watch(
    refresh: Callable[[list[int]], list[Status]],
    statuses: list[Status],
    show: Show,
    interval_minutes: float | None = None,
) -> None:
    """Update `statuses` in place until none has a job or waits for one. Only those rows are refreshed."""
    started, live = time.monotonic(), list(range(len(statuses)))
    while live := [index for index in live if statuses[index].live or statuses[index].is_waiting]:
        show(statuses)
        # Quick while the user is likely to be looking, then easy on the scheduler.
        pause = min(MAX_PAUSE_SECONDS, 0.5 + len(live) / 200 + (time.monotonic() - started) / 60)
        time.sleep(pause if interval_minutes is None else max(0.05, interval_minutes * 60))
        for index, status in zip(live, refresh(live), strict=True):
            statuses[index] = status
    show(statuses)
