"""The text, images and audio that a run has logged: files, and an index of what each one is."""

import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType

from ..util import records
from . import files, journal, steps
from .journal import Journal, Row

SUFFIXES = {"text": ".txt", "image": ".png", "audio": ".wav"}

_FIELDS: dict[str, type | tuple[type, ...]] = {
    "kind": str,
    "stage": str,
    "key": str,
    "epoch": (int, NoneType),
    "step": (int, NoneType),
    "time": float,
    "file": str,
}


@dataclass(frozen=True)
class Media:
    """One logged text, image or sound."""

    kind: str
    """One of SUFFIXES."""
    stage: str
    key: str
    epoch: int | None
    step: int | None
    time: float
    path: Path


class MediaWriter:
    """Stores an attempt's media."""

    def __init__(self, attempt_folder: Path) -> None:
        self._folder = attempt_folder / files.MEDIA
        self._index = Journal(attempt_folder / files.MEDIA_INDEX)
        self._count = len(records.names_in(self._folder))

    def write(
        self,
        kind: str,
        stage: str,
        key: str,
        content: bytes,
        epoch: int | None,
        step: int | None,
        when: float | None = None,
    ) -> Path:
        """Store a file, list it once it is whole, and return its path."""
        self._count += 1
        hint = "-".join(re.findall("[A-Za-z0-9]+", key))[:40]
        path = self._folder / f"{self._count:06}-{hint or kind}{SUFFIXES[kind]}"
        self._folder.mkdir(exist_ok=True)
        try:
            path.write_bytes(content)
        except OSError:
            with suppress(OSError):
                path.unlink()
            raise
        row = {"kind": kind, "stage": stage, "key": key, "epoch": epoch, "step": step}
        self._index.add(row | {"time": time.time() if when is None else when, "file": path.name})
        self._index.flush()
        return path

    def sync(self) -> None:
        self._index.sync()

    def close(self) -> None:
        self._index.close()


def _is_whole(row: Row) -> bool:
    if not all(name in row and isinstance(row[name], kind) for name, kind in _FIELDS.items()):
        return False
    suffix = os.path.splitext(row["file"])[1]
    return math.isfinite(row["time"]) and SUFFIXES.get(row["kind"]) == suffix


def _media_of(attempt_folder: Path) -> list[Media]:
    path, folder = attempt_folder / files.MEDIA_INDEX, attempt_folder / files.MEDIA
    with journal.opened(path) as file:
        if file is None:
            return []
        journal.header(file, path)  # Raises if a later orch wrote the file.
        rows = list(filter(_is_whole, journal.rows(file)))
    present = set(records.names_in(folder))
    return [
        Media(**{name: row[name] for name in _FIELDS if name != "file"}, path=folder / row["file"])
        for row in rows
        if row["file"] in present
    ]


def list_media(xp_folder: Path) -> list[Media]:
    """Return an XP's media, oldest first.

    What came after the step that a later attempt resumed from is left out, as is what was redone.

    Args:
        xp_folder: The XP's folder, such as `status.folder`.
    """
    attempts = Path(xp_folder, files.ATTEMPTS)
    by_attempt = {}
    for name in records.names_in(attempts):
        match = re.fullmatch(r"(\w+-|)([0-9]+)", name)
        if match and (logged := _media_of(attempts / name)):
            by_attempt[match[1], int(match[2])] = logged
    spans = steps.spans(xp_folder) if by_attempt else []
    newest = {}
    for (single_stage, number), logged in sorted(by_attempt.items()):
        later = [span.first_step for span in spans if int(span.path.parent.name) > number]
        last_step = min(later) if later and not single_stage else math.inf
        for media in logged:
            if media.step is None or media.step <= last_step:
                newest[media.kind, media.stage, media.key, media.epoch, media.step] = media
    return sorted(newest.values(), key=lambda media: media.time)
