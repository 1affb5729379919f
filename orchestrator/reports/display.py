"""XPs and grids as a notebook shows them."""

from typing import TYPE_CHECKING

from ..experiment.history import flatten, is_number
from ..experiment.state import State
from ..project.discovery import find_project
from ..states.lookup import ProjectLike, observe_grid
from ..states.status import Status
from .frames import frame
from .info import facts, failure_text
from .query.formats import MAX_DISPLAYED, Heading, as_html, escaped, html_table
from .table import build_table

if TYPE_CHECKING:
    import pandas

MAX_EPOCHS = 10
_FRAME_FACTS = ("sig", "name", "state", "reason", "job_id", "epoch", "step", "stale", "mixed")


class Statuses(list[Status]):
    """A list that a notebook shows as the table of `orch status`."""

    def to_frame(self) -> "pandas.DataFrame":
        """Return a row for each XP, by signature: its state, changed settings and metrics."""
        rows = []
        for status in self:
            row = {key: getattr(status, key) for key in _FRAME_FACTS} | {"state": str(status.state)}
            metrics = {
                f"metric.{key}" if key in row else key: value
                for key, value in flatten(status.metrics).items()
            }
            settings = {
                f"config.{key}" if key in row or key in metrics else key: value
                for key, value in status.delta
            }
            rows.append(row | settings | metrics)
        return frame(rows, None if rows else _FRAME_FACTS).set_index("sig")

    def _repr_html_(self) -> str:
        table = build_table(self)
        notes = [*table.heading(), *table.notes]
        if len(table.rows) > MAX_DISPLAYED:
            notes.append(f"The first {MAX_DISPLAYED} are shown; to_frame() has all.")
        return html_table(table.titles, table.rows[:MAX_DISPLAYED], notes=[*notes, table.summary])


def status(grid: str | None = None, *, project: ProjectLike = None) -> Statuses:
    """Return the statuses of many XPs, as `orch status` shows them.

    Args:
        grid: A grid's name, for the XPs that it wanted when it was last run. By default, all the
            project's XPs, oldest first.
        project: A project or its folder. By default, the one at or above the current folder.

    Raises:
        UsageError: If the project has no such grid.
    """
    return Statuses(observe_grid(find_project(project), grid))


def status_html(status: Status) -> str:
    """Return what `orch info` says, and the last epochs, for a notebook."""
    left = 'style="text-align:left"'
    rows = "".join(
        f"<tr><th {left}>{escaped(label)}</th><td {left}>{escaped(str(value))}</td></tr>"
        for label, value in facts(status)
    )
    html = f"<table>{rows}</table>{_last_epochs_html(status)}"
    if status.state == State.FAILED:
        html += f"<pre>{escaped(failure_text(status))}</pre>"
    return html


def _last_epochs_html(status: Status) -> str:
    numbered = list(enumerate(status.history, 1))[-MAX_EPOCHS:]
    rows = [flatten(entry) | {"epoch": epoch} for epoch, entry in numbered]
    names = dict.fromkeys(
        name for row in rows for name, value in row.items() if is_number(value) and name != "epoch"
    )
    if not names:
        return ""
    headings = [Heading("epoch", "fact"), *(Heading(name, "metric") for name in names)]
    return as_html(headings, [names | row for row in rows])
