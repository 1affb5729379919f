"""XPs as a table: rich text for a terminal, and plain lines for anything else."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..backends.base import State
from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..text import printable, shorten
from .names import factor_names
from .status import Status

if TYPE_CHECKING:
    from rich.console import RenderableType

History = list[dict[str, Any]]
Process = Callable[[Status, History], dict[str, Any]]
MAX_DEFAULT_COLUMNS = 4
MIN_NAME_WIDTH = 14
_NAME, _STATE, _JOB, _EPOCH = 1, 2, 4, 5
_STYLES = {"running": "cyan", "completed": "green", "failed": "bold red", "cancelled": "yellow", "unknown": "magenta"}


@dataclass
class Column:
    """A metric to show. `key` is a dotted path into what `Explorer.process_history` returns, such as `valid.loss`."""

    key: str
    format: str = ".4g"
    title: str | None = None
    best: str | None = None
    """"min" or "max" marks the best XP's value."""

    def __post_init__(self) -> None:
        if self.best not in (None, "min", "max"):
            raise UsageError(f"The column {self.key!r} has best={self.best!r}, which must be 'min', 'max' or None.")


@dataclass
class Table:
    shared_name: str
    titles: list[str]
    rows: list[list[str]]
    summary: str
    notes: list[str] = field(default_factory=list)

    def plain(self) -> str:
        lines = [self.titles, *self.rows]
        widths = [max(len(line[column]) for line in lines) for column in range(len(self.titles))]
        body = ["  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in lines]
        shared = [f"All with: {self.shared_name}"] if self.shared_name else []
        return "\n".join([*shared, *(line.rstrip() for line in body), *self.notes, self.summary])

    def _fitting(self, width: int, titles: list[str]) -> list[int]:
        """The columns that fit whole, since a number that is cut short reads as another number."""
        from rich.cells import cell_len

        columns = [[*title.split("\n"), *(row[index] for row in self.rows)] for index, title in enumerate(titles)]
        widths = [max(map(cell_len, cells)) + 2 for cells in columns]
        widths[_NAME] = min(widths[_NAME], MIN_NAME_WIDTH + 2)
        metrics = range(len(titles) - 1, _EPOCH, -1)
        by_worth = sorted(
            metrics, key=lambda i: (any(cell.endswith(" *") for cell in columns[i]), not titles[i].startswith("train."))
        )
        kept = list(range(len(titles)))
        for index in (_JOB, *by_worth, _EPOCH):
            if sum(widths[column] for column in kept) - 2 > width:
                kept.remove(index)
        return kept

    def rich(self, max_rows: int | None = None, width: int | None = None) -> "RenderableType":
        from rich import box, console, table, text

        width, titles = width or console.Console().width, self.titles
        if len(kept := self._fitting(width, titles)) < len(titles):
            titles = [title.replace(".", ".\n", 1) for title in titles]
            kept = self._fitting(width, titles)
        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index in kept:
            grid.add_column(text.Text(titles[index]), no_wrap=index != _NAME, overflow="fold")
        rows, notes = self.rows, self.notes
        if max_rows is not None and len(rows) + len(notes) > max_rows:
            first = ("failed", "unknown", "running", "pending")
            rows = sorted(rows, key=lambda row: (*first, row[_STATE]).index(row[_STATE]))[:max_rows]
            notes = [f"... and {len(self.rows) - len(rows):,} more"] if len(rows) < len(self.rows) else []
        if hidden := [title for index, title in enumerate(self.titles) if index not in kept]:
            notes = [*notes, f"Too narrow to show: {', '.join(hidden)}."]
        for row in rows:
            styles = ["bold green" if cell.endswith(" *") else "" for cell in row]
            styles[_NAME], styles[_STATE] = "", _STYLES.get(row[_STATE], "dim")
            grid.add_row(*(text.Text(row[index], styles[index]) for index in kept))
        shared = [text.Text(f"All with: {self.shared_name}")] if self.shared_name else []
        return console.Group(*shared, grid, *map(text.Text, notes), text.Text(self.summary, "bold"))

    def print(self) -> None:
        if not sys.stdout.isatty():
            print(self.plain(), flush=True)
            return
        from rich.console import Console

        Console().print(self.rich())


def last_metrics(history: History) -> dict[str, Any]:
    return {"epoch": len(history), **{stage: metrics for entry in history for stage, metrics in entry.items()}}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _at(values: Any, key: str) -> Any:
    """The value at a dotted path, whose parts may themselves contain dots."""
    if not isinstance(values, dict) or key in values:
        return values.get(key) if isinstance(values, dict) else None
    inner = (_at(values[name], key[len(name) + 1 :]) for name in values if key.startswith(f"{name}."))
    return next((value for value in inner if value is not None), None)


def _default_columns(rows: Sequence[dict[str, Any]]) -> list[Column]:
    keys: dict[str, None] = {}
    for row in rows:
        for stage, metrics in row.items():
            named = {f"{stage}.{k}": v for k, v in metrics.items()} if isinstance(metrics, dict) else {stage: metrics}
            keys.update((key, None) for key, value in named.items() if _is_number(value))
    shown = [key for key in keys if key.rpartition(".")[2] not in ("epoch", "duration", "lr")]
    shown = [key for key in shown if not key.startswith(("evaluate.", "generate."))] or shown
    return [Column(key) for key in shown[:MAX_DEFAULT_COLUMNS]]


def _best_of(values: Sequence[Any], mode: str | None) -> float | None:
    finite = [value for value in values if _is_number(value) and math.isfinite(value)]
    return (max if mode == "max" else min)(finite) if finite and mode else None


def _cells(column: Column, values: Sequence[Any]) -> list[str]:
    best = _best_of(values, column.best) if len(values) > 1 else None
    cells = []
    for value in values:
        try:
            cell = "" if value is None else format(value, column.format)
        except (TypeError, ValueError):
            cell = str(value)
        cells.append(shorten(printable(cell), 40) + (" *" if best is not None and value == best else ""))
    return cells


def progress(status: Status) -> str:
    pulse = status.pulse
    if status.kind != TRAIN:
        return status.kind
    if not (pulse and pulse.epochs and pulse.total_steps):
        return str(status.epoch or "")
    percent = max(100 * status.step // pulse.total_steps, 100 * status.epoch // pulse.epochs)  # Steps are told later.
    return f"{status.epoch}/{pulse.epochs} {percent}%"


def summarize(statuses: Sequence[Status]) -> str:
    counts = Counter(status.state for status in statuses)
    return ", ".join(f"{counts[state]:,} {state}" for state in State if counts[state]) or "No XPs."


def _notes(statuses: Sequence[Status]) -> list[str]:
    notes, unasked = [], Counter[str | None]()
    for status in statuses:
        if status.state == State.UNKNOWN and status.live:
            unasked[status.reason] += 1
        elif status.state == State.FAILED:
            detail = ((status.ending and status.ending.message) or status.reason or "").strip().partition("\n")[0]
            reason = f" ({status.reason})" if status.reason not in (detail, "exception", None) else ""
            notes.append(f"{status.sig} failed{reason}: {shorten(detail, 160)} (`orch info {status.sig}`)")
        elif status.reason and status.state not in (State.PENDING, State.CANCELLED) and not status.is_waiting:
            notes.append(f"{status.sig} {status.state}: {status.reason}")
        if status.drift:
            notes.append(f"{status.sig} has drifted: the defaults of {', '.join(status.drift)} changed under it")
    if any(status.drift for status in statuses):
        notes.append("Ways out of drift: --on-drift keep, --on-drift accept, --clear, or a label=...")
    waiting = Counter((s.state, s.reason) for s in statuses if s.is_waiting or (s.state == State.PENDING and s.reason))
    notes += [f"{number:,} {state}: {reason}" for (state, reason), number in waiting.items()]
    notes += [f"{number:,} unknown: {reason}" for reason, number in unasked.items()]
    return [printable(note) for note in notes]


def _values(process: Process | None, status: Status, history: History, problems: dict[str, None]) -> dict[str, Any]:
    """By now the jobs are submitted, so a fault in the user's code empties a row and leaves the watching alone."""
    try:
        return dict(process(status, history)) if process else last_metrics(history)
    except Exception as error:
        if history:  # `history[-1]` is a fair thing to write, and an XP that hasn't started has nothing to show.
            problems[printable(shorten(f"The explorer's process_history failed: {error!r}", 200))] = None
        return {}


def build_table(
    statuses: Sequence[Status],
    columns: Sequence[Column] = (),
    process: Process | None = None,
    epochs: int | None = None,
) -> Table:
    """`process` gives the values that `columns` pick from. `epochs` cuts every history to that length."""
    histories = [status.history[:epochs] if status.kind == TRAIN else [status.metrics] for status in statuses]
    pairs = list(zip(statuses, histories, strict=True))
    problems: dict[str, None] = {}
    values = [_values(process, status, history, problems) for status, history in pairs]
    shown = [(column, [_at(row, column.key) for row in values]) for column in columns or _default_columns(values)]
    goals = [(status.pulse and status.pulse.best) or {} for status in statuses]
    for metric, mode in dict.fromkeys((goal["metric"], goal["mode"]) for goal in goals if goal):
        best = [_best_of([_at(entry, metric) for entry in history], mode) for history in histories]
        own = [
            value if (goal.get("metric"), goal.get("mode")) == (metric, mode) else None
            for value, goal in zip(best, goals, strict=True)
        ]
        shown.append((Column(metric, title=f"best {metric.rpartition('.')[2]}", best=mode), own))
    shared, names = factor_names([status.delta for status in statuses])
    cells = [_cells(column, column_values) for column, column_values in shown]
    rows = [
        [
            str(index),
            shorten(printable(name), 100) + " (drift)" * bool(status.drift) or "-",
            str(status.state),
            status.sig,
            status.job_id or "",
            progress(status),
            *(column[index] for column in cells),
        ]
        for index, (status, name) in enumerate(zip(statuses, names, strict=True))
    ]
    titles = ["#", "name", "state", "sig", "job", "epoch", *(printable(c.title or c.key) for c, _ in shown)]
    return Table(shorten(printable(shared), 300), titles, rows, summarize(statuses), [*_notes(statuses), *problems])
