"""`orch logs`."""

from typing import Annotated

from typer import Option

from .. import options
from ..app import command
from ..streams import print_log


@command()
def logs(
    sig: options.Sig,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Go on until the XP's job ends.")
    ] = False,
    rank: Annotated[int, Option(min=0, help="Whose log.")] = 0,
    stage: Annotated[
        str | None,
        Option(help="The log of execute_only=STAGE, or the newest eval, predict or export."),
    ] = None,
) -> None:
    """Print an XP's log.

    \b
    orch logs -f 3eb9 --rank 1
    """
    from ...states import lookup

    print_log(lookup.logged(sig, stage), rank, follow)
