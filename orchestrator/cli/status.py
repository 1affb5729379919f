from typing import Annotated

from typer import Argument

from . import options as o
from .quick import show_status


def status(
    grid: Annotated[str | None, Argument(help="Without one, all the project's XPs.")] = None,
    all_rows: o.AllRows = False,
    as_json: o.AsJson = False,
) -> None:
    """Show XPs as a table. Changes nothing.

    More than 100 XPs are summarised by state, with failures first.

    \b
    orch status my_grid
    orch status --all
    """
    show_status(grid, all_rows, as_json)
