"""Code snapshots: a copy of the project's files for jobs to import from, stored once per content."""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ... import records
from ...errors import OrchError, RecordError, UsageError
from ...text import printable, say, some
from .. import secrecy
from ..project import Project
from . import drafts
from .limits import check_limits
from .record import RECORD, Contents, damaged_files
from .sources import MODULE_SUFFIXES, Listing, Source, is_executable, list_sources, unreadable

_PASSES = 5
_CHUNK_BYTES = 1 << 20


def _checked_listing(project: Project) -> Listing:
    listing = list_sources(project)
    check_limits(project, listing)
    closed = [s for s in listing.sources if s.status and not os.access(s.path, os.R_OK) and os.path.exists(s.path)]
    for source in closed:
        if source.name.endswith(MODULE_SUFFIXES) and not project.builtin:
            raise unreadable(source, "Permission denied")
        listing.sources.remove(source)  # A job couldn't read it in the project either.
    return listing


def check_snapshot(project: Project) -> None:
    """Raise UsageError if the project's code can't be snapshotted. Reads no file's content, and writes nothing."""
    if project.snapshot.enabled:
        _checked_listing(project)


def _read(source: Source, write: Callable[[bytes], object] = len) -> list[Any] | None:
    """The file's entry in `Contents.files`, for the very bytes that `write` got. None if it has gone."""
    assert source.status
    digest, size = hashlib.sha256(), 0
    try:
        descriptor = os.open(source.path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(source, str(error.strerror)) from None
    with open(descriptor, "rb") as file:
        # No more than was listed, which keeps to the size limit. The next pass sees if the file has grown.
        while chunk := file.read(min(_CHUNK_BYTES, source.size - size)):
            write(chunk)
            digest.update(chunk)
            size += len(chunk)
    return [digest.hexdigest(), size, is_executable(source.status)]


def _read_and_warn(source: Source) -> list[Any] | None:
    """A file that has a credential typed into it may be code that the job needs, so it is taken all the same."""
    if not secrecy.masks():
        return _read(source)
    chunks: list[bytes] = []
    entry = _read(source, chunks.append)
    if secret := secrecy.credential_in(os.fsdecode(b"".join(chunks))):
        say(
            f"warning: {source.name} holds the secret that .env gives {secret.name}, and so does the code snapshot. "
            "Take it out, or list the file in .gitignore or in `exclude` under [tool.orch.snapshot]."
        )
    return entry


def _copy(source: Source, target: Path) -> list[Any] | None:
    assert source.status
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target, "xb") as file:
        os.fchmod(file.fileno(), source.status.st_mode & 0o555 | stat.S_IRUSR)  # Read-only, and no less private.
        entry = _read(source, file.write)
    if entry is None:
        target.unlink()
    return entry


def _contents(project: Project, listing: Listing, files: dict[str, list[Any] | None]) -> Contents:
    """A link to something that the snapshot holds points at that copy, and any other at the original."""
    contents = Contents({name: entry for name, entry in files.items() if entry}, {}, project.builtin, listing.live)
    links = [source for source in listing.sources if source.status is None]
    paths = [project.root / name for name in contents.files] if links else []
    held = {*paths, *(folder for path in paths for folder in path.parents)} - set(project.root.parents)
    for link in links:
        inside = os.path.relpath(link.path, (project.root / link.name).parent)
        contents.links[link.name] = inside if link.path in held else str(link.path)
    return contents


def _stamps(listing: Listing) -> dict[str, tuple[int, ...]]:
    statuses = {source.name: source.status for source in listing.sources if source.status}
    return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()}


def _remove(draft: Path, name: str) -> None:
    (draft / name).unlink(missing_ok=True)
    with suppress(OSError):  # An empty folder would be a namespace package.
        for folder in PurePosixPath(name).parents[:-1]:
            (draft / folder).rmdir()


def _build(project: Project, listing: Listing, draft: Path) -> Contents:
    """Copy the files, and again those that changed meanwhile, until the copy is the project as of one moment."""
    files: dict[str, list[Any] | None] = {}
    for passes_left in reversed(range(_PASSES)):
        for source in listing.sources:
            if source.status and source.name not in files:
                files[source.name] = _copy(source, draft / source.name)
        later = _checked_listing(project)
        changed = {name for name, _ in _stamps(listing).items() ^ _stamps(later).items()}
        if not changed or not passes_left:
            break
        for name in changed & files.keys():
            del files[name]
            _remove(draft, name)
        listing = later
    # Something like a log may never stand still, and is taken as it was.
    if restless := sorted(printable(name) for name in changed if name.endswith(MODULE_SUFFIXES)):
        raise UsageError(
            f"No code snapshot could be taken, since {some(restless)} kept changing. Run again once that has stopped."
        )
    contents = _contents(project, listing, files)
    for name, target in contents.links.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).symlink_to(target)
    records.write(draft / RECORD, contents)
    return contents


def _to_restore(folder: Path, contents: Contents) -> list[str]:
    with suppress(RecordError):
        if records.read(folder / RECORD, Contents) == contents:
            return damaged_files(folder, contents)
    return [*contents.files, *contents.links, RECORD]


def take_snapshot(project: Project) -> str | None:
    """Store the project's code unless that very content is stored, and return its id. None if snapshots are off."""
    if not project.snapshot.enabled:
        return None
    listing = _checked_listing(project)
    folder = project.store.snapshot("new")
    try:
        contents = _contents(project, listing, {s.name: _read_and_warn(s) for s in listing.sources if s.status})
        folder = project.store.snapshot(contents.id)
        drafts.mark_used(folder)
        if not _to_restore(folder, contents):
            return folder.name
        with drafts.draft_in(folder.parent) as draft:
            contents = _build(project, listing, draft)
            folder = project.store.snapshot(contents.id)
            if not drafts.publish(draft, folder):
                for name in _to_restore(folder, contents):  # File by file, since jobs may be running from it.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(draft / name, folder / name)
    except OSError as error:
        raise OrchError(
            f"The code snapshot can't be written to {folder.parent}: {error.strerror}. "
            "Make room there, or set ORCH_DIR to a writable folder."
        ) from None
    return folder.name
