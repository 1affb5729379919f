"""`orch tag`."""

from typing import Annotated

from typer import Argument, Option

from ...text import printable
from .. import options
from ..app import command
from ..streams import print_json


@command()
def tag(
    target: Annotated[
        str,
        Argument(
            metavar="SIG|GRID",
            help="An XP, or all of a grid's.",
            autocompletion=options.GRIDS_AND_SIGNATURES,
        ),
    ],
    tags: Annotated[
        list[str] | None, Argument(metavar="[TAG]...", help="Without one, list the tags.")
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Take these tags off.")] = False,
    where: options.Where = None,
    as_json: options.AsJson = False,
) -> None:
    """Tag XPs. Their signatures stay as they are.

    \b
    orch tag 3eb9 baseline paper
    orch tag my_grid good --where 'valid.loss<2'
    orch ls --where tags==paper
    """
    from ...reports import tagging

    tags_by_sig = tagging.tag(target, *(tags or ()), remove=remove, where=where)
    if as_json:
        print_json(tags_by_sig)
        return
    for sig, names in tags_by_sig.items():
        print(printable(f"{sig}  {' '.join(names) or '(no tags)'}"))
