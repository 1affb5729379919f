"""Taking turns at carrying a launch on.

Claims keep an XP from being submitted twice, so this only saves work. Whoever has news leaves a
note, and whoever holds the lease acts on all the notes. A note is removed only once that is done,
so a holder that is killed loses none.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import RecordError
from ..util import processes, records
from ..util.processes import Process

SILENT_SECONDS = 10
"""A holder that gives no sign of life for so long loses the lease."""
PATIENCE_SECONDS = 60
"""How long to wait for a holder that is alive. It finds the notes when it is done."""
_POLL_SECONDS = 0.1


@dataclass
class Note:
    """News for a launch."""

    ended: list[str] = field(default_factory=list)
    """The XPs whose jobs have ended, each as `launches.label_of` gives it."""
    wants_all: bool = False
    """Whether all the XPs are to be looked at."""


@dataclass
class _Lease:
    holder: Process
    nonce: str = field(default_factory=lambda: os.urandom(6).hex())


class Turns:
    """The lease and the notes in a launch's folder."""

    def __init__(self, folder: Path) -> None:
        self._lease = folder / "lease.json"
        self._notes = folder / "notes"

    def leave(self, note: Note) -> Path:
        """Store a note, and return its file."""
        self._notes.mkdir(exist_ok=True)
        path = self._notes / f"{os.urandom(6).hex()}.json"
        records.write(path, note)
        return path

    def have_notes(self) -> bool:
        return bool(records.names_in(self._notes))

    @contextmanager
    def reading(self) -> Iterator[Note]:
        """Yield all the notes as one. They are removed if the block ends without an error."""
        paths = [self._notes / name for name in records.names_in(self._notes)]
        yield _merged(map(_read_note, paths))
        for path in paths:
            path.unlink(missing_ok=True)

    @contextmanager
    def lease(self, is_needless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Wait for the lease, and hold it during the block. Yields False if it was not obtained.

        Args:
            is_needless: Whether there is no more reason to wait.
        """
        lease = self._obtain(is_needless)
        if lease is None:
            yield False
            return
        done = threading.Event()
        threading.Thread(target=self._show_life, args=[done], daemon=True).start()
        try:
            yield True
        finally:
            done.set()
            if self._current() == lease:
                self._lease.unlink(missing_ok=True)

    def _current(self) -> _Lease | None:
        with suppress(RecordError):
            return records.read(self._lease, _Lease)
        return None

    def _obtain(self, is_needless: Callable[[], bool]) -> _Lease | None:
        lease = _Lease(processes.identify())
        started = changed = time.monotonic()
        last_sign = None
        while not is_needless() and time.monotonic() - started < PATIENCE_SECONDS:
            stat = records.current_stat(self._lease)
            if stat is None:
                if records.create(self._lease, lease):
                    return lease
                continue
            # By this host's own clock, since that of the holder's may differ.
            if stat.st_mtime != last_sign:
                last_sign, changed = stat.st_mtime, time.monotonic()
            current = self._current()
            is_dead = current is not None and processes.is_alive(current.holder) is False
            if is_dead or time.monotonic() - changed > SILENT_SECONDS:
                self._lease.unlink(missing_ok=True)
            else:
                time.sleep(_POLL_SECONDS)
        return None

    def _show_life(self, done: threading.Event) -> None:
        while not done.wait(SILENT_SECONDS / 5):
            with suppress(OSError):
                os.utime(self._lease)


def _read_note(path: Path) -> Note:
    try:
        return records.read(path, Note) or Note()
    except RecordError:
        return Note(wants_all=True)


def _merged(notes: Iterable[Note]) -> Note:
    merged = Note()
    for note in notes:
        merged.ended += note.ended
        merged.wants_all |= note.wants_all
    return merged
