"""What the scheduler wrote into a job's output as it ended it. That lasts when the scheduler has forgotten the job."""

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
LOCAL_OUT_OF_MEMORY = "orch: error: the kernel killed the job: Out Of Memory"

SETUP_FAILED = "orch: error: this set-up line failed with status"
NOT_STARTED = "srun couldn't start the job's ranks:"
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
_NO_ANSWER = (
    r"Unable to contact|timed out|Zero Bytes|Connection re|Unexpected m|Communication \w+ failure"
)
_FORGOTTEN = r"Invalid job id|Job is pending execution"
_NO_CONTROLLER = (
    rf"Unable to (?:confirm allocation|create step) for job .*(?:{_NO_ANSWER}|{_FORGOTTEN}).*"
)
_NO_NODE = rf"Task launch for \S+ failed on node (\S+):.*(?:{_NO_ANSWER}).*"

_CANCELLED = r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ (?:DUE to SIGNAL \S+ )?\*\*\*"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def reason_for(status: int) -> Reason:
    """Of a rank that ended with this exit status, or minus its signal, and left no record."""
    return Reason.CRASHED if -status in _CRASHES else Reason.KILLED


def death_line(rank: int, number: int) -> str:
    """As srun tells of a task that a signal has killed."""
    return f"orch: error: localhost: task {rank}: {signal.strsignal(number)}"


def _death(errors: str) -> Job | None:
    """Of the first rank that a signal killed. srun ends the others with SIGTERM, and NCCL may abort them."""
    numbers = {signal.strsignal(number): number for number in signal.Signals}
    told = re.findall(r"^\S+: tasks? (\d+)\S*: (.*?)(?: \(core dumped\))?$", errors, re.MULTILINE)
    deaths = [(rank, numbers[words]) for rank, words in told if words in numbers]
    if any(
        numbers.get(words) != signal.SIGTERM for _, words in told
    ):  # Or it came before any worker listened.
        deaths = [(rank, number) for rank, number in deaths if number != signal.SIGTERM]
    if not deaths:
        return None
    rank, number = deaths[0]
    return Job(
        State.FAILED,
        reason_for(-number),
        message=f"Rank {rank} was killed by {signal_name(number)}.",
    )


def cause_in_log(attempt: Attempt) -> Job | None:
    start = attempt.start()
    return last_words_in(tail_of(scheduler_log(attempt), start.log_offset if start else 0))


def tail_of(path: Path, offset: int = 0) -> str:
    records.look_again(path)
    try:
        with open(path, "rb") as log:
            log.seek(max(offset, os.fstat(log.fileno()).st_size - MAX_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def last_words_in(text: str) -> Job | None:
    errors = "\n".join(
        re.findall(r"^(?:slurmstepd\S*|srun:|orch:|\[[0-9T:.-]+\]) error: (.*)", text, re.MULTILINE)
    )
    if failure := re.search(rf"{SETUP_FAILED} (\d+: .*)", text):
        output = "\n".join(text[: failure.start()].splitlines()[-25:])
        message = f"A line of slurm.setup failed with status {failure[1]}"
        return Job(
            State.FAILED,
            Reason.SETUP_FAILED,
            message=message + f"\nThe job's output ends:\n{output}" * bool(output),
            failed_to_start=True,
        )
    if failure := re.search(_NO_CONTROLLER, errors):
        return Job(
            State.FAILED, Reason.KILLED, message=f"{NOT_STARTED} {failure[0]}", failed_to_start=True
        )
    if failure := re.search(_NO_NODE, errors):
        nodes = sorted(set(re.findall(_NO_NODE, errors)))
        return Job(
            State.FAILED,
            Reason.NODE_FAILURE,
            nodes=nodes,
            message=f"{NOT_STARTED} {failure[0]}",
            failed_to_start=True,
        )
    for reason in Reason:
        pattern = reason.policy.log_pattern
        if pattern and (matches := list(re.finditer(pattern, errors))):
            nodes = sorted({match[1] for match in matches if match.lastindex})
            return Job(State.FAILED, reason, nodes=nodes)
    if re.search(_CANCELLED, errors):
        return Job(State.CANCELLED)
    is_srun_killed = re.search(
        r"^\S+: line \d+: +\d+ Killed +srun ", text, re.MULTILINE
    )  # As bash tells it.
    return _death(errors) or (Job(State.FAILED, Reason.KILLED) if is_srun_killed else None)
