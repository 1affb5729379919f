"""Listing what `orch gc` could delete, and what it holds back. Nothing here changes a file."""

import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import RecordError
from ..experiment import files
from ..experiment.annotations import notes_of, tags_of
from ..experiment.owners import other_owner_of_file, other_owner_of_xp
from ..experiment.xp import XP
from ..project.grid_names import grid_files
from ..project.project import Project
from ..scheduling.launches import key_of, launches_in
from ..states.names import name_of
from ..text import count, some
from . import disk
from .listing import KINDS, Garbage, GarbageItem, KeptItem
from .retention import has_results, old_checkpoints
from .survey import UNREADABLE, Survey, find_busy, replaced_xps, take_survey

DEAD_AFTER_SECONDS = 86400
"""What has been half written for so long will not be finished."""
SUBMISSION_SECONDS = 600
"""How long a launcher may take from making or touching a folder to claiming its attempt."""
HAS_RESULTS = "it has results. To delete it, give gc its signature, or a --where that it meets"

_RECORD_DRAFT = re.compile(r"\..+\.[0-9a-f]{12}\.tmp")
_HIDDEN_FOLDER = re.compile(r"\..+\.(trash|aside)|\.draft-[0-9a-f]+")
_CHECKPOINT_DRAFT = re.compile(r"\.\d+-\d+-step\d+\.")


@dataclass(frozen=True)
class GcSelection:
    """What `orch gc` was asked to look at."""

    kinds: Collection[str] = KINDS
    older_than: float = 0.0
    """In seconds."""
    forget: Collection[str] = ()
    """Grids whose records no longer count."""
    sigs: Collection[str] | None = None
    """The XPs that were named or matched. Only they are looked at, and can go with results."""

    def covers(self, sig: str) -> bool:
        return self.sigs is None or sig in self.sigs


def why_needed(survey: Survey, sig: str, going: Collection[str] = ()) -> str | None:
    """Why another XP may need this one's checkpoints. `going` are XPs that don't count."""
    if children := survey.children.get(sig, set()).difference(going):
        verb = "continues" if len(children) == 1 else "continue"
        return f"{some(sorted(children))} {verb} from it"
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
    """What keeps a snapshot, provenance or submission folder. `going` are XPs that don't count."""
    if users := survey.users.get(path, set()).difference(going):
        return f"{some(sorted(users))} {'uses' if len(users) == 1 else 'use'} it"
    if _age(now_at) < SUBMISSION_SECONDS:  # A launcher touches it before it claims its attempts.
        minutes = SUBMISSION_SECONDS // 60
        return f"a launcher took it in the last {minutes} minutes, and may still be submitting"
    unread = [cause for name, cause in survey.unread_users.items() if name not in going]
    return _doubt([*survey.unread_attempts, *unread])


class Lister:
    """One look at the XP folder, whose result is `garbage`."""

    def __init__(self, project: Project, selection: GcSelection) -> None:
        self.store = project.store
        self.selection = selection
        self.survey = survey = take_survey(project)
        self.busy = find_busy(survey) if set(selection.kinds) != {"snapshots"} else {}
        self.garbage = Garbage(self.store.folder)
        self._going: set[str] = set()
        """The XPs and replaced results that are listed so far."""
        listers = {
            "xps": self._list_xps,
            "replaced": self._list_replaced,
            "checkpoints": self._list_checkpoints,
            "snapshots": self._list_snapshots,
            "leftovers": self._list_leftovers,
        }
        for kind in KINDS:
            if kind in selection.kinds:
                listers[kind]()
        if unread := [*survey.unread_attempts, *survey.unread_sources, *survey.unread_grids]:
            self.garbage.notes.append(
                f"Whatever these records may name is kept: {some(dict.fromkeys(unread), 3)}. "
                "Mend each, or remove its file or its XP's folder."
            )

    def _keep(self, kind: str, path: Path, reason: str) -> None:
        self.garbage.kept.append(KeptItem(kind, path, reason))

    def _add(self, kind: str, path: Path, note: str = "", sig: str | None = None) -> bool:
        """List a path, unless it is too new or behind a symlink. Returns whether it was listed."""
        if not disk.is_direct(path):
            self._keep(kind, path, "it is a symlink, or lies behind one")
            return False
        size, changed = disk.measure(path)
        if self.selection.older_than and time.time() - changed < self.selection.older_than:
            return False
        self.garbage.items.append(GarbageItem(kind, path, size, changed, note, sig))
        return True

    def _list_xps(self) -> None:
        survey, selection = self.survey, self.selection
        if selection.sigs is None:
            undecided = {sig for sig in survey.sigs if not survey.grids_of(sig, selection.forget)}
        else:
            undecided = survey.sigs.intersection(selection.sigs)
        while undecided:
            # An XP can go together with those that continue from it, so they are decided first.
            ready = {sig for sig in undecided if undecided.isdisjoint(survey.children.get(sig, ()))}
            ready = ready or undecided  # They continue from each other.
            for xp in map(self.store.xp, sorted(ready)):
                if reason := self._why_xp_is_kept(xp):
                    self._keep("xps", xp.folder, reason)
                elif self._add("xps", xp.folder, _name(xp), xp.sig):
                    self._going.add(xp.sig)
            undecided = undecided - ready
        self._list_forgotten_grids()
        self._note_grids_without_files()

    def _why_xp_is_kept(self, xp: XP) -> str | None:
        survey, sig = self.survey, xp.sig
        reason = (
            _belongs_to(other_owner_of_xp(xp))
            or self.busy.get(sig)
            or why_xp_stays(survey, sig, xp.folder, self.selection.forget)
        )
        if reason:
            return reason
        if not survey.attempts[sig] and _age(xp.folder) < SUBMISSION_SECONDS:
            return "it was just made, and a launcher may be about to start it"
        try:
            must_be_named = self.selection.sigs is None and has_results(xp, survey.attempts[sig])
        except UNREADABLE as error:
            return f"it may have results: {error}"
        if reason := why_needed(survey, sig, self._going):  # Naming it would not help then.
            return reason
        return HAS_RESULTS if must_be_named else None

    def _list_forgotten_grids(self) -> None:
        """List their records, orch's and Dora's, whatever their age: they were named."""
        note = "the record of a forgotten grid"
        for grid in self.selection.forget:
            names = (f"{grid}.json", self.store.sweep_file(grid).name, grid)
            paths = [self.store.folder / "grids" / name for name in names]
            for path in (*paths, self.store.decisions(grid), self.store.pruning_file(grid)):
                if grid in self.survey.members and path.exists() and disk.is_direct(path):
                    self.garbage.items.append(GarbageItem("xps", path, *disk.measure(path), note))

    def _note_grids_without_files(self) -> None:
        survey = self.survey
        names = grid_files(survey.project)
        with_file = {grid for grid in survey.members if {grid, grid.rpartition("@")[0]} & {*names}}
        for grid, sigs in survey.members.items():
            held = [sig for sig in sigs & survey.sigs if with_file.isdisjoint(survey.grids_of(sig))]
            if not held or grid in self.selection.forget:
                continue
            what = (
                f"has no file in {survey.project.grids}: it was removed, or is run from elsewhere"
            )
            if self.store.sweep_file(grid).exists():
                what = "is a sweep"
            self.garbage.notes.append(
                f"The grid {grid!r} {what}. Its record keeps {count(len(held), 'XP')}. "
                f"To let them go, add --forget {grid!r}."
            )

    def _list_replaced(self) -> None:
        for xp in replaced_xps(self.store):
            sig = xp.folder.name.partition("-")[0]
            if not self.selection.covers(sig):
                continue
            if reason := _belongs_to(other_owner_of_xp(xp)):
                self._keep("replaced", xp.folder, reason)
            elif self._add("replaced", xp.folder, _name(xp), sig):
                self._going.add(xp.folder.name)

    def _list_checkpoints(self) -> None:
        for sig in filter(self.selection.covers, self.survey.attempts):
            xp = self.store.xp(sig)
            folder = xp.folder / files.CHECKPOINTS
            try:
                old = old_checkpoints(xp, self.survey.attempts[sig])
            except UNREADABLE as error:
                self._keep("checkpoints", folder, f"what to keep can't be told: {error}")
                continue
            if not old:
                continue
            in_use = _belongs_to(other_owner_of_xp(xp)) or self.busy.get(sig)
            if reason := in_use or why_needed(self.survey, sig):
                self._keep("checkpoints", folder, reason)
                continue
            for path in old:
                self._add("checkpoints", path, sig=sig)

    def _list_shared(self, kind: str, path: Path, note: str = "") -> None:
        """List a folder that attempts name, if all the XPs that use it are listed."""
        users = self.survey.users.get(path, set())
        if not users <= self._going:
            return
        of_another = _belongs_to(other_owner_of_file(path))
        if reason := of_another or why_shared_stays(self.survey, path, path, self._going):
            self._keep(kind, path, reason)
        else:
            self._add(kind, path, f"only together with {some(sorted(users), 3)}" if users else note)

    def _list_snapshots(self) -> None:
        for path in (*self._subfolders("snapshots"), *self._subfolders("provenance")):
            self._list_shared("snapshots", path)

    def _list_leftovers(self) -> None:
        for path, sig in self._hidden_files():
            if not other_owner_of_file(path) and (note := _why_left_over(path)):
                self._add("leftovers", path, note, sig)
        for path in self._subfolders("submissions"):
            if _age(path) > DEAD_AFTER_SECONDS:
                self._list_shared("leftovers", path, "no attempt names it")
        self._list_launches()

    def _list_launches(self) -> None:
        """List the caller's launches that have nothing left to carry on."""
        if self.selection.sigs is not None:
            return
        in_use = {
            launch.folder
            for launch in launches_in(self.store)
            if launch.is_awaited() or any(key_of(label)[0] in self.busy for label in launch.xps)
        }
        for path in self._subfolders(os.path.relpath(self.store.launches(), self.store.folder)):
            if path not in in_use and _age(path) > DEAD_AFTER_SECONDS:
                self._add("leftovers", path, "what carried on a command whose XPs have ended")

    def _subfolders(self, name: str) -> list[Path]:
        entries = disk.entries(self.store.folder / name)
        return [path for path in entries if not path.name.startswith(".") and path.is_dir()]

    def _hidden_files(self) -> Iterator[tuple[Path, str | None]]:
        """orch's drafts and trash, each with its XP if it lies in one.

        Only names that orch gives, where it gives them: an XP's folder also has the user's files.
        """
        for name in ("", "xps", "replaced", "grids", "snapshots", "provenance", "submissions"):
            for path in disk.entries(self.store.folder / name):
                is_hidden_folder = name and _HIDDEN_FOLDER.fullmatch(path.name)
                if is_hidden_folder or _RECORD_DRAFT.fullmatch(path.name):
                    yield path, None
        for sig in sorted(self.survey.sigs - set(self.busy)):
            top = self.store.folder / "xps" / sig
            checkpoints = top / files.CHECKPOINTS
            for folder in (top, *disk.entries(top / files.ATTEMPTS), checkpoints):
                for path in disk.entries(folder):
                    is_save = folder == checkpoints and _CHECKPOINT_DRAFT.match(path.name)
                    if is_save or _RECORD_DRAFT.fullmatch(path.name):
                        yield path, sig


def _why_left_over(path: Path) -> str | None:
    """What a hidden file is left from. None if someone may still be working on it."""
    if path.suffix == ".trash":
        return "half deleted"
    if path.suffix == ".aside":
        with suppress(OSError):  # Renaming sets the ctime alone.
            if time.time() - path.lstat().st_ctime > DEAD_AFTER_SECONDS:
                return "set aside by an earlier gc"
        return None
    is_dead = time.time() - disk.measure(path).changed > DEAD_AFTER_SECONDS
    return "half written" if is_dead and path.exists() else None


def _age(path: Path) -> float:
    try:
        return time.time() - path.lstat().st_mtime
    except OSError:
        return 0.0


def _doubt(unread: list[str]) -> str | None:
    return f"a record may name it: {unread[0]}" if unread else None


def _belongs_to(owner: str | None) -> str | None:
    return f"it belongs to {owner}" if owner else None


def _name(xp: XP) -> str:
    with suppress(*UNREADABLE):
        return name_of(xp.identity.delta) or "the defaults"
    return ""
