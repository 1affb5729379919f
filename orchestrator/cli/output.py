"""Printing JSON. Nothing here needs typer."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..progress import no_bars, progress_bar

if TYPE_CHECKING:
    from ..tracking.census import Census
    from ..tracking.status import Status

INTERRUPTED = 130
MAX_INDENTED_RECORDS = 100


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, allow_nan=False, default=str))


def print_records(statuses: "Sequence[Status] | Census") -> None:
    print_list((status.record() for status in statuses), len(statuses))


def print_list(records: Iterable[Any], size: int) -> None:
    """A long list is printed as it is read, with a record on each line."""
    if size <= MAX_INDENTED_RECORDS:
        return print_json(list(records))
    encode, opening = json.JSONEncoder(allow_nan=False, default=str).encode, "[\n"
    with no_bars(sys.stdout.isatty()), progress_bar("Writing records", size) as advance:
        for record in records:
            sys.stdout.write(opening + encode(record))
            opening = ",\n"
            advance()
    print("\n]")
