"""`orch sync`: sending XPs to other trackers, afterwards or from a login node."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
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
from . import configs
from .base import Tracker, cause_of, connect, quiet_libraries
from .export import Export
from .ledger import Busy
from .source import RunInfo, RunSource, grids_by_sig

FOLLOW_SECONDS = 10.0
SENT, UNCHANGED, BUSY, NOT_STARTED, FAILED = "sent", "unchanged", "busy", "not started", "failed"


@dataclass
class Synced:
    """How one XP fared with one tracker.

    Attributes:
        sig: The XP's signature.
        tracker: The tracker's name, or None if the XP is too damaged to tell.
        result: sent, unchanged, not started, failed, or busy if another process is sending it.
        points: How many values were sent.
        media: How many files were sent.
        run_id: The id of its run.
        destination: The tracker's folder or URL.
        message: Why it failed or is busy.
    """

    sig: str
    tracker: str | None
    result: str = NOT_STARTED
    points: int = 0
    media: int = 0
    run_id: str | None = None
    destination: str | None = None
    message: str | None = None

    def record(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return dataclasses.asdict(self)


def sync(
    *targets: str,
    to: str | Sequence[str] = (),
    follow: bool = False,
    force: bool = False,
    report: Callable[[Synced], None] = lambda synced: None,
    project: ProjectLike = None,
) -> list[Synced]:
    """Send XPs to TensorBoard, W&B or MLflow. Only what is missing there is sent.

    Args:
        *targets: Signatures, job ids or grids. Without any, all the project's XPs.
        to: The trackers. By default, each XP's `logging.trackers`.
        follow: Whether to go on until no XP is pending or running.
        force: Whether to open the runs of unchanged XPs too, and check them.
        report: Called with each result as it becomes known.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        A result for each XP and tracker. Look at each: a failure of one XP or one tracker doesn't
        raise, and doesn't stop the others.

    Raises:
        UsageError: If a tracker is unknown or not installed, or none is given or configured.
    """
    names = split_names([to] if isinstance(to, str) else to)
    require_trackers(names, "--to")
    project = find_project(project)
    statuses = _observe(project, _existing_xps(project, targets))
    damaged: list[Synced] = []
    if names:
        trackers_by_sig = {status.sig: names for status in statuses}
    else:
        trackers_by_sig, damaged = _configured_trackers(statuses)
    for synced in damaged:
        report(synced)
    statuses = [status for status in statuses if status.sig in trackers_by_sig]
    with quiet_libraries(), closing(_Syncer(project, follow, force, report)) as syncer:
        while followed := syncer.send_all(statuses, trackers_by_sig):
            _pause()
            statuses = _observe(project, followed)
    return [*damaged, *syncer.results.values()]


def _pause() -> None:
    time.sleep(FOLLOW_SECONDS)


def _existing_xps(project: Project, targets: Sequence[str]) -> list[XP]:
    if targets:
        xps = list({xp.sig: xp for xp in select(targets, project)}.values())
    else:  # A colleague's private XP is not this user's to send.
        every_xp = map(project.store.xp, project.store.sigs())
        xps = [xp for xp in every_xp if os.access(xp.folder, os.X_OK)]
    return [xp for xp in xps if xp.folder.is_dir()]


def _observe(project: Project, xps: Sequence[XP]) -> list[Status]:
    return observe(project.store, [(XP(xp.folder), xp.main_kind()) for xp in xps], metrics=False)


def _configured_trackers(statuses: list[Status]) -> tuple[dict[str, list[str]], list[Synced]]:
    """Return the trackers of each XP that has any, and the XPs whose config can't be read."""
    trackers_by_sig, damaged, checked = {}, [], set()
    for status in statuses:
        try:
            if status.state == State.UNKNOWN and not status.attempt:
                raise RecordError(str(status.reason))
            config = configs.parse(configs.stored_text(status), status.sig)
            names, setting = wanted_trackers(config)
        except OrchError as error:
            damaged.append(Synced(status.sig, None, FAILED, message=cause_of(error)))
            continue
        unchecked = [name for name in names if name not in checked]
        require_trackers(unchecked, f"{setting} of XP {status.sig}")
        checked.update(names)
        if names:
            trackers_by_sig[status.sig] = names
    if statuses and not (trackers_by_sig or damaged):
        start = "This XP has no" if len(statuses) == 1 else "None of these XPs has a"
        raise UsageError(
            f"{start} tracker in logging.trackers. Name one: --to {'|'.join(TRACKERS)}."
        )
    return trackers_by_sig, damaged


class _Syncer:
    """Sends XPs in rounds. The runs of those that it follows stay open in between."""

    def __init__(
        self, project: Project, follow: bool, force: bool, report: Callable[[Synced], None]
    ) -> None:
        self.results: dict[tuple[str, str], Synced] = {}
        self._project, self._follow, self._force, self._report = project, follow, force, report
        self._trackers: dict[str, Tracker] = {}
        self._unreachable: dict[str, str] = {}
        self._open_exports: dict[tuple[str, str], Export] = {}

    def send_all(self, statuses: list[Status], trackers_by_sig: dict[str, list[str]]) -> list[XP]:
        """Send each XP once, and return those that are still to be followed."""
        grids, followed = grids_by_sig(self._project.store), []
        self._unreachable.clear()
        with tracked("Syncing", statuses) as syncing:
            for status in syncing:
                names = trackers_by_sig[status.sig]
                self._send_xp(status, names, grids.get(status.sig))
                is_busy = any(self.results[status.sig, name].result == BUSY for name in names)
                if self._follow and (status.live or status.is_waiting or is_busy):
                    followed.append(status.xp)
        self._force = False
        return followed

    def close(self) -> None:
        for export in self._open_exports.values():
            with suppress(Exception):
                export.close()

    def _send_xp(self, status: Status, names: Sequence[str], grid: str | None) -> None:
        """Send an XP to each of these trackers, and report the results that change."""
        source = None
        for name in names:
            synced = self.results.setdefault((status.sig, name), Synced(status.sig, name))
            before = synced.result, synced.message
            try:
                source = source or self._source(status.xp)
                if info := source.info(status, grid):
                    self._send(source, info, name, stays_open=self._follow and status.live)
            except Busy as busy:
                synced.result, synced.message = BUSY, str(busy)
            except Exception as error:
                synced.result, synced.message = FAILED, cause_of(error)
                if not isinstance(error, RecordError):
                    self._trackers.pop(name, None)  # Connecting again tells whose fault it is.
            if (synced.result, synced.message) != before:
                self._report(synced)

    def _send(self, source: RunSource, info: RunInfo, tracker: str, stays_open: bool) -> None:
        key = info.sig, tracker
        synced, export = self.results[key], self._open_exports.pop(key, None)
        if export and export.source is not source:  # The XP was cleared, and is another run.
            with suppress(Exception):
                export.close()
            export = None
        export = export or Export(source, self._tracker(tracker), follows=stays_open)
        synced.run_id, synced.destination = source.run_id, export.tracker.destination
        export.points, export.media = synced.points, synced.media
        try:
            has_sent = export.send(info, self._force)
        finally:
            synced.points, synced.media = export.points, export.media
        if stays_open:
            self._open_exports[key] = export
        else:
            export.close()
        synced.result = SENT if has_sent or synced.result == SENT else UNCHANGED
        synced.message = None

    def _source(self, xp: XP) -> RunSource:
        """Return the source of an open export of the XP, which has the steps, or a new one."""
        for name in TRACKERS:
            export = self._open_exports.get((xp.sig, name))
            if export and not export.source.is_cleared():
                return export.source
        return RunSource(XP(xp.folder))

    def _tracker(self, name: str) -> Tracker:
        """Connect to a tracker. One that can't be reached is tried once a round, not once an XP."""
        if name not in self._trackers and name not in self._unreachable:
            try:
                self._trackers[name] = connect(name, self._project.store, self._project.root)
            except Exception as error:
                self._unreachable[name] = cause_of(error)
        if name in self._unreachable:
            raise OrchError(self._unreachable[name])
        return self._trackers[name]
