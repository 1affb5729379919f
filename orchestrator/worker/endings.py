"""How an attempt ends: the record of a failure, and whether a stopped job is requeued."""

import logging
import re
import time
import traceback

from ..backends.base import RunningJob
from ..errors import BackendError, OrchError
from ..experiment.attempt import Attempt, Ending
from ..text import shorten
from .context import Run

logger = logging.getLogger(__name__)

MAX_TRACEBACK_CHARS = 20_000
MAX_IDLE_REQUEUES = 3

_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe")


class RunFailure(OrchError):
    """A failure that orch itself diagnosed. `reason` is what the XP's record will say."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return RunFailure, (self.reason, str(self))  # Ranks send these to each other.


def lost_a_peer(error: BaseException) -> bool:
    """Whether this only follows from the death of another rank."""
    return isinstance(error, RuntimeError) and bool(_PEER_GONE.search(str(error)))


def failure(error: BaseException, rank: int) -> Ending:
    if isinstance(error, OrchError):
        reason = "bad config" if error.exit_status == 2 else getattr(error, "reason", "exception")
        return Ending("failed", reason, str(error), rank=rank)
    if lost_a_peer(error):
        return Ending("failed", "killed", f"Rank {rank} lost its connection to another rank, which died unannounced.")
    if type(error).__name__ == "OutOfMemoryError":
        reason = "GPU out of memory"
    elif isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate" in str(error):
        reason = "host out of memory"
    else:
        reason = "exception"
    message = shorten(f"{type(error).__name__}: {error}", 500)
    text = "".join(traceback.format_exception(error))
    if len(text) > MAX_TRACEBACK_CHARS:
        text = f"{text[: MAX_TRACEBACK_CHARS // 2]}\n[...]\n{text[-MAX_TRACEBACK_CHARS // 2 :]}"
    return Ending("failed", reason, message, text, rank)


def _idle_starts(run: Run, attempt: Attempt) -> int:
    """How many starts of this job in a row, this one included, saved no new step. 0 if the code reports no steps."""
    if not run.stops_itself:
        return 0
    earlier = [a for a in run.xp.attempts() if a.request.token == attempt.request.token and a.number < attempt.number]
    reports = [run.report, *(vars(pulse) if (pulse := a.pulse()) else {} for a in reversed(earlier))]
    advanced = [(report.get("saved_step") or 0) > (report.get("first_step") or 0) for report in reports]
    return advanced.index(True) if any(advanced) else len(advanced)


def exhausted(run: Run, attempt: Attempt, cause: str) -> Ending | None:
    """The failure of a job that has been requeued enough."""
    limit = attempt.request.resources.get("max_num_timeout", 0)
    if _idle_starts(run, attempt) >= MAX_IDLE_REQUEUES:
        return Ending(
            "failed",
            "no progress",
            f"The job started {MAX_IDLE_REQUEUES} times in a row without saving a new step (last: {cause}). "
            "Give it more time with slurm.time, or a partition where it is preempted less.",
        )
    if attempt.request.restart >= limit:
        return Ending(
            "failed",
            "time limit" if cause == "time limit" else "too many requeues",
            f"The job stopped ({cause}) and has used its slurm.max_num_timeout={limit} requeues. "
            "--retry goes on from its checkpoint.",
        )
    return None


def is_final(ending: Ending | None) -> bool:
    """Whether a job that ended so must stay ended, even if the scheduler starts it again by itself."""
    return ending is not None and (ending.state == "completed" or ending.reason in ("no progress", "too many requeues"))


def end_stopped(run: Run, attempt: Attempt, job: RunningJob, out_of_time: bool) -> None:
    """Record why the run was stopped, and requeue the job unless it was cancelled."""
    cancellation, cause = attempt.cancellation(), None
    if not cancellation:
        try:
            cause = job.interruption()
        except BackendError as error:
            attempt.end(Ending("failed", "killed", f"The job was stopped, and can't ask Slurm why: {error}"))
            return
    if cause is None:
        attempt.end(Ending("cancelled", cancellation.reason if cancellation else "interrupted"))
        return
    cause = "time limit" if out_of_time else cause
    ending = exhausted(run, attempt, cause) or Ending("requeued", cause)
    if attempt.end(ending) and ending.state == "requeued":
        logger.info("Requeueing the job (%s).", cause)
        for last_try in (False, False, True):
            try:
                return job.requeue()
            except BackendError as error:
                logger.error("The job can't be requeued: %s", error)
                time.sleep(0 if last_try else 1)
    elif ending.message:
        logger.error("%s", ending.message)
