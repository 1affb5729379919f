"""Workspaces: what a job takes for the project, if its code finds that from its own path.

A snapshot is shared and has no data, and the project may have been edited. So such a job runs in a
folder of its XP's own, with a copy of each file of the snapshot, and a link to everything else in
the project and beside it. What the job adds there is moved to the project when it completes.
"""

import errno
import filecmp
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from ..util import records
from . import ignores
from .contents import RECORD, Contents, damaged_files

MAX_LINKS = 1000
"""A subfolder with more entries than this outside the snapshot is linked whole."""
_PLACEHOLDERS = frozenset({".gitkeep", ".keep", ".gitignore", "README", "README.md"})
"""The files that only keep a folder such as data/ or logs/ in git."""
_DRAFT = ".orch-copy"
APPENDED = ".orch-appended"
"""Lists patterns for the paths that the job appends to, each ended by a NUL."""


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_link_to(path: Path, target: Path) -> bool:
    return path.is_symlink() and path.readlink() == target


def _is_module(path: Path) -> bool:
    return path.suffix == ".py" or os.path.isfile(path / "__init__.py")


def _is_open(path: Path) -> bool:
    """Whether this process may still write to a file, as to a log."""
    descriptors = Path("/proc/self/fd")
    return any(os.path.realpath(descriptors / name) == str(path) for name in _names_in(descriptors))


def _rename_to_new(path: Path, target: Path) -> None:
    """Rename, but raise if the name is taken, as by an XP that completes at the same time."""
    if _is_real_folder(path):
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
        if error.errno != errno.EXDEV or _is_real_folder(path):
            raise
    draft = target.with_name(f"{_DRAFT}-{os.urandom(4).hex()}")
    try:
        shutil.copy2(path, draft, follow_symlinks=False)
        rename(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    if not _is_open(path):
        path.unlink()


def _append(path: Path, target: Path, start: int) -> None:
    """Add a file's bytes from `start` on to another's, less a table's header that both have."""
    with suppress(FileExistsError):
        target.touch(stat.S_IMODE(path.stat().st_mode), exist_ok=False)
    with open(path, "rb") as source, open(target, "a+b") as destination:
        destination.seek(0)
        has_header = not start and path.suffix in (".csv", ".tsv")
        is_repeated = has_header and source.readline() == destination.readline()
        if not (is_repeated and source.peek(1)):
            source.seek(start)
        shutil.copyfileobj(source, destination)


class Workspace:
    """One XP's stand-in for its project.

    Args:
        folder: Where it is. That folder stands for the one above the project.
        project: The project's root.
        snapshot: The folder of the snapshot.
    """

    def __init__(self, folder: Path, project: Path, snapshot: Path) -> None:
        self.folder = folder.resolve()
        self.root = self.folder / (project.name or "root")
        """What stands for the project's root. It has the same name."""
        self._project = project
        self._snapshot = snapshot
        self._links: set[Path] = set()
        self._appended: list[str] = []
        self._copied: set[str] = set()
        """The files that this attempt got as they were submitted."""

    def _link(self, path: Path, target: Path | str) -> None:
        """Make a link, unless an earlier attempt has written something by that name."""
        with suppress(FileExistsError):
            path.symlink_to(target)
            self._links.add(path)

    def fill(self, contents: Contents) -> None:
        """Copy the code and link the rest. What earlier attempts have written stays."""
        self.folder.mkdir(mode=0o700 if contents.private else 0o777, exist_ok=True)
        self._remove_copies()
        self._remove_links(self.folder, self._project.parent)
        self.root.mkdir(exist_ok=True)
        self._copy(RECORD)  # First, so that a later attempt can tell the copies from results.
        children: dict[PurePosixPath, set[str]] = defaultdict(set)
        for name in map(PurePosixPath, (*contents.files, *contents.links)):
            for path in (name, *name.parents[:-1]):
                children[path.parent].add(path.name)
        self._fill_folder(PurePosixPath(), children, contents)
        neighbours = _names_in(self._project.parent)
        for neighbour in neighbours if len(neighbours) <= MAX_LINKS else ():
            self._link(self.folder / neighbour, self._project.parent / neighbour)

    def _fill_folder(
        self, folder: PurePosixPath, children: dict[PurePosixPath, set[str]], contents: Contents
    ) -> None:
        here, original, held = self.root / folder, self._project / folder, children[folder]
        others = set(_names_in(original)) - held - {"__pycache__"}
        is_data = held <= _PLACEHOLDERS or len(others) > MAX_LINKS
        if folder.parts and is_data and original.is_dir() and not here.exists():
            self._link(here, original)
        if here.is_symlink():
            return
        here.mkdir(exist_ok=True)
        for name in held:
            path = folder / name
            if str(path) in contents.links:
                self._link(here / name, contents.links[str(path)])
            elif str(path) in contents.files:
                self._copy(str(path))
            else:
                self._fill_folder(path, children, contents)
        for name in others:
            # A package that imports every module in its folder must not see one that is newer.
            if not ("__init__.py" in held and _is_module(original / name)):
                self._link(here / name, original / name)

    def _copy(self, name: str) -> None:
        """Make a writable copy, unless an earlier attempt has written a file that is no module."""
        if os.path.lexists(self.root / name) and not name.endswith((".py", RECORD)):
            return
        draft = self.root / _DRAFT
        draft.unlink(missing_ok=True)
        shutil.copy2(self._snapshot / name, draft)
        draft.chmod(draft.stat().st_mode | stat.S_IWUSR)
        draft.replace(self.root / name)
        self._copied.add(name)

    def _remove_copies(self) -> list[str]:
        """Remove what came from a snapshot. Return the files that stay, since they were changed."""
        contents = records.read(self.root / RECORD, Contents)
        if contents is None:
            return []
        changed = set(damaged_files(self.root, contents))
        paths = {name: self.root / name for name in (*contents.files, *contents.links)}
        # The files of a folder that is linked whole are the project's own.
        folders = {path.parent for path in paths.values()}
        real_folders = {folder for folder in folders if folder.resolve() == folder}
        names = [name for name, path in paths.items() if path.parent in real_folders]
        for name in (*names, _DRAFT, RECORD):
            if name not in changed:
                (self.root / name).unlink(missing_ok=True)
        return [name for name in names if name in changed and paths[name].is_file()]

    def _original_of(self, path: Path, original_folder: Path) -> Path:
        return self._project if path == self.root else original_folder / path.name

    def _remove_links(self, folder: Path, original: Path) -> None:
        """Remove the links to the project, the bytecode, and the folders that this leaves empty."""
        for path in list(folder.iterdir()):
            target = self._original_of(path, original)
            if _is_link_to(path, target):
                path.unlink()
            elif path.name == "__pycache__":
                shutil.rmtree(path, ignore_errors=True)
            elif _is_real_folder(path):
                had_entries = bool(_names_in(path))
                self._remove_links(path, target)
                if not _names_in(path) and (had_entries or target.is_dir()):
                    path.rmdir()

    def unlink_secrets(self) -> None:
        """Remove the links to `.env` files, which a copy of the XP's folder might follow."""
        for folder in (self.folder, self.root):
            for name in filter(ignores.is_secret, _names_in(folder)):
                if (folder / name).is_symlink():
                    (folder / name).unlink()

    def hand_over(self) -> list[Path]:
        """Move what the job wrote to the project, and return what had to stay.

        It replaces only a file that this attempt started from and that the snapshot keeps. What the
        job has appended is appended. Links to the project's folders are left, for the paths that
        the job has stored, and for what it writes as it exits.
        """
        with suppress(FileNotFoundError):
            self._appended = os.fsdecode((self.root / APPENDED).read_bytes()).split("\0")
            (self.root / APPENDED).unlink()
        changed = self._remove_copies()
        folders = [name for name in _names_in(self.root) if not name.startswith((".", "__pycache"))]
        self._remove_links(self.folder, self._project.parent)
        for name in self._copied.intersection(changed):
            with suppress(OSError):
                if self._has_appended(self.root / name, self._project / name):
                    continue
                if filecmp.cmp(self._snapshot / name, self._project / name, shallow=False):
                    _move(self.root / name, self._project / name, os.replace)
        left = self._merge(self.folder, self._project.parent)
        self.root.mkdir(exist_ok=True)
        for name in folders:
            original = self._project / name
            if original.is_dir() and not self.folder.is_relative_to(original.resolve()):
                self._link(self.root / name, original)
        return left

    def _has_appended(self, path: Path, target: Path) -> bool:
        """Pass on the lines of a file that the job only appended to. Return whether it is one."""
        name = os.path.relpath(path, self.root)
        if not any(name == noted or fnmatchcase(name, noted) for noted in self._appended):
            return False
        is_still_written = _is_open(path) and not target.exists()  # Only a move keeps the rest.
        if is_still_written or path.is_symlink() or not path.is_file():
            return False
        submitted = self._snapshot / name
        before = submitted.read_bytes() if submitted.is_file() else b""
        with open(path, "rb") as file:
            if file.read(len(before)) != before:
                return False
        _append(path, target, len(before))
        path.unlink()
        return True

    def _merge(self, folder: Path, original: Path) -> list[Path]:
        """Move a folder's entries into the original. Return the files that are still there."""
        left = []
        for path in sorted(folder.iterdir()):
            target = self._original_of(path, original)
            is_in_place_of_link = not self._links.isdisjoint((path, *path.parents))
            with suppress(OSError):
                if not is_in_place_of_link and self._has_appended(path, target):
                    continue
                if not os.path.lexists(target):
                    _move(path, target, _rename_to_new)
            if _is_real_folder(path):
                with suppress(OSError):
                    target.mkdir()
                left += self._merge(path, target)
                with suppress(OSError):
                    path.rmdir()
            elif os.path.lexists(path):
                left.append(path)
        return left
