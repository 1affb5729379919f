"""The fsspec store of a mirror: whether it is there, whose it is, and copying to and from it."""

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
from ...experiment.files import CHECKPOINTS
from ...experiment.project_record import CONFIRMATION, RECORD, ProjectIdentity, Sameness
from ...experiment.store import Store
from ...experiment.xp import XP
from ...secrets.audience import audience_for
from ...util import records
from . import mounts

T = TypeVar("T")
RemoteCheckpoints = dict[str, Manifest | str | None]
"""By name, each one's manifest, or what is wrong with that, or None if its upload didn't end."""

PIECE_BYTES = 1 << 18
SYNC_BYTES = 16 << 20
"""A mounted folder takes writes into memory, and would move them all, unseen, at the close."""
SLOWEST_BYTES_PER_SECOND = 100_000
MAX_UNREPORTED_BYTES = 512 << 20
"""An object store's client may send this much before it reports any of it."""

_NAME = re.compile(r"step(\d+)-epoch(\d+)-(\w+)")


def label_of(url: str) -> str:
    """The URL without its credentials."""
    return re.sub(r"//[^/@]*@", "//", url.partition("?")[0])


def name_of(manifest: Manifest) -> str:
    """The name that a checkpoint has in the store."""
    return f"step{manifest.step}-epoch{manifest.epoch}-{manifest.lineage}"


def lineage_of(name: str) -> str:
    return name.rpartition("-")[2]


class TransferWatch:
    """Tells a slow store from one that hangs. One thread copies, and another waits for it."""

    patience_seconds = 60
    """How long a start or an end waits for a store that moves no data."""

    def __init__(self) -> None:
        self._last_moved = time.monotonic()
        self._extra_seconds = 0.0
        self._incoming: Path | None = None
        self._incoming_size = 0

    def note_movement(self, *_: Any, **__: Any) -> None:
        self._last_moved = time.monotonic()

    @contextmanager
    def unreported(self, size: int) -> Iterator[None]:
        """Allow for a client that sends so many bytes without reporting any."""
        self._extra_seconds = min(size, MAX_UNREPORTED_BYTES) / SLOWEST_BYTES_PER_SECOND
        try:
            yield
        finally:
            self.note_movement()
            self._extra_seconds = 0

    def follow(self, path: Path) -> None:
        """Count this file's growth as movement. Not every store calls a download's callback."""
        self._incoming, self._incoming_size = path, 0

    def _has_stalled(self) -> bool:
        with suppress(OSError):
            size = self._incoming.stat().st_size if self._incoming else 0
            if size != self._incoming_size:
                self._incoming_size = size
                self.note_movement()
        return time.monotonic() - self._last_moved > self.patience_seconds + self._extra_seconds

    def wait(self, is_done: Callable[[], bool], progressed: Callable[[], None]) -> None:
        """Wait until `is_done`, or until no data has moved for too long."""
        self.note_movement()
        while not (is_done() or self._has_stalled()):
            progressed()
            time.sleep(0.05)


@contextmanager
def _writing_file(path: Path, readable_as: Path) -> Iterator[Callable[[bytes], object]]:
    """Write a local file that appears once it is whole, to those who may read `readable_as`."""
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

    def __init__(self, url: str, xp: XP, watch: TransferWatch) -> None:
        self.label = label_of(url)
        self.files, self._root = fsspec.core.url_to_fs(url)
        self.files.invalidate_cache()
        self._xp = xp
        self._watch = watch
        self._callback = fsspec.Callback(hooks={"moved": watch.note_movement})
        self._is_folder = isinstance(self.files, LocalFileSystem)
        self._is_sftp = "sftp" in self.files.protocol
        self._made_folders: set[str] = set()

    def _path(self, name: str = "") -> str:
        return posixpath.join(self._root, self._xp.sig, name).rstrip("/")

    # Whose the store is.

    def require_own(self, project: ProjectIdentity) -> ProjectIdentity | None:
        """The store's record of its project, if any. Raises if it is away, or another project's."""
        record = self._read_record(posixpath.join(self._root, RECORD), ProjectIdentity)
        if self._is_folder or self._is_sftp:
            address = self._root if self._is_folder else self.label
            if record:
                mounts.remember(address, Store.of(self._xp))
            else:
                mounts.require_present(self.files, self._root, address, Store.of(self._xp))
        if record and record.match(project) is not Sameness.SAME:
            raise UsageError(
                f"The mirror {self.label} belongs to {record}, and this is {project}. Give this "
                "one a checkpoint.remote of its own. If they are one project, run it once with "
                f"{CONFIRMATION}={record.name}"
            )
        return record

    def claim(self, project: ProjectIdentity) -> None:
        """Make sure that the store is there and this project's, and make the XP's folder in it."""
        record = self.require_own(project)
        self._make_folder(self._path())
        if self._is_sftp and not audience_for(Path("/"), [self._xp.folder]).is_everyone:
            self.files.ftp.chmod(self._path(), 0o700)  # That machine has other groups.
        joined = record.joined(project) if record else project
        if joined == record:
            return
        try:
            self._write_record(posixpath.join(self._root, RECORD), joined, readable_as=Path("/"))
        except PermissionError:
            if record is None:  # Otherwise a colleague's record serves as it is.
                raise
        self.require_own(project)  # Another project may have found the store empty meanwhile.

    # Reading.

    def names_in(self, name: str) -> list[str]:
        try:
            paths = self.files.ls(self._path(name), detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def read_record(self, name: str, kind: type[T]) -> T | None:
        """Read a record as `records.read` does."""
        return self._read_record(self._path(name), kind)

    def _read_record(self, path: str, kind: type[T]) -> T | None:
        try:
            content = self.files.cat_file(path)
        except FileNotFoundError:
            return None
        finally:
            self._watch.note_movement()
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "record")
            copy.write_bytes(content)
            try:
                return records.read(copy, kind)
            except RecordError as error:
                raise type(error)(str(error).replace(str(copy), path)) from None

    def checkpoints(self) -> RemoteCheckpoints:
        """The XP's checkpoints in the store, the furthest first."""
        matches = list(filter(None, map(_NAME.fullmatch, self.names_in(CHECKPOINTS))))
        matches.sort(key=lambda match: (int(match[1]), int(match[2])), reverse=True)
        return {match[0]: self._manifest(match[0]) for match in matches}

    def _manifest(self, checkpoint: str) -> Manifest | str | None:
        try:
            return self.read_record(f"checkpoints/{checkpoint}/{MANIFEST}", Manifest)
        except NewerFormat:
            raise
        except RecordError:
            return f"{MANIFEST} is damaged"

    def download(self, name: str, target: Path) -> None:
        self._watch.follow(target)
        self.files.get_file(self._path(name), str(target), callback=self._callback)
        self._watch.note_movement()

    # Writing.

    def _make_folder(self, path: str) -> None:
        if path not in self._made_folders:  # SFTP asks the server about each folder above it.
            self.files.makedirs(path, exist_ok=True)
            self._made_folders.add(path)

    def write_record(self, name: str, record: object) -> None:
        self._write_record(self._path(name), record, readable_as=self._xp.identity_path)

    def _write_record(self, path: str, record: object, readable_as: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "record")
            records.write(copy, record)
            self._upload(copy, path, readable_as)

    def upload(self, source: Path, name: str) -> None:
        self._upload(source, self._path(name), readable_as=source)

    def _upload(self, source: Path, path: str, readable_as: Path) -> None:
        if self.files.async_impl:  # The clients of object stores send several parts at a time.
            with self._watch.unreported(source.stat().st_size):
                self.files.put_file(str(source), path, callback=self._callback)
            return
        # A piece at a time, since `put_file` of the local and SFTP stores reports no progress.
        self._make_folder(posixpath.dirname(path))
        if self._is_folder:
            writing = _writing_file(Path(path), readable_as)
        else:
            writing = self._writing_stream(path)
        with open(source, "rb") as file, writing as write:
            while piece := file.read(PIECE_BYTES):
                write(piece)
                self._watch.note_movement()
        self._watch.note_movement()

    @contextmanager
    def _writing_stream(self, path: str) -> Iterator[Callable[[bytes], object]]:
        with self.files.open(path, "wb") as stream:
            if self._is_sftp:
                stream.set_pipelined()  # Or each 32 kB would wait for the server's answer.
            yield stream.write
            with self._watch.unreported(stream.tell()):  # A caching store sends it all here.
                stream.close()

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.files.rm_file(self._path(name))
        self._watch.note_movement()

    def delete_folder(self, name: str, first: str) -> None:
        """Delete a folder's files, beginning with `first`, which marks the folder as complete."""
        self.delete(f"{name}/{first}")
        for file in self.names_in(name):
            self.delete(f"{name}/{file}")
        with suppress(OSError, ValueError):
            self.files.rmdir(self._path(name))


@contextmanager
def connected(url: str, xp: XP, watch: TransferWatch) -> Iterator[Remote]:
    """Connect to the store. After an error, fsspec is kept from reusing the connection."""
    remote = Remote(url, xp, watch)
    try:
        yield remote
    except Exception:
        type(remote.files).clear_instance_cache()
        raise
