"""`orch sync`: sending XPs to other trackers, afterwards or from a login node."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..config.trackers import TRACKERS, require_trackers, split_names, wanted_trackers
from ..errors import OrchError, RecordError, UsageError
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.project import Project
from ..states.lookup import ProjectLike, select
from ..states.status import Status, observe
from ..util.progress import tracked
from .base import Tracker, cause_of, connect, quiet_libraries
from .export import Export
from .ledger import Busy
from .source import Source, config_of, grids_by_sig

FOLLOW_SECONDS = 10.0
SENT, UNCHANGED, BUSY, NOT_STARTED, FAILED = "sent", "unchanged", "busy", "not started", "failed"


@dataclass
class Synced:
    """How one XP fared with one tracker. `record()` is what `--json` prints."""

    sig: str
    tracker: str | None
    """None if the XP is too damaged to tell."""
    result: str = NOT_STARTED
    """sent, unchanged, not started, failed, or busy if another process is sending it."""
    points: int = 0
    media: int = 0
    run_id: str | None = None
    destination: str | None = None
    message: str | None = None

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


class _Syncer:
    def __init__(self, project: Project, force: bool, report: Callable[[Synced], None]) -> None:
        self._project, self._force, self._report = project, force, report
        self._trackers: dict[str, Tracker] = {}
        self._unreachable: dict[str, str] = {}
        self._exports: dict[tuple[str, str], Export] = {}
        self.results: dict[tuple[str, str | None], Synced] = {}

    def _tracker(self, name: str) -> Tracker:
        """One that can't be reached is tried once in a round, and not for each of thousands of XPs."""
        if name not in self._trackers and name not in self._unreachable:
            try:
                self._trackers[name] = connect(name, self._project.store, self._project.root)
            except Exception as error:
                self._unreachable[name] = cause_of(error)
        if name in self._unreachable:
            raise OrchError(self._unreachable[name])
        return self._trackers[name]

    def _send(
        self, status: Status, source: Source, grid: str | None, found: Synced, stays: bool
    ) -> None:
        assert found.tracker
        if (about := source.about(status, grid)) is None:
            return
        key = found.sig, found.tracker
        export = self._exports.pop(key, None)
        if export and export.source is not source:
            with suppress(Exception):
                export.close()
        if not export or export.source is not source:
            export = Export(source, self._tracker(found.tracker), stays)
        found.run_id, found.destination = source.run_id, export.tracker.destination
        export.points, export.media = found.points, found.media
        try:
            has_sent = export.send(about, self._force)
        finally:
            found.points, found.media = export.points, export.media
        if stays:
            self._exports[key] = export
        else:
            export.close()
        found.result, found.message = SENT if has_sent or found.result == SENT else UNCHANGED, None

    def _source(self, xp: XP) -> Source:
        for name in TRACKERS:
            if (export := self._exports.get((xp.sig, name))) and not export.source.is_cleared():
                return export.source
        return Source(XP(xp.folder))

    def _sync_one(
        self, status: Status, names: Sequence[str], grid: str | None, stays: bool
    ) -> None:
        source = None
        for name in names:
            found = self.results.setdefault((status.sig, name), Synced(status.sig, name))
            before = found.result, found.message
            try:
                source = source or self._source(status.xp)
                self._send(status, source, grid, found, stays)
            except Busy as busy:
                found.result, found.message = BUSY, str(busy)
            except Exception as error:
                found.result, found.message = FAILED, cause_of(error)
                if not isinstance(error, RecordError):
                    self._trackers.pop(
                        name, None
                    )  # Connecting again tells if it is the tracker or this XP.
            if (found.result, found.message) != before:
                self._report(found)

    def round(self, statuses: list[Status], names: dict[str, list[str]], follow: bool) -> list[XP]:
        """Returns the XPs that are still to be followed."""
        grids, followed = grids_by_sig(self._project.store), []
        self._unreachable.clear()
        with tracked("Syncing", statuses) as each:
            for status in each:
                self._sync_one(
                    status, names[status.sig], grids.get(status.sig), follow and status.live
                )
                is_busy = any(
                    self.results[status.sig, name].result == BUSY for name in names[status.sig]
                )
                if follow and (status.live or status.is_waiting or is_busy):
                    followed.append(status.xp)
        self._force = False
        return followed

    def close(self) -> None:
        for export in self._exports.values():
            with suppress(Exception):
                export.close()


def _pause() -> None:
    time.sleep(FOLLOW_SECONDS)


def _observe(project: Project, xps: Sequence[XP]) -> list[Status]:
    return observe(project.store, [(XP(xp.folder), xp.main_kind()) for xp in xps], metrics=False)


def _own_trackers(statuses: list[Status]) -> tuple[dict[str, list[str]], list[Synced]]:
    """The trackers of each XP that has any, and the XPs whose config can't be read."""
    names, damaged, checked = {}, [], set()
    for status in statuses:
        try:
            if status.state == State.UNKNOWN and not status.attempt:
                raise RecordError(str(status.reason))
            own, given_by = wanted_trackers(config_of(status))
        except OrchError as error:
            damaged.append(Synced(status.sig, None, FAILED, message=cause_of(error)))
            continue
        require_trackers(
            [name for name in own if name not in checked], f"{given_by} of XP {status.sig}"
        )
        checked.update(own)
        if own:
            names[status.sig] = own
    if statuses and not (names or damaged):
        raise UsageError(
            f"{'This XP has no' if len(statuses) == 1 else 'None of these XPs has a'} tracker in logging.trackers. "
            f"Name one: --to {'|'.join(TRACKERS)}."
        )
    return names, damaged


def sync(
    *targets: str,
    to: str | Sequence[str] = (),
    follow: bool = False,
    force: bool = False,
    report: Callable[[Synced], None] = lambda synced: None,
    project: ProjectLike = None,
) -> list[Synced]:
    """Send trackers what they lack of these XPs: signatures, job ids or grids, and by default all of the project's.

    `to` is by default each XP's `logging.trackers`. With `follow`, it goes on until none is pending or running. With
    `force`, it opens the runs of unchanged XPs too. `report` is called as each result becomes known.
    A failure of one XP or one tracker doesn't raise, and doesn't stop the others: look at each `result`.
    """
    given = split_names([to] if isinstance(to, str) else to)
    require_trackers(given, "--to")
    project = find_project(project)
    store = project.store
    every_xp = (store.xp(sig) for sig in store.sigs())
    # A colleague's private XP is not this user's to send.
    xps = (
        select(targets, project)
        if targets
        else [xp for xp in every_xp if os.access(xp.folder, os.X_OK)]
    )
    statuses = _observe(
        project, [xp for xp in {xp.sig: xp for xp in xps}.values() if xp.folder.is_dir()]
    )
    names, damaged = (
        (dict.fromkeys((status.sig for status in statuses), given), [])
        if given
        else _own_trackers(statuses)
    )
    for one in damaged:
        report(one)
    statuses, syncer = (
        [status for status in statuses if status.sig in names],
        _Syncer(project, force, report),
    )
    with quiet_libraries():
        try:
            while followed := syncer.round(statuses, names, follow):
                _pause()
                statuses = _observe(project, followed)
        finally:
            syncer.close()
    return [*damaged, *syncer.results.values()]
