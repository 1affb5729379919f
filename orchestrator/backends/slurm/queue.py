"""The jobs that `squeue` and `sacct` list, and cancelling them."""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...errors import BackendError
from ...experiment.attempt import AttemptSpec
from ...experiment.reasons import Reason
from ...experiment.state import State
from ..base import Job, JobKey
from .commands import slurm
from .nodes import expand_names

_TOKEN = re.compile(
    r"(?<=:)[0-9a-f]{12}(?=\||$)"  # It ends the job's name,
    r"|(?<=/)[0-9a-f]{12}(?=(?:/[a-z]+[0-9-]+)?/job\.sbatch$)"  # and is in its script's path.
)
_WAITING = {
    "PENDING",
    "CONFIGURING",
    "EXPEDITING",
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}
_HAS_NODES = {"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"}
_FAILURES = {
    "FAILED": None,
    "TIMEOUT": Reason.TIME_LIMIT,
    "DEADLINE": Reason.TIME_LIMIT,
    "OUT_OF_MEMORY": Reason.HOST_OUT_OF_MEMORY,
    "LAUNCH_FAILED": Reason.NODE_FAILURE,
    "NODE_FAIL": Reason.NODE_FAILURE,
    "BOOT_FAIL": Reason.NODE_FAILURE,
    "PREEMPTED": Reason.PREEMPTED,
}


class ListedJob(NamedTuple):
    """A job as `squeue` or `sacct` lists it."""

    job: Job
    member: int
    """Its index in its array."""
    names: str
    """The job's name, and from `squeue` its script's path too."""
    nodes: str
    """Where it runs or ran, as in `node[1-4]`."""


def list_queue(uids: Iterable[int]) -> list[ListedJob]:
    """The jobs of these users that the controller knows, including those that have just ended."""
    users = ",".join(sorted(set(map(str, uids))))
    options = ("--all", "--noheader", "--states=all", "--sort=i", "--format=%i|%T|%r|%N|%j|%o")
    return list(parse_listing(slurm("squeue", *options, f"--user={users}")))


def list_accounting(specs: Sequence[AttemptSpec], job_ids: Collection[str]) -> list[ListedJob]:
    """Each start of these attempts' jobs, in order. Nothing where the site has no accounting."""
    since = time.localtime(min(spec.created for spec in specs) - 86400)
    options = [
        "--format=JobID,State,Reason,NodeList,JobName",
        f"--user={','.join(sorted({str(spec.uid) for spec in specs}))}",
        time.strftime("--starttime=%Y-%m-%dT%H:%M:%S", since),
    ]
    if len(job_ids) <= 1000:
        options.append(f"--jobs={','.join(sorted(job_ids))}")
    try:
        text = slurm(
            "sacct", "--allocations", "--duplicates", "--noheader", "--parsable2", *options
        )
    except BackendError:
        return []
    return list(parse_listing(text))


def by_key(listing: Iterable[ListedJob]) -> dict[JobKey, list[Job]]:
    """Those of the jobs that orch submitted. Dependents and successors give a key several."""
    jobs = defaultdict(list)
    for listed in listing:
        if tokens := _TOKEN.findall(listed.names):
            jobs[tokens[-1], listed.member].append(listed.job)
    return jobs


def current_job(jobs: Sequence[Job], has_dependents: bool = True) -> Job | None:
    """Of the jobs of one attempt: the one that runs, or else the next to, or else the last."""
    if live := [job for job in jobs if job.is_live]:
        return next((job for job in live if job.state == State.RUNNING), live[0])
    if has_dependents:  # One that was called off tells nothing.
        jobs = [job for job in jobs if job.state != State.CANCELLED] or jobs
    return jobs[-1] if jobs else None


def cancel_ids(job_ids: Sequence[str]) -> None:
    """Cancel jobs, and an array's members by the thousand: singly they take 0.1 s apiece."""
    members: dict[str, list[str]] = {}
    for job_id in job_ids:
        array, _, index = job_id.partition("_")
        members.setdefault(array, [])
        if index:
            members[array].append(index)
    targets = []
    # The last goes first, or the end of a job would start the one that depends on it.
    for array, indices in reversed(members.items()):
        targets += [f"{array}_[{','.join(chunk)}]" for chunk in _chunks(indices, 1000)] or [array]
    for chunk in _chunks(targets, 200):
        slurm("scancel", "--quiet", *chunk)


def _chunks(items: list[str], size: int) -> list[list[str]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def parse_listing(text: str) -> Iterator[ListedJob]:
    """The jobs in lines of ID|STATE|REASON|NODES|NAMES, with one for each member of an array."""
    for line in text.splitlines():
        if line.count("|") < 4:
            continue
        job_ids, slurm_state, slurm_reason, nodes, names = line.split("|", 4)
        slurm_state = slurm_state.partition(" ")[0]  # As in "CANCELLED by 1000".
        state, reason = _state_and_reason(slurm_state, slurm_reason)
        failed_on = []
        if reason is Reason.NODE_FAILURE and " " not in nodes:  # Not "None assigned".
            failed_on = sorted(expand_names(nodes))
        for job_id, index in _members(job_ids):
            job = Job(state, reason, job_id, failed_on, is_hidden=state == State.UNKNOWN)
            yield ListedJob(job, index, names.strip(), nodes)


def _members(job_ids: str) -> Iterator[tuple[str, int]]:
    """The id and index of each job in `41`, `41_3`, `41_[0-2,5%4]` or `41_[0-14:2]`."""
    array, _, indices = job_ids.partition("_")
    if not indices:
        yield array, 0
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", indices.partition("%")[0]):
        for index in range(int(first), int(last or first) + 1, int(step or 1)):
            yield f"{array}_{index}", index


def _state_and_reason(slurm_state: str, slurm_reason: str) -> tuple[State, Reason | None]:
    if slurm_state in _WAITING:
        return State.PENDING, None if slurm_reason in ("None", "") else Reason(slurm_reason)
    if slurm_state in _HAS_NODES:
        return State.RUNNING, Reason(slurm_state.lower())
    if slurm_state in _FAILURES:
        return State.FAILED, _FAILURES[slurm_state]
    if slurm_state in ("COMPLETED", "CANCELLED"):
        return State(slurm_state.lower()), None
    if slurm_state == "REVOKED":
        text = "Slurm has handed its job to another cluster of the federation"
    else:
        text = f"Slurm says that its job is {slurm_state}, a state that orch doesn't know"
    return State.UNKNOWN, Reason(text)
