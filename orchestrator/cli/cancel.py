from typing import Annotated

from typer import Argument, Option

from ..text import say
from . import options as o


def cancel(
    targets: Annotated[list[str], Argument(metavar="SIG|JOB_ID|GRID...", help="Whose jobs.")],
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,
    as_json: o.AsJson = False,
) -> None:
    """Cancel jobs. They save first, and --retry resumes them.

    \b
    orch cancel 3eb9 my_grid
    """
    from ..grid import api
    from ..reports.info import outcome_text

    statuses = api.cancel(*targets)
    if as_json:
        return o.print_records(statuses)
    for status in statuses:
        print(outcome_text(status))
    if not statuses:
        say("Nothing to cancel: no job is pending or running.")
