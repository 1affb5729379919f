"""What the scheduler wrote into a job's output as it ended it. That lasts when the scheduler has forgotten the job."""

import os
import re
from pathlib import Path

from ..experiment.attempt import Attempt
from .base import Job, State, scheduler_log

MAX_BYTES = 1 << 16
LOCAL_OUT_OF_MEMORY = "orch: error: the kernel killed the job: Out Of Memory"

_CAUSES = (
    (State.FAILED, "host out of memory", r"oom[-_]kill event|Out Of Memory|Exceeded job memory limit"),
    (State.FAILED, "node failure", r"Node failure on (\S+)|DUE TO NODE FAILURE"),
    (State.FAILED, "time limit", r"DUE TO TIME LIMIT"),
    (State.FAILED, "preempted", r"DUE TO PREEMPTION"),
    (State.CANCELLED, None, r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ (?:DUE to SIGNAL \S+ )?\*\*\*"),
)


def last_words(attempt: Attempt) -> Job | None:
    start = attempt.start()
    return last_words_in(tail_of(scheduler_log(attempt), start.log_offset if start else 0))


def tail_of(path: Path, offset: int = 0) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(offset, os.fstat(log.fileno()).st_size - MAX_BYTES))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def last_words_in(text: str) -> Job | None:
    errors = "\n".join(re.findall(r"^(?:slurmstepd\S*|srun:|orch:|\[[0-9T:.-]+\]) error: (.*)", text, re.MULTILINE))
    for state, reason, pattern in _CAUSES:
        if found := list(re.finditer(pattern, errors)):
            return Job(state, reason, nodes=sorted({match[1] for match in found if match.lastindex}))
    return None
