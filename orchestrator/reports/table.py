"""The table of `orch status` and `orch grid`: a row for each XP, with its state and metrics."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from rich.cells import chop_cells

from ..errors import UsageError
from ..experiment.attempt import TRAIN, mode_of
from ..experiment.history import best_place, flatten, is_number
from ..states.names import factor_names
from ..states.status import History, Status
from ..text import printable, shorten
from ..util.progress import tracked
from ..util.tables import align, column_widths, columns_that_fit, paint, table_width, takes_colour
from .goals import goal_of, main_step_metrics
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
"""An explorer's `process_history`."""
MAX_DEFAULT_COLUMNS = 4
MIN_NAME_WIDTH = 14
_NAME, _STATE, _JOB, _EPOCH = 1, 2, 4, 5
_BEST_MARK = " *"


@dataclass
class Column:
    """A metric to show in a grid's table.

    Args:
        key: A dotted path into what `Explorer.process_history` returns, such as `valid.loss`, or
            else a metric of the result or the steps, such as `result` or `step.loss`.
        format: A format specification for its values, such as ".2%".
        title: Its heading. By default, the key.
        best: "min" or "max", to mark the best XP's value.

    Raises:
        UsageError: If `best` is anything else.
    """

    key: str
    format: str = ".4g"
    title: str | None = None
    best: str | None = None

    def __post_init__(self) -> None:
        if self.best not in (None, "min", "max"):
            raise UsageError(
                f"The column {self.key!r} has best={self.best!r}, "
                "which must be 'min', 'max' or None."
            )


@dataclass
class Table:
    """The cells of a table of XPs, with what is said above and below them."""

    shared_name: str
    """What the names of all its XPs have in common."""
    titles: list[str]
    rows: list[list[str]]
    summary: str
    notes: list[str] = field(default_factory=list)
    left_out: int = 0
    """How many XPs have no row, if this is the summary of a large table."""

    def heading(self) -> list[str]:
        """Return the line above the table, if there is any."""
        if not self.shared_name:
            return []
        return [f"{'All shown' if self.left_out else 'All'} with: {self.shared_name}"]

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


def build_table(
    statuses: Sequence[Status],
    columns: Sequence[Column] = (),
    process: Process | None = None,
    epochs: int | None = None,
    all_rows: bool = False,
) -> Table:
    """Return the table of these XPs.

    Args:
        statuses: The XPs, in the order of their rows.
        columns: The metrics to show. By default, the first few that the XPs have.
        process: Gives the values that `columns` pick from. It sees only the XPs that are shown.
        epochs: Cuts every history to this length.
        all_rows: Whether to show every row of a large table, in place of a summary.
    """

    def read(numbers: Sequence[int]) -> Iterable[Status]:
        return (statuses[number] for number in numbers)

    return tabulate(statuses, read, columns, process, epochs, all_rows)


def tabulate(
    xps: Sequence[Counted],
    read: Callable[[Sequence[int]], Iterable[Status]],
    columns: Sequence[Column] = (),
    process: Process | None = None,
    epochs: int | None = None,
    all_rows: bool = False,
) -> Table:
    """Return a table as `build_table` does. `read` gives the statuses of just the rows shown."""
    numbers = range(len(xps)) if all_rows or len(xps) <= MAX_ROWS else choose_rows(xps)
    left_out = len(xps) - len(numbers)
    wants_steps = any(column.key.startswith("step.") for column in columns)
    with tracked("Making the table", numbers) as making:
        statuses = zip(making, read(numbers), strict=True)
        rows = [_XPRow(number, status, process, epochs, wants_steps) for number, status in statuses]
    if left_out:
        rows.sort(key=lambda row: (URGENCY[row.state], row.number))

    shared_name, names = factor_names([row.delta for row in rows])
    titles = ["#", "name", "state", "sig", "job", "epoch"]
    lines = [row.first_cells(name) for row, name in zip(rows, names, strict=True)]
    marks_best = len(rows) > 1 and not left_out  # The best of some would pass for the best of all.
    for column, values in _metric_columns(rows, columns):
        titles.append(printable(column.title or column.key))
        for line, cell in zip(lines, _cells(column, values, marks_best), strict=True):
            line.append(cell)

    notes = [note for row in rows for note in row.notes]
    notes += closing_notes(xps, len(rows))
    notes += dict.fromkeys(row.problem for row in rows if row.problem)
    shared_name = shorten(printable(shared_name), 300)
    return Table(shared_name, titles, lines, summarize(xps), notes, left_out)


def last_metrics(history: History) -> dict[str, Any]:
    """Return the number of epochs, and each stage's newest metrics."""
    newest = {stage: metrics for entry in history for stage, metrics in entry.items()}
    return {"epoch": len(history), **newest}


def progress(status: Status) -> str:
    """Return the cell of the column `epoch`, such as "3/10 35%", or the stage or mode that runs."""
    if status.kind != TRAIN:
        return mode_of(status.kind) or status.kind
    heartbeat = status.heartbeat
    if not (heartbeat and heartbeat.epochs and heartbeat.total_steps):
        return str(status.epoch or "")
    by_steps = 100 * status.step // heartbeat.total_steps
    by_epochs = 100 * status.epoch // heartbeat.epochs  # The heartbeat lags behind the history.
    return f"{status.epoch}/{heartbeat.epochs} {max(by_steps, by_epochs)}%"


class _XPRow:
    """What a table needs of an XP. Its history, which is far larger, is let go."""

    def __init__(
        self,
        number: int,
        status: Status,
        process: Process | None,
        epochs: int | None,
        wants_steps: bool,
    ) -> None:
        self.number, self.state, self.delta = number, str(status.state), status.delta
        self.notes, self.goal = notes_on(status), goal_of(status.heartbeat)
        self._marks = status.marks
        self._facts = [status.sig or "-", status.job_id or "", progress(status)]
        history = status.history[:epochs] if status.kind == TRAIN else [status.metrics]
        self.best = None
        if self.goal:
            metric, mode = self.goal
            self.best = _best_of([_at(entry, metric) for entry in history], mode)
        self.values: dict[str, Any] = {}
        # The result is of the whole training, so a history that is cut short has none.
        self.result = flatten(status.result) if len(history) >= status.epoch else {}
        self.steps: dict[str, Any] = {}
        self.has_epochs = bool(history)
        if wants_steps or not history:
            self.steps = {f"step.{name}": value for name, value in status.step_metrics.items()}
        self.problem = None
        if not status.sig:  # An explorer has never been given an XP without a signature.
            return
        try:
            self.values = dict(process(status, history)) if process else last_metrics(history)
        except Exception as error:  # The jobs are submitted by now, so the watching goes on.
            if history:  # `history[-1]` is a fair thing to write, and fails before the first epoch.
                problem = f"The explorer's process_history failed: {error!r}"
                self.problem = printable(shorten(problem, 200))

    def value(self, key: str) -> Any:
        """Return the value of a column. The explorer's own come first."""
        value = _at(self.values, key)
        return self.result.get(key, self.steps.get(key)) if value is None else value

    def first_cells(self, name: str) -> list[str]:
        """Return the cells that come before the metrics."""
        name = (shorten(printable(name), 100) + self._marks).strip()
        return [str(self.number), name or "-", self.state, *self._facts]


def _metric_columns(
    rows: Sequence[_XPRow], columns: Sequence[Column]
) -> Iterator[tuple[Column, list[Any]]]:
    """Yield each column with its values, and then the best values of each goal that XPs have."""
    for column in columns or _default_columns(rows):
        yield column, [row.value(column.key) for row in rows]
    for metric, mode in dict.fromkeys(row.goal for row in rows if row.goal):
        column = Column(metric, title=f"best {metric.rpartition('.')[2]}", best=mode)
        yield column, [row.best if row.goal == (metric, mode) else None for row in rows]


def _default_columns(rows: Sequence[_XPRow]) -> list[Column]:
    """Choose a few metrics each of the epochs, of XPs that have only steps, and of the results."""
    of_steps = dict.fromkeys(key for row in rows if not row.has_epochs for key in row.steps)
    of_results = list(dict.fromkeys(key for row in rows for key in row.result))
    groups = (_epoch_keys(rows), main_step_metrics(of_steps), of_results)
    keys = dict.fromkeys(key for group in groups for key in group[:MAX_DEFAULT_COLUMNS])
    counter = [Column("step.step", "", "step")] if of_steps else []
    return [*counter, *map(Column, keys)]


def _epoch_keys(rows: Sequence[_XPRow]) -> list[str]:
    """Return the numeric metrics of epochs, preferring those of training and validation."""
    keys: dict[str, None] = {}
    for row in rows:
        for stage, metrics in row.values.items():
            if isinstance(metrics, dict):
                keys |= {f"{stage}.{key}": None for key in metrics if is_number(metrics[key])}
            elif is_number(metrics):
                keys[stage] = None
    results = [key for key in keys if key.rpartition(".")[2] not in ("epoch", "duration", "lr")]
    of_each_epoch = [key for key in results if not key.startswith(("evaluate.", "generate."))]
    return of_each_epoch or results


def _at(values: Any, key: str) -> Any:
    """Return the value at a dotted path, whose parts may themselves contain dots, or None."""
    if not isinstance(values, dict):
        return None
    if key in values:
        return values[key]
    for name in values:
        if key.startswith(f"{name}."):
            value = _at(values[name], key.removeprefix(f"{name}."))
            if value is not None:
                return value
    return None


def _best_of(values: Sequence[Any], mode: str | None) -> float | None:
    index = best_place(values, mode) if mode else None
    return None if index is None else values[index]


def _cells(column: Column, values: Sequence[Any], marks_best: bool) -> list[str]:
    best = _best_of(values, column.best) if marks_best else None
    cells = []
    for value in values:
        try:
            text = "" if value is None else format(value, column.format)
        except (TypeError, ValueError):
            text = str(value)
        mark = _BEST_MARK if best is not None and value == best else ""
        cells.append(shorten(printable(text), 40) + mark)
    return cells
