"""Journals: append-only files with a JSON object on each line, the first of them a header.

A killed writer leaves a torn last line, and NFS shows NULs where data has not arrived. Readers
skip both.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..errors import RecordError
from ..util.records import FORMAT, check_format

Row = dict[str, Any]

BLOCK_BYTES = 1 << 20
"""How much is parsed at a time. A longer line counts as damaged."""
MAX_WAITING_BYTES = 32 << 20

_WRITE_BYTES = 1 << 17
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Journal:
    """Writes a journal. What the disk refuses is kept for the next flush.

    No folder is made, so a cleared XP doesn't come back.
    """

    def __init__(self, path: Path, **header: Any) -> None:
        self.path = path
        # The id tells this file from the one that has its path after the XP is cleared.
        self._header = _encode({"format": FORMAT, "id": os.urandom(6).hex(), **header}).encode()
        self._descriptor: int | None = None
        self.waiting = bytearray()

    def add(self, row: Row) -> None:
        if len(self.waiting) < MAX_WAITING_BYTES:
            self.waiting += f"{_encode(row)}\n".encode()

    def flush(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            self.waiting[:0] = b"\n" if os.fstat(self._descriptor).st_size else self._header + b"\n"
        # A part at a time, or on a full disk each step would copy all that waits.
        while self.waiting:
            written = os.write(self._descriptor, self.waiting[:_WRITE_BYTES])
            del self.waiting[:written]

    def sync(self) -> None:
        """Send what was flushed to the disk. On NFS, other hosts see it only then."""
        if self._descriptor is not None:
            os.fsync(self._descriptor)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                os.close(descriptor)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # It may be a named pipe.


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | None]:
    """Open a journal to read, or give None if there is none. An error becomes a `RecordError`."""
    try:
        with ExitStack() as stack:
            file = None
            with suppress(FileNotFoundError, NotADirectoryError):
                file = stack.enter_context(open(path, "rb", opener=_open_without_waiting))
            yield file
    except OSError as error:
        raise RecordError(f"{path} can't be read: {error.strerror or error}") from None


def parse(block: bytes) -> list[Row]:
    """Return the objects on those of a block's lines that are whole."""
    lines = block.split(b"\n")[:-1]
    with suppress(ValueError, RecursionError):  # All at once is several times faster.
        values = json.loads((b"[%b]" % b",".join(lines)).decode())
        if len(values) == len(lines) and set(map(type, values)) <= {dict}:
            return values
    values = []
    for line in lines:
        with suppress(ValueError, RecursionError):
            values.append(json.loads(line.rpartition(b"\0")[2].decode()))
    return [value for value in values if isinstance(value, dict)]


def blocks(file: IO[bytes], start: int, end: float) -> Iterator[bytes]:
    """Yield a range of a file in blocks of whole lines. A last line without an end is left."""
    while start < end:
        file.seek(start)
        data = file.read(int(min(BLOCK_BYTES, end - start)))
        size = data.rfind(b"\n") + 1
        if not size and len(data) < BLOCK_BYTES:
            return
        start += size or len(data)
        yield data[:size] or data


def rows(file: IO[bytes]) -> Iterator[Row]:
    """Yield the objects on all whole lines of a file, its header included."""
    for block in blocks(file, 0, math.inf):
        yield from parse(block)


def header(file: IO[bytes], path: Path) -> Row | None:
    """Return a journal's header, or None if it is damaged or not there yet."""
    file.seek(0)
    match parse(file.readline(BLOCK_BYTES)):
        case [{"format": int(version)} as row] if "step" not in row:
            check_format(path, version)
            return row
    return None
