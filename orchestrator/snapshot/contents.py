"""The record of what a snapshot holds, and checking the snapshot against it."""

import dataclasses
import hashlib
import json
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from ..util import records
from . import drafts

RECORD = ".orch-snapshot.json"


@dataclass
class Contents:
    """What a snapshot holds. Its hash is the snapshot's id."""

    FORMAT: ClassVar[int] = 3

    files: dict[str, list[Any]] = field(default_factory=dict)
    """Each file's SHA-256, size, and whether it is executable."""
    links: dict[str, str] = field(default_factory=dict)
    partial: bool = False
    """It has only the Python files near at hand. Other folders are imported from the project."""
    live: list[str] = field(default_factory=list)
    """Modules and packages that a partial snapshot passed over."""
    private: dict[str, str] = field(default_factory=dict)
    """Who may read the snapshot, under ".", and each file that is for fewer. Empty if all may."""
    finds_root: bool = False
    """Some module looks for files from its own path, so jobs run in a `Workspace`."""

    @property
    def id(self) -> str:
        fields = dataclasses.asdict(self)
        for name in ("private", "finds_root"):
            if not fields[name]:
                del fields[name]  # The same code has the same id as in version 1.
        text = json.dumps([records.FORMAT, fields], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[: drafts.ID_DIGITS]


def _is_intact(path: Path, entry: list[Any], sealed_ns: int) -> bool:
    digest, size = entry[:2]
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size != size:
            return False
        if status.st_mtime_ns < sealed_ns:
            return True
        with open(path, "rb") as file:
            return bool(hashlib.file_digest(file, "sha256").hexdigest() == digest)
    except OSError:
        return False


def damaged_files(folder: Path, contents: Contents) -> list[str]:
    """Return what has been changed or removed in a snapshot.

    Only files that are no older than its record are read.
    """
    try:
        sealed_ns = (folder / RECORD).stat().st_mtime_ns
    except OSError:
        sealed_ns = 0
    files = [
        name
        for name, entry in contents.files.items()
        if not _is_intact(folder / name, entry, sealed_ns)
    ]
    return files + [name for name in contents.links if not os.path.islink(folder / name)]
