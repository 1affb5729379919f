"""Measuring and removing folders, without ever following a symlink."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..util.os_errors import is_out_of_room


def size_text(size: float) -> str:
    """A number of bytes for people, as in "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def is_direct(path: Path) -> bool:
    """Whether neither `path` nor a folder above it is a symlink. The XP folder's is resolved."""
    return os.path.realpath(path) == str(path)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, hidden files too. Nothing if it can't be listed or is behind a link."""
    try:
        return sorted(folder.iterdir()) if is_direct(folder) else []
    except OSError:
        return []


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Each path from `top` down, with its status. A folder is listed after it has been yielded."""
    waiting = [str(top)]
    while waiting:
        path = waiting.pop()
        with suppress(OSError):
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                waiting += [os.path.join(path, name) for name in os.listdir(path)]


class Measurement(NamedTuple):
    bytes: int
    changed: float


def measure(path: Path) -> Measurement:
    """The size of the files under `path`, and when anything there last changed."""
    size_by_inode, changed = {}, 0.0
    for _, status in _walk(path):
        changed = max(changed, status.st_mtime)
        if not stat.S_ISDIR(status.st_mode):
            size_by_inode[status.st_ino] = status.st_size
    return Measurement(sum(size_by_inode.values()), changed)


def _hide(path: Path, suffix: str) -> Path:
    """Rename it, and return where it is now. It stays if the disk has no room for a longer name."""
    name = f".{path.name.lstrip('.')[:100]}.{os.urandom(4).hex()}.{suffix}"
    try:
        return path.rename(path.with_name(name))
    except OSError as error:
        if is_out_of_room(error):
            return path
        raise


def set_aside(path: Path) -> Path:
    """Hide it under a name that another `orch gc` leaves for a day, since it may be put back."""
    return _hide(path, "aside")


def to_trash(path: Path) -> Path:
    """Hide it for good, so that a kill during its removal leaves no half of it in view."""
    return _hide(path, "trash")


def remove(path: Path) -> None:
    """Delete a file, or a folder with all that it holds, read-only folders too."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if not path.exists():
        return
    for inner, status in _walk(path):
        # Files keep their modes: they may be hard links to ones that stay.
        if stat.S_ISDIR(status.st_mode):
            with suppress(OSError):
                os.chmod(inner, status.st_mode | stat.S_IRWXU)
    with suppress(FileNotFoundError):
        shutil.rmtree(path)
