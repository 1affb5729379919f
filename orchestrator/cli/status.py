from typing import Annotated

from typer import Argument

from ..text import say
from . import options as o


def status(
    grid: Annotated[str | None, Argument(help="Without one, all the project's XPs.")] = None, as_json: o.AsJson = False
) -> None:
    """Show XPs as a table. Changes nothing.

    \b
    orch status my_grid
    """
    from ..tracking import lookup
    from ..tracking.table import build_table

    statuses = lookup.status(grid)
    if as_json:
        o.print_records(statuses)
    elif statuses:
        build_table(statuses).print()
    else:
        say(f"No XPs yet. `orch grid {grid or 'NAME'}` starts some.")
