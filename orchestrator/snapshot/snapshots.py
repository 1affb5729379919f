"""Code snapshots: a copy of the project's files for jobs to import, stored once per content."""

import copy
import dataclasses
import hashlib
import os
import re
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import OrchError, RecordError, UsageError
from ..project.git import pattern_for
from ..project.project import Project, SnapshotSettings
from ..secrets import holds_credential
from ..secrets.audience import NOBODY, Audience, Audiences
from ..text import printable, say, some
from ..util import records
from . import drafts
from .contents import RECORD, Contents, damaged_files
from .limits import check_limits
from .sources import MODULE_SUFFIXES, SourceFile, SourceListing, list_sources

_PASSES = 5
_OWN_PATH = re.compile(rb"__file__|__path__|rootutils|argv\[0\]|\bget(source|abs)?file\(")
"""The ways in which a module learns where it is."""


def check_snapshot(project: Project) -> None:
    """Raise `UsageError` if the code can't be snapshotted. Reads no content, and writes nothing."""
    if project.snapshot.enabled:
        _checked_listing(project)


def take_snapshot(project: Project, only_modules: bool = False) -> str | None:
    """Store the project's code unless that very content is stored, and return its id.

    Args:
        only_modules: Take just the Python files, even if snapshots are off or the whole project
            is over its limits. Without it, the result is None if snapshots are off.
    """
    if only_modules:
        project = _with_default_limits(project)
    elif not project.snapshot.enabled:
        return None
    listing = _checked_listing(project, only_modules)
    snapshots = project.store.snapshot("new").parent
    builder = _SnapshotBuilder(project, snapshots)
    try:
        contents = builder.survey(listing)
        drafts.mark_used(snapshots / contents.id)
        if not _missing_files(snapshots / contents.id, contents):
            return contents.id
        with drafts.draft_in(snapshots) as draft:
            contents = builder.build(listing, draft)
            folder = snapshots / contents.id
            if not drafts.publish(draft, folder):
                # File by file, since jobs may be running from it.
                for name in _missing_files(folder, contents):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(draft / name, folder / name)
    except OSError as error:
        raise OrchError(
            f"The code snapshot can't be written to {snapshots}: {error.strerror}. "
            "Make room there, or set ORCH_DIR to a writable folder."
        ) from None
    return folder.name


def _with_default_limits(project: Project) -> Project:
    """Return the project with the default limits in place of any lower ones."""
    given, default = project.snapshot, SnapshotSettings()
    roomy = copy.copy(project)
    roomy.snapshot = dataclasses.replace(
        given,
        max_mb=max(given.max_mb, default.max_mb),
        max_files=max(given.max_files, default.max_files),
    )
    return roomy


def _unreadable(source: SourceFile, cause: str) -> UsageError:
    return UsageError(
        f"{printable(source.name)} can't be read for the code snapshot: {cause}. "
        f"Make it readable, or leave it out with exclude = [{pattern_for(source.name)!r}] "
        "under [tool.orch.snapshot] in pyproject.toml."
    )


def _checked_listing(project: Project, only_modules: bool = False) -> SourceListing:
    """List the readable sources. Raise if they are over the limits, or a module is unreadable."""
    listing = list_sources(project, only_modules)
    check_limits(project, listing)
    for source in listing.files:
        if not os.access(source.path, os.R_OK) and os.path.exists(source.path):
            if source.name.endswith(MODULE_SUFFIXES) and not listing.partial:
                raise _unreadable(source, "Permission denied")
            listing.sources.remove(source)  # A job couldn't read it in the project either.
    return listing


def _missing_files(folder: Path, contents: Contents) -> list[str]:
    """Return the files that a stored snapshot lacks, or has in another form."""
    with suppress(RecordError):
        if records.read(folder / RECORD, Contents) == contents:
            return damaged_files(folder, contents)
    return [*contents.files, *contents.links, RECORD]


def _content_of(source: SourceFile) -> bytes | None:
    """Return a file's content, or None if it has gone."""
    try:
        descriptor = os.open(source.path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise _unreadable(source, str(error.strerror)) from None
    with open(descriptor, "rb") as file:
        # No more than was listed, which keeps to the limit. The next pass sees if it has grown.
        return file.read(source.size)


def _stamps(listing: SourceListing) -> set[tuple[str, int, int, int, int]]:
    return {
        (source.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for source in listing.sources
        if (status := source.status)
    }


def _remove(draft: Path, name: str) -> None:
    (draft / name).unlink(missing_ok=True)
    with suppress(OSError):  # An empty folder would be a namespace package.
        for folder in PurePosixPath(name).parents[:-1]:
            (draft / folder).rmdir()


class _ReadFile(NamedTuple):
    entry: list[Any]
    """As in `Contents.files`."""
    audience: Audience
    finds_root: bool


class _SnapshotBuilder:
    """Hashes and copies a project's files. Nobody can read a copy who can't read the original.

    A file with a credential may be code that the job needs, so it is taken, for its owner alone.
    """

    def __init__(self, project: Project, snapshots: Path) -> None:
        self._project, self._audiences = project, Audiences(snapshots)
        self._root_audience = self._audiences.of_folder(project.root)
        self._with_credentials: set[str] = set()
        self._holds_credential: dict[str, bool] = {}
        """By the content's digest, since each file is read twice."""

    def survey(self, listing: SourceListing) -> Contents:
        """Return what a snapshot would hold, without writing anything."""
        files = {}
        for source in listing.files:
            content = _content_of(source)
            if content is not None:
                files[source.name] = self._describe(source, content)
        return self._contents(listing, files)

    def build(self, listing: SourceListing, draft: Path) -> Contents:
        """Fill a folder with the snapshot, and return what it holds."""
        self._root_audience.limit_for_good(draft)
        listing, files = self._copy_until_still(listing, draft)
        contents = self._contents(listing, files)
        for name, file in files.items():
            is_for_fewer = file.audience.group is not None and file.audience != self._root_audience
            if name.endswith(".py") and is_for_fewer:
                # Python gives bytecode the module's mode, but the group of its own folder.
                cache = (draft / name).with_name("__pycache__")
                cache.mkdir(exist_ok=True)
                file.audience.limit(cache)
        for name, target in contents.links.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).symlink_to(target)
        records.write(draft / RECORD, contents)
        if self._with_credentials:
            names = some(map(printable, sorted(self._with_credentials)))
            say(
                f"warning: A credential is typed into {names}, so only you can read that part of "
                "the code snapshot. Move the credential to .env, and read it from the environment."
            )
        return contents

    def _copy_until_still(
        self, listing: SourceListing, draft: Path
    ) -> tuple[SourceListing, dict[str, _ReadFile]]:
        """Copy the files, and again those that changed meanwhile, until all are of one moment."""
        files: dict[str, _ReadFile] = {}
        for passes_left in reversed(range(_PASSES)):
            for source in listing.files:
                if source.name not in files and (file := self._copy(source, draft / source.name)):
                    files[source.name] = file
            later = _checked_listing(self._project, listing.partial)
            changed = {name for name, *_ in _stamps(listing) ^ _stamps(later)}
            if not changed or not passes_left:
                break
            for name in changed & files.keys():
                del files[name]
                _remove(draft, name)
            listing = later
        # Something like a log may never stand still, and is taken as it was.
        if modules := sorted(printable(name) for name in changed if name.endswith(MODULE_SUFFIXES)):
            raise UsageError(
                f"No code snapshot could be taken, since {some(modules)} kept changing. "
                "Run again once that has stopped."
            )
        return listing, files

    def _copy(self, source: SourceFile, target: Path) -> _ReadFile | None:
        """Make a read-only copy. None if the file has gone."""
        content = _content_of(source)
        if content is None:
            return None
        file = self._describe(source, content)
        target.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IRUSR)
        with open(descriptor, "wb") as output:
            output.write(content)
        file.audience.limit(target, 0o555 if source.is_executable else 0o444)
        return file

    def _describe(self, source: SourceFile, content: bytes) -> _ReadFile:
        digest = hashlib.sha256(content).hexdigest()
        audience = self._audiences.of(source.path) & self._root_audience
        if audience != NOBODY:
            if digest not in self._holds_credential:
                self._holds_credential[digest] = holds_credential(content)
            if self._holds_credential[digest]:
                self._with_credentials.add(source.name)
                audience = NOBODY
        finds_root = source.name.endswith(".py") and bool(_OWN_PATH.search(content))
        return _ReadFile([digest, len(content), source.is_executable], audience, finds_root)

    def _contents(self, listing: SourceListing, files: dict[str, _ReadFile]) -> Contents:
        private = {
            name: file.audience.label
            for name, file in files.items()
            if file.audience != self._root_audience
        }
        if not self._root_audience.is_everyone:
            private["."] = self._root_audience.label
        entries = {name: file.entry for name, file in files.items()}
        links = _link_targets(self._project.root, listing, list(files))
        finds_root = any(file.finds_root for file in files.values())
        return Contents(entries, links, listing.partial, listing.live, private, finds_root)


def _link_targets(root: Path, listing: SourceListing, copied: list[str]) -> dict[str, str]:
    """Return where each link points: at the copy of what the snapshot holds, or the original."""
    links = [source for source in listing.sources if source.status is None]
    paths = [root / name for name in copied] if links else []
    held = {*paths, *(folder for path in paths for folder in path.parents)} - set(root.parents)
    targets = {}
    for link in links:
        relative = os.path.relpath(link.path, (root / link.name).parent)
        targets[link.name] = relative if link.path in held else str(link.path)
    return targets
