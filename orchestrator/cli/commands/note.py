"""`orch note`."""

import sys
import time
from typing import Annotated

from typer import Argument, Option

from ...text import printable, say
from .. import options
from ..app import command
from ..streams import decode_input, print_json


@command()
def note(
    sig: options.Sig,
    text: Annotated[
        list[str] | None, Argument(help="- reads the standard input. Without any, list the notes.")
    ] = None,
    remove: Annotated[
        int | None, Option(metavar="NUMBER", help="Remove the note with this number.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a note on an XP. Its signature stays as it is.

    \b
    orch note 3eb9 "Diverges without warm-up."
    """
    from ...experiment.annotations import MAX_NOTE
    from ...reports import tagging

    new_text = " ".join(text) if text else None
    if new_text == "-":
        new_text = decode_input(sys.stdin.buffer.read(8 * MAX_NOTE))
    notes = tagging.note(sig, new_text, remove=remove)
    if as_json:
        print_json([vars(entry) for entry in notes])
        return
    for entry in notes:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
        lines = printable(f"{entry.number}. {when}, {entry.author}: {entry.text}", keep="\n\t")
        print(lines.replace("\n", "\n   "))
    if not notes:
        say("It has no notes.")
