"""Why a job ended, from what the scheduler wrote into its output.

That text is still there when the scheduler has forgotten the job. The local queue writes the same
lines as Slurm, so that one reader serves both.
"""

import os
import re
import signal
from pathlib import Path

from ..experiment.attempt import Attempt
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..util import records
from .base import Job, scheduler_log

MAX_BYTES = 1 << 16
SETUP_FAILED = "orch: error: this set-up line failed with status"

_CRASHES = (
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGABRT,
    signal.SIGSYS,
    signal.SIGTRAP,
)
"""The signals that a process gets for what it has done itself, and would get again."""

_ERROR_LINE = re.compile(r"^(?:slurmstepd\S*|srun:|orch:|\[[0-9T:.-]+\]) error: (.*)", re.MULTILINE)
_TASK_DIED = re.compile(r"^\S+: tasks? (\d+)\S*: (.*?)(?: \(core dumped\))?$", re.MULTILINE)
_BASH_SAYS_SRUN_KILLED = re.compile(r"^\S+: line \d+: +\d+ Killed +srun ", re.MULTILINE)
_CANCELLED = r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ (?:DUE to SIGNAL \S+ )?\*\*\*"
_NO_ANSWER = (
    r"Unable to contact|timed out|Zero Bytes|Connection re|Unexpected m|Communication \w+ failure"
)
_FORGOTTEN = r"Invalid job id|Job is pending execution"
_NO_CONTROLLER = (
    rf"Unable to (?:confirm allocation|create step) for job .*(?:{_NO_ANSWER}|{_FORGOTTEN}).*"
)
_NO_NODE = rf"Task launch for \S+ failed on node (\S+):.*(?:{_NO_ANSWER}).*"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def reason_for(status: int) -> Reason:
    """The reason for a rank that left no record, from its exit status or minus its signal."""
    return Reason.CRASHED if -status in _CRASHES else Reason.KILLED


def death_line(rank: int, number: int) -> str:
    """The line with which srun would tell of a task that this signal has killed."""
    return f"orch: error: localhost: task {rank}: {signal.strsignal(number)}"


def tail_of(path: Path, offset: int = 0) -> str:
    """The end of a log, without what comes before `offset`. Empty if it can't be read."""
    records.look_again(path)
    try:
        with open(path, "rb") as log:
            log.seek(max(offset, os.fstat(log.fileno()).st_size - MAX_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def cause_in_log(attempt: Attempt) -> Job | None:
    """How the attempt's job ended, if its own part of the job's output tells."""
    start = attempt.start()
    return cause_in_text(tail_of(scheduler_log(attempt), start.log_offset if start else 0))


def cause_in_text(output: str) -> Job | None:
    """How a job ended, if this output of it tells."""
    errors = "\n".join(_ERROR_LINE.findall(output))
    if failure := _setup_failure(output) or _launch_failure(errors):
        failure.failed_to_start = True
        return failure
    for reason in Reason:
        pattern = reason.policy.log_pattern
        if pattern and (matches := list(re.finditer(pattern, errors))):
            nodes = sorted({match[1] for match in matches if match.lastindex})
            return Job(State.FAILED, reason, nodes=nodes)
    if re.search(_CANCELLED, errors):
        return Job(State.CANCELLED)
    if death := _first_death(errors):
        return death
    return Job(State.FAILED, Reason.KILLED) if _BASH_SAYS_SRUN_KILLED.search(output) else None


def _setup_failure(output: str) -> Job | None:
    failure = re.search(rf"{SETUP_FAILED} (\d+: .*)", output)
    if not failure:
        return None
    message = f"A line of slurm.setup failed with status {failure[1]}"
    if last_lines := "\n".join(output[: failure.start()].splitlines()[-25:]):
        message += f"\nThe job's output ends:\n{last_lines}"
    return Job(State.FAILED, Reason.SETUP_FAILED, message=message)


def _launch_failure(errors: str) -> Job | None:
    """The failure of an srun that couldn't reach the controller, or some of its nodes."""
    prefix = "srun couldn't start the job's ranks:"
    if failure := re.search(_NO_CONTROLLER, errors):
        return Job(State.FAILED, Reason.KILLED, message=f"{prefix} {failure[0]}")
    if failure := re.search(_NO_NODE, errors):
        nodes = sorted(set(re.findall(_NO_NODE, errors)))
        return Job(State.FAILED, Reason.NODE_FAILURE, nodes=nodes, message=f"{prefix} {failure[0]}")
    return None


def _first_death(errors: str) -> Job | None:
    """The failure of the first rank that a signal killed."""
    signals = {signal.strsignal(number): number for number in signal.Signals}
    exits = [(rank, signals.get(words)) for rank, words in _TASK_DIED.findall(errors)]
    # srun ends the other ranks with SIGTERM. It counts only if it came before any worker listened.
    causes = [(rank, number) for rank, number in exits if number != signal.SIGTERM] or exits
    for rank, number in causes:
        if number:
            message = f"Rank {rank} was killed by {signal_name(number)}."
            return Job(State.FAILED, reason_for(-number), message=message)
    return None
