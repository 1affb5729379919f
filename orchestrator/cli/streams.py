"""Printing results to stdout, and reading text from stdin."""

import json
import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, TextIO

from ..text import masked
from ..util.progress import no_bars, progress_bar

if TYPE_CHECKING:
    from ..states.state_counts import StateCounts
    from ..states.status import Status

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
MAX_INDENTED_RECORDS = 100


def _json_text(value: Any, indent: int | None = None) -> str:
    """Return strict JSON without secrets. Values are masked, as masking the text could break it."""
    text = json.dumps(value, indent=indent, allow_nan=False, default=str)
    if masked(text) == text:
        return text
    from ..secrets import masked_values

    return json.dumps(masked_values(json.loads(text)), indent=indent)


def print_json(value: Any, file: TextIO | None = None) -> None:
    print(_json_text(value, indent=1), file=file)


def print_json_list(records: Iterable[Any], size: int) -> None:
    """Print a JSON list. A long one is printed as it is read, with a record on each line."""
    if size <= MAX_INDENTED_RECORDS:
        print_json(list(records))
        return
    separator = "[\n"
    with no_bars(sys.stdout.isatty()), progress_bar("Writing records", size) as advance:
        for record in records:
            sys.stdout.write(separator + _json_text(record))
            separator = ",\n"
            advance()
    print("\n]")


def print_records(statuses: "Collection[Status] | StateCounts") -> None:
    """Print XPs as `--json` does."""
    print_json_list((status.record() for status in statuses), len(statuses))


def print_log(status: "Status", rank: int = 0, follow: bool = False) -> None:
    """Print a rank's log over all attempts, and with `follow` go on until the job ends."""
    from ..states.logs import read_logs

    for text in read_logs(status, rank, follow):
        print(text, end="", flush=True)


def decode_input(data: bytes) -> str:
    """Return the text of a file or of stdin: UTF-8, or the UTF-16 that PowerShell redirects."""
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    return data.decode("utf-16" if is_utf16 else "utf-8", "replace")
