"""Listing the files that make up a project's code."""

import itertools
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import UsageError
from ...project.git import pattern_for
from ...project.project import Project
from ...secrets import envfile
from ...text import printable
from . import ignores
from .ignores import IgnoreFiles, Patterns, View

MODULE_SUFFIXES = (".py", ".so")
_LINK_TREES = "/build/__editable__.*/"  # A strict editable install of setuptools imports through the links in there.
_PROJECT_MARKERS = ("pyproject.toml", "setup.py", ".git")
_GLANCE = 500
"""How many entries of a folder that is no package are looked at for Python files, with the built-in project."""


@dataclass(frozen=True)
class Source:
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


@dataclass
class Listing:
    sources: list[Source]
    complete: bool
    """False if the listing stopped at the limit on the number of files."""
    live: list[str]
    """What a partial listing passed over though it could be imported, so that jobs get it from where it is."""
    partial: bool


@dataclass(frozen=True)
class _Place:
    folder: Path
    base: str
    """The folder's path in the project, ending in a slash unless it is the root."""
    view: View
    ignored: bool = False
    nested: bool = False
    link: str | None = None
    """The link that led out of the project."""
    followed: tuple[Path, ...] = ()

    def git_name(self, name: str) -> str | None:
        return None if self.nested else self.link or name


def _has_modules(folder: Path) -> bool:
    """Whether a folder looks like a package of the user's own, rather than data or another project."""
    if os.path.isfile(folder / "__init__.py"):
        return True
    if any(os.path.lexists(folder / marker) for marker in _PROJECT_MARKERS):
        return False
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in itertools.islice(entries, _GLANCE)]
    except OSError:
        return False
    return len(names) < _GLANCE and any(name.endswith(".py") for name in names)


@dataclass
class _Walk:
    root: Path
    store: Path
    modules_only: bool
    include: Patterns
    exclude: Patterns
    env_file: tuple[int, int] | None
    """The identity of `.env`, which may be a link to a file of any name."""
    live: list[str] = field(default_factory=list)

    def sources(self, place: _Place) -> Iterator[Source]:
        try:
            with os.scandir(place.folder) as found:
                entries = sorted(found, key=lambda entry: entry.name)
        except OSError:
            return  # Gone or closed to this user, so nothing in it can be imported either.
        for entry in entries:
            name = place.base + entry.name
            if ignores.is_secret(entry.name) or ignores.is_clutter(entry.name):
                continue
            if ignores.is_stored(name, self.root, self.store):
                continue
            try:
                yield from self._entry(place, entry, name)
            except (FileNotFoundError, PermissionError):
                continue

    def _entry(self, place: _Place, entry: os.DirEntry[str], name: str) -> Iterator[Source]:
        is_folder = entry.is_dir(follow_symlinks=False)
        # "/data/" in a setting means the data, whether that is a folder or a link to one.
        leads_to_folder = is_folder or (entry.is_symlink() and os.path.isdir(entry.path))
        if self.exclude.match(name, leads_to_folder):
            return
        ignored = place.ignored or place.view.ignores(name, is_folder)
        wanted = not ignored or self.include.match(name, leads_to_folder)
        if self.modules_only and not self._is_module(entry, name, leads_to_folder, ignored):
            return
        if is_folder:
            if wanted or self.include.may_match_under(name):
                yield from self._folder(
                    replace(place, folder=Path(entry.path), base=f"{name}/", ignored=ignored)
                )
        elif wanted and entry.is_symlink():
            yield from self._link(place, name, Path(os.path.realpath(entry.path)))
        elif (
            wanted and entry.is_file() and not self._is_env_file(entry.path)
        ):  # Not sockets, pipes or devices.
            yield Source(name, Path(entry.path), entry.stat(), place.git_name(name))

    def _is_env_file(self, path: Path | str) -> bool:
        return self.env_file is not None and envfile.identity(path) == self.env_file

    def _is_module(
        self, entry: os.DirEntry[str], name: str, is_folder: bool, ignored: bool
    ) -> bool:
        stem = entry.name if is_folder else entry.name.partition(".")[0]
        if not stem.isidentifier() or not (is_folder or name.endswith(MODULE_SUFFIXES)):
            return False
        if not ignored and (
            name == "src" or _has_modules(Path(entry.path)) if is_folder else name.endswith(".py")
        ):
            return True
        self.live.append(name)
        return False

    def _folder(self, place: _Place) -> Iterator[Source]:
        folder = place.folder
        if folder == self.store or ignores.is_environment(folder) or ignores.is_xp_folder(folder):
            return
        if place.ignored:
            yield from self.sources(place)
        elif os.path.lexists(folder / ".git") and not self.modules_only:
            yield from self.sources(
                replace(place, view=ignores.view_of(folder, place.base, self.store), nested=True)
            )
        else:
            yield from self.sources(replace(place, view=place.view.within(folder, place.base)))

    def _link(self, place: _Place, name: str, target: Path) -> Iterator[Source]:
        """Code behind a link is copied. Anything else, such as data, stays a link."""
        is_loop = any(
            target == seen or target in seen.parents for seen in (self.root, *place.followed)
        )
        if (
            not is_loop
            and not target.is_relative_to(self.root)
            and os.path.isfile(target / "__init__.py")
        ):
            followed = (*place.followed, target)
            yield from self._folder(
                _Place(
                    target,
                    f"{name}/",
                    IgnoreFiles(),
                    False,
                    place.nested,
                    place.link or name,
                    followed,
                )
            )
            return
        is_code = (
            name.endswith(MODULE_SUFFIXES)
            and os.path.isfile(target)
            and not ignores.is_secret(target.name)
        )
        is_code = is_code and not self._is_env_file(target)
        yield Source(name, target, target.stat() if is_code else None, place.git_name(name))


def list_sources(project: Project, only_modules: bool = False) -> Listing:
    """The project's code, in a fixed order. It stops one file past the project's limit.

    With `only_modules`, and always for the built-in project, that is the Python files near at hand.
    """
    partial = only_modules or project.builtin
    root, store, settings = project.root, project.store.folder, project.snapshot
    include = settings.include if project.builtin else [_LINK_TREES, *settings.include]
    patterns = Patterns(include, "include"), Patterns(settings.exclude, "exclude")
    walk = _Walk(root, store, partial, *patterns, envfile.identity(root / envfile.NAME))
    # git would read all of the root, which may be a home folder or hold a data set.
    view = IgnoreFiles().within(root, "") if partial else ignores.view_of(root, "", store)
    sources = list(itertools.islice(walk.sources(_Place(root, "", view)), settings.max_files + 1))
    return Listing(sources, len(sources) <= settings.max_files, walk.live, partial)


def is_executable(status: os.stat_result) -> bool:
    return bool(status.st_mode & stat.S_IXUSR)


def unreadable(source: Source, cause: str) -> UsageError:
    return UsageError(
        f"{printable(source.name)} can't be read for the code snapshot: {cause}. Make it readable, or leave it out "
        f"with exclude = [{pattern_for(source.name)!r}] under [tool.orch.snapshot] in pyproject.toml."
    )
