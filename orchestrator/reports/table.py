"""The table of `orch status` and `orch grid`: a row for each XP, with its state and metrics."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from rich.cells import chop_cells

from ..errors import UsageError
from ..experiment.attempt import TRAIN, mode_of
from ..experiment.history import best_place, is_number
from ..states.names import Delta, factor_names
from ..states.status import History as History
from ..states.status import Status
from ..text import printable, shorten
from ..util.progress import progress_bar
from ..util.tables import align, column_widths, columns_that_fit, paint, table_width, takes_colour
from .summary import (
    MAX_ROWS,
    STATE_STYLES,
    URGENCY,
    Counted,
    choose_rows,
    closing_notes,
    notes_on,
    summarize,
)

Process = Callable[[Status, History], dict[str, Any]]
MAX_DEFAULT_COLUMNS = 4
MIN_NAME_WIDTH = 14
_NAME, _STATE, _JOB, _EPOCH = 1, 2, 4, 5
_BEST_MARK = " *"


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
        """Return the whole table, without colours and however wide it is."""
        lines = align([self.titles, *self.rows])
        return "\n".join([*self.heading(), *lines, *self.notes, self.summary])

    def fitted(self, width: int, colour: bool = False, max_rows: int | None = None) -> str:
        """Return the table for a terminal: names are wrapped, and columns that don't fit are named.

        Args:
            width: The terminal's width.
            colour: Whether to colour the states and the best values.
            max_rows: If the rows and notes are more than this, only the most urgent rows are shown.
        """
        rows, notes = self.rows, list(self.notes)
        if max_rows is not None and len(rows) + len(notes) > max_rows:
            rows = sorted(rows, key=lambda row: URGENCY[row[_STATE]])[:max_rows]
            more = len(self.rows) - len(rows) + self.left_out
            notes = [f"... and {more:,} more"] if more else []

        header = [self.titles]
        kept, name_width = self._fit(header, width)
        if len(kept) < len(self.titles):
            header = _on_two_lines(self.titles)
            kept, name_width = self._fit(header, width)
        hidden = [title for column, title in enumerate(self.titles) if column not in kept]
        if hidden:
            notes.append(f"Too narrow to show: {', '.join(hidden)}.")

        cells = [*header, *(line for row in rows for line in _with_wrapped_name(row, name_width))]

        def style(row: int, column: int) -> str:
            return "bold" if row < len(header) else _style_of(cells[row][column], column)

        lines = align(cells, columns=kept, style=style if colour else None)
        summary = paint(self.summary, "bold") if colour else self.summary
        return "\n".join([*self.heading(), *lines, *notes, summary])

    def _fit(self, header: list[list[str]], width: int) -> tuple[list[int], int]:
        """Return the columns that fit, and the width that they leave for names."""
        widths = column_widths([*header, *self.rows])
        widths[_NAME] = min(widths[_NAME], MIN_NAME_WIDTH)

        def worth(column: int) -> tuple[bool, bool, int]:
            marks_best = any(row[column].endswith(_BEST_MARK) for row in self.rows)
            return marks_best, not self.titles[column].startswith("train."), -column

        metrics = sorted(range(_EPOCH + 1, len(widths)), key=worth)
        kept = columns_that_fit(widths, width, [_JOB, *metrics, _EPOCH])
        spare = width - table_width([widths[column] for column in kept])
        return kept, widths[_NAME] + max(spare, 0)

    def print(self) -> None:
        """Print the table, fitted to the terminal if there is one."""
        if sys.stdout.isatty():
            text = self.fitted(shutil.get_terminal_size().columns, takes_colour(sys.stdout))
        else:
            text = self.plain()
        print(text, flush=True)


def _on_two_lines(titles: list[str]) -> list[list[str]]:
    """Return two rows of titles, with each stage above its metric: `valid.` over `loss`."""
    stages = [title[: title.find(".") + 1] for title in titles]
    if not any(stages):
        return [titles]
    return [stages, [title[title.find(".") + 1 :] for title in titles]]


def _with_wrapped_name(row: list[str], width: int) -> list[list[str]]:
    """Return a row, and further rows that hold only the rest of its name."""
    lines = textwrap.wrap(row[_NAME], width, break_on_hyphens=False)
    columns = [[cell] for cell in row]
    columns[_NAME] = [part for line in lines for part in chop_cells(line, width)]
    return [list(cells) for cells in zip_longest(*columns, fillvalue="")]


def _style_of(cell: str, column: int) -> str:
    if column == _STATE:
        return STATE_STYLES.get(cell, "dim")
    return "bold green" if column > _EPOCH and cell.endswith(_BEST_MARK) else ""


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
