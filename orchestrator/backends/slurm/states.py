"""Job states from `squeue` and `sacct`: at most one call of each, however many jobs there are."""

import functools
import os
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ...errors import BackendError, RecordError
from ...experiment.attempt import Attempt, AttemptSpec
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...util import records
from ..base import Job, scheduler_log
from .commands import site_settings, slurm
from .layout import expand_names
from .sbatch import Fate, fate_of

Key = tuple[str, int]

# A job is known by the token in its name, or if it was renamed, in its script's path. Ids come round again.
_TOKEN = re.compile(
    r"(?<=:)[0-9a-f]{12}(?=\||$)|(?<=/)[0-9a-f]{12}(?=(?:/[a-z]+[0-9-]+)?/job\.sbatch$)"
)
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_WAITING |= {"EXPEDITING"}
_HOLDING_NODES = {
    "RUNNING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "STAGE_OUT",
    "RESIZING",
}
_ENDED = {
    "COMPLETED": (State.COMPLETED, None),
    "CANCELLED": (State.CANCELLED, None),
    "FAILED": (State.FAILED, None),
    "TIMEOUT": (State.FAILED, Reason.TIME_LIMIT),
    "DEADLINE": (State.FAILED, Reason.TIME_LIMIT),
    "OUT_OF_MEMORY": (State.FAILED, Reason.HOST_OUT_OF_MEMORY),
    "LAUNCH_FAILED": (State.FAILED, Reason.NODE_FAILURE),
    "NODE_FAIL": (State.FAILED, Reason.NODE_FAILURE),
    "BOOT_FAIL": (State.FAILED, Reason.NODE_FAILURE),
    "PREEMPTED": (State.FAILED, Reason.PREEMPTED),
}


def _members(job_id: str) -> Iterator[tuple[str, int]]:
    """The id and index of each job in `41`, `41_3`, `41_[0-2,5%4]` or, for every second, `41_[0-14:2]`."""
    array, _, indices = job_id.partition("_")
    if not indices:
        yield array, 0
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", indices.partition("%")[0]):
        for index in range(int(first), int(last or first) + 1, int(step or 1)):
            yield f"{array}_{index}", index


class Row(NamedTuple):
    job: Job
    member: int
    """Its index in its array."""
    names: str
    """The job's name, and from `squeue` its script's path too."""
    nodes: str
    """Where it runs or ran, as in `node[1-4]`."""


def _state(word: str, why: str) -> tuple[State, Reason | None]:
    if word in _WAITING:
        return State.PENDING, None if why in ("None", "") else Reason(why)
    if word in _HOLDING_NODES:
        return State.RUNNING, Reason(word.lower())
    if word == "REVOKED":
        return State.UNKNOWN, Reason(
            "Slurm has handed its job to another cluster of the federation"
        )
    return _ENDED.get(
        word,
        (
            State.UNKNOWN,
            Reason(f"Slurm says that its job is {word}, a state that orch doesn't know"),
        ),
    )


def _rows(listing: str) -> Iterator[Row]:
    for line in listing.splitlines():
        if line.count("|") < 4:
            continue
        job_id, word, why, nodes, names = line.split("|", 4)
        word = word.partition(" ")[0]  # As in "CANCELLED by 1000".
        state, reason = _state(word, why)
        failed_on = (
            sorted(expand_names(nodes))
            if reason is Reason.NODE_FAILURE and " " not in nodes
            else []
        )
        for member, index in _members(job_id):
            job = Job(state, reason, member, failed_on, is_hidden=state == State.UNKNOWN)
            yield Row(job, index, names.strip(), nodes)


def _by_key(rows: Iterable[Row]) -> dict[Key, list[Job]]:
    jobs = defaultdict(list)
    for row in rows:
        if tokens := _TOKEN.findall(row.names):
            jobs[tokens[-1], row.member].append(row.job)
    return jobs


def queue_rows(uids: Iterable[int]) -> Iterator[Row]:
    users = ",".join(sorted(set(map(str, uids))))
    options = (
        "--all",
        "--noheader",
        "--states=all",
        "--sort=i",
        f"--user={users}",
        "--format=%i|%T|%r|%N|%j|%o",
    )
    return _rows(slurm("squeue", *options))


def accounting_rows(requests: Sequence[AttemptSpec], job_ids: Collection[str]) -> list[Row]:
    """Each start of these jobs, in order. Nothing where the site has no accounting."""
    since = time.localtime(min(spec.created for spec in requests) - 86400)
    with suppress(BackendError):
        listing = slurm(
            *("sacct", "--allocations", "--duplicates", "--noheader", "--parsable2"),
            "--format=JobID,State,Reason,NodeList,JobName",
            f"--user={','.join(sorted({str(spec.uid) for spec in requests}))}",
            time.strftime("--starttime=%Y-%m-%dT%H:%M:%S", since),
            *([f"--jobs={','.join(sorted(job_ids))}"] if len(job_ids) <= 1000 else []),
        )
        return list(_rows(listing))
    return []


def queued_jobs(uids: Iterable[int]) -> dict[Key, list[Job]]:
    """What the controller knows, by token and index in the array. `slurm.dependents` gives a key several jobs."""
    return _by_key(queue_rows(uids))


def accounted_runs(
    requests: Sequence[AttemptSpec], job_ids: Collection[str]
) -> dict[Key, list[Job]]:
    return _by_key(accounting_rows(requests, job_ids))


def most_telling(jobs: Sequence[Job], has_dependents: bool = True) -> Job | None:
    """The one that runs, or else the next to, or else the last. A dependent that was called off tells nothing."""
    ended = [job for job in jobs if not (has_dependents and job.state == State.CANCELLED)] or jobs
    live = sorted((job for job in jobs if job.is_live), key=lambda job: job.state != State.RUNNING)
    return live[0] if live else ended[-1] if ended else None


def cancel_ids(job_ids: Sequence[str]) -> None:
    """An array's members go in one request each thousand: one by one, they take a tenth of a second apiece."""
    members: dict[str, list[str]] = defaultdict(list)
    for array, _, index in (job_id.partition("_") for job_id in job_ids):
        members[array] += [index] if index else []
    backwards = []
    for array, indices in reversed(
        members.items()
    ):  # Or the end of a job would start the one that depends on it.
        parts = [",".join(indices[start : start + 1000]) for start in range(0, len(indices), 1000)]
        backwards += [f"{array}_[{part}]" for part in parts] or [array]
    for start in range(0, len(backwards), 200):
        slurm("scancel", "--quiet", *backwards[start : start + 200])


def _fates(attempts: Sequence[Attempt]) -> dict[str, Fate]:
    """Of the submissions whose launcher hasn't recorded a job."""
    folders = {a.spec.token: scheduler_log(a).parent for a in attempts if a.spec.job_id is None}
    fates = {}
    for token, folder in folders.items():
        try:
            fates[token] = fate_of(folder)
        except RecordError:
            fates[token] = Fate()
    return fates


def _job_id(spec: AttemptSpec, fate: Fate | None) -> str | None:
    if spec.job_id or not (fate and fate.job_id and spec.index < fate.size):
        return spec.job_id
    return f"{fate.job_id}_{spec.index}" if fate.size > 1 else fate.job_id


def has_ended(attempt: Attempt) -> bool:
    with suppress(RecordError):
        return (
            exit_record := attempt.exit_record()
        ) is not None and exit_record.state != State.REQUEUED
    return False


def _works_on_elsewhere(attempt: Attempt, job: Job | None, nodes: dict[str | None, str]) -> bool:
    """Whether the job has ended on other nodes than those where its worker still beats.

    A controller that has crashed can start a job a second time, and knows only of that start.
    """
    if job is None or job.is_live or not nodes.get(job.job_id):
        return False
    with suppress(RecordError):
        if (
            attempt.exit_record() is None
            and (heartbeat := attempt.heartbeat())
            and heartbeat.is_beating()
        ):
            return set(heartbeat.hosts) != expand_names(nodes[job.job_id])
    return False


def _hides_others_jobs() -> bool:
    return os.getuid() != 0 and "jobs" in site_settings().get("PrivateData", "").split(",")


def find_jobs(attempts: Sequence[Attempt]) -> list[Job | None]:
    fates = _fates(
        attempts
    )  # Before asking: an `sbatch` that has ended by now can't add a job after the answer.
    keys = [(attempt.spec.token, attempt.spec.index) for attempt in attempts]
    ids = [_job_id(attempt.spec, fates.get(attempt.spec.token)) for attempt in attempts]
    chains = {
        attempt.spec.token for attempt in attempts if attempt.spec.resources.get("dependents")
    }
    rows = list(queue_rows(attempt.spec.uid for attempt in attempts))
    nodes = {row.job.job_id: row.nodes for row in rows}
    jobs = {
        key: most_telling(own, has_dependents=key[0] in chains)
        for key, own in _by_key(rows).items()
    }
    forgotten = [
        (attempt.spec, job_id.partition("_")[0])
        for attempt, key, job_id in zip(attempts, keys, ids, strict=True)
        if job_id and key not in jobs and not has_ended(attempt)
    ]
    started: set[Key] = set()
    if forgotten:
        past = accounted_runs([spec for spec, _ in forgotten], {job_id for _, job_id in forgotten})
        runs = {key: starts[-1] for key, starts in past.items()}
        # Only the controller can say that a job is live.
        lagging = {key for key, job in runs.items() if job.is_live and not job.is_hidden}
        started = {key for key in lagging if runs[key].state == State.RUNNING}
        jobs = {key: job for key, job in runs.items() if key not in lagging} | jobs
    hides_jobs = functools.cache(_hides_others_jobs)
    arrays = {token for token, _ in jobs}
    found: list[Job | None] = []
    for attempt, key, job_id in zip(attempts, keys, ids, strict=True):
        if key in jobs:
            found.append(None if _works_on_elsewhere(attempt, jobs[key], nodes) else jobs[key])
        elif attempt.spec.uid != os.getuid() and hides_jobs():
            reason = Reason("Slurm shows no other user's job here (PrivateData=jobs)")
            found.append(Job(State.UNKNOWN, reason, job_id, is_hidden=True))
        elif job_id is None:
            found.append(
                Job(State.PENDING, Reason.BEING_SUBMITTED) if fates[key[0]].is_open else None
            )
        elif key[0] in arrays and key not in started and not records.exists(scheduler_log(attempt)):
            # A member that is cancelled while it waits leaves no trace, while the rest of its array is still known.
            found.append(Job(State.CANCELLED, job_id=job_id))
        else:
            found.append(None if attempt.spec.job_id else Job(State.UNKNOWN, job_id=job_id))
    return found
