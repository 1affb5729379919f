"""The list of an XP's attempts, which reads only those that are asked for."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..errors import RecordError
from ..util import records
from . import files
from .attempt import TRAIN, Attempt, ExitRecord, is_current, mode_of
from .dora_format import DoraAttempt

_FOLDER_NAME = re.compile(r"(?:([\w.]+)-)?([0-9]+)")
_DORAS_FOLDER = (0, "0")


class Outline(NamedTuple):
    """The little that a table of many XPs needs of an XP's newest attempt."""

    number: int
    token: str
    exit_record: ExitRecord | None
    """None also if this host has cached that there is none."""
    first_created: float
    """When the XP's first attempt was."""


class AttemptList:
    """The attempts that an XP had when this was made. Each one's record is read at most once.

    A folder without a record, such as a claim that is half made, is no attempt. Dora's last job
    counts as training attempt 0.
    """

    def __init__(self, xp_folder: Path) -> None:
        self._xp_folder, self._folder = xp_folder, f"{xp_folder}/{files.ATTEMPTS}"
        self._records: dict[str, Attempt | None] = {}
        self._by_kind: dict[str, list[tuple[int, str]]] = {}
        """The number and the name of each folder."""
        for name in records.names_in(self._folder):
            if match := _FOLDER_NAME.fullmatch(name):
                self._by_kind.setdefault(match[1] or TRAIN, []).append((int(match[2]), name))

    def _read(self, name: str) -> Attempt | None:
        if name not in self._records:
            self._records[name] = Attempt.read(self._xp_folder.joinpath(files.ATTEMPTS, name))
        return self._records[name]

    def newest_first(self, kind: str = TRAIN) -> Iterator[Attempt]:
        """Yield the attempts of a kind, reading each only when it is reached."""
        folders = sorted(self._by_kind.get(kind, ()), reverse=True)
        has_any = False
        for _, name in folders:
            if attempt := self._read(name):
                has_any = True
                yield attempt
        may_have_doras = kind == TRAIN and (_DORAS_FOLDER in folders or not has_any)
        if may_have_doras and (doras := DoraAttempt.of(self._xp_folder)):
            yield doras

    def latest(self, kind: str = TRAIN) -> Attempt | None:
        return next(self.newest_first(kind), None)

    def all(self) -> list[Attempt]:
        """Return the training attempts and then those of each other kind, oldest first."""
        kinds = [TRAIN, *sorted(self._by_kind.keys() - {TRAIN})]
        return [attempt for kind in kinds for attempt in [*self.newest_first(kind)][::-1]]

    def first(self) -> Attempt | None:
        """Return the first of `all`, if possible without reading the others."""
        oldest = min(self._by_kind.get(TRAIN, ()), default=_DORAS_FOLDER)
        attempt = None if oldest == _DORAS_FOLDER else self._read(oldest[1])
        return attempt or next(iter(self.all()), None)

    def outline(self, kind: str) -> Outline | None:
        """Outline the newest attempt of a kind. The spec of one that completed is not parsed."""
        number, name = max(self._by_kind.get(kind, ()), default=_DORAS_FOLDER)
        folder = f"{self._folder}/{name}"
        exit_record = files.peek(folder, files.EXIT_RECORD, ExitRecord) if number else None
        stamp = exit_record.spec if exit_record else None
        if stamp and is_current(stamp, folder):
            token, created = stamp["token"], stamp["created"]
        elif latest := self.latest(kind):
            if latest.number != number or not number:
                number, exit_record = latest.number, latest.peek_exit_record()
            token, created = latest.spec.token, latest.spec.created
        else:
            return None
        is_first = kind == TRAIN and len(self._by_kind.get(kind, ())) <= 1
        first = None if is_first else self.first()
        return Outline(number, token, exit_record, first.spec.created if first else created)

    def has_mode(self, mode: str) -> bool:
        """Whether there is an attempt of `orch eval`, `predict` or `export`. Reads no record."""
        return any(mode_of(kind) == mode for kind in self._by_kind)

    def main_kind(self) -> str:
        """Return the kind whose state is the XP's: training, unless it has only ever run a stage.

        That happens with `execute_only` and `continue_from`.
        """
        if not self._by_kind or TRAIN in self._by_kind:
            return TRAIN
        kind = max(self._by_kind)
        if mode_of(kind):  # The XP stands for a checkpoint from elsewhere. Hashes have no order.
            with suppress(RecordError, ValueError):
                return max(self.all(), key=lambda attempt: attempt.spec.created).spec.kind
        return kind
