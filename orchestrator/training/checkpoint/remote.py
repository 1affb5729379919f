"""The fsspec store of a mirror: whether it is there, whose it is, and copies whose progress shows."""

import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from ...errors import NewerFormat, RecordError, UsageError
from ...experiment.checkpoints import MANIFEST, Manifest
from ...experiment.project_record import CONFIRMATION, RECORD, Match, ProjectIdentity
from ...experiment.store import Store
from ...experiment.xp import XP
from ...secrets.audience import audience_for
from ...util import records
from . import mounts

T = TypeVar("T")
PATIENCE_SECONDS = 60
"""How long a start or an end waits for a store that moves no data."""
PIECE_BYTES = 1 << 18
SYNC_BYTES = 16 << 20
"""A mounted folder takes writes into memory, and would move them all, unseen, when the file is closed."""
SLOWEST_BYTES_PER_SECOND = 100_000
MAX_UNREPORTED_BYTES = 512 << 20
"""An object store's client may send this much before it reports any of it."""

_NAME = re.compile(r"step(\d+)-epoch(\d+)-(\w+)")


def label_of(url: str) -> str:
    """The URL without its credentials."""
    return re.sub(r"//[^/@]*@", "//", url.partition("?")[0])


def name_of(manifest: Manifest) -> str:
    return f"step{manifest.step}-epoch{manifest.epoch}-{manifest.lineage}"


def lineage_of(name: str) -> str:
    return name.rpartition("-")[2]


class Movement:
    """When data last moved to or from the store. One thread copies, and another waits for it."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._extra_seconds = 0.0
        self._incoming: Path | None = None
        self._incoming_size = 0

    def note(self, *_: Any, **__: Any) -> None:
        self._last = time.monotonic()

    @contextmanager
    def unreported(self, size: int) -> Iterator[None]:
        """Allow for a client that sends this many bytes without a word."""
        self._extra_seconds = min(size, MAX_UNREPORTED_BYTES) / SLOWEST_BYTES_PER_SECOND
        try:
            yield
        finally:
            self.note()
            self._extra_seconds = 0

    def watch(self, path: Path) -> None:
        """Count this file's growth as movement. Not every fsspec store calls the callback of a download."""
        self._incoming, self._incoming_size = path, 0

    def _has_stalled(self) -> bool:
        with suppress(OSError):
            if self._incoming and (size := self._incoming.stat().st_size) != self._incoming_size:
                self._incoming_size = size
                self.note()
        return time.monotonic() - self._last > PATIENCE_SECONDS + self._extra_seconds

    def wait(self, is_done: Callable[[], bool], progressed: Callable[[], None]) -> bool:
        """Wait for `is_done` as long as data moves. False if none has for too long."""
        self.note()
        while not is_done():
            if self._has_stalled():
                return False
            progressed()
            time.sleep(0.05)
        return True


@contextmanager
def _writing_file(path: Path, readable_as: Path) -> Iterator[Callable[[bytes], object]]:
    """A file in a plain folder. It appears once it is whole, to those who may read `readable_as`."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        audience_for(path.parent, [readable_as]).create(draft)
        with open(draft, "wb") as file:

            def write(piece: bytes) -> None:
                file.write(piece)
                if file.tell() % SYNC_BYTES < len(piece):
                    os.fsync(file.fileno())

            yield write
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Remote:
    """One connection to an XP's folder in the store. Names are relative to that folder."""

    def __init__(self, url: str, xp: XP, movement: Movement) -> None:
        self.label, self._xp, self._movement = label_of(url), xp, movement
        self.files, self._top = fsspec.core.url_to_fs(url)
        self.files.invalidate_cache()
        self._callback = fsspec.Callback(hooks={"moved": movement.note})
        self._is_folder = isinstance(self.files, LocalFileSystem)
        self._is_sftp = "sftp" in self.files.protocol
        self._made: set[str] = set()

    def path(self, name: str = "") -> str:
        return posixpath.join(self._top, self._xp.sig, name).rstrip("/")

    def _make_folder(self, path: str) -> None:
        if path not in self._made:  # SFTP asks the server about each folder above it.
            self.files.makedirs(path, exist_ok=True)
            self._made.add(path)

    def _read_record(self, path: str, kind: type[T]) -> T | None:
        try:
            content = self.files.cat_file(path)
        except FileNotFoundError:
            return None
        finally:
            self._movement.note()
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "record")).write_bytes(content)
            try:
                return records.read(copy, kind)
            except RecordError as error:
                raise type(error)(str(error).replace(str(copy), path)) from None

    def read_record(self, name: str, kind: type[T]) -> T | None:
        """As `records.read`."""
        return self._read_record(self.path(name), kind)

    def _write_record(self, path: str, record: object, readable_as: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            records.write(copy := Path(folder, "record"), record)
            self._upload(copy, path, readable_as)

    def write_record(self, name: str, record: object) -> None:
        self._write_record(self.path(name), record, readable_as=self._xp.folder / "xp.json")

    def names_in(self, name: str) -> list[str]:
        try:
            return [
                posixpath.basename(path.rstrip("/"))
                for path in self.files.ls(self.path(name), detail=False)
            ]
        except FileNotFoundError:
            return []

    def require_own(self, project: ProjectIdentity) -> ProjectIdentity | None:
        """The store's record of its project, if it has one. Raises if the store is away, or another project's."""
        record = self._read_record(posixpath.join(self._top, RECORD), ProjectIdentity)
        if self._is_folder or self._is_sftp:
            address, store = self._top if self._is_folder else self.label, Store.of(self._xp)
            if record:
                mounts.remember(address, store)
            else:
                mounts.require_present(self.files, self._top, address, store)
        if record is None:
            return None
        if record.match(project) is not Match.SAME:
            raise UsageError(
                f"The mirror {self.label} belongs to {record}, and this is {project}. Give this one a "
                f"checkpoint.remote of its own. If they are one project, run it once with {CONFIRMATION}={record.name}"
            )
        return record

    def claim(self, project: ProjectIdentity) -> None:
        """Make sure that the store is there and this project's, and make the XP's folder in it."""
        record = self.require_own(project)
        self._make_folder(self.path())
        if self._is_sftp and not audience_for(Path("/"), [self._xp.folder]).is_everyone:
            self.files.ftp.chmod(
                self.path(), 0o700
            )  # The other machine's groups are not this one's.
        joined = record.joined(project) if record else project
        if joined == record:
            return
        try:
            self._write_record(posixpath.join(self._top, RECORD), joined, readable_as=Path("/"))
        except PermissionError:
            if record is None:  # Otherwise a colleague's record serves as it is.
                raise
        self.require_own(
            project
        )  # Another project may have found the store empty at the same time.

    def checkpoints(self) -> dict[str, Manifest | str | None]:
        """Furthest first. None for one whose upload didn't finish, and what is wrong if its manifest is damaged."""
        matches = filter(None, map(_NAME.fullmatch, self.names_in("checkpoints")))
        furthest_first = sorted(
            matches, key=lambda match: (int(match[1]), int(match[2])), reverse=True
        )
        return {match[0]: self._manifest(match[0]) for match in furthest_first}

    def _manifest(self, checkpoint: str) -> Manifest | str | None:
        try:
            return self.read_record(f"checkpoints/{checkpoint}/{MANIFEST}", Manifest)
        except NewerFormat:
            raise
        except RecordError:
            return f"{MANIFEST} is damaged"

    def download(self, name: str, target: Path) -> None:
        self._movement.watch(target)
        self.files.get_file(self.path(name), str(target), callback=self._callback)
        self._movement.note()

    def upload(self, source: Path, name: str) -> None:
        self._upload(source, self.path(name), readable_as=source)

    def _upload(self, source: Path, path: str, readable_as: Path) -> None:
        if self.files.async_impl:  # The clients of object stores send several parts at a time.
            with self._movement.unreported(source.stat().st_size):
                self.files.put_file(str(source), path, callback=self._callback)
            return
        # A piece at a time, since `put_file` of fsspec's local and SFTP stores tells nothing until it is done.
        self._make_folder(posixpath.dirname(path))
        writing = (
            _writing_file(Path(path), readable_as)
            if self._is_folder
            else self._writing_stream(path)
        )
        with open(source, "rb") as file, writing as write:
            while piece := file.read(PIECE_BYTES):
                write(piece)
                self._movement.note()
        self._movement.note()

    @contextmanager
    def _writing_stream(self, path: str) -> Iterator[Callable[[bytes], object]]:
        with self.files.open(path, "wb") as stream:
            if self._is_sftp:
                stream.set_pipelined()  # Or each 32 kB would wait for the server's answer.
            yield stream.write
            with self._movement.unreported(
                stream.tell()
            ):  # A caching store sends the file only now.
                stream.close()

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.files.rm_file(self.path(name))
        self._movement.note()

    def delete_folder(self, name: str, first: str) -> None:
        """`first` is the file that marks it as whole, so that a deletion cut short leaves nothing that looks so."""
        self.delete(f"{name}/{first}")
        for file in self.names_in(name):
            self.delete(f"{name}/{file}")
        with suppress(OSError, ValueError):
            self.files.rmdir(self.path(name))


@contextmanager
def connected(url: str, xp: XP, movement: Movement) -> Iterator[Remote]:
    remote = Remote(url, xp, movement)
    try:
        yield remote
    except Exception:
        type(
            remote.files
        ).clear_instance_cache()  # Or fsspec would hand a broken SFTP connection out again.
        raise
