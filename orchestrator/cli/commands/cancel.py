"""`orch cancel`."""

from typing import Annotated

from typer import Argument, Option

from ...text import say
from .. import options
from ..app import command
from ..streams import print_records


@command()
def cancel(
    targets: Annotated[
        list[str],
        Argument(
            metavar="SIG|JOB_ID|GRID...",
            help="Whose jobs.",
            autocompletion=options.GRIDS_AND_SIGNATURES,
        ),
    ],
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,  # It never asks.
    as_json: options.AsJson = False,
) -> None:
    """Cancel jobs. They save first, and --retry resumes them.

    \b
    orch cancel 3eb9 my_grid
    """
    from ...grid import cancelling
    from ...reports.info import outcome_text

    statuses = cancelling.cancel(*targets)
    if as_json:
        print_records(statuses)
    elif statuses:
        print("\n".join(map(outcome_text, statuses)))
    else:
        say("Nothing to cancel: no job is pending or running.")
