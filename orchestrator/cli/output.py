"""Printing results. Nothing here needs typer."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..experiment.state import State
from ..secrets.secrecy import masked_values
from ..text import masked, say
from ..util.progress import no_bars, progress_bar

if TYPE_CHECKING:
    from ..grid.api import Outcome
    from ..states.counts import Census
    from ..states.status import Status

INTERRUPTED = 130
MAX_INDENTED_RECORDS = 100
MAX_REQUESTS_SHOWN = 2


def _without_secrets(encode: Callable[[Any], str], value: Any) -> str:
    """Masking the JSON itself could break it, and is only the quick way to see that there is nothing to mask."""
    text = encode(value)
    return text if masked(text) == text else encode(masked_values(json.loads(text)))


def print_json(value: Any) -> None:
    print(_without_secrets(json.JSONEncoder(indent=1, allow_nan=False, default=str).encode, value))


def print_records(statuses: "Sequence[Status] | Census") -> None:
    print_list((status.record() for status in statuses), len(statuses))


def print_list(records: Iterable[Any], size: int) -> None:
    """A long list is printed as it is read, with a record on each line."""
    if size <= MAX_INDENTED_RECORDS:
        return print_json(list(records))
    encode, opening = json.JSONEncoder(allow_nan=False, default=str).encode, "[\n"
    with no_bars(sys.stdout.isatty()), progress_bar("Writing records", size) as advance:
        for record in records:
            sys.stdout.write(opening + _without_secrets(encode, record))
            opening = ",\n"
            advance()
    print("\n]")


def print_requests(requests: Sequence[str], as_result: bool) -> None:
    """A dry run shows its first few requests as a message; with --script, all of them are the result."""
    if as_result:
        print("\n".join(requests), end="")
        return
    for request in requests[:MAX_REQUESTS_SHOWN]:
        say(f"\n{request}")
    if len(requests) > MAX_REQUESTS_SHOWN:
        say(f"... and {len(requests) - MAX_REQUESTS_SHOWN} more. --script prints them all.")


def exit_for(outcome: "Outcome", waited: bool) -> None:
    """Return only if a grid's command is to exit with 0."""
    if outcome.unresolved:
        raise outcome.unresolved
    if outcome.detached:
        sys.exit(INTERRUPTED)
    if waited and any(status.state != State.COMPLETED for status in outcome):
        sys.exit(1)
