"""An attempt's state, from its exit record, its heartbeat, and what the back end says of its job."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from ..backends.base import GIVEN_UP, Elsewhere, Job, scheduler_log
from ..backends.log_causes import cause_in_log
from ..backends.registry import capabilities_of
from ..errors import OrchError
from ..experiment.attempt import SILENT_AFTER_SECONDS, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..util import processes, records
from .copies import original_of

SETTLING_SECONDS = 90
"""How long a job may outlast its worker's exit record, and how long NFS mounted with `nocto` may hide that record."""


@dataclass
class DerivedStatus:
    state: State
    reason: Reason | None = None
    live: bool = False
    nodes: list[str] = field(default_factory=list)
    """After a node failure, those that the scheduler names."""
    is_schedulers: bool = False
    """Only the scheduler knows this, and it will forget."""
    message: str | None = None
    is_elsewhere: bool = False
    """It is unknown because its job can't be asked about from here, and has given no sign of life."""


def needs_asking(attempt: Attempt, exit_record: ExitRecord | None) -> bool:
    """Whether the back end has a say in the attempt's state. In a copy of an XP folder, the job is not its own."""
    if not _may_have_a_job(attempt, exit_record):
        return False
    return (
        not capabilities_of(attempt.spec).runs_worker or original_of(attempt) is None
    )  # Only Slurm knows how Dora's jobs ended.


def _may_have_a_job(attempt: Attempt, exit_record: ExitRecord | None) -> bool:
    if exit_record is None or exit_record.state == State.REQUEUED:
        return True
    if capabilities_of(attempt.spec).requeues_unasked and not exit_record.is_final:
        return True  # Slurm may have requeued the job all the same.
    is_recent = time.time() - exit_record.time < SETTLING_SECONDS
    return (
        is_recent
        and exit_record.state != State.UNSUBMITTED
        and capabilities_of(attempt.spec).is_queued
    )


def is_being_submitted(attempt: Attempt) -> bool:
    """A launcher touches its submission's folder as it works, which shows from other hosts that it is alive."""
    spec = attempt.spec
    if (
        spec.job_id
        or not capabilities_of(spec).is_queued
        or processes.is_alive(spec.launcher) is False
    ):
        return False
    touched, submission = spec.created, scheduler_log(attempt).parent
    with suppress(OSError):
        if found := records.current_stat(submission):
            touched = max(touched, found.st_mtime)
    return time.time() - touched < SILENT_AFTER_SECONDS and not records.exists(
        submission / GIVEN_UP
    )


def _of_ending(attempt: Attempt, exit_record: ExitRecord, job: Job | None) -> DerivedStatus:
    if exit_record.state == State.UNSUBMITTED:
        cancellation = attempt.cancellation()
        return (
            DerivedStatus(State.CANCELLED, cancellation.reason)
            if cancellation
            else DerivedStatus(State.NEW, exit_record.reason)
        )
    live = bool(job and job.is_live)
    if (
        job and job.is_hidden
    ):  # Once Slurm has had time to requeue it, a new attempt would show that.
        live = not exit_record.is_final and time.time() - exit_record.time < SETTLING_SECONDS
        job = None
    capabilities = capabilities_of(attempt.spec)
    if (
        job
        and live
        and capabilities.requeues_unasked
        and not (exit_record.is_final or attempt.cancellation())
    ):
        if job.state == State.PENDING:
            return DerivedStatus(State.PENDING, Reason.requeued(exit_record.reason), live)
        # A worker of orch's would have begun a new attempt by now. Dora's leaves the old result where it is.
        if (
            not capabilities.runs_worker or time.time() - exit_record.time > SETTLING_SECONDS
        ) and job.reason is not Reason.COMPLETING:
            return DerivedStatus(State.RUNNING, None, live)
    if (
        exit_record.reason is Reason.KILLED
    ):  # The ranks that survive know only that another is gone.
        told = job if job and job.state == State.FAILED and job.reason else cause_in_log(attempt)
        if told and told.state == State.FAILED:
            return DerivedStatus(State.FAILED, told.reason, live, told.nodes, message=told.message)
    return DerivedStatus(exit_record.state, exit_record.reason, live, exit_record.nodes)


def _is_forgotten(job: Job | None) -> bool:
    return job is None or job.state == State.UNKNOWN


def _without_job(
    attempt: Attempt, job: Job | None, exit_record: ExitRecord | None
) -> DerivedStatus:
    """For an attempt whose job is over and whose worker didn't say that it had finished."""
    if cancellation := attempt.cancellation():
        return DerivedStatus(State.CANCELLED, cancellation.reason)
    if job and (job.is_whole_story or (job.state == State.FAILED and job.reason)):
        is_known = job.state != State.UNKNOWN
        return DerivedStatus(
            job.state, job.reason, nodes=job.nodes, is_schedulers=is_known, message=job.message
        )
    told = cause_in_log(attempt)
    if exit_record and told and not told.failed_to_start:
        told = None  # It is of the start that asked to be requeued.
    is_death = told and told.reason in (
        Reason.KILLED,
        Reason.CRASHED,
    )  # The watchdog, and Slurm at a cancellation, kill too.
    if is_death and (attempt.has_hung() or (job and job.state == State.CANCELLED)):
        told = None
    if told and told.state == State.FAILED:
        return DerivedStatus(told.state, told.reason, nodes=told.nodes, message=told.message)
    if job and job.state == State.CANCELLED:
        return DerivedStatus(State.CANCELLED, is_schedulers=True)
    if exit_record:  # It asked to be requeued, and never went on.
        return DerivedStatus(
            State.FAILED,
            Reason.NODE_FAILURE if exit_record.nodes else exit_record.reason,
            nodes=exit_record.nodes,
        )
    if told:
        return DerivedStatus(told.state)
    heartbeat = attempt.heartbeat()
    if (
        heartbeat
        and job
        and job.state == State.COMPLETED
        and time.time() - heartbeat.heartbeat < SETTLING_SECONDS
    ):
        return DerivedStatus(
            State.UNKNOWN,
            Reason("the job has ended, and its exit record isn't visible yet"),
            live=True,
        )
    if (
        heartbeat
        or not capabilities_of(attempt.spec).is_queued
        or (_is_forgotten(job) and attempt.start())
    ):
        return DerivedStatus(State.FAILED, Reason.HANG if attempt.has_hung() else Reason.KILLED)
    if _is_forgotten(job) and not records.exists(scheduler_log(attempt)):
        if job is None and attempt.spec.job_id is None:
            return DerivedStatus(State.NEW, Reason.ABANDONED)
        if capabilities_of(
            attempt.spec
        ).loses_jobs:  # A controller that crashes forgets its newest jobs.
            return DerivedStatus(
                State.FAILED,
                Reason.KILLED,
                message=f"{attempt.spec.backend.capitalize()} has no record of its job, which left no output.",
            )
    return DerivedStatus(State.FAILED, Reason.NEVER_STARTED)


def _unasked(attempt: Attempt, exit_record: ExitRecord | None, error: OrchError) -> DerivedStatus:
    heartbeat = attempt.heartbeat()
    if heartbeat and not exit_record and isinstance(error, Elsewhere):
        if time.time() - heartbeat.heartbeat < SILENT_AFTER_SECONDS:
            return DerivedStatus(State.RUNNING, live=True)
        if not capabilities_of(
            attempt.spec
        ).requeues_unasked:  # A scheduler may have requeued it; nothing else would.
            return _without_job(attempt, None, None)
    if (
        not heartbeat
        and not capabilities_of(attempt.spec).requeues_unasked
        and not is_being_submitted(attempt)
    ):
        is_queued = attempt.spec.job_id is not None
        if not is_queued and time.time() - attempt.spec.created > SILENT_AFTER_SECONDS:
            return _without_job(attempt, None, None)
    if not isinstance(error, Elsewhere):
        return DerivedStatus(State.UNKNOWN, Reason(str(error)), live=True)
    if cancellation := attempt.cancellation():
        return DerivedStatus(State.CANCELLED, cancellation.reason)
    return DerivedStatus(
        State.UNKNOWN,
        Reason(f"{error}; `orch cancel` gives the job up"),
        live=True,
        is_elsewhere=True,
    )


def _of_copy(
    attempt: Attempt, exit_record: ExitRecord | None, job: Job | OrchError | None
) -> DerivedStatus | None:
    """For an attempt that was copied, with its XP, before its job had ended. None for any other."""
    is_live = isinstance(job, Job) and job.is_live
    has_ended = exit_record is not None and exit_record.state != State.REQUEUED
    if not is_live and (has_ended or not capabilities_of(attempt.spec).runs_worker):
        return None
    original = original_of(attempt)
    if original is None:
        return None
    if exit_record and has_ended:
        return _of_ending(attempt, exit_record, None)
    message = f"This is a copy of {original}, made before its job had ended. The job belongs to that folder."
    return DerivedStatus(State.CANCELLED, Reason.COPIED, message=message)


def derive_status(
    attempt: Attempt,
    exit_record: ExitRecord | None,
    job: Job | OrchError | None,
    being_submitted: bool,
) -> DerivedStatus:
    """Unless `job` is live, `ending` was read after it was asked for. `being_submitted` was found before."""
    if copied := _of_copy(attempt, exit_record, job):
        return copied
    if exit_record and exit_record.state != State.REQUEUED:
        return _of_ending(attempt, exit_record, None if isinstance(job, OrchError) else job)
    if isinstance(job, OrchError):
        return _unasked(attempt, exit_record, job)
    if job and job.is_hidden:
        is_beating = (
            not exit_record and (heartbeat := attempt.heartbeat()) and heartbeat.is_beating()
        )
        return (
            DerivedStatus(State.RUNNING, live=True)
            if is_beating
            else DerivedStatus(State.UNKNOWN, job.reason, live=True)
        )
    if job and job.is_live:
        if exit_record and not job.is_stranded:
            return DerivedStatus(State.PENDING, Reason.requeued(exit_record.reason), live=True)
        return DerivedStatus(
            job.state, job.reason if job.state == State.PENDING else None, live=True
        )
    if job is None and being_submitted:
        return DerivedStatus(State.PENDING, Reason.BEING_SUBMITTED, live=True)
    if XP(attempt.xp_folder).latest(attempt.spec.kind) not in (None, attempt):
        return DerivedStatus(State.PENDING, Reason("a new attempt is starting"), live=True)
    if (
        _is_forgotten(job)
        and not exit_record
        and (heartbeat := attempt.heartbeat())
        and heartbeat.is_beating()
    ):
        return DerivedStatus(
            State.RUNNING, live=True
        )  # The scheduler has lost it, but it works on.
    return _without_job(attempt, job, exit_record)
