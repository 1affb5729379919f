"""`orch logs`."""

from typing import Annotated

from typer import Argument, Option

from ...text import printable
from .. import options
from ..app import command
from ..streams import print_log


@command()
def logs(
    target: Annotated[
        str,
        Argument(
            metavar="SIG|JOB_ID|GRID",
            help="Whose log.",
            autocompletion=options.GRIDS_AND_SIGNATURES,
        ),
    ],
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on until the XP's job ends.")
    ] = False,
    rank: Annotated[int, Option(min=0, help="Whose log.")] = 0,
    stage: Annotated[
        str | None,
        Option(help="The log of execute_only=STAGE, or the newest eval, predict or export."),
    ] = None,
) -> None:
    """Print an XP's log, or those of a grid's XPs in turn.

    \b
    orch logs -f 3eb9 --rank 1
    """
    from ...project.discovery import find_project
    from ...states import lookup

    project = find_project()
    if not lookup.is_recorded_grid(project, target):
        print_log(lookup.logged(target, stage, project=project), rank, follow)
        return
    for xp in lookup.observe_grid(project, target):
        print(printable(f"==> {xp.sig} {xp.name} ({xp.state}) <=="))
        status = lookup.logged(xp.sig, stage, project=project) if stage and xp.attempt else xp
        if status.attempt:
            print_log(status, rank, follow)
