"""Measuring and removing folders, without ever following a symlink."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..util.os_errors import is_out_of_room


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def is_direct(path: Path) -> bool:
    """Whether no symlink is on the way to `path`, or is `path`. The store's own folder is already resolved."""
    return os.path.realpath(path) == str(path)


def entries(folder: Path) -> list[Path]:
    """What a folder holds, hidden files too. Nothing if it can't be listed or lies behind a symlink."""
    try:
        return sorted(folder.iterdir()) if is_direct(folder) else []
    except OSError:
        return []


def _walk(top: Path) -> Iterator[tuple[str, os.stat_result]]:
    """A folder is listed only after it has been yielded."""
    waiting = [str(top)]
    while waiting:
        path = waiting.pop()
        with suppress(OSError):
            yield path, (found := os.lstat(path))
            if stat.S_ISDIR(found.st_mode):
                waiting += [os.path.join(path, name) for name in os.listdir(path)]


def measure(path: Path) -> tuple[int, float]:
    """The bytes in the files under `path`, and when anything there last changed."""
    sizes, changed = {}, 0.0
    for _, found in _walk(path):
        changed = max(changed, found.st_mtime)
        if not stat.S_ISDIR(found.st_mode):
            sizes[found.st_ino] = found.st_size
    return sum(sizes.values()), changed


def _hide(path: Path, suffix: str) -> Path:
    """Rename it, and return where it is now. It stays in place if the disk has no room for even a longer name."""
    try:
        return path.rename(
            path.with_name(f".{path.name.lstrip('.')[:100]}.{os.urandom(4).hex()}.{suffix}")
        )
    except OSError as error:
        if is_out_of_room(error):
            return path
        raise


def set_aside(path: Path) -> Path:
    """Hide it under a name that another `orch gc` leaves alone for a day, since it may yet be put back."""
    return _hide(path, "aside")


def to_trash(path: Path) -> Path:
    """Hide it for good, so that a kill during its removal leaves no half of it in view."""
    return _hide(path, "trash")


def remove(path: Path) -> None:
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if (
        path.exists()
    ):  # Read-only folders. Files keep their modes: they may be hard links to ones that stay.
        for inner, found in _walk(path):
            if stat.S_ISDIR(found.st_mode):
                with suppress(OSError):
                    os.chmod(inner, found.st_mode | stat.S_IRWXU)
        with suppress(FileNotFoundError):
            shutil.rmtree(path)
