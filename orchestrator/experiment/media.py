"""Text, images and audio that a run has logged: files in its attempt's folder, and a list of what each one is."""

import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import NoneType

from ..util import records
from . import journal, steps
from .journal import Journal, Row

FOLDER, INDEX = "media", "media.jsonl"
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
    kind: str
    """One of SUFFIXES."""
    stage: str
    key: str
    epoch: int | None
    step: int | None
    time: float
    path: Path


class MediaWriter:
    def __init__(self, attempt_folder: Path) -> None:
        self._folder, self._index = attempt_folder / FOLDER, Journal(attempt_folder / INDEX)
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
        """The file is listed only once it is whole. Its name has nothing of the key but letters and digits."""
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
    fits = all(name in row and isinstance(row[name], kind) for name, kind in _FIELDS.items())
    return (
        fits
        and math.isfinite(row["time"])
        and SUFFIXES.get(row["kind"]) == os.path.splitext(row["file"])[1]
    )


def _of_attempt(folder: Path) -> list[Media]:
    with journal.opened(path := folder / INDEX) as file:
        if file is None:
            return []
        journal.header(file, path)
        rows = [
            row
            for block in journal.blocks(file, 0, math.inf)
            for row in journal.parse(block)
            if _is_whole(row)
        ]
    present = set(records.names_in(folder / FOLDER))
    return [
        Media(
            row["kind"],
            row["stage"],
            row["key"],
            row["epoch"],
            row["step"],
            row["time"],
            folder / FOLDER / name,
        )
        for row in rows
        if (name := row["file"]) in present
    ]


def list_media(xp_folder: Path) -> list[Media]:
    """Oldest first. Left out are what came after the step that a later attempt resumed from, and what was redone."""
    attempts = Path(xp_folder, "attempts")
    named = [
        match
        for name in records.names_in(attempts)
        if (match := re.fullmatch(r"(\w+-)?([0-9]+)", name))
    ]
    listed = [
        (match[1], int(match[2]), _of_attempt(attempts / match[0]))
        for match in sorted(named, key=lambda match: (match[1] or "", int(match[2])))
    ]
    if not any(found for _, _, found in listed):
        return []
    starts = [(int(span.path.parent.name), span.first_step) for span in steps.spans(xp_folder)]
    newest = {}
    for stage_only, number, found in listed:
        last_step = min(
            (first for later, first in starts if later > number and not stage_only),
            default=math.inf,
        )
        for media in found:
            if media.step is None or media.step <= last_step:
                newest[media.kind, media.stage, media.key, media.epoch, media.step] = media
    return sorted(newest.values(), key=lambda media: media.time)
