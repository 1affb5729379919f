"""An XP's tags and notes. They are no part of its config, so they leave the signature alone.

Each change is a numbered record that is never rewritten, so that of two people who tag at once neither is lost.
"""

import getpass
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UsageError
from ..text import masked, shorten
from ..util import records

FOLDER = "annotations"
MAX_TAG = 64
MAX_NOTE = 10_000


@dataclass
class Change:
    author: str
    time: float = field(default_factory=time.time)
    tagged: list[str] = field(default_factory=list)
    untagged: list[str] = field(default_factory=list)
    note: str | None = None
    unnoted: int | None = None


@dataclass
class Note:
    number: int
    text: str
    time: float
    author: str


def _numbers(xp_folder: Path | str) -> list[int]:
    names = records.names_in(f"{xp_folder}/{FOLDER}")
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"[1-9][0-9]*\.json", name))


def _changes(xp_folder: Path | str) -> list[tuple[int, Change]]:
    found = (
        (number, records.read(f"{xp_folder}/{FOLDER}/{number}.json", Change))
        for number in _numbers(xp_folder)
    )
    return [(number, change) for number, change in found if change]


def tags_of(xp_folder: Path | str) -> list[str]:
    tags: set[str] = set()
    for _, change in _changes(xp_folder):
        tags = tags.union(change.tagged).difference(change.untagged)
    return sorted(tags)


def notes_of(xp_folder: Path | str) -> list[Note]:
    """Oldest first. A note keeps its number when others are removed."""
    changes = _changes(xp_folder)
    written = [change for _, change in changes if change.note is not None]
    removed = {change.unnoted for _, change in changes}
    notes = [
        Note(number, one.note or "", one.time, one.author) for number, one in enumerate(written, 1)
    ]
    return [note for note in notes if note.number not in removed]


def _author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def _append(xp_folder: Path, change: Change) -> None:
    (xp_folder / FOLDER).mkdir(exist_ok=True)
    number = max(_numbers(xp_folder), default=0) + 1
    while not records.create(xp_folder / FOLDER / f"{number}.json", change):
        number += 1


def check_tags(tags: Sequence[str]) -> None:
    for tag in tags:
        if (
            not isinstance(tag, str)
            or not 0 < len(tag) <= MAX_TAG
            or not tag.isprintable()
            or re.search("[ ,]", tag)
        ):
            raise UsageError(
                f"{shorten(repr(tag))} can't be a tag: a tag is one word of up to {MAX_TAG} characters, without a "
                "comma. Give several as separate words, and longer text to `orch note`."
            )


def change_tags(xp_folder: Path, tags: Sequence[str], remove: bool = False) -> None:
    check_tags(tags)
    present = tags_of(xp_folder)
    if changed := sorted({tag for tag in map(masked, tags) if (tag in present) == remove}):
        _append(
            xp_folder,
            Change(_author(), untagged=changed) if remove else Change(_author(), tagged=changed),
        )


def add_note(xp_folder: Path, text: str) -> None:
    if not isinstance(text, str):
        raise UsageError(f"{shorten(repr(text))} can't be a note. Give it as text.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if not text:
        raise UsageError("The note is empty. Give it some text.")
    if len(text) > MAX_NOTE:
        raise UsageError(
            f"The note has over {MAX_NOTE:,} characters, the limit for one. Split it, or name a file."
        )
    _append(xp_folder, Change(_author(), note=masked(text)))


def remove_note(xp_folder: Path, number: int) -> None:
    numbers = [note.number for note in notes_of(xp_folder)]
    if number not in numbers:
        has = f"Its notes are: {', '.join(map(str, numbers))}." if numbers else "It has none."
        raise UsageError(f"XP {xp_folder.name} has no note {number}. {has}")
    _append(xp_folder, Change(_author(), unnoted=number))
