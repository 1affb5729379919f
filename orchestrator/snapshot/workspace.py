"""Workspaces: what a job takes for the project, if its code finds that from its own path.

A snapshot is shared and has no data, and the project may have been edited. So such a job runs in a
folder of its XP's own, with a copy of each file of the snapshot, and a link to everything else in
the project and beside it. What the job adds there is moved to the project when it completes.
"""

import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ..util import records
from . import ignores
from .contents import RECORD, Contents
from .delivery import DRAFT, Delivery, Origins, flush_files_in, holds, is_real_folder, stamp

MAX_LINKS = 1000
"""A subfolder with more entries than this outside the snapshot is linked whole."""
_PLACEHOLDERS = frozenset({".gitkeep", ".keep", ".gitignore", "README", "README.md"})
"""The files that only keep a folder such as data/ or logs/ in git."""
_DESCRIBES_DATA = re.compile(r"(?!.*(conf|cfg)).*\.(csv|tsv|txt|lst|jsonl?|md|dvc)")
_ORIGINS = ".orch-origins.json"
APPENDED = ".orch-appended"
"""Lists patterns for the paths that the job appends to, each ended by a NUL."""

_Children = dict[PurePosixPath, set[str]]
"""The names that the snapshot has in each of its folders."""


def _names_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _is_link_to(path: Path, target: Path) -> bool:
    return path.is_symlink() and path.readlink() == target


def _is_as_submitted(path: Path, name: str, contents: Contents) -> bool:
    """A file is read whatever its date, since `mv` and `cp -p` bring along an old one."""
    if name in contents.links:
        return _is_link_to(path, Path(contents.links[name]))
    digest, size, *_ = contents.files[name]
    return not path.is_symlink() and holds(path, digest, size)


def _is_module(path: Path) -> bool:
    return path.suffix == ".py" or os.path.isfile(path / "__init__.py")


def _submitted_in(folder: PurePosixPath, children: _Children) -> Iterator[str]:
    """Yield the snapshot's files under a folder, other than placeholders."""
    for path in (folder / name for name in children[folder]):
        if path in children:
            yield from _submitted_in(path, children)
        elif path.name not in _PLACEHOLDERS:
            yield str(path)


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
        self._origins = Origins()

    def _link(self, path: Path, target: Path | str) -> None:
        """Make a link, unless an earlier attempt has written something by that name."""
        with suppress(FileExistsError):
            path.symlink_to(target)
            if isinstance(target, Path):  # The snapshot's own links lead where they like.
                name = os.path.relpath(target, self._project)
                self._origins.links[name] = stamp(target)
                self._origins.copies.pop(name, None)

    def fill(self, contents: Contents) -> None:
        """Copy the code and link the rest. What earlier attempts have written stays."""
        self.folder.mkdir(mode=0o700 if contents.private else 0o777, exist_ok=True)
        self._origins = records.read(self.folder / _ORIGINS, Origins) or Origins()
        self._remove_copies()
        self._remove_links(self.folder, self._project.parent)
        self._forget_absent_origins()
        self.root.mkdir(exist_ok=True)
        self._copy(RECORD)  # First, so that a later attempt can tell the copies from results.
        children: _Children = defaultdict(set)
        for name in map(PurePosixPath, (*contents.files, *contents.links)):
            for path in (name, *name.parents[:-1]):
                children[path.parent].add(path.name)
        self._fill_folder(PurePosixPath(), children, contents)
        neighbours = _names_in(self._project.parent)
        for neighbour in neighbours if len(neighbours) <= MAX_LINKS else ():
            self._link(self.folder / neighbour, self._project.parent / neighbour)
        records.write(self.folder / _ORIGINS, self._origins)

    def _forget_absent_origins(self) -> None:
        """Keep only the origins of what earlier attempts have changed."""
        for origins in (self._origins.copies, self._origins.links):
            for name in [name for name in origins if not os.path.lexists(self.root / name)]:
                del origins[name]

    def _is_data(self, folder: PurePosixPath, children: _Children) -> bool:
        """Whether a subfolder is better linked whole, since a walk through it would skip links."""
        original, held = self._project / folder, children[folder]
        others = set(_names_in(original)) - held - {"__pycache__"}
        if len(others) > MAX_LINKS:
            return True
        if not all(map(_DESCRIBES_DATA.fullmatch, _submitted_in(folder, children))):
            return False
        is_empty = not any(_submitted_in(folder, children))
        if is_empty or any(name[0] != "." and (original / name).is_dir() for name in others):
            return True
        subfolders = (folder / name for name in held if folder / name in children)
        return any(self._is_data(subfolder, children) for subfolder in subfolders)

    def _fill_folder(self, folder: PurePosixPath, children: _Children, contents: Contents) -> None:
        here, original, held = self.root / folder, self._project / folder, children[folder]
        others = set(_names_in(original)) - held - {"__pycache__"}
        is_linkable = folder.parts and original.is_dir() and not here.exists()
        if is_linkable and self._is_data(folder, children):
            self._link(here, original)
        if here.is_symlink():
            return
        here.mkdir(exist_ok=True)
        for name in held:
            path = folder / name
            if str(path) in contents.links:
                self._link(here / name, contents.links[str(path)])
            elif str(path) in contents.files:
                if self._copy(str(path)):
                    digest, size, *_ = contents.files[str(path)]
                    self._origins.copies[str(path)] = digest, size
            else:
                self._fill_folder(path, children, contents)
        for name in others:
            # A package that imports every module in its folder must not see one that is newer.
            if not ("__init__.py" in held and _is_module(original / name)):
                self._link(here / name, original / name)

    def _copy(self, name: str) -> bool:
        """Make a writable copy. Return False if an earlier attempt has written a file there."""
        if os.path.lexists(self.root / name) and not name.endswith((".py", RECORD)):
            return False
        draft = self.root / DRAFT
        draft.unlink(missing_ok=True)
        shutil.copy2(self._snapshot / name, draft)
        draft.chmod(draft.stat().st_mode | stat.S_IWUSR)
        draft.replace(self.root / name)
        return True

    def _remove_copies(self) -> None:
        """Remove what came from a snapshot, and hasn't been changed."""
        contents = records.read(self.root / RECORD, Contents)
        if contents is None:
            return
        paths = {name: self.root / name for name in (*contents.files, *contents.links)}
        # The files of a folder that is linked whole are the project's own.
        folders = {path.parent for path in paths.values()}
        real_folders = {folder for folder in folders if folder.resolve() == folder}
        for name, path in paths.items():
            if path.parent in real_folders and _is_as_submitted(path, name, contents):
                path.unlink()
        for name in (DRAFT, RECORD):
            (self.root / name).unlink(missing_ok=True)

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
            elif is_real_folder(path):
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

    def hand_over(self, label: str) -> Delivery:
        """Move what the job wrote to the project, and return how that went.

        Links to the project's folders are left, for the paths that the job has stored, and for
        what it writes as it exits.

        Args:
            label: Goes into the name of a file whose own is taken.
        """
        flush_files_in(self.folder)
        appended = []
        with suppress(FileNotFoundError):
            appended = os.fsdecode((self.root / APPENDED).read_bytes()).split("\0")
            (self.root / APPENDED).unlink()
        (self.folder / _ORIGINS).unlink(missing_ok=True)
        delivery = Delivery(self._project, label, self._origins, appended)
        self._remove_copies()
        folders = [name for name in _names_in(self.root) if not name.startswith((".", "__pycache"))]
        self._follow_renamed_links(delivery)
        self._remove_links(self.folder, self._project.parent)
        for path in sorted(self.folder.iterdir()):
            delivery.deliver(path, self._original_of(path, self._project.parent))
        self.root.mkdir(exist_ok=True)
        for name in folders:
            original = self._project / name
            if original.is_dir() and not self.folder.is_relative_to(original.resolve()):
                self._link(self.root / name, original)
        return delivery

    def _in_project(self, name: str) -> Path:
        return Path(os.path.normpath(self._project / name))

    def _follow_renamed_links(self, delivery: Delivery) -> None:
        """Rename in the project what the job has renamed a link to, before anything replaces it."""
        originals = {self._in_project(name): self.root / name for name in self._origins.links}
        moved = {
            original
            for original, link in originals.items()
            if not (_is_link_to(link, original) or self.folder.is_relative_to(original.resolve()))
        }
        for folder, subfolders, names in os.walk(self.folder) if moved else ():
            for link in (Path(folder, name) for name in (*subfolders, *names)):
                original = link.readlink() if link.is_symlink() else None
                target = self._in_project(os.path.relpath(link, self.root))
                if original in moved and os.path.lexists(original):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    delivery.add(original, target)
                    link.unlink()
