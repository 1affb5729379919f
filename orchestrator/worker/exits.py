"""How an attempt ends: the record of a failure, and whether a stopped job is requeued."""

import logging
import re
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress

from ..backends.base import REQUEUED_UNASKED, RunningJob
from ..errors import BackendError, OrchError, RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.retries import has_saved_since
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
_GPU_IS_FULL = re.compile(r"(CUDA|HIP)( error:)? out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED")
_OOM_KILLS_AT_START = processes.oom_kills()


class RunFailure(OrchError):
    """A failure that orch itself diagnosed. `reason` is what the XP's record will say."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return RunFailure, (self.reason, str(self))  # Ranks send these to each other.


def lost_a_peer(error: BaseException) -> bool:
    """Whether this only follows from the death of another rank."""
    is_torchs = type(error).__module__.startswith("torch") or re.search(
        "gloo|nccl|c10d", str(error), re.IGNORECASE
    )
    return isinstance(error, RuntimeError) and bool(is_torchs and _PEER_GONE.search(str(error)))


def failure(error: BaseException, rank: int) -> ExitRecord:
    if isinstance(error, OrchError):
        reason = "bad config" if error.exit_status == 2 else getattr(error, "reason", "exception")
        return ExitRecord("failed", reason, str(error), rank=rank)
    if isinstance(error, OSError) and is_raised_by_orch(error):
        return ExitRecord("failed", "exception", masked(explain(error)), rank=rank)
    if lost_a_peer(error):
        return ExitRecord(
            "failed",
            "killed",
            f"Rank {rank} lost its connection to another rank, which died unannounced.",
        )
    if type(error).__name__ == "OutOfMemoryError" or (
        isinstance(error, RuntimeError) and _GPU_IS_FULL.search(str(error))
    ):
        reason = "GPU out of memory"
    elif isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate" in str(error):
        reason = "host out of memory"
    elif isinstance(error, RuntimeError) and re.match(
        r"DataLoader worker .*(signal: Killed|unexpectedly)", str(error)
    ):
        reason = (
            "host out of memory" if processes.oom_kills() > _OOM_KILLS_AT_START else "exception"
        )
    else:
        reason = "exception"
    message = shorten(masked(f"{type(error).__name__}: {error}"), 500)
    text = masked("".join(traceback.format_exception(error)))
    if len(text) > MAX_TRACEBACK_CHARS:
        text = f"{text[: MAX_TRACEBACK_CHARS // 2]}\n[...]\n{text[-MAX_TRACEBACK_CHARS // 2 :]}"
    return ExitRecord("failed", reason, message, text, rank)


def _idle_starts(run: Run, attempt: Attempt) -> int:
    """How many starts of this job in a row, this one included, saved no new step. 0 if the code reports no steps."""
    if not run.stops_itself:
        return 0
    starts = [start for start in run.xp.attempts() if start.spec.token == attempt.spec.token]
    return sum(not has_saved_since(start) for start in starts if start.number <= attempt.number)


def exhausted(run: Run, attempt: Attempt, cause: str) -> ExitRecord | None:
    """The failure of a job that has been requeued enough."""
    limit = attempt.spec.resources.get("max_num_timeout", 0)
    if _idle_starts(run, attempt) >= MAX_IDLE_REQUEUES:
        return ExitRecord(
            "failed",
            "no progress",
            f"The job started {MAX_IDLE_REQUEUES} times in a row without saving a new step (last: {cause}). "
            "Give it more time with slurm.time, or a partition where it is preempted less.",
        )
    if attempt.spec.requeues >= limit:
        return ExitRecord(
            "failed",
            "time limit" if cause == "time limit" else "too many requeues",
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
            exit_record.is_final or exit_record.state == "cancelled"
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
                        "failed", "killed", f"The job was stopped, and can't ask Slurm why: {error}"
                    )
                )
                return
            cause = "time limit"
    if cause is None:
        with suppress(OSError):  # The disk may be full. The cancellation itself says why it ended.
            attempt.end(
                ExitRecord("cancelled", cancellation.reason if cancellation else "interrupted")
            )
        return call_off_dependents(attempt, job)
    if cause in ("node failure", "killed"):  # Slurm has ended the job for good.
        attempt.end(ExitRecord("failed", cause))
        return
    cause = "time limit" if out_of_time else cause
    exit_record = exhausted(run, attempt, cause) or ExitRecord("requeued", cause)
    if exit_record.reason == REQUEUED_UNASKED:
        return
    if attempt.end(exit_record) and exit_record.state == "requeued":
        logger.info("Requeueing the job (%s).", cause)
        requeue(job)
    elif exit_record.message:
        logger.error("%s", exit_record.message)
