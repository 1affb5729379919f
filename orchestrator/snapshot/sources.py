"""Listing the files that make up a project's code."""

import itertools
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ..project.project import Project
from ..secrets import envfile
from . import ignores
from .ignores import IgnoreFiles, Patterns, View

MODULE_SUFFIXES = (".py", ".so")
_LINK_TREES = "/build/__editable__.*/"
"""A strict editable install of setuptools imports through the links in there."""
_MULTIRUN_OUTPUT = re.compile(r"(.*/)?multirun/\d{4}-\d\d-\d\d/")
"""Each of Hydra's multiruns writes a new folder in there, even one whose launcher is orch."""
_PROJECT_MARKERS = ("pyproject.toml", "setup.py", ".git")
_MAX_ENTRIES = 500
"""A folder without `__init__.py` that has so many entries counts as data in a partial listing."""


@dataclass(frozen=True)
class SourceFile:
    """A file or a link of the project."""

    name: str
    """Its path in the project, and in a snapshot."""
    path: Path
    """Where its content is. For a link, what the link points to."""
    status: os.stat_result | None
    """None for a link that stays one."""
    git_name: str | None
    """What the project's own repository would call it. None inside another repository."""

    @property
    def size(self) -> int:
        return self.status.st_size if self.status else 0

    @property
    def is_executable(self) -> bool:
        return bool(self.status and self.status.st_mode & stat.S_IXUSR)


@dataclass
class SourceListing:
    """A project's code, in a fixed order."""

    sources: list[SourceFile]
    complete: bool
    """False if the listing stopped at the limit on the number of files."""
    live: list[str]
    """What a partial listing passed over, though it could be imported. Jobs use the project's."""
    partial: bool
    """It has only the Python files near at hand."""

    @property
    def files(self) -> list[SourceFile]:
        """The sources whose content is copied: all but the links that stay links."""
        return [source for source in self.sources if source.status]


def list_sources(project: Project, only_modules: bool = False) -> SourceListing:
    """List the project's code, stopping one file past the project's limit.

    With `only_modules`, and for the recipes of the built-in project, the listing is partial.
    """
    root, limit = project.root, project.snapshot.max_files
    is_partial = only_modules or (project.builtin and not project.bare)
    walker = _SourceWalker(project, is_partial)
    if is_partial:  # git would read all of the root, which may be a home folder or hold data.
        view = IgnoreFiles().within(root, "")
    else:
        view = ignores.view_of(root, "", project.store.folder)
    sources = list(itertools.islice(walker.sources(_Folder(root, "", view)), limit + 1))
    return SourceListing(sources, len(sources) <= limit, walker.live, is_partial)


@dataclass(frozen=True)
class _Folder:
    """A folder that is being listed, and how the walk got there."""

    path: Path
    base: str
    """Its path in the project, ending in a slash unless it is the root."""
    view: View
    is_ignored: bool = False
    is_nested: bool = False
    """It is in another repository."""
    link: str | None = None
    """The link that led out of the project."""
    followed: tuple[Path, ...] = ()
    """The targets of the links that led here."""

    def git_name(self, name: str) -> str | None:
        return None if self.is_nested else self.link or name


def _has_modules(folder: Path) -> bool:
    """Whether a folder looks like a package of the user's own, and not data or another project."""
    if os.path.isfile(folder / "__init__.py"):
        return True
    if any(os.path.lexists(folder / marker) for marker in _PROJECT_MARKERS):
        return False
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, _MAX_ENTRIES)]
    except OSError:
        return False
    return len(names) < _MAX_ENTRIES and any(name.endswith(".py") for name in names)


class _SourceWalker:
    """Walks a project, and decides of each entry whether it is code."""

    def __init__(self, project: Project, only_modules: bool) -> None:
        self.root, self.store, self.only_modules = project.root, project.store.folder, only_modules
        settings = project.snapshot
        include = settings.include if project.builtin else [_LINK_TREES, *settings.include]
        self.include = Patterns(include, "include")
        self.exclude = Patterns(settings.exclude, "exclude")
        self.env_file = envfile.identity(self.root / envfile.NAME)
        """The identity of `.env`, which may be a link to a file of any name."""
        self.live: list[str] = []

    def sources(self, folder: _Folder) -> Iterator[SourceFile]:
        try:
            with os.scandir(folder.path) as unsorted:
                entries = sorted(unsorted, key=lambda entry: entry.name)
        except OSError:
            return  # Gone or closed to this user, so nothing in it can be imported either.
        for entry in entries:
            name = folder.base + entry.name
            if ignores.is_secret(entry.name) or ignores.is_clutter(entry.name):
                continue
            if ignores.is_stored(name, self.root, self.store):
                continue
            try:
                yield from self._entry(folder, entry, name)
            except (FileNotFoundError, PermissionError):
                continue

    def _entry(self, folder: _Folder, entry: os.DirEntry[str], name: str) -> Iterator[SourceFile]:
        is_folder = entry.is_dir(follow_symlinks=False)
        # "/data/" in a setting means the data, whether that is a folder or a link to one.
        leads_to_folder = is_folder or (entry.is_symlink() and os.path.isdir(entry.path))
        if self.exclude.match(name, leads_to_folder):
            return
        is_ignored = folder.is_ignored or folder.view.ignores(name, is_folder)
        is_wanted = not is_ignored or self.include.match(name, leads_to_folder)
        if self.only_modules and not self._takes_module(entry, name, leads_to_folder, is_ignored):
            return
        if is_folder:
            if is_wanted or self.include.may_match_under(name):
                inner = replace(folder, path=Path(entry.path), base=f"{name}/")
                yield from self._subfolder(replace(inner, is_ignored=is_ignored))
        elif is_wanted and entry.is_symlink():
            yield from self._link(folder, name, Path(os.path.realpath(entry.path)))
        elif is_wanted and entry.is_file() and not self._is_env_file(entry.path):  # Not a pipe.
            yield SourceFile(name, Path(entry.path), entry.stat(), folder.git_name(name))

    def _is_env_file(self, path: Path | str) -> bool:
        return self.env_file is not None and envfile.identity(path) == self.env_file

    def _takes_module(
        self, entry: os.DirEntry[str], name: str, is_folder: bool, is_ignored: bool
    ) -> bool:
        """Whether a partial listing takes an entry. One that is importable but left is `live`."""
        stem = entry.name if is_folder else entry.name.partition(".")[0]
        if not stem.isidentifier() or not (is_folder or name.endswith(MODULE_SUFFIXES)):
            return False
        if is_ignored:
            is_taken = False
        elif is_folder:
            is_taken = name == "src" or _has_modules(Path(entry.path))
        else:
            is_taken = name.endswith(".py")
        if not is_taken:
            self.live.append(name)
        return is_taken

    def _subfolder(self, folder: _Folder) -> Iterator[SourceFile]:
        path = folder.path
        if path == self.store or ignores.is_environment(path) or ignores.is_xp_folder(path):
            return
        if _MULTIRUN_OUTPUT.fullmatch(folder.base):
            return
        if folder.is_ignored:
            yield from self.sources(folder)
        elif os.path.lexists(path / ".git") and not self.only_modules:
            view = ignores.view_of(path, folder.base, self.store)
            yield from self.sources(replace(folder, view=view, is_nested=True))
        else:
            yield from self.sources(replace(folder, view=folder.view.within(path, folder.base)))

    def _link(self, folder: _Folder, name: str, target: Path) -> Iterator[SourceFile]:
        """Yield the code behind a link, which is copied. Anything else, like data, stays a link."""
        is_loop = any(seen.is_relative_to(target) for seen in (self.root, *folder.followed))
        is_outside = not is_loop and not target.is_relative_to(self.root)
        if is_outside and os.path.isfile(target / "__init__.py"):
            package = _Folder(
                path=target,
                base=f"{name}/",
                view=IgnoreFiles(),
                is_nested=folder.is_nested,
                link=folder.link or name,
                followed=(*folder.followed, target),
            )
            yield from self._subfolder(package)
            return
        is_module = name.endswith(MODULE_SUFFIXES) and os.path.isfile(target)
        is_copied = is_module and not (ignores.is_secret(target.name) or self._is_env_file(target))
        yield SourceFile(name, target, target.stat() if is_copied else None, folder.git_name(name))
