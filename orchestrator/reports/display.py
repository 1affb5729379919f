"""XPs and grids as a notebook shows them. Every command loads this, so what draws them is imported on demand."""

from typing import TYPE_CHECKING

from ..experiment.history import flatten, is_number
from ..project.discovery import find_project
from ..states.lookup import ProjectLike, observe_grid
from ..states.status import Status

if TYPE_CHECKING:
    import pandas

MAX_EPOCHS = 10


class Statuses(list[Status]):
    """A list that a notebook shows as the table of `orch status`."""

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each XP, indexed by signature, with its state, the settings that it changes and its metrics."""
        from .frames import frame

        facts = ("sig", "name", "state", "reason", "job_id", "epoch", "step", "stale", "mixed")
        rows = []
        for status in self:
            own = {key: getattr(status, key) for key in facts} | {"state": str(status.state)}
            metrics = {
                f"metric.{key}" if key in own else key: value
                for key, value in flatten(status.metrics).items()
            }
            changed = {
                f"config.{key}" if key in own | metrics else key: value
                for key, value in status.delta
            }
            rows.append(own | changed | metrics)
        return frame(rows, None if rows else facts).set_index("sig")

    def _repr_html_(self) -> str:
        from .query.formats import MAX_DISPLAYED, html_table
        from .table import build_table

        table = build_table(self)
        cut = [f"The first {MAX_DISPLAYED} are shown; to_frame() has all."] * (
            len(table.rows) > MAX_DISPLAYED
        )
        notes = [*table.heading(), *table.notes, *cut, table.summary]
        return html_table(table.titles, table.rows[:MAX_DISPLAYED], notes=notes)


def status(grid: str | None = None, *, project: ProjectLike = None) -> Statuses:
    """Return the statuses of many XPs, as `orch status` shows them.

    Args:
        grid: A grid's name, for the XPs that it wanted when it was last run. By default, all the
            project's XPs, oldest first.
        project: The project or its folder. By default, that of the current folder.
    """
    return Statuses(observe_grid(find_project(project), grid))


def status_html(status: Status) -> str:
    """What `orch info` says, and the last epochs."""
    from .info import report
    from .query.formats import Heading, as_html, escaped

    facts, _, failure = report(status).partition("\n\n")
    cells = (
        [escaped(part.strip()) for part in line.partition(" ")[::2]] for line in facts.splitlines()
    )
    left = 'style="text-align:left"'
    html = (
        "<table>"
        + "".join(f"<tr><th {left}>{a}</th><td {left}>{b}</td></tr>" for a, b in cells)
        + "</table>"
    )
    epochs = [(number, flatten(entry)) for number, entry in enumerate(status.history, 1)][
        -MAX_EPOCHS:
    ]
    names = dict.fromkeys(
        name for _, entry in epochs for name, value in entry.items() if is_number(value)
    )
    if names := {name: None for name in names if name != "epoch"}:
        headings = [Heading("epoch", "fact"), *(Heading(name, "metric") for name in names)]
        html += as_html(headings, [names | entry | {"epoch": number} for number, entry in epochs])
    return html + (f"<pre>{escaped(failure)}</pre>" if failure else "")
