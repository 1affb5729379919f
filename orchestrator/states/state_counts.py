"""The states of very many XPs, from as few files as decide them.

The rest of an XP is read only when it is shown. This serves commands that print and exit. Code
that acts on an XP, or hands its status to a program, uses `observe`, which reads all at once.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ..errors import RecordError
from ..experiment.attempt import EVAL, TRAIN, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Outlook, Store
from ..experiment.xp import XP
from ..project.project import Project
from ..snapshot.changes import CURRENT, Staleness
from ..util.progress import tracked
from .derivation import SETTLING_SECONDS, DerivedStatus
from .outlook import decision_notes, with_unsigned
from .staleness.checker import StalenessChecker
from .status import Status, observe, read_progress, read_records, settle

BATCH = 200
"""How many whole statuses are in memory at a time."""


@dataclass(slots=True)
class BriefStatus:
    """An XP's state and the attempt that has it, in a small part of the memory of a `Status`."""

    sig: str
    kind: str = TRAIN
    created: float = 0
    """When its first attempt was."""
    attempt: tuple[int, str] | None = None
    """The number and the token."""
    state: State = State.NEW
    reason: Reason | None = None
    live: bool = False
    job_id: str | None = None
    exit_record: ExitRecord | None = None
    """Kept only if the back end had a say, since the file may have appeared after it was asked."""
    derived: DerivedStatus | None = None
    is_final: bool = False
    """It completed so long ago that its job has no say."""
    drift: bool = False
    staleness: Staleness = CURRENT
    evaluated: bool = False
    """It has an attempt of `orch eval`, and so may have results of that."""
    unsigned: Status | None = None
    """The whole status, if the XP has no signature yet and so no folder to read."""

    def copy_state(self, status: Status) -> None:
        self.state, self.reason, self.live = status.state, status.reason, status.live
        self.job_id, self.derived = status.job_id, status.derived


def brief_of_unsigned(status: Status) -> BriefStatus:
    return BriefStatus(status.sig, state=status.state, reason=status.reason, unsigned=status)


def _key(attempt: Attempt | None) -> tuple[int, str] | None:
    return (attempt.number, attempt.spec.token) if attempt else None


def _completed_long_ago(exit_record: ExitRecord) -> bool:
    is_old = time.time() - exit_record.time >= SETTLING_SECONDS
    return exit_record.state == State.COMPLETED and is_old


def _read_brief(
    xp: XP, kind: str | None, checker: StalenessChecker
) -> tuple[BriefStatus, Status | None]:
    """Read the records that decide an XP's state. If they don't, also return a status to settle."""
    brief = BriefStatus(xp.sig, kind or TRAIN, drift=xp.has_drift())
    with suppress(RecordError):  # `read_records` meets the same error, and reports it.
        attempts = xp.list_attempts()
        brief.kind, brief.evaluated = kind or attempts.main_kind(), attempts.has_mode(EVAL)
        if outline := attempts.outline(brief.kind):
            brief.attempt, brief.created = (outline.number, outline.token), outline.first_created
            exit_record = outline.exit_record  # If there is none, `settle` looks again.
            if exit_record and _completed_long_ago(exit_record):
                brief.state, brief.reason = State.COMPLETED, exit_record.reason
                brief.is_final = True
                brief.staleness = checker.check(xp, brief.kind, outline.number, exit_record.inputs)
                return brief, None
            latest = attempts.latest(brief.kind)
            if latest and _key(latest) == brief.attempt:
                status = Status(xp, brief.kind, attempt=latest, exit_record=exit_record)
                status.job_id = latest.spec.job_id
                return brief, status
    status = Status(xp, brief.kind)
    read_records(status)
    brief.attempt = _key(status.attempt)
    brief.created = status.attempts[0].spec.created if status.attempts else 0
    return brief, status


@dataclass
class StateCounts:
    """The brief statuses of many XPs. Going through it reads and yields their whole statuses."""

    store: Store
    briefs: list[BriefStatus]
    notes: list[str] = field(default_factory=list)
    """What there is to say of the grid's decisions."""

    def add_outlook(self, outlook: Outlook) -> None:
        """Add a grid's decisions, and in their rows the XPs that wait for one."""
        self.notes += decision_notes(self.store, outlook)
        self.briefs = [
            row if isinstance(row, BriefStatus) else brief_of_unsigned(row)
            for row in with_unsigned(self.briefs, outlook)
        ]

    def __len__(self) -> int:
        return len(self.briefs)

    def __iter__(self) -> Iterator[Status]:
        return self.read(range(len(self)))

    def read(self, rows: Sequence[int]) -> Iterator[Status]:
        """Yield the whole statuses of these rows, and update their brief ones.

        So what the reading brings to light, such as a damaged file, enters the counts.
        """
        for start in range(0, len(rows), BATCH):
            briefs = [self.briefs[row] for row in rows[start : start + BATCH]]
            pairs = [(brief, self._read_rest(brief)) for brief in briefs]
            retried = [(self.store.xp(brief.sig), brief.kind) for brief, old in pairs if not old]
            fresh_statuses = iter(observe(self.store, retried))
            for brief, status in pairs:
                status = status or next(fresh_statuses)
                status.staleness = brief.staleness
                brief.copy_state(status)
                brief.drift = bool(status.drift)
                yield status

    def _read_rest(self, brief: BriefStatus) -> Status | None:
        """Return the whole status, or None if the XP has had another attempt since."""
        if brief.unsigned:
            return brief.unsigned
        status = Status(self.store.xp(brief.sig), brief.kind)
        read_records(status, with_ending=brief.is_final)
        if status.state != State.UNKNOWN:
            if _key(status.attempt) != brief.attempt:
                return None
            status.state, status.reason, status.live = brief.state, brief.reason, brief.live
            if not brief.is_final:
                status.job_id, status.derived = brief.job_id, brief.derived
                status.exit_record = brief.exit_record
        read_progress(status)
        return status


def count_states(project: Project, wanted: Sequence[tuple[str, str | None]]) -> StateCounts:
    """Find the states of XPs, asking each back end once.

    Args:
        wanted: Each XP's signature, with a kind of attempt, or None for its main kind.
    """
    store, checker = project.store, StalenessChecker(project)
    briefs, unsettled = [], []
    with tracked("Reading XPs", wanted) as pairs:
        for sig, kind in pairs:
            brief, status = _read_brief(store.xp(sig), kind, checker)
            briefs.append(brief)
            if status:
                unsettled.append((brief, status))
    settle(store, [status for _, status in unsettled])
    for brief, status in unsettled:
        if status.attempt:
            brief.staleness = checker.check(status.xp, brief.kind, status.attempt.number)
        brief.copy_state(status)
        brief.exit_record = status.exit_record
    return StateCounts(store, briefs)
