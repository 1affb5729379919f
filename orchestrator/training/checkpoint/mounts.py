"""Telling a mirror's folder that isn't mounted from one that is new. Both look empty."""

import hashlib
import os
import posixpath
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from fsspec.implementations.local import LocalFileSystem

from ...experiment.store import Store

FSTAB = Path("/etc/fstab")


class Outage(Exception):
    """The store can't be reached, so what it holds isn't known."""


def _marks(address: str, store: Store) -> list[Path]:
    """The files that say that a mirror has been used. The second outlasts the XPs' folder."""
    name = hashlib.sha256(os.fsencode(address)).hexdigest()[:16]
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return [store.folder / "mirrors" / name, state / "orch-mirrors" / name]


def remember(address: str, store: Store) -> None:
    """Note that the mirror at this address has been seen with content."""
    for mark in _marks(address, store):
        with suppress(OSError):
            if not mark.exists():
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def _unmounted_above(folder: str) -> str | None:
    """A mount point of fstab's that the folder is under, and that has nothing mounted."""
    with suppress(OSError):
        lines = FSTAB.read_text(errors="replace").splitlines()
        entries = [line.partition("#")[0].split() for line in lines]
        points = {
            os.path.normpath(entry[1].replace("\\040", " ")) for entry in entries if entry[1:]
        }
        mounted = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
        for point in points - mounted - {"/"}:
            if Path(folder).resolve().is_relative_to(point):
                return point
    return None


def _listing(files: Any, folder: str) -> list[str] | None:
    try:
        return files.ls(folder, detail=False)
    except FileNotFoundError:
        return None


def require_present(files: Any, folder: str, address: str, store: Store) -> None:
    """Raise `Outage` if a folder that holds nothing may be one that isn't mounted."""
    entries = _listing(files, folder)
    if entries:
        return
    parent = posixpath.dirname(folder)
    mount_point = _unmounted_above(folder) if isinstance(files, LocalFileSystem) else None
    if mount_point:
        cause = f"nothing is mounted on {mount_point}"
    elif any(os.path.exists(mark) for mark in _marks(address, store)):
        cause = "it has been used before, and is now empty or missing"
    elif entries is None and _listing(files, parent) is None:
        cause = f"there is no folder {parent}"
    else:
        return
    quoted = shlex.quote(folder)
    raise Outage(
        f"{cause}. Mount it, or if it is meant to be empty: mkdir -p {quoted} && touch "
        f"{quoted}/.keep"
    )
