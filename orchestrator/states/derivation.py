"""An attempt's state, as a pure function of what was observed. It reads no file and no clock."""

from dataclasses import dataclass, field
from pathlib import Path

from ..backends.base import Capabilities, Elsewhere, Job
from ..errors import OrchError
from ..experiment.attempt import SILENT_AFTER_SECONDS, Cancellation, ExitRecord, Heartbeat, as_shown
from ..experiment.reasons import Reason
from ..experiment.state import State

SETTLING_SECONDS = 90
"""How long a job may outlast its exit record, and NFS mounted with `nocto` may hide that record."""


@dataclass(kw_only=True)
class Observation:
    """All that an attempt's state depends on. `observation.observe_attempt` gathers it."""

    now: float
    backend: str
    capabilities: Capabilities
    created: float
    has_job_id: bool = True
    exit_record: ExitRecord | None = None
    job: Job | None = None
    """None if the back end has no job for it, wasn't asked, or gave `error`."""
    error: OrchError | None = None
    """Why the back end can't be asked."""
    is_being_submitted: bool = False

    # The rest is read only where it can matter.
    original: Path | None = None
    """The XP that this one is a copy of. The job belongs to that."""
    has_successor: bool = False
    """A later attempt has appeared since this one was read."""
    cancellation: Cancellation | None = None
    heartbeat: Heartbeat | None = None
    is_beating: bool = False
    """Its worker is alive."""
    logged_cause: Job | None = None
    """How the job ended, by what the scheduler wrote into its output."""
    has_hung: bool = False
    has_started: bool = False
    """A worker has begun, though it may have had no time for a heartbeat."""
    has_output: bool = False

    @property
    def has_exited(self) -> bool:
        """Whether it has an exit record other than a requeue."""
        return self.exit_record is not None and self.exit_record.state is not State.REQUEUED

    @property
    def has_live_job(self) -> bool:
        return self.job is not None and self.job.is_live

    @property
    def is_on_its_way(self) -> bool:
        """Whether the job may still be about to reach the queue."""
        return self.job is None and self.is_being_submitted

    @property
    def is_forgotten(self) -> bool:
        """Whether the back end knows nothing of how the job ended."""
        return self.job is None or self.job.state is State.UNKNOWN

    @property
    def is_cancelled_by_scheduler(self) -> bool:
        return self.job is not None and self.job.state is State.CANCELLED

    @property
    def scheduler_names_failure(self) -> bool:
        return self.job is not None and self.job.state is State.FAILED and bool(self.job.reason)

    @property
    def scheduler_knows_all(self) -> bool:
        """Whether the attempt's files could add nothing to the back end's account."""
        return self.scheduler_names_failure or (self.job is not None and self.job.is_whole_story)

    @property
    def may_be_requeued(self) -> bool:
        """Whether the job is live because the scheduler has requeued it despite its exit record."""
        if self.job is None or self.exit_record is None or self.exit_record.is_final:
            return False
        return self.capabilities.requeues_unasked and self.job.is_live and not self.job.is_hidden

    @property
    def is_running_elsewhere(self) -> bool:
        """Whether a job on a host or cluster that can't be asked has a recent heartbeat."""
        if self.heartbeat is None or self.exit_record or not isinstance(self.error, Elsewhere):
            return False
        return self.now - self.heartbeat.written_at < SILENT_AFTER_SECONDS

    @property
    def is_presumed_dead(self) -> bool:
        """Whether a job that can't be asked about has been silent for too long."""
        if self.capabilities.requeues_unasked:  # It may be back in the queue.
            return False
        if self.heartbeat:
            has_run_elsewhere = isinstance(self.error, Elsewhere) and not self.exit_record
            return has_run_elsewhere and not self.is_running_elsewhere
        if self.has_job_id or self.is_being_submitted:
            return False
        return self.now - self.created > SILENT_AFTER_SECONDS

    @property
    def believed_cause(self) -> Job | None:
        """The cause in the job's output, unless something else explains it."""
        cause = self.logged_cause
        if cause is None:
            return None
        if self.exit_record and not cause.failed_to_start:
            return None  # It is of the start that asked to be requeued.
        is_death = cause.reason in (Reason.KILLED, Reason.CRASHED)
        if is_death and (self.has_hung or self.is_cancelled_by_scheduler):
            return None  # The watchdog kills too, and so does Slurm at a cancellation.
        return cause


@dataclass
class DerivedStatus:
    """An attempt's state, and what else was concluded with it."""

    state: State
    reason: Reason | None = None
    live: bool = False
    """A job holds the XP, or may."""
    nodes: list[str] = field(default_factory=list)
    """After a node failure, those that the scheduler names."""
    message: str | None = None
    is_from_scheduler: bool = False
    """Only the scheduler knows this, and it will forget."""
    is_elsewhere: bool = False
    """It is unknown because its job can't be asked about from here, and gives no sign of life."""
    waits_for: list[str] = field(default_factory=list)
    """Of a waiting XP, the signatures of those that aren't ready."""
    obstacle: str | None = None
    """Why one of them won't get ready by itself."""


def derive_status(seen: Observation) -> DerivedStatus:
    """Return an attempt's state."""
    status = _from_first_source(seen)
    status.state, status.reason = as_shown(status.state, status.reason)
    return status


def _from_first_source(seen: Observation) -> DerivedStatus:
    """Judge an attempt by the first source that can tell."""
    if seen.exit_record and seen.has_exited:
        return _from_exit_record(seen, seen.exit_record)
    if seen.original:
        message = (
            f"This is a copy of {seen.original}, made before its job had ended. "
            "The job belongs to that folder."
        )
        return DerivedStatus(State.CANCELLED, Reason.COPIED, message=message)
    if seen.error:
        return _without_answer(seen)
    if seen.is_beating:  # The scheduler has lost or hides its job, but it works on.
        return DerivedStatus(State.RUNNING, live=True)
    if seen.job and seen.job.is_live:
        return _from_live_job(seen, seen.job)
    if seen.is_on_its_way:
        return DerivedStatus(State.PENDING, Reason.BEING_SUBMITTED, live=True)
    if seen.has_successor:
        return DerivedStatus(State.PENDING, Reason("a new attempt is starting"), live=True)
    return _from_traces(seen)


def _as_told_by(job: Job, live: bool = False) -> DerivedStatus:
    return DerivedStatus(job.state, job.reason, live, job.nodes, job.message)


def _from_exit_record(seen: Observation, exit_record: ExitRecord) -> DerivedStatus:
    """Believe the exit record, unless the scheduler has requeued the job or knows more."""
    if exit_record.state is State.UNSUBMITTED:
        if seen.cancellation:
            return DerivedStatus(State.CANCELLED, seen.cancellation.reason)
        return DerivedStatus(State.NEW, exit_record.reason)

    job, is_recent = seen.job, seen.now - exit_record.time < SETTLING_SECONDS
    if job and seen.may_be_requeued and not seen.cancellation:
        if job.state is State.PENDING:
            return DerivedStatus(State.PENDING, Reason.requeued(exit_record.reason), live=True)
        # orch's worker soon begins a new attempt. Dora's leaves the old result where it is.
        is_winding_down = is_recent and seen.capabilities.runs_worker
        if not is_winding_down and job.reason is not Reason.COMPLETING:
            return DerivedStatus(State.RUNNING, live=True)

    live = seen.has_live_job
    if job and job.is_hidden:  # After a while, a requeue would have shown as a new attempt.
        live = is_recent and not exit_record.is_final
    if exit_record.reason is Reason.KILLED:  # The other ranks know only that one is gone.
        cause = job if seen.scheduler_names_failure else seen.logged_cause
        if cause and cause.state is State.FAILED:
            return _as_told_by(cause, live)
    return DerivedStatus(exit_record.state, exit_record.reason, live, exit_record.nodes)


def _from_live_job(seen: Observation, job: Job) -> DerivedStatus:
    if job.is_hidden:
        return DerivedStatus(State.UNKNOWN, job.reason, live=True)
    if seen.exit_record and not job.is_stranded:
        return DerivedStatus(State.PENDING, Reason.requeued(seen.exit_record.reason), live=True)
    return DerivedStatus(job.state, job.reason if job.state is State.PENDING else None, live=True)


def _without_answer(seen: Observation) -> DerivedStatus:
    """Judge an attempt whose back end can't be asked."""
    if seen.is_running_elsewhere:
        return DerivedStatus(State.RUNNING, live=True)
    if seen.is_presumed_dead:
        return _from_traces(seen)
    if not isinstance(seen.error, Elsewhere):
        return DerivedStatus(State.UNKNOWN, Reason(str(seen.error)), live=True)
    if seen.cancellation:
        return DerivedStatus(State.CANCELLED, seen.cancellation.reason)
    reason = Reason(f"{seen.error}; `orch cancel` gives the job up")
    return DerivedStatus(State.UNKNOWN, reason, live=True, is_elsewhere=True)


def _from_traces(seen: Observation) -> DerivedStatus:
    """Judge an attempt whose job is over, and whose worker didn't say how it ended."""
    if seen.cancellation:
        return DerivedStatus(State.CANCELLED, seen.cancellation.reason)
    if seen.job and seen.scheduler_knows_all:
        status = _as_told_by(seen.job)
        status.is_from_scheduler = status.state is not State.UNKNOWN
        return status
    cause = seen.believed_cause
    if cause and cause.state is State.FAILED:
        return _as_told_by(cause)
    if seen.is_cancelled_by_scheduler:
        return DerivedStatus(State.CANCELLED, is_from_scheduler=True)
    if requeue := seen.exit_record:  # It asked to be requeued, and never went on.
        reason = Reason.NODE_FAILURE if requeue.nodes else requeue.reason
        return DerivedStatus(State.FAILED, reason, nodes=requeue.nodes)
    if cause:
        return DerivedStatus(cause.state)
    return _from_silence(seen)


def _from_silence(seen: Observation) -> DerivedStatus:
    """Judge an attempt whose end nothing explains, by how far it got."""
    job, heartbeat = seen.job, seen.heartbeat
    has_just_beaten = heartbeat is not None and seen.now - heartbeat.written_at < SETTLING_SECONDS
    if has_just_beaten and job and job.state is State.COMPLETED:
        reason = Reason("the job has ended, and its exit record isn't visible yet")
        return DerivedStatus(State.UNKNOWN, reason, live=True)
    if heartbeat or seen.has_started or not seen.capabilities.is_queued:
        return DerivedStatus(State.FAILED, Reason.HANG if seen.has_hung else Reason.KILLED)
    if seen.is_forgotten and not seen.has_output:
        if job is None and not seen.has_job_id:
            return DerivedStatus(State.NEW, Reason.ABANDONED)
        if seen.capabilities.loses_jobs:  # A controller that crashes forgets its newest jobs.
            message = f"{seen.backend.capitalize()} has no record of its job, which left no output."
            return DerivedStatus(State.FAILED, Reason.KILLED, message=message)
    return DerivedStatus(State.FAILED, Reason.NEVER_STARTED)
