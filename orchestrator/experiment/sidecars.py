"""Sidecars: JSON Lines files that hold what it would take long to parse from another file.

A sidecar's first line is a checksum of the source file's bytes and of its own other lines. So one
that is stale, torn or edited is never used, whoever changed the source, and it can be deleted at
any time. Readers then parse the source.
"""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress

from ..util import records


def _header(source: bytes, body: bytes) -> bytes:
    checksum = zlib.crc32(body, zlib.crc32(source))
    return b'{"format": 1, "size": %d, "crc32": %d}' % (len(source), checksum)


def write(path: str, source: bytes, lines: Iterable[str]) -> None:
    """Store lines of JSON that stand for the bytes `source`, if the disk takes them."""
    body = "".join(f"{line}\n" for line in lines).encode()
    with suppress(OSError):
        os.unlink(path)
    with suppress(OSError), open(path, "xb") as file:
        file.write(_header(source, body) + b"\n" + body)


def read(path: str, source_path: str) -> list[bytes] | None:
    """Return a sidecar's lines, or None unless they stand for the source file as it is now."""
    try:
        header, _, body = records.read_bytes(path).partition(b"\n")
        source = records.read_bytes(source_path)
    except OSError:
        return None
    return body.splitlines() if header == _header(source, body) else None
