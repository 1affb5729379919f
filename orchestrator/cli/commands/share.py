"""`orch share`."""

from typing import Annotated

from typer import Argument

from .. import options
from ..app import command
from ..streams import print_json


@command()
def share(
    sigs: Annotated[
        list[str], Argument(metavar="SIG...", help="Which XPs.", autocompletion=options.SIGNATURES)
    ],
    as_json: options.AsJson = False,
) -> None:
    """Print XPs as text, for `orch import` or `dora import`.

    It holds their overrides, and no results.

    \b
    orch share 3eb9 54bd
    """
    from ...grid import sharing

    text = sharing.share(*sigs)
    if as_json:
        print_json(text)
    else:
        print(text)
