"""Deleting what was confirmed, while launchers go on working in the same XP folder.

There is no lock. What a launcher could take up is first renamed out of its reach. Then the records
are read once more, and it is put back if any of them names it by now.
"""

import dataclasses
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..backends.foreground import Foreground
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt, AttemptSpec, folder_name
from ..experiment.xp import XP
from ..project.project import Project
from ..util import processes
from ..util.os_errors import explain, is_out_of_room
from . import disk
from .garbage import Lister, why_needed, why_shared_stays, why_xp_stays
from .listing import KINDS, GarbageItem
from .retention import old_checkpoints
from .signals import held_back
from .survey import UNREADABLE, Survey, read_attempts, take_survey

STARTED = "it was started after it was listed"


def remove_confirmed(project: Project, listed: Lister, kinds: Sequence[str]) -> None:
    """Delete the items of these kinds that a new look still finds, and note in each its fate."""
    deleted_xps: set[Path] = set()
    for kind in KINDS:
        if kind not in kinds:
            continue
        for item in listed.garbage.of_kind(kind):
            item.deleted = not deleted_xps.isdisjoint(item.path.parents)
        items = [item for item in listed.garbage.of_kind(kind) if not item.deleted]
        if not items:
            continue
        second_look = Lister(project, dataclasses.replace(listed.selection, kinds=[kind]))
        items = _still_listed(items, second_look)
        if kind == "xps":
            _remove_xps(project, items, listed.survey)
            deleted_xps = {item.path for item in items if item.deleted}
        elif kind == "checkpoints":
            _remove_checkpoints(project, items, listed.survey)
        else:
            _remove_others(project, items)


def _still_listed(items: list[GarbageItem], second_look: Lister) -> list[GarbageItem]:
    paths = {item.path for item in second_look.garbage.items}
    reasons = {kept.path: kept.reason for kept in second_look.garbage.kept}
    for item in items:
        if item.path not in paths:
            reason = reasons.get(item.path) or reasons.get(item.path.parent)
            item.reason = reason or "it has changed, or is in use now"
    return [item for item in items if item.path in paths]


def _remove_xps(project: Project, items: list[GarbageItem], first_survey: Survey) -> None:
    """Delete XPs, and the records of forgotten grids."""
    for grid_record in (item for item in items if item.sig is None):
        if disk.measure(grid_record.path).changed == grid_record.changed:
            _remove(grid_record)
        else:
            grid_record.reason = "the grid has been run again"
    xps = [item for item in items if item.sig]
    attempts = first_survey.attempts

    def why_stays(survey: Survey, item: GarbageItem, aside: Path) -> str | None:
        sig = item.path.name
        if not _is_unchanged(XP(aside), attempts[sig]):  # A kind that it never ran needs no claim.
            return STARTED
        # A forgotten grid whose record remains counts again.
        return why_xp_stays(survey, sig, aside) or why_needed(survey, sig)

    _remove_unless_needed(
        xps,
        set_aside=lambda item: _take_xp(project, XP(item.path), attempts[item.path.name]),
        look=lambda: take_survey(project, hidden=[item.path.name for item in xps]),
        why_stays=why_stays,
    )


def _remove_checkpoints(project: Project, items: list[GarbageItem], first_survey: Survey) -> None:
    """Delete old checkpoints. That needs no claim: a job that starts now loads one that stays."""
    by_sig = defaultdict(list)
    for item in items:
        by_sig[item.sig or ""].append(item)
    verified = []
    for sig, items_of_xp in by_sig.items():
        try:
            old = old_checkpoints(project.store.xp(sig), first_survey.attempts[sig], verify=True)
            why_not = "a newer checkpoint doesn't match its checksum"
        except UNREADABLE as error:
            old, why_not = [], f"a newer checkpoint can't be read: {error}"
        for item in items_of_xp:
            if item.path in old:
                verified.append((sig, item))
            else:
                item.reason = why_not
    if not verified:
        return
    survey = take_survey(project)  # Reading them may have taken long.
    for sig, item in verified:
        is_unchanged = _is_unchanged(project.store.xp(sig), first_survey.attempts[sig])
        item.reason = why_needed(survey, sig) if is_unchanged else STARTED
        if item.reason is None:
            _remove(item)


def _remove_others(project: Project, items: list[GarbageItem]) -> None:
    """Delete replaced results, snapshots and leftovers."""

    def is_out_of_reach(item: GarbageItem) -> bool:
        return item.kind == "replaced" or item.path.name.startswith(".")

    _remove_unless_needed(
        [item for item in items if not is_out_of_reach(item)],
        set_aside=lambda item: disk.set_aside(item.path),
        look=lambda: take_survey(project),
        why_stays=lambda survey, item, aside: why_shared_stays(survey, item.path, aside),
    )
    for item in filter(is_out_of_reach, items):
        _remove(item)


def _remove_unless_needed(
    items: Sequence[GarbageItem],
    set_aside: Callable[[GarbageItem], Path | None],
    look: Callable[[], Survey],
    why_stays: Callable[[Survey, GarbageItem, Path], str | None],
) -> None:
    """Set the items aside, look again, put back what is needed by now, and delete the rest.

    Args:
        set_aside: Returns where the item is now, or None if a launcher was first.
    """
    aside: list[tuple[GarbageItem, Path]] = []
    trash: list[tuple[GarbageItem, Path]] = []
    with held_back() as signals:
        try:
            for item in items:
                with _noting_failure(item):
                    if path := set_aside(item):
                        aside.append((item, path))
                    else:
                        item.reason = STARTED
            is_settled = False
            while aside and not is_settled:  # What is put back may itself name some of the rest.
                survey, is_settled = look(), True
                for item, path in list(aside):
                    if reason := why_stays(survey, item, path):
                        aside.remove((item, path))
                        _put_back(item, path, reason)
                        is_settled = False
            while aside and not signals:
                item, path = aside.pop()
                with _noting_failure(item):
                    trash.append((item, disk.to_trash(path)))
        finally:
            for item, path in aside:
                _put_back(item, path, "gc was stopped")
    for item, path in trash:
        _remove(item, path)


def _put_back(item: GarbageItem, aside: Path, reason: str) -> None:
    item.reason = reason
    if aside == item.path:
        return
    if not os.path.lexists(item.path):
        with suppress(OSError):
            aside.rename(item.path)
            return
    if item.kind == "snapshots" and item.path.is_dir():
        disk.remove(disk.to_trash(aside))  # A launcher has made it again, with the same content.
    else:
        item.reason = f"{reason}, but it can't be put back, so the old one is now {aside}"


def _remove(item: GarbageItem, trash: Path | None = None) -> None:
    with _noting_failure(item):
        disk.remove(trash or disk.to_trash(item.path))
        item.deleted = True


@contextmanager
def _noting_failure(item: GarbageItem) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        item.reason = "something else has removed or moved it"
    except OSError as error:
        item.reason = explain(error).removesuffix(".")
        item.failed = True


def _is_unchanged(xp: XP, attempts: list[Attempt]) -> bool:
    """Whether the XP still has just these attempts."""

    def tokens(attempts: list[Attempt]) -> list[tuple[str, str]]:
        return [(attempt.folder.name, attempt.spec.token) for attempt in attempts]

    try:
        return tokens(read_attempts(xp)) == tokens(attempts)
    except UNREADABLE:
        return False


def _take_xp(project: Project, xp: XP, attempts: list[Attempt]) -> Path | None:
    """Set the XP aside while holding its claims. None if a launcher was first.

    On a full disk it goes without them. A launcher that gets in all the same is found when the
    records are read again.
    """
    latest = {attempt.spec.kind: attempt for attempt in attempts}
    claims, folder = [], xp.folder
    try:
        for kind in sorted({TRAIN, *latest}):
            try:
                claim = _claim(project, xp, kind, latest.get(kind))
            except OSError as error:
                number = latest[kind].number + 1 if kind in latest else 1
                with suppress(OSError):
                    (xp.folder / files.ATTEMPTS / folder_name(kind, number)).rmdir()
                if is_out_of_room(error):
                    continue
                raise
            if claim is None:
                return None
            claims.append(claim.folder.name)
        folder = disk.set_aside(xp.folder)
        return folder
    finally:
        for name in claims:
            (folder / files.ATTEMPTS / name / files.SPEC).unlink(missing_ok=True)
            with suppress(OSError):
                (folder / files.ATTEMPTS / name).rmdir()


def _claim(project: Project, xp: XP, kind: str, latest: Attempt | None) -> Attempt | None:
    """Take the XP as `orch run` would, so that a launcher leaves it alone."""
    source, token, me = Foreground(), os.urandom(6).hex(), processes.identify()
    spec = AttemptSpec(
        kind, source.name, source.place(), token, 0, "{}\n", [], str(project.root), me, os.getuid()
    )
    if latest:  # Whoever reads the newest attempt meanwhile still finds the XP's config.
        keys = ("backend", "place", "token", "launcher", "uid")
        holder = {key: getattr(spec, key) for key in keys}
        spec = dataclasses.replace(latest.spec, **holder, job_id=None, created=time.time())
    return xp.claim(spec, latest)
