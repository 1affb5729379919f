"""Append-only files with a JSON object on each line, the first of them a header.

A killed writer leaves a torn last line, and NFS shows NULs where data has not arrived. Readers skip both.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ..errors import NewerFormat, RecordError
from ..util.records import FORMAT

Row = dict[str, Any]

BLOCK_BYTES = 1 << 20
"""How much is parsed at a time. A longer line counts as damaged."""
MAX_WAITING_BYTES = 32 << 20

_WRITE_BYTES = 1 << 17
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Journal:
    """What the disk refuses is kept for the next flush. No folder is made, so a cleared XP doesn't come back."""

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
        while (
            self.waiting
        ):  # A part at a time, or on a full disk each step would copy all that waits.
            del self.waiting[: os.write(self._descriptor, self.waiting[:_WRITE_BYTES])]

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


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes] | None]:
    """None if there is no such file."""
    try:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            yield None
            return
        try:
            with open(descriptor, "rb", closefd=False) as file:
                yield file
        finally:
            os.close(descriptor)
    except OSError as error:
        raise RecordError(f"{path} can't be read: {error.strerror or error}") from None


def parse(block: bytes) -> list[Row]:
    """The objects on those of the block's lines that are whole."""
    lines = block[: block.rfind(b"\n") + 1]
    try:
        rows = json.loads((b"[%b]" % lines[:-1].replace(b"\n", b",")).decode())
        if len(rows) == lines.count(b"\n") and set(map(type, rows)) <= {dict}:
            return rows
    except (ValueError, RecursionError):
        pass
    rows = []
    for line in lines.split(b"\n"):
        try:
            row = json.loads(line.rpartition(b"\0")[2].decode())
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict):
            rows.append(row)
    return rows


def blocks(file: IO[bytes], start: int, end: float) -> Iterator[bytes]:
    """The bytes from `start` on, in blocks that end with a line, and without a last line that has no end yet."""
    while start < end:
        file.seek(start)
        data = file.read(int(min(BLOCK_BYTES, end - start)))
        size = data.rfind(b"\n") + 1
        if not size and len(data) < BLOCK_BYTES:
            return
        start += size or len(data)
        yield data[:size] or data


def header(file: IO[bytes], path: Path) -> Row | None:
    """None if it is damaged, or not there yet."""
    file.seek(0)
    rows = parse(file.readline(BLOCK_BYTES))
    if not rows or "step" in rows[0] or not isinstance(version := rows[0].get("format"), int):
        return None
    if version > FORMAT:
        raise NewerFormat(
            f"{path} has format {version}, and this orch reads up to {FORMAT}. Upgrade orch."
        )
    return rows[0]
