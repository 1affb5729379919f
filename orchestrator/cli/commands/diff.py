"""`orch diff`."""

import sys
from typing import Annotated

from typer import Argument, Option

from .. import options
from ..app import command
from ..options import SIGNATURES
from ..streams import print_json


@command()
def diff(
    a: Annotated[
        str,
        Argument(
            metavar="A", help="A signature, its start, or a job id.", autocompletion=SIGNATURES
        ),
    ],
    b: Annotated[
        str, Argument(metavar="B", help="The XP to compare it with.", autocompletion=SIGNATURES)
    ],
    full: Annotated[bool, Option("--full", help="Print the whole patch, however long.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Compare two XPs: config, metrics, package versions and code.

    \b
    orch diff 3eb9 5916
    orch diff 41_3 41_4 --full | less
    """
    from ...reports.comparing.difference import diff as compare
    from ...util.tables import takes_colour

    difference = compare(a, b, full=full)
    if as_json:
        print_json(difference.record())
    else:
        print(difference.text(takes_colour(sys.stdout)))
