"""Deleting what was confirmed, while launchers go on working in the same store.

There is no lock. What a launcher could take up is first renamed out of its reach. Then the records are read once
more, and it is put back if any of them names it by now.
"""

import dataclasses
import os
import time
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
from .listing import KINDS, Item
from .retention import old_checkpoints
from .signals import held_back
from .survey import UNREADABLE, Survey, read_attempts, take_survey, tokens_of

STARTED = "it was started after it was listed"


@contextmanager
def _noting_failure(item: Item) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        item.reason = "something else has removed or moved it"
    except OSError as error:
        item.reason, item.failed = explain(error).removesuffix("."), True


def _is_unchanged(xp: XP, attempts: list[Attempt]) -> bool:
    try:
        return tokens_of(read_attempts(xp)) == tokens_of(attempts)
    except UNREADABLE:
        return False


def _claim(project: Project, xp: XP, kind: str, latest: Attempt | None) -> Attempt | None:
    """Take the XP as `orch run` would, so that a launcher leaves it alone."""
    source, token, me = Foreground(), os.urandom(6).hex(), processes.identify()
    spec = AttemptSpec(
        kind, source.name, source.place(), token, 0, "{}\n", [], str(project.root), me, os.getuid()
    )
    if latest:  # Whoever reads the newest attempt meanwhile still finds the XP's config.
        own = {key: getattr(spec, key) for key in ("backend", "place", "token", "launcher", "uid")}
        spec = dataclasses.replace(latest.spec, **own, job_id=None, created=time.time())
    return xp.claim(spec, latest)


def _take_xp(project: Project, xp: XP, attempts: list[Attempt]) -> Path | None:
    """Set the XP aside under its claims. None if a launcher was first.

    On a full disk it goes without them. A launcher that gets in all the same is found when the records are read again.
    """
    claims, folder = [], xp.folder
    try:
        for kind in sorted({TRAIN, *(attempt.spec.kind for attempt in attempts)}):
            latest = next(
                (attempt for attempt in reversed(attempts) if attempt.spec.kind == kind), None
            )
            try:
                claim = _claim(project, xp, kind, latest)
            except OSError as error:
                with suppress(OSError):
                    (
                        xp.folder
                        / files.ATTEMPTS
                        / folder_name(kind, latest.number + 1 if latest else 1)
                    ).rmdir()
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


def _put_back(item: Item, aside: Path, reason: str) -> None:
    item.reason = reason
    if aside == item.path:
        return
    if not os.path.lexists(item.path):
        with suppress(OSError):
            aside.rename(item.path)
            return
    if (
        item.kind == "snapshots" and item.path.is_dir()
    ):  # A launcher has made it again, and its id is its content.
        disk.remove(disk.to_trash(aside))
    else:
        item.reason = f"{reason}, but it can't be put back, so the old one is now {aside}"


def _remove_unless_needed(
    items: Sequence[Item],
    take: Callable[[Item], Path | None],
    look: Callable[[], Survey],
    why_stays: Callable[[Survey, Item, Path], str | None],
) -> None:
    taken: list[tuple[Item, Path]] = []
    trash: list[tuple[Item, Path]] = []
    with held_back() as signals:
        try:
            for item in items:
                with _noting_failure(item):
                    if aside := take(item):
                        taken.append((item, aside))
                    else:
                        item.reason = STARTED
            # What is put back may itself name some of the rest.
            while taken:
                survey = look()
                needed = [
                    (item, aside, why)
                    for item, aside in taken
                    if (why := why_stays(survey, item, aside))
                ]
                for item, aside, why in needed:
                    taken.remove((item, aside))
                    _put_back(item, aside, why)
                if not needed:
                    break
            while taken and not signals:
                item, aside = taken.pop()
                with _noting_failure(item):
                    trash.append((item, disk.to_trash(aside)))
        finally:
            for item, aside in taken:
                _put_back(item, aside, "gc was stopped")
    for item, path in trash:
        _remove(item, path)


def _remove(item: Item, trash: Path | None = None) -> None:
    with _noting_failure(item):
        disk.remove(trash or disk.to_trash(item.path))
        item.deleted = True


def _remove_xps(project: Project, items: list[Item], listed: Lister) -> None:
    attempts = listed.survey.attempts
    for record in (item for item in items if item.sig is None):
        if disk.measure(record.path)[1] == record.changed:
            _remove(record)
        else:
            record.reason = "the grid has been run again"
    xps = [item for item in items if item.sig]

    def why_stays(survey: Survey, item: Item, aside: Path) -> str | None:
        if not _is_unchanged(
            XP(aside), attempts[item.path.name]
        ):  # A stage that it had never run needs no claim.
            return STARTED
        # A forgotten grid whose record remains counts again.
        return why_xp_stays(survey, item.path.name, aside) or why_needed(survey, item.path.name)

    _remove_unless_needed(
        xps,
        lambda item: _take_xp(project, XP(item.path), attempts[item.path.name]),
        lambda: take_survey(project, [item.path.name for item in xps]),
        why_stays,
    )


def _remove_checkpoints(project: Project, items: list[Item], listed: Lister) -> None:
    """No claim is needed: a job that starts now loads the newest sound checkpoint, which stays."""
    by_sig: dict[str, list[Item]] = {}
    for item in items:
        by_sig.setdefault(item.sig or "", []).append(item)
    verified = []
    for sig, own in by_sig.items():
        try:
            old = old_checkpoints(project.store.xp(sig), listed.survey.attempts[sig], verify=True)
            why = "a newer checkpoint doesn't match its checksum"
        except UNREADABLE as error:
            old, why = [], f"a newer checkpoint can't be read: {error}"
        for item in own:
            if item.path in old:
                verified.append(item)
            else:
                item.reason = why
    if not verified:
        return
    survey = take_survey(project)  # Reading them may have taken long.
    for item in verified:
        sig = item.sig or ""
        if not _is_unchanged(project.store.xp(sig), listed.survey.attempts[sig]):
            item.reason = STARTED
        else:
            item.reason = why_needed(survey, sig)
        if item.reason is None:
            _remove(item)


def _remove_shared(project: Project, items: list[Item]) -> None:
    _remove_unless_needed(
        items,
        lambda item: disk.set_aside(item.path),
        lambda: take_survey(project),
        lambda survey, item, aside: why_shared_stays(survey, item.path, aside),
    )


def _still_listed(items: list[Item], again: Lister) -> list[Item]:
    paths, kept = (
        {item.path for item in again.found.items},
        {one.path: one.reason for one in again.found.kept},
    )
    for item in items:
        if item.path not in paths:
            item.reason = (
                kept.get(item.path)
                or kept.get(item.path.parent)
                or "it has changed, or is in use now"
            )
    return [item for item in items if item.path in paths]


def remove_confirmed(project: Project, listed: Lister, kinds: Sequence[str]) -> None:
    """Delete the items of these kinds that a new look still finds. Each item is told what became of it."""
    gone: set[Path] = set()
    for kind in (kind for kind in KINDS if kind in kinds):
        for item in listed.found.of_kind(kind):
            item.deleted = any(parent in gone for parent in item.path.parents)
        if not (items := [item for item in listed.found.of_kind(kind) if not item.deleted]):
            continue
        items = _still_listed(
            items, Lister(project, dataclasses.replace(listed.choice, kinds=[kind]))
        )
        if kind == "xps":
            _remove_xps(project, items, listed)
            gone = {item.path for item in items if item.deleted}
        elif kind == "replaced":  # No launcher takes these up again.
            for item in items:
                _remove(item)
        elif kind == "checkpoints":
            _remove_checkpoints(project, items, listed)
        else:
            _remove_shared(project, [item for item in items if not item.path.name.startswith(".")])
            for item in (item for item in items if item.path.name.startswith(".")):
                _remove(item)
