import sys
from pathlib import Path
from typing import Annotated

from typer import Argument

from ..text import printable, say
from . import options as o


def share(
    sigs: Annotated[list[str], Argument(metavar="SIG...", help="Which XPs.")],
    as_json: o.AsJson = False,
) -> None:
    """Print XPs as text, for `orch import` or `dora import`.

    It holds their overrides, and no results.

    \b
    orch share 3eb9 54bd
    """
    from ..grid import sharing

    text = sharing.share(*sigs)
    o.print_json(text) if as_json else print(text)


def _pasted() -> bytes:
    say("Paste the text, then an empty line:")
    text = b""
    for line in sys.stdin.buffer:
        if text and not line.strip():
            break
        text += line.strip()
    return text


def import_(
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="By default, the standard input.")
    ] = None,
    as_json: o.AsJson = False,
) -> None:
    """Make the XPs that `orch share` or `dora export` printed, without running them.

    \b
    orch import < shared.txt
    """
    from ..grid.sharing import MAX_BYTES, import_xps

    if file is None and sys.stdin.isatty():
        data = _pasted()
    else:
        with open(file, "rb") if file else sys.stdin.buffer as stream:
            data = stream.read(MAX_BYTES + 1)
    is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # As PowerShell redirects.
    statuses = import_xps(data.decode("utf-16" if is_wide else "utf-8", "replace"))
    if as_json:
        return o.print_records(statuses)
    for status in statuses:
        print(printable(f"{status.sig}  {status.name}").rstrip())
