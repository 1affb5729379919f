"""Code snapshots: a copy of the project's files for jobs to import from, stored once per content."""

import copy
import dataclasses
import os
import stat
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...errors import OrchError, RecordError, UsageError
from ...project.project import Project, SnapshotSettings
from ...secrets.audience import Audience
from ...text import printable, say, some
from ...util import records
from . import drafts
from .limits import check_limits
from .reading import Reader, Taken, content_of
from .record import RECORD, Contents, damaged_files
from .sources import MODULE_SUFFIXES, Listing, Source, is_executable, list_sources, unreadable

_PASSES = 5


def _checked_listing(project: Project, only_modules: bool = False) -> Listing:
    listing = list_sources(project, only_modules)
    check_limits(project, listing)
    closed = [
        s
        for s in listing.sources
        if s.status and not os.access(s.path, os.R_OK) and os.path.exists(s.path)
    ]
    for source in closed:
        if source.name.endswith(MODULE_SUFFIXES) and not listing.partial:
            raise unreadable(source, "Permission denied")
        listing.sources.remove(source)  # A job couldn't read it in the project either.
    return listing


def check_snapshot(project: Project) -> None:
    """Raise UsageError if the project's code can't be snapshotted. Reads no file's content, and writes nothing."""
    if project.snapshot.enabled:
        _checked_listing(project)


def _copy(reader: Reader, source: Source, target: Path) -> Taken | None:
    """Make a read-only copy that nobody can read who can't read the original."""
    assert source.status
    content = content_of(source)
    if content is None:
        return None
    taken = reader.take(source, content)
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IRUSR), "wb") as file:
        file.write(content)
    taken.audience.limit(target, 0o555 if is_executable(source.status) else 0o444)
    return taken


def _limit_bytecode(draft: Path, files: dict[str, Taken | None], of_root: Audience) -> None:
    """Python gives a module's bytecode the module's mode, but the group of the folder that it goes into."""
    for name, taken in files.items():
        if (
            taken
            and name.endswith(".py")
            and taken.audience.group is not None
            and taken.audience != of_root
        ):
            cache = (draft / name).with_name("__pycache__")
            cache.mkdir(exist_ok=True)
            taken.audience.limit(cache)


def _contents(
    project: Project, listing: Listing, files: dict[str, Taken | None], of_root: Audience
) -> Contents:
    """A link to something that the snapshot holds points at that copy, and any other at the original."""
    found = {name: taken for name, taken in files.items() if taken}
    contents = Contents(
        {name: taken.entry for name, taken in found.items()}, {}, listing.partial, listing.live
    )
    contents.private = {
        name: taken.audience.label for name, taken in found.items() if taken.audience != of_root
    }
    if not of_root.is_everyone:
        contents.private["."] = of_root.label
    links = [source for source in listing.sources if source.status is None]
    paths = [project.root / name for name in contents.files] if links else []
    held = {*paths, *(folder for path in paths for folder in path.parents)} - set(
        project.root.parents
    )
    for link in links:
        inside = os.path.relpath(link.path, (project.root / link.name).parent)
        contents.links[link.name] = inside if link.path in held else str(link.path)
    return contents


def _stamps(listing: Listing) -> dict[str, tuple[int, ...]]:
    statuses = {source.name: source.status for source in listing.sources if source.status}
    return {
        name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()
    }


def _remove(draft: Path, name: str) -> None:
    (draft / name).unlink(missing_ok=True)
    with suppress(OSError):  # An empty folder would be a namespace package.
        for folder in PurePosixPath(name).parents[:-1]:
            (draft / folder).rmdir()


def _build(project: Project, listing: Listing, reader: Reader, draft: Path) -> Contents:
    """Copy the files, and again those that changed meanwhile, until the copy is the project as of one moment."""
    reader.audience_of_root.limit_for_good(draft)
    files: dict[str, Taken | None] = {}
    for passes_left in reversed(range(_PASSES)):
        for source in listing.sources:
            if source.status and source.name not in files:
                files[source.name] = _copy(reader, source, draft / source.name)
        later = _checked_listing(project, listing.partial)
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
    contents = _contents(project, listing, files, reader.audience_of_root)
    _limit_bytecode(draft, files, reader.audience_of_root)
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


def _with_usual_limits(project: Project) -> Project:
    """The project, with the default limits in place of any lower ones."""
    own, usual = project.snapshot, SnapshotSettings()
    settings = dataclasses.replace(
        own, max_mb=max(own.max_mb, usual.max_mb), max_files=max(own.max_files, usual.max_files)
    )
    roomy = copy.copy(project)
    roomy.snapshot = settings
    return roomy


def _tell_of_credentials(names: set[str]) -> None:
    if names:
        say(
            f"warning: A credential is typed into {some(map(printable, sorted(names)))}, so only you can read that "
            "part of the code snapshot. Move the credential to .env, and read it from the environment."
        )


def take_snapshot(project: Project, only_modules: bool = False) -> str | None:
    """Store the project's code unless that very content is stored, and return its id. None if snapshots are off.

    `only_modules` takes just the Python files, even if snapshots are off or the whole is over the project's limits.
    """
    if only_modules:
        project = _with_usual_limits(project)
    elif not project.snapshot.enabled:
        return None
    listing = _checked_listing(project, only_modules)
    folder = project.store.snapshot("new")
    reader = Reader(project.root, folder.parent)
    try:
        files = {source.name: reader.read(source) for source in listing.sources if source.status}
        contents = _contents(project, listing, files, reader.audience_of_root)
        folder = project.store.snapshot(contents.id)
        drafts.mark_used(folder)
        if not _to_restore(folder, contents):
            return folder.name
        with drafts.draft_in(folder.parent) as draft:
            contents = _build(project, listing, reader, draft)
            _tell_of_credentials(reader.with_credentials)
            folder = project.store.snapshot(contents.id)
            if not drafts.publish(draft, folder):
                for name in _to_restore(
                    folder, contents
                ):  # File by file, since jobs may be running from it.
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(draft / name, folder / name)
    except OSError as error:
        raise OrchError(
            f"The code snapshot can't be written to {folder.parent}: {error.strerror}. "
            "Make room there, or set ORCH_DIR to a writable folder."
        ) from None
    return folder.name
