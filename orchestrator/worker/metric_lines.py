"""The lines of JSON that any program may append to `$ORCH_METRICS`."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..experiment import journal
from ..text import shorten
from .loggable import as_whole, checked_epoch, checked_step, nested_metrics

MAX_LINE_BYTES = journal.BLOCK_BYTES
_TAIL_BYTES = 64
_LOOSE_NUMBER = re.compile(
    r'"(?:[^"\\]|\\.)*+"|(?P<nan>-?\bnan\b)|(?P<inf>\binf(?:inity)?\b)|(?<!\d)(?P<point>\.)(?=\d)',
    re.IGNORECASE,
)
_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "point": "0."}

Complain = Callable[[str], None]
"""Takes why something was skipped."""


class MetricLine(NamedTuple):
    """The metrics of a step, of an epoch, or else of the XP's result."""

    metrics: dict[str, Any]
    step: int | None = None
    is_epoch: bool = False
    epoch: int | None = None


def _load(text: str) -> Any:
    """Parse JSON, also with the `nan`, `inf` and `.5` that printf, awk and bc write."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        respelled = _LOOSE_NUMBER.sub(
            lambda match: _SPELLINGS.get(match.lastgroup or "", match[0]), text
        )
        return json.loads(respelled)


def _object_in(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_LINE_BYTES:
        raise UsageError(f"It is longer than {MAX_LINE_BYTES:,} bytes.")
    if b"\0" in data:
        raise UsageError("It has NUL bytes, as UTF-16 does. Write UTF-8.")
    try:
        value = _load(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError("It is not UTF-8.") from None
    except RecursionError:
        raise UsageError("It is nested too deeply.") from None
    except ValueError as error:
        cause = getattr(error, "msg", "a number is too long")
        if cause == "Extra data":
            cause = "more follows its end: end each object with a line feed"
        raise UsageError(f"It is not one whole object of JSON ({cause}).") from None
    if not isinstance(value, dict):
        raise UsageError('It is not an object, such as {"step": 1, "loss": 2.0}.')
    return value


def parse_line(data: bytes, complain: Complain) -> MetricLine:
    """Return what a line says. A value that is no number is left out, with a complaint.

    Raises:
        UsageError: If nothing of the line can be used.
    """
    row = _object_in(data)
    if isinstance(row.get("step", row.get("epoch")), str):
        raise UsageError("Its step or epoch is text. Write a whole number, without quotes.")
    if "step" in row:
        step = checked_step(as_whole(row.pop("step")), "step")
        return MetricLine(nested_metrics(row, complain), step)
    is_epoch = "epoch" in row
    epoch = checked_epoch(as_whole(row.pop("epoch", None)))
    return MetricLine(nested_metrics(row, complain), None, is_epoch, epoch)


def excerpt(data: bytes) -> str:
    """Return the start of a line, for a message."""
    return shorten(repr(data[:400].decode(errors="replace").strip()), 80)


@dataclass
class LineCursor:
    """How far a file of lines has been read."""

    offset: int = 0
    lines: int = 0
    tail: str = ""
    """The bytes before the offset, in hex. They tell when the file was written anew, as by `>`."""

    def new_lines(self, path: Path, is_last: bool) -> Iterator[bytes]:
        """Yield the lines after the cursor, and move it past each. One too long is cut short.

        Args:
            path: The file, which need not exist.
            is_last: Whether nothing more will come, so that a line without an end is taken too.
        """
        with journal.opened(path) as file:
            if file is None:
                return
            tail = bytes.fromhex(self.tail)
            file.seek(self.offset - len(tail))
            if file.read(len(tail)) != tail:
                self.offset, self.lines, self.tail = file.seek(0), 0, ""
            while line := file.readline(MAX_LINE_BYTES + 1):
                end = line
                while len(end) > MAX_LINE_BYTES and not end.endswith(b"\n"):
                    end = file.readline(MAX_LINE_BYTES + 1)
                # NFS shows NULs where another host's data has not arrived.
                if not is_last and (b"\0" in line or not end.endswith(b"\n")):
                    return
                self.offset, self.tail = file.tell(), end[-_TAIL_BYTES:].hex()
                self.lines += 1
                yield line
