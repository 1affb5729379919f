"""Listing what `orch gc` could delete, and what it holds back. Changes nothing."""

import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import RecordError
from ..experiment.annotations import notes_of, tags_of
from ..experiment.grid_names import grid_files
from ..experiment.project import Project
from ..text import count, some
from ..tracking.names import name_of
from . import disk
from .retention import old_checkpoints
from .survey import UNREADABLE, Survey, find_busy, take_survey

KINDS = ("xps", "checkpoints", "snapshots", "leftovers")
"""In the order of deletion: an XP that goes can leave a snapshot unused."""
DEAD_AFTER_SECONDS = 86400
SUBMISSION_SECONDS = 600
"""How long a launcher may take from making or touching a folder to claiming the attempt that needs it."""

_RECORD_DRAFT = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")


@dataclass
class Item:
    kind: str
    path: Path
    bytes: int
    changed: float
    note: str = ""
    sig: str | None = None
    """The XP that it is, or is part of."""
    deleted: bool = False
    reason: str | None = None
    """Why it is still there although its deletion was confirmed."""
    failed: bool = False

    def record(self) -> dict[str, Any]:
        keys = ("kind", "path", "sig", "bytes", "changed", "note", "deleted", "reason")
        return {key: getattr(self, key) for key in keys} | {"path": str(self.path)}


@dataclass
class Kept:
    kind: str
    path: Path
    reason: str


def total_bytes(items: Iterable[Item]) -> int:
    """A checkpoint that is listed together with its XP counts once."""
    sizes = {item.path: item.bytes for item in items}
    return sum(size for path, size in sizes.items() if not any(parent in sizes for parent in path.parents))


@dataclass
class Garbage:
    """What `gc` found, and what became of it."""

    folder: Path
    items: list[Item] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    """What would be listed if it weren't in use, or in doubt."""
    notes: list[str] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[Item]:
        return [item for item in self.items if item.kind == kind]

    @property
    def freed(self) -> int:
        return total_bytes(item for item in self.items if item.deleted)

    def record(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder),
            "items": [item.record() for item in self.items],
            "kept": [{"kind": one.kind, "path": str(one.path), "reason": one.reason} for one in self.kept],
            "notes": self.notes,
            "bytes": total_bytes(self.items),
            "freed": self.freed,
        }


@dataclass(frozen=True)
class Choice:
    kinds: Collection[str] = KINDS
    older_than: float = 0.0
    """In seconds."""
    forget: Collection[str] = ()
    """Grids whose records no longer count."""


def age_of(path: Path) -> float:
    try:
        return time.time() - path.lstat().st_mtime
    except OSError:
        return 0.0


def _doubt(unread: list[str]) -> str | None:
    return f"a record may name it: {unread[0]}" if unread else None


def why_needed(survey: Survey, sig: str) -> str | None:
    """Why another XP may need this one's checkpoints."""
    if heirs := survey.heirs.get(sig):
        return f"{some(sorted(heirs))} continue{'s' * (len(heirs) == 1)} from it"
    return _doubt([*survey.unread_attempts, *survey.unread_sources])


def why_xp_stays(survey: Survey, sig: str, now_at: Path, forget: Collection[str] = ()) -> str | None:
    if grids := survey.grids_of(sig, forget):
        return f"it is in the grid {some(grids)}"
    try:
        if tags := tags_of(now_at):
            return f"it has the tag {some(tags)}"
        if notes_of(now_at):
            return "it has a note"
    except RecordError as error:
        return str(error)
    return why_needed(survey, sig) or _doubt(survey.unread_grids)


def why_shared_stays(survey: Survey, path: Path, now_at: Path, going: Collection[str] = ()) -> str | None:
    """For a snapshot, provenance or submission folder. `going` are XPs whose attempts don't count."""
    if users := survey.users.get(path, set()).difference(going):
        return f"{some(sorted(users))} use{'s' * (len(users) == 1)} it"
    if age_of(now_at) < SUBMISSION_SECONDS:  # A launcher touches it first, and only then claims its attempts.
        return f"a launcher took it in the last {SUBMISSION_SECONDS // 60} minutes, and may still be submitting"
    return _doubt(survey.unread_attempts)


class Lister:
    """One look at the store."""

    def __init__(self, project: Project, choice: Choice) -> None:
        self.store, self.choice = project.store, choice
        self.survey = take_survey(project)
        self.busy = find_busy(self.survey) if set(choice.kinds) != {"snapshots"} else {}
        self.found = Garbage(self.store.folder)
        self._going: set[str] = set()
        for kind, look in zip(KINDS, (self._xps, self._checkpoints, self._snapshots, self._leftovers), strict=True):
            if kind in choice.kinds:
                look()
        if unread := [*self.survey.unread_attempts, *self.survey.unread_sources, *self.survey.unread_grids]:
            self.found.notes.append(
                f"Whatever these records may name is kept: {some(dict.fromkeys(unread), 3)}. "
                "Mend each, or remove its file or its XP's folder."
            )

    def _add(self, kind: str, path: Path, note: str = "", sig: str | None = None, stays: str | None = None) -> bool:
        if stays or not disk.is_direct(path):
            self.found.kept.append(Kept(kind, path, stays or "it is a symlink, or lies behind one"))
            return False
        size, changed = disk.measure(path)
        if self.choice.older_than and time.time() - changed < self.choice.older_than:
            return False
        self.found.items.append(Item(kind, path, size, changed, note, sig))
        return True

    def _xps(self) -> None:
        survey, forget = self.survey, self.choice.forget
        for sig in sorted(survey.sigs):
            if survey.grids_of(sig, forget):
                continue
            xp, name = self.store.xp(sig), ""
            stays = self.busy.get(sig) or why_xp_stays(survey, sig, xp.folder, forget)
            if not stays and not survey.attempts[sig] and age_of(xp.folder) < SUBMISSION_SECONDS:
                stays = "it was just made, and a launcher may be about to start it"
            with suppress(*UNREADABLE):
                name = name_of(xp.identity.delta) or "the defaults"
            if self._add("xps", xp.folder, name, sig, stays):
                self._going.add(sig)
        for grid in forget:
            if grid in survey.members:
                for path in (self.store.folder / "grids" / name for name in (f"{grid}.json", grid)):  # Dora's too.
                    if path.exists() and disk.is_direct(path):  # Whatever its age: it was asked for by name.
                        what = "the record of a forgotten grid"
                        self.found.items.append(Item("xps", path, *disk.measure(path), what))
        with_file = grid_files(survey.project)
        for grid, sigs in survey.members.items():
            held = [sig for sig in sigs & survey.sigs if not set(survey.grids_of(sig)) & set(with_file)]
            if held and grid not in forget:
                self.found.notes.append(
                    f"The grid {grid!r} has no file in {survey.project.grids}: it was removed, or is run from "
                    f"elsewhere. Its record keeps {count(len(held), 'XP')}. To let them go, add --forget {grid!r}."
                )

    def _checkpoints(self) -> None:
        for sig, attempts in self.survey.attempts.items():
            xp = self.store.xp(sig)
            try:
                old, stays = old_checkpoints(xp, attempts), self.busy.get(sig) or why_needed(self.survey, sig)
            except UNREADABLE as error:
                self._add("checkpoints", xp.folder / "checkpoints", stays=f"what to keep can't be told: {error}")
                continue
            if old and stays:
                self._add("checkpoints", xp.folder / "checkpoints", stays=stays)
                continue
            for path in old:
                self._add("checkpoints", path, sig=sig)

    def _shared(self, kind: str, path: Path, note: str) -> None:
        users = self.survey.users.get(path, set())
        if users <= self._going:
            stays = why_shared_stays(self.survey, path, path, self._going)
            self._add(kind, path, f"only together with {some(sorted(users), 3)}" if users else note, stays=stays)

    def _snapshots(self) -> None:
        for folder in ("snapshots", "provenance"):
            for path in disk.entries(self.store.folder / folder):
                if not path.name.startswith(".") and path.is_dir():
                    self._shared("snapshots", path, "")

    def _hidden_files(self) -> Iterator[tuple[Path, str | None]]:
        """Only names that orch gives, in places where it gives them: an XP's folder also holds the user's files."""
        top = self.store.folder
        for folder in ("", "xps", "grids", "snapshots", "provenance", "submissions"):
            for path in disk.entries(top / folder):
                is_own = re.fullmatch(r"\..+\.(trash|aside)|\.draft-[0-9a-f]+", path.name)
                if _RECORD_DRAFT.fullmatch(path.name) or (folder and is_own):
                    yield path, None
        for sig in sorted(self.survey.sigs - set(self.busy)):
            xp = top / "xps" / sig
            for place in (xp, *disk.entries(xp / "attempts"), xp / "checkpoints"):
                for path in disk.entries(place):
                    is_save = place.name == "checkpoints" and re.match(r"\.\d+-\d+-step\d+\.", path.name)
                    if is_save or _RECORD_DRAFT.fullmatch(path.name):
                        yield path, sig

    def _leftovers(self) -> None:
        for path, sig in self._hidden_files():
            if path.suffix == ".trash":
                self._add("leftovers", path, "half deleted", sig)
            elif path.suffix == ".aside":
                with suppress(OSError):  # Renaming sets the ctime alone.
                    if time.time() - path.lstat().st_ctime > DEAD_AFTER_SECONDS:
                        self._add("leftovers", path, "set aside by an earlier gc", sig)
            elif time.time() - disk.measure(path)[1] > DEAD_AFTER_SECONDS and path.exists():
                self._add("leftovers", path, "half written", sig)
        for path in disk.entries(self.store.folder / "submissions"):
            if not path.name.startswith(".") and path.is_dir() and age_of(path) > DEAD_AFTER_SECONDS:
                self._shared("leftovers", path, "no attempt names it")
