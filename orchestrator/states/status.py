"""An XP's status: its own records, combined with what the back end says of its job."""

import functools
import marshal
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..backends.base import Elsewhere, Job
from ..backends.registry import container_of, get_source
from ..errors import OrchError, RecordError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt, ExitRecord, Heartbeat, last_progress
from ..experiment.reasons import Policy, Reason, policy_of
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.code.provenance import describe_code
from ..snapshot.inputs import CURRENT, Finding
from ..util import records
from ..util.progress import tracked
from .derivation import DerivedStatus, derive_status, is_being_submitted, needs_asking
from .names import name_of

if TYPE_CHECKING:
    import pandas

History = list[dict[str, Any]]
PACK_ABOVE = 100
"""With more XPs than this, histories are packed."""


class _Packed:
    """A history as it was read, in a sixth of the memory. Of a large grid's histories, few are ever looked at."""

    def __init__(self, history: History) -> None:
        self._epochs, self._bytes = len(history), marshal.dumps(history)

    def __len__(self) -> int:
        return self._epochs

    def __eq__(self, other: object) -> bool:
        return self.unpack() == (other.unpack() if isinstance(other, _Packed) else other)

    def unpack(self) -> History:
        return marshal.loads(self._bytes)


@dataclass
class Status:
    """An XP as `orch status` shows it. `record()` is what `--json` prints, and `status["state"]` reads from that."""

    xp: XP
    kind: str = TRAIN
    state: State = State.NEW
    reason: Reason | None = None
    job_id: str | None = None
    overrides: list[str] = field(default_factory=list)
    delta: list[list[Any]] = field(default_factory=list)
    drift: dict[str, Any] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list, repr=False)
    attempt: Attempt | None = field(default=None, repr=False)
    """The newest of this kind."""
    heartbeat: Heartbeat | None = field(default=None, repr=False)
    """The last sign of life, from that attempt or an earlier one."""
    exit_record: ExitRecord | None = field(default=None, repr=False)
    live: bool = False
    """A job holds the XP, or may."""
    verdict: DerivedStatus | None = field(default=None, repr=False)
    finding: Finding = field(default=CURRENT, repr=False)
    """What is known against its result, once `Today` has marked it."""
    _history: History | _Packed = field(default_factory=list, repr=False)

    @property
    def history(self) -> History:
        """An entry per finished epoch, as they were when the status was read."""
        if isinstance(self._history, _Packed):
            self._history = self._history.unpack()
        return self._history

    @history.setter
    def history(self, history: History) -> None:
        self._history = history

    @property
    def stale(self) -> list[str]:
        """What has changed since its result was made. Empty if that is current."""
        return self.finding.causes

    @property
    def mixed(self) -> str | None:
        return self.finding.mixed

    @property
    def marks(self) -> str:
        """What follows its name in a table."""
        return " (drift)" * bool(self.drift) + self.finding.marks

    @property
    def policy(self) -> Policy:
        """What follows from its reason."""
        return policy_of(self.reason)

    @property
    def is_waiting(self) -> bool:
        """It was to be submitted, and a monitor will do so when it can."""
        return self.state == State.NEW and self.policy.is_waiting

    @property
    def message(self) -> str | None:
        """More on the reason, from the back end or else the exit record."""
        told = self.verdict.message if self.verdict else None
        return told or (self.exit_record.message if self.exit_record else None)

    @property
    def sig(self) -> str:
        return self.xp.sig

    @property
    def folder(self) -> Path:
        return self.xp.folder

    @property
    def name(self) -> str:
        return name_of(self.delta)

    @property
    def epoch(self) -> int:
        return len(self._history)

    @property
    def step(self) -> int:
        return (self.heartbeat and self.heartbeat.step) or 0

    @property
    def metrics(self) -> dict[str, Any]:
        """Each stage's newest metrics."""
        if self.kind != TRAIN:
            return (
                {self.kind: self.heartbeat.result}
                if self.heartbeat and self.heartbeat.result
                else {}
            )
        history = self._history.unpack() if isinstance(self._history, _Packed) else self._history
        return {stage: metrics for entry in history for stage, metrics in entry.items()}

    def record(self) -> dict[str, Any]:
        keys: tuple[str, ...] = (
            "sig",
            "name",
            "folder",
            "overrides",
            "job_id",
            "state",
            "reason",
            "epoch",
            "step",
            "metrics",
            "drift",
        )
        keys += ("stale", "mixed")
        record = {key: getattr(self, key) for key in keys} | {
            "folder": str(self.folder),
            "state": str(self.state),
        }
        attempts = [self._describe(attempt) for attempt in self.attempts]
        return records.strict(
            record | {"attempts": [one for one in attempts if not policy_of(one["reason"]).is_hold]}
        )

    def __getitem__(self, key: str) -> Any:
        return self.record()[key]

    def to_frame(self, steps: bool = False) -> "pandas.DataFrame":
        """The metrics of each epoch, or of each step."""
        from ..reports.frames import epoch_frame, step_frame

        return step_frame(self.xp) if steps else epoch_frame(self.history)

    def _repr_html_(self) -> str:
        from ..reports.display import status_html

        return status_html(self)

    def _describe(self, attempt: Attempt) -> dict[str, Any]:
        spec = attempt.spec
        state = State.UNKNOWN
        reason: Reason | None = Reason("it left no exit record")
        try:
            heartbeat = attempt.heartbeat()
            exit_record = (attempt is self.attempt and self.exit_record) or attempt.exit_record()
        except RecordError as error:
            heartbeat, exit_record, reason = None, None, Reason.unreadable(error)
        if exit_record:
            state, reason = exit_record.state, exit_record.reason
        if (
            attempt is self.attempt
            and state != State.REQUEUED
            and not (exit_record and self.state == State.PENDING)
        ):
            state, reason = self.state, self.reason
        return {
            "number": attempt.number,
            "kind": spec.kind,
            "backend": spec.backend,
            "job_id": spec.job_id or (heartbeat and heartbeat.job_id),
            "state": state,
            "reason": reason,
            "message": self.message
            if attempt is self.attempt
            else exit_record and exit_record.message,
            "traceback": exit_record and exit_record.traceback,
            "failed_rank": exit_record and exit_record.rank,
            "submitted": spec.created,
            "start": heartbeat and heartbeat.started,
            "end": exit_record and exit_record.time,
            **{
                key: heartbeat and getattr(heartbeat, key)
                for key in ("hosts", "ranks", "step", "loaded", "result")
            },
            "avoided_nodes": spec.avoided,
            "container": container_of(spec),
            **describe_code(Store.of(self.xp), attempt, container_of(spec)),
            "accepted_drift": spec.accepted_drift,
            "log": str(attempt.log()),
        }


def _read(status: Status, with_ending: bool) -> bool:
    xp = status.xp
    if identity := xp.stored_identity():
        status.overrides, status.delta = identity.overrides, identity.delta
    elif not (names := xp.file_names()):
        return False
    elif names != [files.ATTEMPTS]:
        xp.look_again()
        if not xp.stored_identity():
            raise RecordError(
                f"{xp.folder} has no xp.json, so orch didn't make it. Move it away, or use --clear"
            )
        return _read(status, with_ending)
    status.attempts = xp.attempts()
    own = [attempt for attempt in status.attempts if attempt.spec.kind == status.kind]
    if own:
        status.attempt, status.job_id = own[-1], own[-1].spec.job_id
        status.exit_record, status.overrides = (
            own[-1].exit_record() if with_ending else None,
            own[-1].spec.own_overrides,
        )
    return True


def read_records(status: Status, with_ending: bool = True) -> bool:
    """Read what the XP's own files say of its state. False if it has no files."""
    try:
        return _read(status, with_ending)
    except RecordError as error:
        _mark_damaged(status, error)
        return True


def read_progress(status: Status, packed: bool = False) -> None:
    """After the state is known, so that an XP that shows as ended has its last metrics."""
    attempts = [attempt for attempt in status.attempts if attempt.spec.kind == status.kind]
    read = Attempt.peek_heartbeat if status.state == State.PENDING else Attempt.heartbeat
    try:
        status.heartbeat = last_progress(map(read, reversed(attempts)))
        status.drift = status.xp.last_drift()
        history = status.xp.history()
        status._history = _Packed(history) if packed and history else history
    except RecordError as error:  # These files don't decide the state.
        status.reason = status.reason or Reason.unreadable(error)


def _settle(
    status: Status, attempt: Attempt, job: Job | OrchError | None, being_submitted: bool
) -> None:
    status.job_id = (job.job_id if isinstance(job, Job) else None) or status.job_id
    status.live = (
        isinstance(job, Job) and job.is_live
    )  # In case a damaged record keeps the rest from being known.
    if not status.live:  # It may have ended since its records were read.
        status.exit_record = status.exit_record or attempt.exit_record()
    verdict = status.verdict = derive_status(attempt, status.exit_record, job, being_submitted)
    status.state, status.reason, status.live = verdict.state, verdict.reason, verdict.live


def _ask(store: Store, attempts: list[Attempt]) -> dict[int, Job | OrchError | None]:
    """One question to each back end. The answers are by the `id` of each attempt."""
    by_source = defaultdict(list)
    for attempt in attempts:
        by_source[attempt.spec.backend, attempt.spec.place].append(attempt)
    jobs: dict[int, Job | OrchError | None] = {}
    for (backend, place), group in by_source.items():
        answers: Sequence[Job | OrchError | None]
        try:
            source = get_source(backend, store, place)
            if source.place() != place:
                raise Elsewhere(f"its job is on {place}, which can't be asked from here")
            answers = source.states(group)
        except OrchError as error:
            answers = [error] * len(group)
        jobs.update((id(attempt), job) for attempt, job in zip(group, answers, strict=True))
    return jobs


def _mark_damaged(status: Status, error: RecordError) -> None:
    status.state, status.reason = State.UNKNOWN, Reason.unreadable(error)


def settle(store: Store, statuses: Sequence[Status]) -> None:
    """Give each status whose records were read its state, asking the back ends about the jobs that need it."""
    started = [
        (status, status.attempt)
        for status in statuses
        if status.attempt and status.state != State.UNKNOWN
    ]
    asked = [attempt for status, attempt in started if needs_asking(attempt, status.exit_record)]
    # Before asking: a launcher that is gone by now can't submit between the answer and its use.
    being_submitted = {id(attempt) for attempt in asked if is_being_submitted(attempt)}
    jobs = _ask(store, asked)
    with tracked("Checking jobs", started) as each:
        for status, attempt in each:
            try:
                _settle(status, attempt, jobs.get(id(attempt)), id(attempt) in being_submitted)
            except RecordError as error:
                _mark_damaged(status, error)


def _read_existing(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """Read the records of those XPs that have any. One listing shows whether those that seem new really are."""
    existing, sigs = [], functools.cache(lambda: set(records.names_in(store.folder / "xps")))
    if (
        statuses
    ):  # On NFS this serves for all. Another host may have put a new folder in the place of any.
        records.look_again(statuses[0].folder)
    with tracked("Reading XPs", statuses) as each:
        for status in each:
            if read_records(status):
                existing.append(status)
            elif status.sig in sigs():
                status.xp.look_again()
                existing += [status] * read_records(status)
    return existing


def observe(store: Store, wanted: Sequence[tuple[XP, str]], metrics: bool = True) -> list[Status]:
    """The status of each XP's attempts of a kind. A damaged file marks its own XP as unknown, and no other.

    Without `metrics`, the history, the pulse and the drift are left unread, which is several times quicker.
    """
    statuses = [Status(xp, kind) for xp, kind in wanted]
    existing = _read_existing(store, statuses)
    settle(store, existing)
    with tracked("Reading metrics", existing if metrics else []) as each:
        for status in each:
            read_progress(status, packed=len(existing) > PACK_ABOVE)
    return statuses


def observe_one(store: Store, xp: XP, kind: str = TRAIN) -> Status:
    return observe(store, [(xp, kind)])[0]
