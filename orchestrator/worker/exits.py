"""How a stopped attempt ends: cancelled, requeued, or failed because it was requeued enough."""

import logging
from contextlib import suppress

from ..backends.running import RunningJob, requeue
from ..errors import BackendError, OrchError, RecordError
from ..experiment import files
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.pruning import PruningNote
from ..experiment.reasons import Reason
from ..experiment.retries import has_saved_since
from ..experiment.state import State
from .context import Run

logger = logging.getLogger(__name__)

MAX_IDLE_REQUEUES = 3


class RunFailure(OrchError):
    """A failure that orch itself diagnosed. `reason` is what the XP's record will say."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[Reason, str]]:
        return RunFailure, (self.reason, str(self))  # Ranks send these to each other.


def _idle_starts(run: Run, attempt: Attempt) -> int:
    """How many of this job's starts in a row, up to this one, saved no new step."""
    if not run.stops_itself:  # Such code reports no steps.
        return 0
    starts = [start for start in run.xp.attempts() if start.spec.token == attempt.spec.token]
    if attempt.spec.entry.may_save_unseen and not has_saved_since(run.xp.attempts()[0]):
        return 0  # It has never shown any progress, so it may well be making some.
    return sum(not has_saved_since(start) for start in starts if start.number <= attempt.number)


def exhausted(run: Run, attempt: Attempt, cause: Reason) -> ExitRecord | None:
    """The failure of a job that has been requeued enough, or None if it may be requeued."""
    limit = attempt.spec.resources.get("max_num_timeout", 0)
    if _idle_starts(run, attempt) >= MAX_IDLE_REQUEUES:
        return ExitRecord(
            State.FAILED,
            Reason.NO_PROGRESS,
            f"The job started {MAX_IDLE_REQUEUES} times in a row without saving a new step "
            f"(last: {cause}). Give it more time with slurm.time, or a partition where it is "
            "preempted less.",
        )
    if attempt.spec.requeues >= limit:
        return ExitRecord(
            State.FAILED,
            Reason.TIME_LIMIT if cause is Reason.TIME_LIMIT else Reason.TOO_MANY_REQUEUES,
            f"The job stopped ({cause}) and has used its slurm.max_num_timeout={limit} requeues. "
            "--retry goes on from its checkpoint.",
        )
    return None


def cancel_dependents(attempt: Attempt, job: RunningJob) -> None:
    """Cancel the jobs of `slurm.dependents`, if the attempt has left them nothing to take over."""
    with suppress(BackendError, RecordError):
        exit_record = attempt.exit_record()
        if exit_record and (exit_record.is_final or exit_record.state == State.CANCELLED):
            job.conclude()


def _why_pruned(attempt: Attempt, reason: Reason) -> str | None:
    with suppress(RecordError):
        if reason is Reason.PRUNED:
            note = files.read(attempt.folder, files.PRUNED, PruningNote)
            return note.message if note else None
    return None


def status_of_stopped(attempt: Attempt) -> int:
    """The exit status of a stopped worker. The scheduler mustn't report a pruned job as failed."""
    with suppress(RecordError):
        exit_record = attempt.exit_record()
        if exit_record and exit_record.reason is Reason.PRUNED:
            return 0
    return 1


def _end_cancelled(attempt: Attempt, job: RunningJob, reason: Reason) -> None:
    with suppress(OSError):  # The disk may be full. The cancellation itself says why it ended.
        attempt.end(ExitRecord(State.CANCELLED, reason, _why_pruned(attempt, reason)))
    cancel_dependents(attempt, job)


def _requeue_or_fail(run: Run, attempt: Attempt, job: RunningJob, cause: Reason) -> None:
    exit_record = exhausted(run, attempt, cause) or ExitRecord(State.REQUEUED, cause)
    if exit_record.reason is Reason.REQUEUED_BY_SCHEDULER:
        return
    if attempt.end(exit_record) and exit_record.state == State.REQUEUED:
        logger.info("Requeueing the job (%s).", cause)
        requeue(job)
    elif exit_record.message:
        logger.error("%s", exit_record.message)


def end_stopped(run: Run, attempt: Attempt, job: RunningJob, out_of_time: bool) -> None:
    """Record why the run was stopped, and requeue the job unless it was cancelled."""
    if cancellation := attempt.cancellation():
        _end_cancelled(attempt, job, cancellation.reason)
        return
    try:
        cause = job.interruption()
    except BackendError as error:
        if not out_of_time:
            message = f"The job was stopped, and can't ask Slurm why: {error}"
            attempt.end(ExitRecord(State.FAILED, Reason.KILLED, message))
            return
        cause = Reason.TIME_LIMIT
    if cause is None:
        _end_cancelled(attempt, job, Reason.INTERRUPTED)
    elif cause.policy.job_is_lost:
        attempt.end(ExitRecord(State.FAILED, cause))
    else:
        _requeue_or_fail(run, attempt, job, Reason.TIME_LIMIT if out_of_time else cause)
