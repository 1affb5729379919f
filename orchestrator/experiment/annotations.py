"""An XP's tags and notes. They are no part of its config, so they leave the signature alone.

Each edit is a numbered record that is never rewritten, so when two people tag at once, neither's
tag is lost.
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
from . import files

MAX_TAG = 64
MAX_NOTE = 10_000


@dataclass
class _Edit:
    """One change to an XP's tags or notes."""

    author: str
    time: float = field(default_factory=time.time)
    tagged: list[str] = field(default_factory=list)
    untagged: list[str] = field(default_factory=list)
    note: str | None = None
    unnoted: int | None = None


@dataclass
class Note:
    """A note on an XP. It keeps its number when others are removed."""

    number: int
    text: str
    time: float
    author: str


def _numbers(xp_folder: Path) -> list[int]:
    names = records.names_in(xp_folder / files.ANNOTATIONS)
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"[1-9][0-9]*\.json", name))


def _edits(xp_folder: Path) -> list[_Edit]:
    folder = xp_folder / files.ANNOTATIONS
    edits = (records.read(folder / f"{number}.json", _Edit) for number in _numbers(xp_folder))
    return list(filter(None, edits))


def tags_of(xp_folder: Path) -> list[str]:
    """Return an XP's tags, sorted."""
    tags: set[str] = set()
    for edit in _edits(xp_folder):
        tags = tags.union(edit.tagged).difference(edit.untagged)
    return sorted(tags)


def notes_of(xp_folder: Path) -> list[Note]:
    """Return an XP's notes, oldest first."""
    edits = _edits(xp_folder)
    removed = {edit.unnoted for edit in edits}
    written = [edit for edit in edits if edit.note is not None]
    return [
        Note(number, edit.note or "", edit.time, edit.author)
        for number, edit in enumerate(written, 1)
        if number not in removed
    ]


def _author() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return str(os.getuid())


def _append(xp_folder: Path, edit: _Edit) -> None:
    (xp_folder / files.ANNOTATIONS).mkdir(exist_ok=True)
    number = max(_numbers(xp_folder), default=0) + 1
    while not records.create(xp_folder / files.ANNOTATIONS / f"{number}.json", edit):
        number += 1


def check_tags(tags: Sequence[str]) -> None:
    """Raise `UsageError` unless each is a valid tag."""
    for tag in tags:
        is_word = isinstance(tag, str) and tag.isprintable() and not re.search("[ ,]", tag)
        if not (is_word and 0 < len(tag) <= MAX_TAG):
            raise UsageError(
                f"{shorten(repr(tag))} can't be a tag: a tag is one word of up to {MAX_TAG} "
                "characters, without a comma. Give several as separate words, "
                "and longer text to `orch note`."
            )


def change_tags(xp_folder: Path, tags: Sequence[str], remove: bool = False) -> None:
    """Add tags to an XP, or remove them. Secrets in them are masked."""
    check_tags(tags)
    present = set(tags_of(xp_folder))
    given = set(map(masked, tags))
    if remove and given & present:
        _append(xp_folder, _Edit(_author(), untagged=sorted(given & present)))
    elif not remove and given - present:
        _append(xp_folder, _Edit(_author(), tagged=sorted(given - present)))


def add_note(xp_folder: Path, text: str) -> None:
    """Add a note to an XP. Secrets in it are masked."""
    if not isinstance(text, str):
        raise UsageError(f"{shorten(repr(text))} can't be a note. Give it as text.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if not text:
        raise UsageError("The note is empty. Give it some text.")
    if len(text) > MAX_NOTE:
        raise UsageError(
            f"The note has over {MAX_NOTE:,} characters, the limit for one. "
            "Split it, or name a file."
        )
    _append(xp_folder, _Edit(_author(), note=masked(text)))


def remove_note(xp_folder: Path, number: int) -> None:
    """Remove the note with this number, or raise `UsageError` if there is none."""
    numbers = [note.number for note in notes_of(xp_folder)]
    if number not in numbers:
        has = f"Its notes are: {', '.join(map(str, numbers))}." if numbers else "It has none."
        raise UsageError(f"XP {xp_folder.name} has no note {number}. {has}")
    _append(xp_folder, _Edit(_author(), unnoted=number))
