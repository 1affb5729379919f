"""A job that the scheduler has started again: why it had ended, and whether it should go on here."""

import time
from contextlib import suppress

from ..backends.running import RunningJob
from ..errors import BackendError, RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..experiment.xp import XP
from .exits import requeue
from .monitor import LOOK_SECONDS, TICK_SECONDS


def _earlier_attempts(attempt: Attempt) -> list[Attempt]:
    attempts = XP(attempt.xp_folder).attempts()
    return [
        one
        for one in attempts
        if one.spec.kind == attempt.spec.kind and one.number < attempt.number
    ]


def await_predecessors(attempt: Attempt) -> None:
    """Give the workers of earlier attempts that may still be alive the time to see this one and stop.

    A request to stop doesn't cut this short, since the user's code is still called then.
    """
    deadline = time.monotonic() + 5 * LOOK_SECONDS
    with suppress(RecordError):
        for heartbeat in [
            earlier.heartbeat()
            for earlier in _earlier_attempts(attempt)
            if not earlier.exit_record()
        ]:
            while heartbeat and heartbeat.is_beating() and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)


def _after_node_failure(
    attempt: Attempt, job: RunningJob, earlier: list[Attempt], nodes: list[str]
) -> bool:
    if (failures := count_recent_failures(earlier)) > MAX_AUTOMATIC_RETRIES:
        message = f"The job has lost a node, or failed likewise, {failures} times without saving a new step."
        attempt.end(ExitRecord(State.FAILED, Reason.NODE_FAILURE, message, nodes=nodes))
        return False
    # A node that has just failed can be back in service by now. A job isn't moved on a mere suspicion of many.
    if (
        len(nodes) == 1
        and nodes[0] in job.placement().hosts
        and job.can_avoid(nodes)
        and requeue(job, nodes)
    ):
        attempt.end(
            ExitRecord(
                State.REQUEUED, Reason(f"to leave {nodes[0]}, which had failed"), nodes=nodes
            )
        )
        return False
    return True


def review_restart(attempt: Attempt, job: RunningJob) -> bool:
    """False if this start of the job is over. Rank 0 decides; the scheduler ends the other ranks with it."""
    spec = attempt.spec
    limit = spec.resources["max_num_timeout"]
    if spec.requeues > limit:  # The scheduler requeues on its own too.
        message = f"The job has used its slurm.max_num_timeout={limit} requeues."
        attempt.end(ExitRecord(State.FAILED, Reason.TOO_MANY_REQUEUES, message))
        return False
    if job.placement().rank:
        return True
    with suppress(BackendError, RecordError):  # The cause is worth knowing, but not worth the job.
        earlier = _earlier_attempts(attempt)
        exit_record = earlier[-1].exit_record()
        if (exit_record is None or exit_record.reason is Reason.KILLED) and (
            exit_record := job.earlier_exit(earlier[-1])
        ):
            earlier[-1].end(exit_record)
        if exit_record and exit_record.reason is Reason.NODE_FAILURE:
            return _after_node_failure(attempt, job, earlier, exit_record.nodes)
    return True
