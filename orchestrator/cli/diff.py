import sys
from typing import Annotated

from typer import Argument, Option

from . import options as o


def diff(
    a: Annotated[str, Argument(metavar="A", help="A signature, its start, or a job id.")],
    b: Annotated[str, Argument(metavar="B", help="The XP to compare it with.")],
    full: Annotated[bool, Option("--full", help="Print the whole patch, however long.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Compare two XPs: config, metrics, package versions and code.

    \b
    orch diff 3eb9 5916
    orch diff 41_3 41_4 --full | less
    """
    from ..reports.comparing.difference import diff as compare
    from ..util.tables import takes_colour

    difference = compare(a, b, full=full)
    if as_json:
        return o.print_json(difference.record())
    print(difference.text(takes_colour(sys.stdout)))
