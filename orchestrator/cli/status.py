from typing import Annotated

from typer import Argument

from ..text import say
from . import options as o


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
    from ..tracking import lookup
    from ..tracking.table import tabulate

    census = lookup.census(grid)
    if as_json:
        o.print_records(census)
    elif census:
        tabulate(census.glances, census.read, all_rows=all_rows).print()
    else:
        say(f"No XPs yet. `orch grid {grid or 'NAME'}` starts some.")
