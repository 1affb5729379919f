"""Listing what `orch gc` could delete, and what it holds back. Changes nothing."""

import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import RecordError
from ..experiment.annotations import notes_of, tags_of
from ..experiment.owners import other_owner_of_file, other_owner_of_xp
from ..experiment.xp import XP
from ..project.grid_names import grid_files
from ..project.project import Project
from ..states.names import name_of
from ..text import count, some
from . import disk
from .listing import KINDS, Garbage, Item, Kept
from .results import has_results
from .retention import old_checkpoints
from .survey import UNREADABLE, Survey, find_busy, replaced_xps, take_survey

DEAD_AFTER_SECONDS = 86400
SUBMISSION_SECONDS = 600
"""How long a launcher may take from making or touching a folder to claiming the attempt that needs it."""
HAS_RESULTS = "it has results. To delete it, give gc its signature, or a --where that it meets"

_RECORD_DRAFT = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")


@dataclass(frozen=True)
class Choice:
    kinds: Collection[str] = KINDS
    older_than: float = 0.0
    """In seconds."""
    forget: Collection[str] = ()
    """Grids whose records no longer count."""
    sigs: Collection[str] | None = None
    """The XPs that were named or matched. Only these are looked at, and only these can go with their results."""

    def covers(self, sig: str) -> bool:
        return self.sigs is None or sig in self.sigs


def age_of(path: Path) -> float:
    try:
        return time.time() - path.lstat().st_mtime
    except OSError:
        return 0.0


def _doubt(unread: list[str]) -> str | None:
    return f"a record may name it: {unread[0]}" if unread else None


def _belongs_to(owner: str | None) -> str | None:
    return owner and f"it belongs to {owner}"


def _name(xp: XP) -> str:
    with suppress(*UNREADABLE):
        return name_of(xp.identity.delta) or "the defaults"
    return ""


def why_needed(survey: Survey, sig: str, going: Collection[str] = ()) -> str | None:
    """Why another XP may need this one's checkpoints. `going` are XPs that don't count."""
    if heirs := survey.heirs.get(sig, set()).difference(going):
        return f"{some(sorted(heirs))} continue{'s' * (len(heirs) == 1)} from it"
    return _doubt([*survey.unread_attempts, *survey.unread_sources])


def why_xp_stays(
    survey: Survey, sig: str, now_at: Path, forget: Collection[str] = ()
) -> str | None:
    """What keeps an XP even if it is named, other than the XPs that continue from it."""
    if grids := survey.grids_of(sig, forget):
        return f"it is in the grid {some(grids)}"
    try:
        if tags := tags_of(now_at):
            return f"it has the tag {some(tags)}"
        if notes_of(now_at):
            return "it has a note"
    except RecordError as error:
        return str(error)
    return _doubt(survey.unread_grids)


def why_shared_stays(
    survey: Survey, path: Path, now_at: Path, going: Collection[str] = ()
) -> str | None:
    """For a snapshot, provenance or submission folder. `going` are XPs whose attempts don't count."""
    if users := survey.users.get(path, set()).difference(going):
        return f"{some(sorted(users))} use{'s' * (len(users) == 1)} it"
    if (
        age_of(now_at) < SUBMISSION_SECONDS
    ):  # A launcher touches it first, and only then claims its attempts.
        return f"a launcher took it in the last {SUBMISSION_SECONDS // 60} minutes, and may still be submitting"
    unread = [cause for name, cause in survey.unread_users.items() if name not in going]
    return _doubt([*survey.unread_attempts, *unread])


class Lister:
    """One look at the store."""

    def __init__(self, project: Project, choice: Choice) -> None:
        self.store, self.choice = project.store, choice
        self.survey = take_survey(project)
        self.busy = find_busy(self.survey) if set(choice.kinds) != {"snapshots"} else {}
        self.found = Garbage(self.store.folder)
        self._going: set[str] = set()
        looks = (self._xps, self._replaced, self._checkpoints, self._snapshots, self._leftovers)
        for kind, look in zip(KINDS, looks, strict=True):
            if kind in choice.kinds:
                look()
        if unread := [
            *self.survey.unread_attempts,
            *self.survey.unread_sources,
            *self.survey.unread_grids,
        ]:
            self.found.notes.append(
                f"Whatever these records may name is kept: {some(dict.fromkeys(unread), 3)}. "
                "Mend each, or remove its file or its XP's folder."
            )

    def _add(
        self,
        kind: str,
        path: Path,
        note: str = "",
        sig: str | None = None,
        stays: str | None = None,
    ) -> bool:
        if stays or not disk.is_direct(path):
            self.found.kept.append(Kept(kind, path, stays or "it is a symlink, or lies behind one"))
            return False
        size, changed = disk.measure(path)
        if self.choice.older_than and time.time() - changed < self.choice.older_than:
            return False
        self.found.items.append(Item(kind, path, size, changed, note, sig))
        return True

    def _why_kept(self, xp: XP) -> str | None:
        survey, sig = self.survey, xp.sig
        reason = _belongs_to(other_owner_of_xp(xp)) or self.busy.get(sig)
        if reason := reason or why_xp_stays(survey, sig, xp.folder, self.choice.forget):
            return reason
        if not survey.attempts[sig] and age_of(xp.folder) < SUBMISSION_SECONDS:
            return "it was just made, and a launcher may be about to start it"
        try:
            return (
                HAS_RESULTS
                if self.choice.sigs is None and has_results(xp, survey.attempts[sig])
                else None
            )
        except UNREADABLE as error:
            return f"it may have results: {error}"

    def _xps(self) -> None:
        survey, choice = self.survey, self.choice
        if choice.sigs is None:
            sigs = [sig for sig in survey.sigs if not survey.grids_of(sig, choice.forget)]
        else:
            sigs = [sig for sig in choice.sigs if sig in survey.sigs]
        # An XP can go together with those that continue from it, so they are decided first.
        waiting = set(sigs)
        while waiting:
            ready = [
                sig for sig in waiting if waiting.isdisjoint(survey.heirs.get(sig, ()))
            ] or list(waiting)
            waiting.difference_update(ready)
            for xp in map(self.store.xp, sorted(ready)):
                needed = why_needed(survey, xp.sig, self._going)
                stays = self._why_kept(xp)
                if stays in (None, HAS_RESULTS):  # Naming it would not help while it is needed.
                    stays = needed or stays
                if self._add("xps", xp.folder, _name(xp), xp.sig, stays):
                    self._going.add(xp.sig)
        self._grid_records()

    def _grid_records(self) -> None:
        survey, forget = self.survey, self.choice.forget
        for grid in (grid for grid in forget if grid in survey.members):
            for path in (
                self.store.folder / "grids" / name for name in (f"{grid}.json", grid)
            ):  # Dora's too.
                if path.exists() and disk.is_direct(
                    path
                ):  # Whatever its age: it was asked for by name.
                    self.found.items.append(
                        Item("xps", path, *disk.measure(path), "the record of a forgotten grid")
                    )
        files = grid_files(survey.project)
        with_file = {
            grid for grid in survey.members if grid in files or grid.rpartition("@")[0] in files
        }
        for grid, sigs in survey.members.items():
            held = [sig for sig in sigs & survey.sigs if not set(survey.grids_of(sig)) & with_file]
            if held and grid not in forget:
                self.found.notes.append(
                    f"The grid {grid!r} has no file in {survey.project.grids}: it was removed, or is run from "
                    f"elsewhere. Its record keeps {count(len(held), 'XP')}. To let them go, add --forget {grid!r}."
                )

    def _replaced(self) -> None:
        for xp in replaced_xps(self.store):
            sig = xp.folder.name.partition("-")[0]
            if not self.choice.covers(sig):
                continue
            if self._add("replaced", xp.folder, _name(xp), sig, _belongs_to(other_owner_of_xp(xp))):
                self._going.add(xp.folder.name)

    def _checkpoints(self) -> None:
        for sig, attempts in self.survey.attempts.items():
            if not self.choice.covers(sig):
                continue
            xp = self.store.xp(sig)
            try:
                old = old_checkpoints(xp, attempts)
            except UNREADABLE as error:
                self._add(
                    "checkpoints",
                    xp.folder / "checkpoints",
                    stays=f"what to keep can't be told: {error}",
                )
                continue
            if not old:
                continue
            if (
                stays := _belongs_to(other_owner_of_xp(xp))
                or self.busy.get(sig)
                or why_needed(self.survey, sig)
            ):
                self._add("checkpoints", xp.folder / "checkpoints", stays=stays)
                continue
            for path in old:
                self._add("checkpoints", path, sig=sig)

    def _shared(self, kind: str, path: Path, note: str) -> None:
        users = self.survey.users.get(path, set())
        if users <= self._going:
            stays = _belongs_to(other_owner_of_file(path)) or why_shared_stays(
                self.survey, path, path, self._going
            )
            self._add(
                kind,
                path,
                f"only together with {some(sorted(users), 3)}" if users else note,
                stays=stays,
            )

    def _snapshots(self) -> None:
        for folder in ("snapshots", "provenance"):
            for path in disk.entries(self.store.folder / folder):
                if not path.name.startswith(".") and path.is_dir():
                    self._shared("snapshots", path, "")

    def _hidden_files(self) -> Iterator[tuple[Path, str | None]]:
        """Only names that orch gives, in places where it gives them: an XP's folder also holds the user's files."""
        top = self.store.folder
        for folder in ("", "xps", "replaced", "grids", "snapshots", "provenance", "submissions"):
            for path in disk.entries(top / folder):
                is_own = re.fullmatch(r"\..+\.(trash|aside)|\.draft-[0-9a-f]+", path.name)
                if _RECORD_DRAFT.fullmatch(path.name) or (folder and is_own):
                    yield path, None
        for sig in sorted(self.survey.sigs - set(self.busy)):
            xp = top / "xps" / sig
            for place in (xp, *disk.entries(xp / "attempts"), xp / "checkpoints"):
                for path in disk.entries(place):
                    is_save = place.name == "checkpoints" and re.match(
                        r"\.\d+-\d+-step\d+\.", path.name
                    )
                    if is_save or _RECORD_DRAFT.fullmatch(path.name):
                        yield path, sig

    def _leftovers(self) -> None:
        for path, sig in self._hidden_files():
            if other_owner_of_file(path):
                continue
            if path.suffix == ".trash":
                self._add("leftovers", path, "half deleted", sig)
            elif path.suffix == ".aside":
                with suppress(OSError):  # Renaming sets the ctime alone.
                    if time.time() - path.lstat().st_ctime > DEAD_AFTER_SECONDS:
                        self._add("leftovers", path, "set aside by an earlier gc", sig)
            elif time.time() - disk.measure(path)[1] > DEAD_AFTER_SECONDS and path.exists():
                self._add("leftovers", path, "half written", sig)
        for path in disk.entries(self.store.folder / "submissions"):
            if (
                not path.name.startswith(".")
                and path.is_dir()
                and age_of(path) > DEAD_AFTER_SECONDS
            ):
                self._shared("leftovers", path, "no attempt names it")
