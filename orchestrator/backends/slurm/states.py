"""Job states from `squeue` and `sacct`: at most one call of each, however many jobs there are."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ...errors import BackendError
from ...experiment.attempt import Attempt
from ..base import Job, State, scheduler_log
from .commands import slurm

Key = tuple[str, int]

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_ENDED = {
    "COMPLETED": (State.COMPLETED, None),
    "CANCELLED": (State.CANCELLED, None),
    "FAILED": (State.FAILED, None),
    "TIMEOUT": (State.FAILED, "time limit"),
    "DEADLINE": (State.FAILED, "time limit"),
    "OUT_OF_MEMORY": (State.FAILED, "host out of memory"),
    "NODE_FAIL": (State.FAILED, "node failure"),
    "BOOT_FAIL": (State.FAILED, "node failure"),
    "PREEMPTED": (State.FAILED, "preempted"),
}


def _members(job_id: str) -> Iterator[tuple[str, int]]:
    """The id and index of each job in `41`, `41_3` or `41_[0-2,5%4]`."""
    array, _, indices = job_id.partition("_")
    if not indices:
        yield array, 0
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", indices.partition("%")[0]):
        for index in range(int(first), int(last or first) + 1):
            yield f"{array}_{index}", index


def parse_jobs(listing: str) -> dict[Key, Job]:
    """Lines of id|state|reason|name, by the token in the name and the index in the array."""
    jobs = {}
    for line in listing.splitlines():
        if line.count("|") < 3:
            continue
        job_id, word, why, name = line.split("|", 3)
        word = word.partition(" ")[0]  # As in "CANCELLED by 1000".
        if word in _WAITING:
            state, reason = State.PENDING, None if why in ("None", "") else why
        else:  # Whatever else it is doing, suspended or completing, the job still holds its nodes.
            state, reason = _ENDED.get(word, (State.RUNNING, None))
        for member, index in _members(job_id):
            jobs[name.strip().rpartition(":")[2], index] = Job(state, reason, member)
    return jobs


def find_jobs(attempts: Sequence[Attempt]) -> list[Job | None]:
    keys = [(attempt.request.token, attempt.request.index) for attempt in attempts]
    users = ",".join(sorted({str(attempt.request.uid) for attempt in attempts}))
    listing = slurm("squeue", "--all", "--noheader", "--states=all", f"--user={users}", "--format=%i|%T|%r|%j")
    jobs = parse_jobs(listing)
    forgotten = [attempt.request for attempt, key in zip(attempts, keys, strict=True) if key not in jobs]
    if ids := {request.job_id.partition("_")[0] for request in forgotten if request.job_id}:
        since = time.localtime(min(request.created for request in forgotten) - 86400)
        # Without accounting, the worker's own records are all there is.
        with suppress(BackendError):
            listing = slurm(
                *("sacct", "--allocations", "--noheader", "--parsable2", "--format=JobID,State,Reason,JobName"),
                *(f"--user={users}", time.strftime("--starttime=%Y-%m-%dT%H:%M:%S", since)),
                *([f"--jobs={','.join(sorted(ids))}"] if len(ids) <= 1000 else []),
            )
            # Accounting lags, and only the controller can say that a job is live.
            jobs = {key: job for key, job in parse_jobs(listing).items() if not job.is_live} | jobs
    arrays = {token for token, _ in jobs}
    for attempt, key in zip(attempts, keys, strict=True):
        # A member that is cancelled while it waits leaves no trace, while the rest of its array is still known.
        if key not in jobs and key[0] in arrays and not scheduler_log(attempt).exists():
            jobs[key] = Job(State.CANCELLED)
    return [jobs.get(key) for key in keys]
