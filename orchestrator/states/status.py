"""An XP's status: its own records, combined with what the back end says of its job."""

import marshal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ..backends.base import Job
from ..backends.registry import container_of
from ..errors import RecordError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt, ExitRecord, Heartbeat, as_shown, last_progress
from ..experiment.reasons import Policy, Reason, policy_of
from ..experiment.results import result_metrics
from ..experiment.state import State
from ..experiment.steps import newest_steps
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.changes import CURRENT, Staleness
from ..snapshot.provenance import describe_code
from ..util import records
from ..util.extensions import STATUS_VIEWS
from ..util.progress import tracked
from .derivation import DerivedStatus, derive_status
from .names import name_of
from .observation import Answer, ask_backends, is_being_submitted, needs_asking, observe_attempt
from .waiting import ParentKey, is_held, mark_waiting, parent_keys

if TYPE_CHECKING:
    import pandas

History = list[dict[str, Any]]
PACK_ABOVE = 100
"""With more XPs than this, histories are packed."""


@dataclass
class _PackedHistory:
    """A history in a sixth of the memory. Few of a large grid's histories are ever looked at."""

    epochs: int
    data: bytes

    def __len__(self) -> int:
        return self.epochs


@dataclass
class Status:
    """An XP as `orch status` shows it, at the moment when it was read.

    `record()` is what `--json` prints, and `status["state"]` reads from that.

    Attributes:
        xp: The XP.
        kind: The kind of attempt that this is about: training, a stage, or a mode.
        state: Equal to "new", "waiting", "pending", "running", "completed", "pruned", "failed",
            "cancelled" or "unknown".
        reason: Why it is in that state, equal to a text such as "node failure".
        job_id: The id of its newest job.
        overrides: Those of its newest attempt.
        delta: How its config differs from the defaults, as pairs of a key and a value.
        drift: The old and the new value of each default that has changed since it ran.
        attempts: All of its attempts, of every kind.
        attempt: The newest of this kind.
        heartbeat: The last progress that this attempt or an earlier one has reported.
        exit_record: How the newest attempt ended.
        live: Whether a job holds the XP, or may.
        job: What the back end said of that job, if it was asked.
        derived: All that was concluded with the state.
        staleness: What is known against its result, once a `StalenessChecker` has marked it.
        result: The metrics that its `main` returned, and others of no step or epoch.
    """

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
    heartbeat: Heartbeat | None = field(default=None, repr=False)
    exit_record: ExitRecord | None = field(default=None, repr=False)
    live: bool = False
    job: Job | None = field(default=None, repr=False, compare=False)
    derived: DerivedStatus | None = field(default=None, repr=False)
    staleness: Staleness = field(default=CURRENT, repr=False)
    result: dict[str, Any] = field(default_factory=dict, repr=False)
    _history: History | _PackedHistory = field(default_factory=list, repr=False, compare=False)

    @property
    def sig(self) -> str:
        return self.xp.sig

    @property
    def key(self) -> tuple[str, str]:
        """The signature and the kind, which together have at most one live job."""
        return self.sig, self.kind

    @property
    def folder(self) -> Path:
        return self.xp.folder

    @property
    def name(self) -> str:
        """A short form of `delta`."""
        return name_of(self.delta)

    @property
    def attempts_of_kind(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.spec.kind == self.kind]

    @property
    def policy(self) -> Policy:
        """What follows from its reason."""
        return policy_of(self.reason)

    @property
    def is_waiting(self) -> bool:
        """Whether it was to be submitted, which a monitor will do when it can."""
        return self.state in (State.NEW, State.WAITING) and self.policy.is_waiting

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for something that won't come about by itself."""
        return self.state is State.WAITING and not self.policy.is_waiting

    @property
    def waits_for(self) -> list[str]:
        """The signatures of the XPs that keep it waiting."""
        return self.derived.waits_for if self.derived else []

    @property
    def message(self) -> str | None:
        """More on the reason, from the back end or else from the exit record."""
        if self.derived and self.derived.message:
            return self.derived.message
        return self.exit_record.message if self.exit_record else None

    @property
    def stale(self) -> list[str]:
        """What has changed since its result was made. Empty if that is current."""
        return self.staleness.causes

    @property
    def mixed(self) -> str | None:
        """The epoch or step from which it went on with other code or inputs, if it did."""
        return self.staleness.mixed

    @property
    def marks(self) -> str:
        """What follows its name in a table, such as " (drift)"."""
        return f" (drift){self.staleness.marks}" if self.drift else self.staleness.marks

    @property
    def history(self) -> History:
        """An entry for each finished epoch, with each stage's metrics."""
        self._history = self._unpacked_history()
        return self._history

    @history.setter
    def history(self, history: History) -> None:
        self._history = history

    @property
    def epoch(self) -> int:
        """The number of finished epochs."""
        return len(self._history)

    @property
    def step(self) -> int:
        """The number of updates made. Of other code than a solver, the last step that it logged."""
        if self.heartbeat and self.heartbeat.step:
            return self.heartbeat.step
        return 0 if self.runs_solver else self.step_metrics.get("step", 0)

    @property
    def runs_solver(self) -> bool:
        return self.attempt is not None and self.attempt.spec.entry.runs_solver

    @cached_property
    def step_metrics(self) -> dict[str, Any]:
        """The newest value of each step metric, and the last step as "step". Read on first use."""
        if self.kind == TRAIN and self.attempt:
            with suppress(RecordError):
                return newest_steps(self.folder, self.attempt.number)
        return {}

    @property
    def metrics(self) -> dict[str, Any]:
        """Each stage's newest metrics, and the result's. Code without epochs has a stage `step`."""
        if self.kind == TRAIN:
            history = self._unpacked_history()
            newest = {stage: metrics for entry in history for stage, metrics in entry.items()}
            if not (history or self.runs_solver) and self.step_metrics:
                newest["step"] = dict(self.step_metrics)
                del newest["step"]["step"]
            return newest | self.result
        if self.heartbeat and self.heartbeat.result:
            return {self.kind: self.heartbeat.result}
        return {}

    def record(self) -> dict[str, Any]:
        """Return the status as plain data, as `--json` prints it."""
        attempts = map(self._attempt_record, self.attempts)
        return records.strict(
            {
                "sig": self.sig,
                "name": self.name,
                "folder": str(self.folder),
                "overrides": self.overrides,
                "job_id": self.job_id,
                "state": self.state,
                "reason": self.reason,
                "waits_for": self.waits_for,
                "epoch": self.epoch,
                "step": self.step,
                "metrics": self.metrics,
                "drift": self.drift,
                "stale": self.stale,
                "mixed": self.mixed,
                "attempts": [row for row in attempts if not policy_of(row["reason"]).is_hold],
            }
        )

    def __getitem__(self, key: str) -> Any:
        return self.record()[key]

    def to_frame(self, steps: bool = False) -> "pandas.DataFrame":
        """Return the metrics as a pandas DataFrame, with a column for each.

        Args:
            steps: A row for each logged step, in the place of a row for each epoch.
        """
        if steps:
            return resolve_name(STATUS_VIEWS["steps"])(self.xp)
        return resolve_name(STATUS_VIEWS["epochs"])(self.history)

    def _repr_html_(self) -> str:
        return resolve_name(STATUS_VIEWS["html"])(self)

    def _unpacked_history(self) -> History:
        if isinstance(self._history, _PackedHistory):
            return marshal.loads(self._history.data)
        return self._history

    def _attempt_record(self, attempt: Attempt) -> dict[str, Any]:
        spec, is_newest = attempt.spec, attempt is self.attempt
        state = State.UNKNOWN
        reason: Reason | None = Reason("it left no exit record")
        try:
            heartbeat = attempt.heartbeat()
            exit_record = self.exit_record if is_newest else None
            exit_record = exit_record or attempt.exit_record()
        except RecordError as error:
            heartbeat, exit_record, reason = None, None, Reason.unreadable(error)
        if exit_record:
            state, reason = as_shown(exit_record.state, exit_record.reason)
        # An attempt whose job was requeued is over, although its XP is pending.
        was_requeued = exit_record and (state is State.REQUEUED or self.state is State.PENDING)
        if is_newest and not was_requeued:
            state, reason = self.state, self.reason
        progress_keys = ("hosts", "ranks", "step", "loaded", "result")
        return {
            "number": attempt.number,
            "kind": spec.kind,
            "backend": spec.backend,
            "job_id": spec.job_id or getattr(heartbeat, "job_id", None),
            "state": state,
            "reason": reason,
            "message": self.message if is_newest else getattr(exit_record, "message", None),
            "traceback": exit_record.traceback if exit_record else None,
            "failed_rank": exit_record.rank if exit_record else None,
            "submitted": spec.created,
            "start": heartbeat.started if heartbeat else None,
            "end": exit_record.time if exit_record else None,
            **{key: getattr(heartbeat, key, None) for key in progress_keys},
            "avoided_nodes": spec.avoided,
            "container": container_of(spec),
            **describe_code(Store.of(self.xp), attempt, container_of(spec)),
            "accepted_drift": spec.accepted_drift,
            "log": str(attempt.log()),
        }


def observe(
    store: Store,
    xps: Sequence[tuple[XP, str]],
    metrics: bool = True,
    just_seen: Sequence[Status] = (),
) -> list[Status]:
    """Return the status of each XP. A damaged file marks its own XP as unknown, and no other.

    Args:
        store: The XP folder.
        xps: Each XP, with the kind of attempt to look at.
        metrics: If false, the history, the heartbeat and the drift are left unread, which is
            several times quicker.
        just_seen: Statuses from a moment ago, since which the caller has touched none of their
            jobs. If they have all the jobs in question, no back end is asked again.
    """
    statuses = [Status(xp, kind) for xp, kind in xps]
    existing = _read_existing(store, statuses)
    settle(store, existing, just_seen)
    with tracked("Reading metrics", existing if metrics else []) as in_turn:
        for status in in_turn:
            read_progress(status, packed=len(existing) > PACK_ABOVE)
    return statuses


def observe_one(store: Store, xp: XP, kind: str = TRAIN) -> Status:
    """Return the status of one XP."""
    return observe(store, [(xp, kind)])[0]


def _read_existing(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """Read the records of the XPs that have any, and return their statuses."""
    if statuses:
        # Another host may have replaced any XP's folder. On NFS, one look serves for all.
        records.look_again(statuses[0].folder)
    existing, stored_sigs = [], None
    with tracked("Reading XPs", statuses) as in_turn:
        for status in in_turn:
            exists = read_records(status)
            if not exists:  # One listing shows whether those that seem new really are.
                if stored_sigs is None:
                    stored_sigs = set(records.names_in(store.folder / "xps"))
                if status.sig in stored_sigs:
                    status.xp.look_again()
                    exists = read_records(status)
            if exists:
                existing.append(status)
    return existing


def read_records(status: Status, with_ending: bool = True) -> bool:
    """Fill in the XP's identity, attempts and exit record. Returns False if it has no files."""
    xp = status.xp
    try:
        identity = xp.stored_identity()
        if identity is None:
            names = xp.file_names()
            if not names:
                return False
            if names != [files.ATTEMPTS]:
                xp.look_again()
                identity = xp.stored_identity()
                if identity is None:
                    raise RecordError(
                        f"{xp.folder} has no xp.json, so orch didn't make it. "
                        "Move it away, or use --clear"
                    )
        if identity:
            status.overrides, status.delta = identity.overrides, identity.delta
        status.attempts = xp.attempts()
        if attempts := status.attempts_of_kind:
            newest = status.attempt = attempts[-1]
            status.job_id, status.overrides = newest.spec.job_id, newest.spec.own_overrides
            status.exit_record = newest.exit_record() if with_ending else None
    except RecordError as error:
        status.state, status.reason = State.UNKNOWN, Reason.unreadable(error)
    return True


def settle(store: Store, statuses: Sequence[Status], just_seen: Sequence[Status] = ()) -> None:
    """Give each status whose records were read its state, with one question to each back end."""
    everyone = _with_ancestors(statuses)
    _derive_all(store, everyone, just_seen)
    if held := [status for status in everyone if is_held(status)]:
        mark_waiting(held, everyone)


def _with_ancestors(statuses: Sequence[Status]) -> list[Status]:
    """Add, with their records read, the parents of those that may be held, and theirs in turn."""
    everyone = list(statuses)
    seen: set[ParentKey] = set()
    for status in everyone:  # It grows meanwhile.
        if status.job_id or not (status.attempt and status.attempt.spec.parents):
            continue
        seen = seen or {(other.folder, other.kind) for other in statuses}
        for folder, kind in set(parent_keys(status)) - seen:
            seen.add((folder, kind))
            everyone.append(Status(XP(folder), kind))
            read_records(everyone[-1])
    return everyone


def _known_jobs(attempts: Sequence[Attempt], seen: Sequence[Status]) -> dict[int, Answer]:
    """Return what `ask_backends` would, if these statuses have the job of each attempt."""
    jobs = {
        (status.attempt.folder, status.attempt.spec.token): status.job
        for status in seen
        if status.attempt
    }
    known = [jobs.get((attempt.folder, attempt.spec.token)) for attempt in attempts if jobs]
    return dict(zip(map(id, attempts), known, strict=True)) if known and all(known) else {}


def _derive_all(store: Store, statuses: Sequence[Status], just_seen: Sequence[Status]) -> None:
    started = [
        (status, status.attempt)
        for status in statuses
        if status.attempt and status.state is not State.UNKNOWN
    ]
    # The order of these steps matters. See the module `observation`.
    asked = [attempt for status, attempt in started if needs_asking(attempt, status.exit_record)]
    being_submitted = {id(attempt) for attempt in asked if is_being_submitted(attempt)}
    answers = _known_jobs(asked, just_seen) or ask_backends(store, asked)
    with tracked("Checking jobs", started) as in_turn:
        for status, attempt in in_turn:
            try:
                _derive(status, attempt, answers.get(id(attempt)), id(attempt) in being_submitted)
            except RecordError as error:
                status.state, status.reason = State.UNKNOWN, Reason.unreadable(error)


def _derive(status: Status, attempt: Attempt, answer: Answer, being_submitted: bool) -> None:
    # These two are known even if a damaged record hides the rest.
    job = status.job = answer if isinstance(answer, Job) else None
    status.live = job is not None and job.is_live
    if job and job.job_id:
        status.job_id = job.job_id
    if not status.live:  # It may have ended since its records were read.
        status.exit_record = status.exit_record or attempt.exit_record()
    derived = derive_status(observe_attempt(attempt, status.exit_record, answer, being_submitted))
    status.derived = derived
    status.state, status.reason, status.live = derived.state, derived.reason, derived.live


def read_progress(status: Status, packed: bool = False) -> None:
    """Fill in the heartbeat, the drift and the history.

    Call it after the state is known, so that an XP that shows as ended has its last metrics.
    """
    read = Attempt.peek_heartbeat if status.state is State.PENDING else Attempt.heartbeat
    try:
        status.heartbeat = last_progress(map(read, reversed(status.attempts_of_kind)))
        status.drift = status.xp.last_drift()
        if status.state is State.PENDING and status.xp.holds_only_records():
            status.history, status.result = [], {}
            return
        status.history = history = status.xp.history()
        if status.kind == TRAIN and status.attempt and not status.runs_solver:
            status.result = result_metrics(status.folder, history)
    except RecordError as error:  # These files don't decide the state.
        status.reason = status.reason or Reason.unreadable(error)
        return
    if packed and history:
        status._history = _PackedHistory(len(history), marshal.dumps(history))
