"""Watching XPs until they end: a live table on a terminal, and a line for each change elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..text import printable, say, shorten
from ..tracking.report import metrics_text
from ..tracking.status import Status
from ..tracking.table import Table, progress

Show = Callable[[list[Status]], None]
MAX_PAUSE_SECONDS = 30


def _lines() -> Show:
    last: dict[tuple[str, str], object] = {}

    def show(statuses: list[Status]) -> None:
        for status in statuses:
            now = (status.state, status.epoch)
            if last.get((status.sig, status.kind)) != now and (status.live or (status.sig, status.kind) in last):
                last[status.sig, status.kind] = now
                state = status.state + (f" ({status.reason})" if status.reason else "")
                metrics = [
                    f"{stage} {text}" for stage, values in status.metrics.items() if (text := metrics_text(values))
                ]
                parts = [
                    status.sig,
                    shorten(status.name),
                    state,
                    status.epoch and f"epoch {progress(status)}",
                    *metrics,
                ]
                say(printable(" | ".join(part for part in parts if part)))

    return show


@contextmanager
def display(table: Callable[[list[Status]], Table], to_stdout: bool) -> Iterator[Show]:
    """What shows the statuses while they change. It leaves a terminal clean for the final table."""
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if to_stdout and console.is_jupyter:
        from IPython.display import clear_output

        def redraw(statuses: list[Status]) -> None:
            clear_output(wait=True)
            print(table(statuses).plain(), flush=True)

        yield redraw
        clear_output(wait=True)
    elif to_stdout and sys.stdout.isatty() and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield lambda statuses: live.update(table(statuses).rich(max(1, console.height - 6)), refresh=True)
    else:
        yield _lines()


def watch(
    refresh: Callable[[list[int]], list[Status]],
    statuses: list[Status],
    show: Show,
    interval_minutes: float | None = None,
) -> None:
    """Update `statuses` in place until none has a job or waits for one. Only those rows are refreshed."""
    started = time.monotonic()
    while live := [index for index, status in enumerate(statuses) if status.live or status.is_waiting]:
        show(statuses)
        # Quick while the user is likely to be looking, then easy on the scheduler.
        pause = min(MAX_PAUSE_SECONDS, 0.5 + len(live) / 200 + (time.monotonic() - started) / 60)
        time.sleep(pause if interval_minutes is None else max(0.05, interval_minutes * 60))
        for index, status in zip(live, refresh(live), strict=True):
            statuses[index] = status
    show(statuses)
