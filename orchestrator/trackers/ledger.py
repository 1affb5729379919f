"""What one destination has of one XP, and who is sending it now.

Entries are numbered. Creating the next one with a hard link is the claim, and a holder that finds a
later entry has lost it. So two processes never write to one run, and no lock outlives a process
that was killed.
"""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..errors import NewerFormat, OrchError, RecordError
from ..experiment.attempt import SILENT_AFTER_SECONDS
from ..experiment.store import Store
from ..util import processes, records

RENEW_SECONDS = 30


class Busy(OrchError):
    """Another process is sending this XP to this destination."""

    holder_follows = False


@dataclass
class LedgerEntry:
    """The stored record of what was sent."""

    holder: processes.Process | None = None
    follows: bool = False
    """The holder is an `orch sync --follow`, which sees the XP to its end."""
    renewed: float = 0
    fingerprint: str | None = None
    """Of the XP as it was when all of it had arrived."""
    described: str | None = None
    """A hash of the config, tags and notes that were sent."""
    marks: dict[str, list[Any]] = field(default_factory=dict)
    """Each track's last point that was sent."""
    place: dict[str, Any] = field(default_factory=dict)

    @property
    def is_held(self) -> bool:
        """Whether a process has the claim. It renews that as it works, so a hung one loses it."""
        if self.holder is None or time.time() - self.renewed > SILENT_AFTER_SECONDS:
            return False
        return processes.is_alive(self.holder) is not False


class Ledger:
    """The newest entry of one run at one destination."""

    def __init__(self, store: Store, destination: str, run_id: str) -> None:
        key = hashlib.sha1(destination.encode(errors="backslashreplace")).hexdigest()[:12]
        self._folder = store.folder / "trackers" / "sent" / key / run_id
        self._number, self.entry = self._read()

    def claim(self, follows: bool = False) -> None:
        """Become the one process that may write to the run, or raise Busy."""
        number, entry = self._read()
        if entry.is_held:
            raise self._busy()
        me = processes.identify()
        entry = replace(entry, holder=me, follows=follows, renewed=time.time(), fingerprint=None)
        self._folder.mkdir(parents=True, exist_ok=True)
        is_created = records.create(self._path(number + 1), entry)
        numbers = self._numbers()
        if not is_created or max(numbers) > number + 1:
            raise self._busy()
        self._number, self.entry = number + 1, entry
        for earlier in numbers:
            if earlier <= number:
                self._path(earlier).unlink(missing_ok=True)

    def save(self) -> None:
        """Store the entry, or raise Busy if the claim has passed to another process."""
        if max(self._numbers(), default=0) != self._number:
            raise self._busy()
        self.entry.renewed = time.time()
        records.write(self._path(self._number), self.entry)

    def renew(self) -> None:
        """Keep the claim alive. Call it before writing to the run."""
        if time.time() - self.entry.renewed > RENEW_SECONDS:
            self.save()

    def release(self) -> None:
        self.entry.holder = None
        with suppress(Busy):
            self.save()

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.json"

    def _numbers(self) -> list[int]:
        stems = (name.removesuffix(".json") for name in records.names_in(self._folder))
        return [int(stem) for stem in stems if stem.isdecimal()]

    def _read(self) -> tuple[int, LedgerEntry]:
        """Read the newest entry. A damaged one is empty: the run is found again, or made anew."""
        number = max(self._numbers(), default=0)
        try:
            return number, records.read(self._path(number), LedgerEntry) or LedgerEntry()
        except NewerFormat:
            raise
        except RecordError:
            return number, LedgerEntry()

    def _busy(self) -> Busy:
        _, entry = self._read()
        holder = entry.holder
        who = f"Process {holder['pid']} on {holder['host']}" if holder else "Another process"
        busy = Busy(f"{who} is sending it.")
        busy.holder_follows = entry.is_held and entry.follows
        return busy
