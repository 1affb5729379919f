"""XPs as a table: rich text for a terminal, and plain lines for anything else."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..experiment.attempt import TRAIN, mode_of
from ..experiment.history import best_place, is_number
from ..states.names import Delta, factor_names
from ..states.status import History as History
from ..states.status import Status
from ..text import printable, shorten
from ..util.progress import progress_bar
from .summary import MAX_ROWS, URGENCY, Counted, choose_rows, closing_notes, notes_on, summarize

if TYPE_CHECKING:
    from rich.console import RenderableType

Process = Callable[[Status, History], dict[str, Any]]
MAX_DEFAULT_COLUMNS = 4
MIN_NAME_WIDTH = 14
MAX_RICH_ROWS = 500
"""rich takes over a millisecond a row."""
_NAME, _STATE, _JOB, _EPOCH = 1, 2, 4, 5
_STYLES = {
    "running": "cyan",
    "completed": "green",
    "failed": "bold red",
    "cancelled": "yellow",
    "unknown": "magenta",
}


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
            raise UsageError(
                f"The column {self.key!r} has best={self.best!r}, which must be 'min', 'max' or None."
            )


@dataclass
class Table:
    shared_name: str
    titles: list[str]
    rows: list[list[str]]
    summary: str
    notes: list[str] = field(default_factory=list)
    left_out: int = 0
    """How many XPs have no row, if this is the summary of a large table."""

    def heading(self) -> list[str]:
        return (
            [f"All {'shown ' * bool(self.left_out)}with: {self.shared_name}"]
            if self.shared_name
            else []
        )

    def plain(self) -> str:
        lines = [self.titles, *self.rows]
        widths = [max(len(line[column]) for line in lines) for column in range(len(self.titles))]
        body = [
            "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))
            for line in lines
        ]
        return "\n".join(
            [*self.heading(), *(line.rstrip() for line in body), *self.notes, self.summary]
        )

    def _fitting(self, width: int, titles: list[str]) -> list[int]:
        """The columns that fit whole, since a number that is cut short reads as another number."""
        from rich.cells import cell_len

        columns = [
            [*title.split("\n"), *(row[index] for row in self.rows)]
            for index, title in enumerate(titles)
        ]
        widths = [max(map(cell_len, cells)) + 2 for cells in columns]
        widths[_NAME] = min(widths[_NAME], MIN_NAME_WIDTH + 2)
        metrics = range(len(titles) - 1, _EPOCH, -1)
        by_worth = sorted(
            metrics,
            key=lambda i: (
                any(cell.endswith(" *") for cell in columns[i]),
                not titles[i].startswith("train."),
            ),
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
        grid = table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for index in kept:
            grid.add_column(text.Text(titles[index]), no_wrap=index != _NAME, overflow="fold")
        rows, notes = self.rows, self.notes
        if max_rows is not None and len(rows) + len(notes) > max_rows:
            rows = sorted(rows, key=lambda row: URGENCY[row[_STATE]])[:max_rows]
            more = len(self.rows) - len(rows) + self.left_out
            notes = [f"... and {more:,} more"] if more else []
        if hidden := [title for index, title in enumerate(self.titles) if index not in kept]:
            notes = [*notes, f"Too narrow to show: {', '.join(hidden)}."]
        for row in rows:
            styles = ["bold green" if cell.endswith(" *") else "" for cell in row]
            styles[_NAME], styles[_STATE] = "", _STYLES.get(row[_STATE], "dim")
            grid.add_row(*(text.Text(row[index], styles[index]) for index in kept))
        shared = map(text.Text, self.heading())
        return console.Group(*shared, grid, *map(text.Text, notes), text.Text(self.summary, "bold"))

    def print(self) -> None:
        if not sys.stdout.isatty() or len(self.rows) > MAX_RICH_ROWS:
            print(self.plain(), flush=True)
            return
        from rich.console import Console

        Console().print(self.rich())


def last_metrics(history: History) -> dict[str, Any]:
    return {
        "epoch": len(history),
        **{stage: metrics for entry in history for stage, metrics in entry.items()},
    }


def _at(values: Any, key: str) -> Any:
    """The value at a dotted path, whose parts may themselves contain dots."""
    if not isinstance(values, dict) or key in values:
        return values.get(key) if isinstance(values, dict) else None
    first, _, rest = key.partition(".")
    if "." not in rest and isinstance(
        group := values.get(first), dict
    ):  # The usual case, with one way to read it.
        return group.get(rest) if rest else None
    inner = (
        _at(values[name], key[len(name) + 1 :]) for name in values if key.startswith(f"{name}.")
    )
    return next((value for value in inner if value is not None), None)


def _default_columns(rows: Sequence[dict[str, Any]]) -> list[Column]:
    keys: dict[str, None] = {}
    for row in rows:
        for stage, metrics in row.items():
            named = (
                {f"{stage}.{k}": v for k, v in metrics.items()}
                if isinstance(metrics, dict)
                else {stage: metrics}
            )
            keys.update((key, None) for key, value in named.items() if is_number(value))
    shown = [key for key in keys if key.rpartition(".")[2] not in ("epoch", "duration", "lr")]
    shown = [key for key in shown if not key.startswith(("evaluate.", "generate."))] or shown
    return [Column(key) for key in shown[:MAX_DEFAULT_COLUMNS]]


def _best_of(values: Sequence[Any], mode: str | None) -> float | None:
    place = best_place(values, mode) if mode else None
    return None if place is None else values[place]


def _cells(column: Column, values: Sequence[Any], marks_best: bool) -> list[str]:
    best = _best_of(values, column.best) if marks_best else None
    cells = []
    for value in values:
        try:
            cell = "" if value is None else format(value, column.format)
        except (TypeError, ValueError):
            cell = str(value)
        cells.append(
            shorten(printable(cell), 40) + (" *" if best is not None and value == best else "")
        )
    return cells


def progress(status: Status) -> str:
    heartbeat = status.heartbeat
    if status.kind != TRAIN:
        return mode_of(status.kind) or status.kind
    if not (heartbeat and heartbeat.epochs and heartbeat.total_steps):
        return str(status.epoch or "")
    percent = max(
        100 * status.step // heartbeat.total_steps, 100 * status.epoch // heartbeat.epochs
    )  # Steps are told later.
    return f"{status.epoch}/{heartbeat.epochs} {percent}%"


def _values(
    process: Process | None, status: Status, history: History, problems: dict[str, None]
) -> dict[str, Any]:
    """By now the jobs are submitted, so a fault in the user's code empties a row and leaves the watching alone."""
    try:
        return dict(process(status, history)) if process else last_metrics(history)
    except Exception as error:
        if history:  # `history[-1]` is a fair thing to write, and an XP that hasn't started has nothing to show.
            problems[
                printable(shorten(f"The explorer's process_history failed: {error!r}", 200))
            ] = None
        return {}


@dataclass
class _Row:
    """What a table needs of an XP. Its history, which is far larger, is let go."""

    number: int
    delta: Delta
    marks: str
    facts: list[str]
    values: dict[str, Any]
    goal: tuple[str, str] | None
    best: float | None
    notes: list[str]


def _row(
    number: int,
    status: Status,
    process: Process | None,
    epochs: int | None,
    problems: dict[str, None],
) -> _Row:
    history = status.history[:epochs] if status.kind == TRAIN else [status.metrics]
    wanted = (status.heartbeat and status.heartbeat.best) or {}
    goal = (wanted["metric"], wanted["mode"]) if wanted else None
    values = _values(process, status, history, problems)
    best = _best_of([_at(entry, goal[0]) for entry in history], goal[1]) if goal else None
    facts = [str(status.state), status.sig, status.job_id or "", progress(status)]
    return _Row(number, status.delta, status.marks, facts, values, goal, best, notes_on(status))


def tabulate(
    everything: Sequence[Counted],
    read: Callable[[Sequence[int]], Iterable[Status]],
    columns: Sequence[Column] = (),
    process: Process | None = None,
    epochs: int | None = None,
    all_rows: bool = False,
) -> Table:
    """`read` gives the statuses of the rows with these numbers, and is asked only for those that are shown."""
    numbers = (
        range(len(everything))
        if all_rows or len(everything) <= MAX_ROWS
        else choose_rows(everything)
    )
    left_out = len(everything) - len(numbers)
    problems: dict[str, None] = {}
    rows = []
    with progress_bar("Making the table", len(numbers)) as advance:
        for number, status in zip(numbers, read(numbers), strict=True):
            rows.append(_row(number, status, process, epochs, problems))
            advance()
    if left_out:
        rows.sort(key=lambda row: (URGENCY[row.facts[0]], row.number))
    columns = columns or _default_columns([row.values for row in rows])
    shown = [(column, [_at(row.values, column.key) for row in rows]) for column in columns]
    for metric, mode in dict.fromkeys(row.goal for row in rows if row.goal):
        own = [row.best if row.goal == (metric, mode) else None for row in rows]
        shown.append((Column(metric, title=f"best {metric.rpartition('.')[2]}", best=mode), own))
    shared, names = factor_names([row.delta for row in rows])
    # The best of some rows would pass for the best of all.
    cells = [
        _cells(column, values, marks_best=len(rows) > 1 and not left_out)
        for column, values in shown
    ]
    lines = [
        [
            str(row.number),
            (shorten(printable(name), 100) + row.marks).strip() or "-",
            *row.facts,
            *(column[index] for column in cells),
        ]
        for index, (row, name) in enumerate(zip(rows, names, strict=True))
    ]
    titles = [
        "#",
        "name",
        "state",
        "sig",
        "job",
        "epoch",
        *(printable(c.title or c.key) for c, _ in shown),
    ]
    notes = [
        *(note for row in rows for note in row.notes),
        *closing_notes(everything, len(rows)),
        *problems,
    ]
    return Table(
        shorten(printable(shared), 300), titles, lines, summarize(everything), notes, left_out
    )


def build_table(
    statuses: Sequence[Status],
    columns: Sequence[Column] = (),
    process: Process | None = None,
    epochs: int | None = None,
    all_rows: bool = False,
) -> Table:
    """`process` gives the values that `columns` pick from. `epochs` cuts every history to that length.

    A large table is summarised unless `all_rows` is set, and `process` then sees only the XPs that are shown.
    """
    return tabulate(
        statuses, lambda numbers: (statuses[n] for n in numbers), columns, process, epochs, all_rows
    )
