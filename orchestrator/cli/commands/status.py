"""`orch status`."""

from typing import Annotated

from typer import Argument

from ...text import say
from .. import options
from ..app import command
from ..shells import known
from ..streams import print_records


@command()
def status(
    grid: Annotated[
        str | None,
        Argument(
            help="Without one, all the project's XPs.", autocompletion=known.offer(known.grids)
        ),
    ] = None,
    all_rows: options.AllRows = False,
    as_json: options.AsJson = False,
) -> None:
    """Show XPs as a table. Changes nothing.

    More than 100 XPs are summarised by state, with failures first.

    \b
    orch status my_grid
    orch status --all
    """
    from ...project.discovery import find_project
    from ...project.grid_names import recorded_name
    from ...reports.table import tabulate
    from ...scheduling.launches import problems_in
    from ...states import lookup

    project = find_project()
    counts = lookup.state_counts(grid, project=project)
    if as_json:
        print_records(counts)
    elif counts:
        table = tabulate(counts.briefs, counts.read, all_rows=all_rows)
        table.notes += counts.notes
        table.print()
    else:
        say(f"No XPs yet. `orch grid {grid or 'NAME'}` starts some.")
    for problem in problems_in(project.store, grid and recorded_name(project, grid)):
        say(f"warning: {problem}")
