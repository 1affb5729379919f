"""A job that the scheduler has started again: why it had ended, and whether it goes on here."""

import time
from contextlib import suppress

from ..backends.running import RunningJob, requeue
from ..errors import BackendError, RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..experiment.xp import XP
from .monitor import POLL_SECONDS, TICK_SECONDS


def _earlier_attempts(attempt: Attempt) -> list[Attempt]:
    return [
        other
        for other in XP(attempt.xp_folder).attempts()
        if other.spec.kind == attempt.spec.kind and other.number < attempt.number
    ]


def await_predecessors(attempt: Attempt) -> None:
    """Give the workers of earlier attempts that are still alive the time to see this one and stop.

    A request to stop doesn't cut this short, since the user's code is still called then.
    """
    deadline = time.monotonic() + 5 * POLL_SECONDS
    with suppress(RecordError):
        unended = [earlier for earlier in _earlier_attempts(attempt) if not earlier.exit_record()]
        for heartbeat in [earlier.heartbeat() for earlier in unended]:
            while heartbeat and heartbeat.is_beating() and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)


def _goes_on_after_node_failure(
    attempt: Attempt, job: RunningJob, earlier: list[Attempt], nodes: list[str]
) -> bool:
    failures = count_recent_failures(earlier)
    if failures > MAX_AUTOMATIC_RETRIES:
        message = (
            f"The job has lost a node, or failed likewise, {failures} times without saving a new "
            "step."
        )
        attempt.end(ExitRecord(State.FAILED, Reason.NODE_FAILURE, message, nodes=nodes))
        return False
    # The node can be back in service already. A job isn't moved on a mere suspicion of many.
    is_on_failed_node = len(nodes) == 1 and nodes[0] in job.placement().hosts
    if is_on_failed_node and job.can_avoid(nodes) and requeue(job, nodes):
        reason = Reason(f"to leave {nodes[0]}, which had failed")
        attempt.end(ExitRecord(State.REQUEUED, reason, nodes=nodes))
        return False
    return True


def _exit_of_last_start(last: Attempt, job: RunningJob) -> ExitRecord | None:
    """How the job's last start ended. What only the scheduler knows is put on record."""
    exit_record = last.exit_record()
    if exit_record is None or exit_record.reason is Reason.KILLED:
        exit_record = job.earlier_exit(last)
        if exit_record:
            last.end(exit_record)
    return exit_record


def goes_on_after_restart(attempt: Attempt, job: RunningJob) -> bool:
    """Whether this start of the job is to run. Rank 0 decides, and the others end with it."""
    limit = attempt.spec.resources["max_num_timeout"]
    if attempt.spec.requeues > limit:  # The scheduler requeues on its own too.
        message = f"The job has used its slurm.max_num_timeout={limit} requeues."
        attempt.end(ExitRecord(State.FAILED, Reason.TOO_MANY_REQUEUES, message))
        return False
    if job.placement().rank:
        return True
    with suppress(BackendError, RecordError):  # The cause is worth knowing, but not worth the job.
        earlier = _earlier_attempts(attempt)
        exit_record = _exit_of_last_start(earlier[-1], job)
        if exit_record and exit_record.reason is Reason.NODE_FAILURE:
            return _goes_on_after_node_failure(attempt, job, earlier, exit_record.nodes)
    return True
