"""`orch import`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from ...text import printable, say
from .. import options
from ..app import command
from ..streams import decode_input, print_records


@command()
def import_(
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="By default, the standard input.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Make the XPs that `orch share` or `dora export` printed, without running them.

    \b
    orch import < shared.txt
    """
    from ...grid.sharing import MAX_BYTES, import_xps

    if file is None and sys.stdin.isatty():
        data = _read_pasted()
    else:
        with open(file, "rb") if file else sys.stdin.buffer as stream:
            data = stream.read(MAX_BYTES + 1)
    statuses = import_xps(decode_input(data))
    if as_json:
        print_records(statuses)
        return
    for status in statuses:
        print(printable(f"{status.sig}  {status.name}").rstrip())


def _read_pasted() -> bytes:
    say("Paste the text, then an empty line:")
    text = b""
    for line in sys.stdin.buffer:
        if text and not line.strip():
            break
        text += line.strip()
    return text
