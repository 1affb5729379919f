import sys
import time
from typing import Annotated

from typer import Argument, Option

from ..text import printable, say
from . import options as o


def tag(
    target: Annotated[str, Argument(metavar="SIG|GRID", help="An XP, or all of a grid's.")],
    tags: Annotated[
        list[str] | None, Argument(metavar="[TAG]...", help="Without one, list the tags.")
    ] = None,
    remove: Annotated[bool, Option("--remove", help="Take these tags off.")] = False,
    where: Annotated[
        list[str] | None,
        Option(
            "--where",
            "-w",
            metavar="CONDITION",
            help="Only these XPs of the grid, as in `orch ls`.",
        ),
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Tag XPs. Their signatures stay as they are.

    \b
    orch tag 3eb9 baseline paper
    orch tag my_grid good --where 'valid.loss<2'
    orch ls --where tags==paper
    """
    from ..reports import tagging

    found = tagging.tag(target, *tags or (), remove=remove, where=where)
    if as_json:
        return o.print_json(found)
    for sig, own in found.items():
        print(printable(f"{sig}  {' '.join(own) or '(no tags)'}"))


def note(
    sig: Annotated[str, Argument(help="A signature, the start of one, or a job id.")],
    text: Annotated[
        list[str] | None, Argument(help="- reads the standard input. Without any, list the notes.")
    ] = None,
    remove: Annotated[
        int | None, Option(metavar="NUMBER", help="Remove the note with this number.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Write a note on an XP. Its signature stays as it is.

    \b
    orch note 3eb9 "Diverges without warm-up."
    """
    from ..experiment.annotations import MAX_NOTE
    from ..reports import tagging

    words = " ".join(text) if text else None
    if words == "-":
        data = sys.stdin.buffer.read(8 * MAX_NOTE)
        words = data.decode(
            "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8", "replace"
        )
    notes = tagging.note(sig, words, remove=remove)
    if as_json:
        return o.print_json([vars(one) for one in notes])
    for one in notes:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(one.time))
        print(
            printable(f"{one.number}. {when}, {one.author}: {one.text}", keep="\n\t").replace(
                "\n", "\n   "
            )
        )
    if not notes:
        say("It has no notes.")
