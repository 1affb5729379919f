"""How an attempt ends: the record of a failure, and whether a stopped job is requeued."""

import logging
import re
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from ..backends.running import RunningJob
from ..errors import BackendError, OrchError, RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.retries import has_saved_since
from ..experiment.state import State
from ..text import masked, shorten
from ..util import processes
from ..util.os_errors import explain, is_raised_by_orch
from .context import Run

logger = logging.getLogger(__name__)

MAX_TRACEBACK_CHARS = 20_000
MAX_IDLE_REQUEUES = 3

_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe"
)
_OOM_KILLS_AT_START = processes.oom_kills()


class RunFailure(OrchError):
    """A failure that orch itself diagnosed. `reason` is what the XP's record will say."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[Reason, str]]:
        return RunFailure, (self.reason, str(self))  # Ranks send these to each other.


def lost_a_peer(error: BaseException) -> bool:
    """Whether this only follows from the death of another rank."""
    is_torchs = type(error).__module__.startswith("torch") or re.search(
        "gloo|nccl|c10d", str(error), re.IGNORECASE
    )
    return isinstance(error, RuntimeError) and bool(is_torchs and _PEER_GONE.search(str(error)))


def failure(error: BaseException, rank: int) -> ExitRecord:
    if isinstance(error, OrchError):
        reason = error.reason if isinstance(error, RunFailure) else Reason.EXCEPTION
        reason = Reason.BAD_CONFIG if error.exit_status == 2 else reason
        return ExitRecord(State.FAILED, reason, str(error), rank=rank)
    if isinstance(error, OSError) and is_raised_by_orch(error):
        return ExitRecord(State.FAILED, Reason.EXCEPTION, masked(explain(error)), rank=rank)
    if lost_a_peer(error):
        return ExitRecord(
            State.FAILED,
            Reason.KILLED,
            f"Rank {rank} lost its connection to another rank, which died unannounced.",
        )
    reason = Reason.of_exception(error)
    is_loader_killed = isinstance(error, RuntimeError) and re.match(
        r"DataLoader worker .*(signal: Killed|unexpectedly)", str(error)
    )
    if is_loader_killed and processes.oom_kills() > _OOM_KILLS_AT_START:
        reason = Reason.HOST_OUT_OF_MEMORY
    message = shorten(masked(f"{type(error).__name__}: {error}"), 500)
    text = masked("".join(traceback.format_exception(error)))
    if len(text) > MAX_TRACEBACK_CHARS:
        text = f"{text[: MAX_TRACEBACK_CHARS // 2]}\n[...]\n{text[-MAX_TRACEBACK_CHARS // 2 :]}"
    return ExitRecord(State.FAILED, reason, message, text, rank)


def _idle_starts(run: Run, attempt: Attempt) -> int:
    """How many starts of this job in a row, this one included, saved no new step. 0 if the code reports no steps."""
    if not run.stops_itself:
        return 0
    starts = [start for start in run.xp.attempts() if start.spec.token == attempt.spec.token]
    return sum(not has_saved_since(start) for start in starts if start.number <= attempt.number)


def exhausted(run: Run, attempt: Attempt, cause: Reason) -> ExitRecord | None:
    """The failure of a job that has been requeued enough."""
    limit = attempt.spec.resources.get("max_num_timeout", 0)
    if _idle_starts(run, attempt) >= MAX_IDLE_REQUEUES:
        return ExitRecord(
            State.FAILED,
            Reason.NO_PROGRESS,
            f"The job started {MAX_IDLE_REQUEUES} times in a row without saving a new step (last: {cause}). "
            "Give it more time with slurm.time, or a partition where it is preempted less.",
        )
    if attempt.spec.requeues >= limit:
        return ExitRecord(
            State.FAILED,
            Reason.TIME_LIMIT if cause is Reason.TIME_LIMIT else Reason.TOO_MANY_REQUEUES,
            f"The job stopped ({cause}) and has used its slurm.max_num_timeout={limit} requeues. "
            "--retry goes on from its checkpoint.",
        )
    return None


def requeue(job: RunningJob, avoiding: Sequence[str] = ()) -> bool:
    """The signal that a requeue sends to the job's processes can end the very command that asked for it."""
    for last_try in (False, False, True):
        try:
            job.requeue(avoiding)
            return True
        except BackendError as error:
            logger.error("The job can't be requeued: %s", error)
            time.sleep(0 if last_try else 1)
    return False


def call_off_dependents(attempt: Attempt, job: RunningJob) -> None:
    with suppress(BackendError, RecordError):
        if (exit_record := attempt.exit_record()) and (
            exit_record.is_final or exit_record.state == State.CANCELLED
        ):
            job.conclude()


def end_stopped(run: Run, attempt: Attempt, job: RunningJob, out_of_time: bool) -> None:
    """Record why the run was stopped, and requeue the job unless it was cancelled."""
    cancellation, cause = attempt.cancellation(), None
    if not cancellation:
        try:
            cause = job.interruption()
        except BackendError as error:
            if not out_of_time:
                attempt.end(
                    ExitRecord(
                        State.FAILED,
                        Reason.KILLED,
                        f"The job was stopped, and can't ask Slurm why: {error}",
                    )
                )
                return
            cause = Reason.TIME_LIMIT
    if cause is None:
        with suppress(OSError):  # The disk may be full. The cancellation itself says why it ended.
            attempt.end(
                ExitRecord(
                    State.CANCELLED, cancellation.reason if cancellation else Reason.INTERRUPTED
                )
            )
        return call_off_dependents(attempt, job)
    if cause.policy.job_is_lost:  # Slurm has ended the job for good.
        attempt.end(ExitRecord(State.FAILED, cause))
        return
    cause = Reason.TIME_LIMIT if out_of_time else cause
    exit_record = exhausted(run, attempt, cause) or ExitRecord(State.REQUEUED, cause)
    if exit_record.reason is Reason.REQUEUED_BY_SCHEDULER:
        return
    if attempt.end(exit_record) and exit_record.state == State.REQUEUED:
        logger.info("Requeueing the job (%s).", cause)
        requeue(job)
    elif exit_record.message:
        logger.error("%s", exit_record.message)
