"""Giving the project the files that a job has written in its workspace, without losing any.

A job's file takes its name if that is free, or if the project still has what the job started from.
Lines that it has appended are appended. Any other file goes beside the project's, under a name with
the XP's signature.
"""

import errno
import filecmp
import gc
import hashlib
import io
import itertools
import os
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

DRAFT = ".orch-copy"
REPLACED = ".orch-replaced"
"""Keeps the project's ignored files and folders that jobs have replaced. git ignores it."""


@dataclass
class Origins:
    """What a job has started from, by the path from the project's root."""

    copies: dict[str, tuple[str, int]] = field(default_factory=dict)
    """The SHA-256 and the size of each submitted file."""
    links: dict[str, str] = field(default_factory=dict)
    """The `stamp` of each file or folder that it had a link to."""


def stamp(path: Path) -> str:
    """Return what changes when a file is written or replaced."""
    with suppress(OSError):
        status = path.lstat()
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
    return ""


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_real_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _open_descriptors(path: Path) -> set[int]:
    """Return this process's descriptors of a file, or of the files in a folder."""
    with suppress(OSError):
        links = Path("/proc/self/fd").iterdir()
        targets = {int(link.name): Path(os.path.realpath(link)) for link in links}
        return {number for number, target in targets.items() if target.is_relative_to(path)}
    return set()


def flush_files_in(folder: Path) -> None:
    """Write out the files that the job has left open. When Python closes them, they are gone."""
    if descriptors := _open_descriptors(folder):
        gc.unfreeze()  # Or it would hide those that were opened by an import.
        for file in gc.get_objects():
            if issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
                with suppress(OSError, ValueError):
                    if file.fileno() in descriptors:
                        file.flush()


def _are_equal(path: Path, other: Path) -> bool:
    if path.is_symlink():
        return other.is_symlink() and path.readlink() == other.readlink()
    return filecmp.cmp(path, other, shallow=False)


def _starts_with(path: Path, digest: str, size: int) -> bool:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read(size)).hexdigest() == digest


def holds(path: Path, digest: str, size: int) -> bool:
    """Whether there is a file with this SHA-256 and this size."""
    with suppress(OSError):
        return path.is_file() and path.stat().st_size == size and _starts_with(path, digest, size)
    return False


def _has_only_new_lines(path: Path, target: Path, start: int) -> bool:
    """Whether a file has whole lines from `start` on, and the other has none of them there."""
    with open(path, "rb") as own, open(target, "rb") as other:
        own.seek(start - 1)
        other.seek(start)
        return own.read(1) == b"\n" and set(other).isdisjoint(own)


def _rename_to_new(path: Path, target: Path) -> None:
    """Rename, but raise if the name is taken, as by an XP that completes at the same time."""
    if is_real_folder(path):
        path.rename(target)  # It replaces only an empty folder.
    else:
        os.link(path, target, follow_symlinks=False)
        path.unlink()


def _move(path: Path, target: Path, rename: Callable[[Path, Path], object]) -> None:
    """Move a file or a folder, so that it appears whole also on another file system."""
    try:
        rename(path, target)
        return
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM) or is_real_folder(path):
            raise
    draft = target.with_name(f"{DRAFT}-{os.urandom(4).hex()}")
    try:
        shutil.copy2(path, draft, follow_symlinks=False)
        rename(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if not _open_descriptors(path):  # This process may still write to it, as to a log.
        path.unlink()


def _append(path: Path, target: Path, start: int) -> None:
    """Add a file's bytes from `start` on to another's, less a table's header that both have."""
    with open(path, "rb") as source, open(target, "a+b") as destination:
        destination.seek(0)
        has_header = not start and path.suffix in (".csv", ".tsv")
        is_repeated = has_header and source.readline() == destination.readline()
        if not (is_repeated and source.peek(1)):
            source.seek(start)
        shutil.copyfileobj(source, destination)


class Delivery:
    """Moves a job's files to the project.

    Args:
        project: The project's root.
        label: Tells the job's files from the project's by the same name.
        origins: What the job started from.
        appended: Patterns for the paths that it has appended to.
    """

    def __init__(self, project: Path, label: str, origins: Origins, appended: list[str]) -> None:
        self._project, self._label = project, label
        self._origins, self._appended = origins, appended
        self.beside: list[Path] = []
        """The job's files that are in the project under another name."""
        self.replaced: list[Path] = []
        """Where the project's files and folders are now that the job has replaced."""
        self.left: list[Path] = []
        """What couldn't be moved."""

    def deliver(self, path: Path, target: Path) -> None:
        """Move a file or a folder of the workspace to its place in the project."""
        try:
            if is_real_folder(path):
                self._deliver_folder(path, target)
            else:
                self._deliver_file(path, target)
        except OSError:
            self.left.append(path)

    def add(self, path: Path, target: Path) -> None:
        """Move something to a name that is free: this one, or else one beside it."""
        for number in itertools.count():
            label = f"{self._label}-{number}" if number > 1 else self._label
            name = target.with_name(f"{target.stem}.{label}{target.suffix}") if number else target
            if not os.path.lexists(name):
                with suppress(FileExistsError):
                    _move(path, name, _rename_to_new)
                    break
            if not is_real_folder(path) and _are_equal(path, name):
                path.unlink()
                break
        if name != target:
            self.beside.append(name)

    def _name_of(self, target: Path) -> str:
        return os.path.relpath(target, self._project)

    def _deliver_file(self, path: Path, target: Path) -> None:
        if not os.path.lexists(target):
            with suppress(FileExistsError):  # Another XP was first.
                _move(path, target, _rename_to_new)
                return
        if not (self._has_appended(path, target) or self._has_replaced(path, target)):
            self.add(path, target)

    def _deliver_folder(self, folder: Path, target: Path) -> None:
        if self._name_of(target) in self._origins.links and os.path.lexists(target):
            self._set_aside(target, folder)
        if not target.is_dir():
            with suppress(OSError):  # It is on another disk, or another XP has just made it.
                self.add(folder, target)
                return
        target.mkdir(exist_ok=True)
        for path in sorted(folder.iterdir()):
            self.deliver(path, target / path.name)
        with suppress(OSError):
            folder.rmdir()

    def _set_aside(self, target: Path, new_folder: Path) -> None:
        """Make way for a folder that was made anew. Merged, it would have the old files again."""
        if new_folder.is_relative_to(target.resolve()):  # It holds the XPs.
            return
        with suppress(FileNotFoundError):  # Another XP was first.
            self._keep(target, os.rename)

    def _keep(self, target: Path, transfer: Callable[[Path, Path], object]) -> None:
        """Keep what no snapshot has. The job may have meant to move it, and moved only a link."""
        keeper = target.with_name(REPLACED)
        keeper.mkdir(exist_ok=True)
        (keeper / ".gitignore").write_text("*\n")
        kept = keeper / f"before-{self._label}-{os.urandom(2).hex()}-{target.name}"
        transfer(target, kept)
        self.replaced.append(kept)

    def _has_appended(self, path: Path, target: Path) -> bool:
        """Pass on the lines of a file that the job only appended to. Return whether it is one."""
        name = self._name_of(target)
        if name in self._origins.links or not _is_real_file(path):
            return False
        digest, size = self._origins.copies.get(name, ("", 0))
        is_noted = any(name == noted or fnmatchcase(name, noted) for noted in self._appended)
        is_appended = _starts_with(path, digest, size) if size else is_noted
        if is_appended and not is_noted:
            is_appended = _has_only_new_lines(path, target, size)
        if is_appended:
            _append(path, target, size)
            path.unlink()
        return is_appended

    def _is_as_at_start(self, target: Path) -> bool:
        name = self._name_of(target)
        if name in self._origins.links:
            return stamp(target) == self._origins.links[name]
        return holds(target, *self._origins.copies[name])

    def _has_replaced(self, path: Path, target: Path) -> bool:
        """Replace the project's file if the job started from it. Return whether that is so."""
        name = self._name_of(target)
        if name not in self._origins.links and name not in self._origins.copies:
            return False
        # Of XPs that complete at once, only one may find the file unchanged.
        claim = target.with_name(f"{DRAFT}-{zlib.crc32(os.fsencode(target.name)):x}")
        try:
            claim.mkdir()
        except FileExistsError:
            return False
        try:
            if not (target.is_file() and self._is_as_at_start(target)):
                return False
            if name in self._origins.links:
                self._keep(target, partial(os.link, follow_symlinks=False))
            _move(path, target, os.replace)
            return True
        finally:
            claim.rmdir()
