"""`orch grid`."""

from functools import partial
from typing import Annotated

from typer import Argument

from ...text import printable, say
from ..app import command
from ..grids import GridFlags, run_and_show
from ..shells import known
from ..streams import print_json


@command()
def grid(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME|FILE.py]",
            help="Without one, the grids are listed.",
            autocompletion=known.offer(known.grid_files, known.sweeps),
        ),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        Argument(
            help="Handle only the XPs whose name has all of these. '!' negates; numbers pick rows."
        ),
    ] = None,
    *,
    flags: GridFlags,
) -> None:
    """Submit a grid's missing XPs and watch them until they end.

    Safe to run again. Ctrl-C detaches, and the jobs go on.

    \b
    orch grid my_grid
    orch grid my_grid lr=0.01 --retry
    orch grid my_grid --dry-run
    """
    if name is None:
        _list_grids(flags.as_json)
        return
    from ...grid.api import run_grid

    run_and_show(partial(run_grid, name, patterns=patterns or []), flags)


def _list_grids(as_json: bool) -> None:
    from ...grid.files import list_grids

    names = list_grids()
    if as_json:
        print_json(names)
    elif names:
        print("\n".join(map(printable, names)))
    else:
        say("No grids yet. A grid is a file in grids/, or what `orch sweep` makes.")
