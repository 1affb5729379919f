"""An attempt's logs, in chunks that a page can join. A request names a rank, and never a path."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

from ..backends.base import scheduler_log
from ..errors import UsageError
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DoraAttempt
from ..experiment.store import Store
from ..experiment.xp import XP
from ..text import shorten
from ..util import records
from .files import as_text, file_inside

CHUNK_BYTES = 1 << 16
MAX_BACKLOG_BYTES = 16 * CHUNK_BYTES
JOB = "job"
"""In place of a rank: what the job printed outside its workers."""
EMPTY_CHUNK = {"start": 0, "end": 0, "size": 0, "text": ""}
_RANK_IN_NAME = re.compile(r"(?:^rank|_)([0-9]{1,6})(?:\.log|_log\.out)$")
"""In the name of a log of orch's, or of Dora's."""
_PARTIAL_START = re.compile(rb"[^\n]{0,4096}\n(?!\Z)|[\x80-\xbf]{0,3}")
"""The rest of a line, or else of a character."""
_PARTIAL_COLOUR = re.compile(rb"\x1b(\[[0-9;]*)?\Z")


def log_path(attempt: Attempt, rank: str) -> Path:
    """Return the log of a rank or of JOB, unless it leads out of where logs are."""
    store = Store.of(XP(attempt.xp_folder)).folder
    if rank == JOB:
        return file_inside(scheduler_log(attempt), store / "submissions")
    if not re.fullmatch("[0-9]{1,6}", rank):
        raise UsageError(f"{shorten(rank)!r} is not a rank. Give a number, or {JOB!r}.")
    arrays = store / "arrays"  # The logs of one of Dora's arrays are beside the XPs.
    is_in_array = isinstance(attempt, DoraAttempt) and attempt.outputs.parent == arrays
    return file_inside(attempt.log(int(rank)), arrays if is_in_array else attempt.xp_folder)


def ranks_with_logs(attempt: Attempt) -> list[str]:
    """Return the ranks that have a log, in order, and then JOB if that has one."""
    matches = map(_RANK_IN_NAME.search, records.names_in(attempt.log().parent))
    numbers = sorted({int(match[1]) for match in matches if match})
    ranks = [str(number) for number in numbers if attempt.log(number).exists()]
    return [*ranks, JOB] if scheduler_log(attempt).exists() else ranks


def read_chunk(path: Path, after: int | None = None, before: int | None = None) -> dict[str, Any]:
    """Read up to CHUNK_BYTES of a log: those after an offset, those before one, or the last.

    A reader that has fallen far behind, or whose file has shrunk, gets the last too, and can tell
    by `start`.
    """
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if after is not None and not 0 <= size - after <= MAX_BACKLOG_BYTES:
                after = None
            end = size if before is None else min(before, size)
            start = max(0, end - CHUNK_BYTES) if after is None else after
            file.seek(start)
            data = file.read(max(0, min(CHUNK_BYTES, end - start)))
    except FileNotFoundError:
        return dict(EMPTY_CHUNK)
    if start and after is None and (partial := _PARTIAL_START.match(data)):
        start += partial.end()
        data = data[partial.end() :]
    if before is None:
        data = _without_partial_end(data)
    return {"start": start, "end": start + len(data), "size": size, "text": as_text(data)}


def _without_partial_end(data: bytes) -> bytes:
    """Leave half a colour code or half a character for the next chunk."""
    if colour := _PARTIAL_COLOUR.search(data[-32:]):
        return data.removesuffix(colour[0])
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data[-4:])
    undecoded, _ = decoder.getstate()
    return data.removesuffix(undecoded)
