"""The kinds of row in a file of steps, and each metric's last point from the end of such a file.

Among the steps there are three other kinds of row. `ended_epoch` says at which step an epoch ended.
`redone` drops one metric's earlier points after a step, for metrics that count steps in their own
ways. `newest` has each metric's last point, so that a table reads only the end of one file.
"""

import os
from pathlib import Path
from typing import IO, Any

from . import files, journal
from .journal import Row
from .series import fits_a_float

MAX_STEP = 2**63 - 1

_MAX_NEWEST = 1000
_NEWEST_START = b'\n{"newest":'
_FIRST_TAIL_BYTES = 1 << 12
_OLD_TAIL_BYTES = 1 << 16
"""How much is read of a file that has no rows of the newest points."""
MAX_TAIL_BYTES = 16 << 20

Newest = dict[str, Any]
"""The step and the value of each metric's last point."""


def is_step(row: Row) -> bool:
    step, when = row.get("step"), row.get("time")
    has_step = isinstance(step, int) and abs(step) <= MAX_STEP
    return has_step and isinstance(when, (int, float)) and abs(when) < 1e18


def is_epoch_end(row: Row) -> bool:
    numbers = (row.get("ended_epoch"), row.get("at"))
    return all(isinstance(number, int) and 0 <= number <= MAX_STEP for number in numbers)


def is_redone(row: Row) -> bool:
    return isinstance(row.get("redone"), str) and isinstance(row.get("after"), int)


def read_header(file: IO[bytes], path: Path) -> Row | None:
    """Return a file's header. If that is damaged, the first whole step tells where it began."""
    header = journal.header(file, path)
    if header and isinstance(header.get("first_step"), int):
        return header
    for row in filter(is_step, journal.rows(file)):
        return {"id": row["time"], "first_step": row["step"] - 1}
    return None


def _is_point(point: Any) -> bool:
    match point:
        case [int(), value]:
            return fits_a_float(value)
    return False


def note_newest(newest: Newest, row: Row) -> None:
    """Bring the last points up to date with the next row of a file."""
    if is_step(row):
        step = row["step"]
        for name, value in row.items():
            if name in newest:
                is_newer = newest[name][0] <= step
            else:
                is_newer = name not in ("step", "time") and len(newest) < _MAX_NEWEST
            if is_newer and fits_a_float(value):
                newest[name] = (step, value)
    elif is_redone(row):
        newest.pop(row["redone"], None)
    elif isinstance(row.get("newest"), dict):
        newest.update({name: at for name, at in row["newest"].items() if _is_point(at)})


def newest_in(path: Path) -> Newest | None:
    """Return the last points as of an attempt's file, or None if it has recorded no steps."""
    with journal.opened(path) as file:
        header = read_header(file, path) if file else None
        if file is None or header is None:
            return None
        size, length = file.seek(0, os.SEEK_END), _FIRST_TAIL_BYTES
        most = min(size, MAX_TAIL_BYTES if header.get("has_newest") else _OLD_TAIL_BYTES)
        while True:
            file.seek(max(0, size - length))
            tail = file.read(length)
            start = tail.rfind(_NEWEST_START, 0, tail.rfind(b"\n"))
            if start >= 0 or length >= most:
                break
            length *= 4
    newest: Newest = {}
    for row in journal.parse(tail[start + 1 :]):
        note_newest(newest, row)
    return newest


def newest_points(xp_folder: Path, last_attempt: int) -> Newest:
    """Return the last points as of the newest attempt, up to this one, that recorded steps."""
    for number in range(last_attempt, 0, -1):
        points = newest_in(Path(xp_folder, files.ATTEMPTS, str(number), files.STEPS))
        if points is not None:
            return points
    return {}
