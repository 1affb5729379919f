"""The files that the dashboard may show. A request names an XP, an attempt or a rank, and never a path."""

import codecs
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backends.base import scheduler_log
from ..errors import RecordError, UsageError
from ..experiment import annotations
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DoraAttempt
from ..experiment.store import Store
from ..experiment.xp import XP
from ..text import printable, shorten, without_colours
from ..util import records

CHUNK_BYTES = 1 << 16
JOB = "job"
"""In place of a rank: what the job printed outside its workers."""
_RECORDS = re.compile(r".*\.(jsonl?|yaml)|attempts|annotations|\.hydra")


def leads_out(path: Path, folder: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def inside(path: Path, folder: Path) -> Path:
    """The real path, which must be in the folder. It may not exist, but is no pipe or device."""
    if leads_out(path, folder):
        raise UsageError(
            f"{path} leads out of {folder}, so the dashboard doesn't show it. Put the file itself there."
        )
    real = Path(os.path.realpath(path))
    if real.exists() and not real.is_file():
        raise UsageError(f"{path} is not a regular file, so the dashboard doesn't show it.")
    return real


def _links_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return [
                Path(one.path)
                for one in entries
                if one.is_symlink() and _RECORDS.fullmatch(one.name)
            ]
    except OSError:
        return []


def check_records(xp: XP, deep: bool = True) -> None:
    """Refuse an XP whose records lead out of its folder, since the readers of those follow links."""
    paths = _links_in(xp.folder) + _links_in(xp.folder / ".hydra")
    if deep:
        paths += _links_in(xp.folder / annotations.FOLDER)
        for name in records.names_in(xp.folder / "attempts"):
            folder = xp.folder / "attempts" / name
            paths += [folder, *_links_in(folder)]
    for path in paths:
        if leads_out(path, xp.folder):
            inside(path, xp.folder)
    with suppress(RecordError):
        inside(xp.config_path, xp.folder)


def log_path(attempt: Attempt, rank: str) -> Path:
    store = Store.of(XP(attempt.xp_folder)).folder
    if rank == JOB:
        return inside(scheduler_log(attempt), store / "submissions")
    if not re.fullmatch("[0-9]{1,6}", rank):
        raise UsageError(f"{shorten(rank)!r} is not a rank. Give a number, or {JOB!r}.")
    path = attempt.log(int(rank))
    # The logs of one of Dora's arrays are in a folder beside the XPs.
    is_shared = isinstance(attempt, DoraAttempt) and attempt.outputs.parent == store / "arrays"
    return inside(path, store / "arrays" if is_shared else attempt.xp_folder)


def ranks_of(attempt: Attempt) -> list[str]:
    """Those that have a log. The first is the one to show."""
    folder = attempt.log().parent
    found = (
        re.search(r"(?:^rank|_)([0-9]{1,6})(?:\.log|_log\.out)$", name)
        for name in records.names_in(folder)
    )
    numbers = sorted(
        number for number in {int(one[1]) for one in found if one} if attempt.log(number).exists()
    )
    return [*map(str, numbers), *([JOB] if scheduler_log(attempt).exists() else [])]


def as_text(data: bytes) -> str:
    return printable(without_colours(data.decode(errors="backslashreplace")), keep="\n\t\r")


def head(path: Path, most: int) -> str:
    with open(path, "rb") as file:
        data = file.read(most + 1)
    return as_text(data[:most]) + (
        f"\n[Cut after {most:,} bytes. The rest is in {path}]" if len(data) > most else ""
    )


def read_chunk(path: Path, after: int | None = None, before: int | None = None) -> dict[str, Any]:
    """Up to CHUNK_BYTES of a log: those after an offset, those before one, or the last.

    A reader that has fallen far behind, or whose file has shrunk, gets the last too, and can tell by `start`.
    """
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            goes_on = after is not None and 0 <= size - after <= 16 * CHUNK_BYTES
            end = size if before is None else min(before, size)
            start = after if after is not None and goes_on else max(0, end - CHUNK_BYTES)
            file.seek(start)
            data = file.read(max(0, min(CHUNK_BYTES, end - start)))
    except FileNotFoundError:
        return {"start": 0, "end": 0, "size": 0, "text": ""}
    if start and not goes_on:  # Begin with a whole line, or at least a whole character.
        partial = re.match(rb"[^\n]{0,4096}\n(?!\Z)|[\x80-\xbf]{0,3}", data)
        skipped = partial.end() if partial else 0
        start, data = start + skipped, data[skipped:]
    if before is None:  # Leave half a character or half a colour for the next chunk.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(data[-4:])
        colour = re.search(rb"\x1b(\[[0-9;]*)?\Z", data[-32:])
        data = data[: len(data) - len(colour[0] if colour else decoder.getstate()[0])]
    return {"start": start, "end": start + len(data), "size": size, "text": as_text(data)}
