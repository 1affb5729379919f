"""Recording the exception that has ended a rank, with advice where orch knows the cause."""

import errno
import logging
import os
import re
import time
import traceback
from contextlib import suppress

from ..backends.registry import container_of
from ..backends.running import SUPERVISOR
from ..errors import OrchError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..text import masked, shorten
from ..util import processes
from ..util.os_errors import explain, is_raised_by_orch
from .exits import RunFailure
from .snapshot_checks import left_out_advice

logger = logging.getLogger(__name__)

MAX_TRACEBACK_CHARS = 20_000
PEER_GRACE_SECONDS = 5

_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe"
)
_LOADER_KILLED = re.compile(r"DataLoader worker .*(signal: Killed|unexpectedly)")
_OOM_KILLS_AT_START = processes.oom_kills()


def _has_lost_a_peer(error: BaseException) -> bool:
    """Whether this error only follows from the death of another rank."""
    if not (isinstance(error, RuntimeError) and _PEER_GONE.search(str(error))):
        return False
    names_a_library = re.search("gloo|nccl|c10d", str(error), re.IGNORECASE) is not None
    return names_a_library or type(error).__module__.startswith("torch")


def _reason_of(error: BaseException) -> Reason:
    if isinstance(error, OrchError):
        if error.exit_status == 2:
            return Reason.BAD_CONFIG
        return error.reason if isinstance(error, RunFailure) else Reason.EXCEPTION
    is_loader_killed = isinstance(error, RuntimeError) and _LOADER_KILLED.match(str(error))
    if is_loader_killed and processes.oom_kills() > _OOM_KILLS_AT_START:
        return Reason.HOST_OUT_OF_MEMORY
    return Reason.of_exception(error)


def failure(error: BaseException, rank: int) -> ExitRecord:
    """The exit record for an exception. orch's own errors need no traceback."""
    if isinstance(error, OrchError):
        return ExitRecord(State.FAILED, _reason_of(error), str(error), rank=rank)
    if isinstance(error, OSError) and is_raised_by_orch(error):
        return ExitRecord(State.FAILED, Reason.EXCEPTION, masked(explain(error)), rank=rank)
    if _has_lost_a_peer(error):
        message = f"Rank {rank} lost its connection to another rank, which died unannounced."
        return ExitRecord(State.FAILED, Reason.KILLED, message)
    message = shorten(masked(f"{type(error).__name__}: {error}"), 500)
    text = masked("".join(traceback.format_exception(error)))
    if len(text) > MAX_TRACEBACK_CHARS:
        half = MAX_TRACEBACK_CHARS // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return ExitRecord(State.FAILED, _reason_of(error), message, text, rank)


def _container_advice(error: BaseException, attempt: Attempt) -> str | None:
    image = container_of(attempt.spec)
    if image and isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EROFS):
        return (
            f"The job ran in {image}. "
            "If the path is in a folder outside it, add that to slurm.container_mounts."
        )
    if image and "No module named" in str(error):
        return (
            f"The job ran in {image}, which needs your packages. "
            "slurm.python names the Python to use there."
        )
    return None


def _mandatory_value_advice(error: BaseException) -> str | None:
    """What to give, if the code has read a `???`. Like Hydra, orch minds no other."""
    match = re.search(r"Missing mandatory value: (\S+)", str(error))
    return match and f"The config has ??? for {match[1]}, so give {match[1]}=VALUE."


def await_exit_record(attempt: Attempt, seconds: float) -> None:
    """Wait until another process has recorded how the attempt ended, or the time is up."""
    deadline = time.monotonic() + seconds
    while attempt.exit_record() is None and time.monotonic() < deadline:
        time.sleep(0.05)


def record_failure(attempt: Attempt, error: BaseException, rank: int, shown: bool) -> None:
    """End the attempt with this error, and log it. `shown`: the rank's output is on a terminal."""
    exit_record = failure(error, rank)
    advice = _mandatory_value_advice(error) or left_out_advice(error)
    if advice := advice or _container_advice(error, attempt):
        exit_record.message = f"{exit_record.message}\n{advice}"
        if exit_record.traceback:
            exit_record.traceback += f"{advice}\n"
    if _has_lost_a_peer(error):  # Leave the record to whoever knows the real cause.
        if SUPERVISOR in os.environ:
            logger.error("%s", exit_record.message)
            return
        await_exit_record(attempt, PEER_GRACE_SECONDS)
    try:
        if not attempt.is_superseded():
            attempt.end(exit_record)
    except OSError:
        logger.error("The failure can't be recorded in %s: %s", attempt.folder, exit_record.message)
    report = exit_record.traceback or f"error: {exit_record.message}\n"
    report_bytes = report.encode(errors="backslashreplace")
    if shown:  # `orch run` prints the first failing rank's report itself, once.
        with suppress(OSError), open(attempt.log(rank), "ab") as log:
            log.write(report_bytes)
    else:
        os.write(2, report_bytes)
