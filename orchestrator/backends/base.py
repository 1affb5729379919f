"""The protocol of a back end: submit many, states of many, cancel many."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..config.resources import Resources
from ..errors import BackendError, OrchError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..secrets import envfile
from ..util import records

GIVEN_UP = "given-up"
"""A file in a submission's folder: its launcher has stopped working on it, though it may live on in a notebook."""


class SubmitLimit(BackendError):
    """The site takes no more jobs for now, or not that many."""


class MaybeSubmitted(BackendError):
    """The scheduler didn't answer a submission, so the job may exist."""


class Elsewhere(OrchError):
    """The job is on a host or cluster that can't be asked from here."""


@dataclass
class Job:
    """What a back end knows of an attempt's job. The state `unknown` is for one that it had, and has forgotten."""

    state: State
    reason: Reason | None = None
    job_id: str | None = None
    nodes: list[str] = field(default_factory=list)
    """After a node failure, where the job ran."""
    is_whole_story: bool = False
    """No worker of orch's ran in it, so there are no other records to weigh."""
    message: str | None = None
    """More on the reason, where the job could leave no record of it."""
    is_stranded: bool = False
    """It is pending, and won't start until its user does what `reason` says."""

    is_hidden: bool = False
    """Its state is `unknown` for the `reason` given, and it may well be waiting or running."""
    failed_to_start: bool = False
    """It failed before any worker began: in its set-up lines, or in starting its ranks."""

    def __post_init__(self) -> None:
        self.reason = self.reason and Reason(self.reason)

    @property
    def is_live(self) -> bool:
        return self.is_hidden or self.state in (State.PENDING, State.RUNNING)


@dataclass
class Manifest:
    """What a job reads to find its attempt: the attempt's folder for each index of the submission."""

    token: str
    attempts: list[str]


@dataclass
class Batch:
    """Attempts with equal resources that are submitted together."""

    token: str
    name: str
    folder: Path
    """For the manifest, the script, and whatever a job prints before its worker starts."""
    project: Path
    resources: Resources
    size: int
    data: list[Path] = field(default_factory=list)
    """What its jobs read or write outside the project and the XP folder, as far as that is known. For a container."""
    scratch: str | None = None

    def write_manifest(self, attempts: Sequence[Attempt]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        records.write(
            self.folder / "manifest.json", Manifest(self.token, [str(a.folder) for a in attempts])
        )

    def worker_command(self) -> list[str]:
        """Takes the job's index as one more argument. -P keeps the project's files from shadowing orch's imports."""
        return [sys.executable, "-u", "-P", "-m", "orchestrator.worker", str(self.folder)]


def job_log(submission: Path, index: int) -> Path:
    return submission / f"{index}.log"


def scheduler_log(attempt: Attempt) -> Path:
    """What the job printed outside its workers: its set-up lines, and the scheduler's own errors."""
    return job_log(
        Store.of(XP(attempt.xp_folder)).submission(attempt.spec.token), attempt.spec.index
    )


class JobSource(Protocol):
    name: str

    def place(self) -> str:
        """Which scheduler or host this is. An attempt that was submitted elsewhere can't be asked about."""

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        """Each attempt's job, or None if there is none any more. Raises BackendError if that can't be known."""

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """Ask the jobs to stop. They may take a moment, to save."""


class Backend(JobSource, Protocol):
    def ranks(self, resources: Resources) -> int:
        """How many ranks these resources give here. Raises UsageError if they can't be had."""

    def describe(self) -> str:
        """What there is to run jobs on, in a line. Raises if it doesn't answer."""

    def max_batch_size(self) -> int: ...

    def render(self, batch: Batch) -> str:
        """The very request that `submit` sends."""

    def submit(self, batch: Batch) -> list[str]:
        """Queue the batch and return a job id for each of its attempts. Raises SubmitLimit if it is too many."""

    def room(self, batch: Batch) -> int:
        """How many of the batch's jobs the site would take now."""

    def avoiding(
        self, resources: Resources, earlier: Sequence[str], suspects: Sequence[str]
    ) -> list[str]:
        """The nodes to keep a job off, of those it avoided and those it just failed on, as far as it still fits."""


@dataclass
class Placement:
    """Where a worker process stands in its job."""

    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    cpus: int
    hosts: list[str]
    job_id: str | None = None
    restart: int = 0
    gpus: int | None = None
    """How many the whole job has, where only the job can tell."""
    address: str = "127.0.0.1"
    """Where the other ranks reach rank 0."""


SUBMISSION = "ORCH_JOB_SUBMISSION"
"""The variable in which a worker keeps its submission's folder."""


class RunningJob(Protocol):
    """A back end as a worker sees it."""

    is_asked_by_all: bool
    """Whether every rank may ask about the job. Otherwise that is a call to a scheduler, which only rank 0 makes."""

    def placement(self) -> Placement: ...

    def stop_time(self) -> float:
        """When to save and stop, ahead of the time limit. Infinite without one."""

    def interruption(self) -> Reason | None:
        """After a signal: why the job stops, or None if it was cancelled."""

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        """After a requeue: why the job's last start ended, where that left no record."""

    def can_avoid(self, nodes: Sequence[str]) -> bool: ...

    def has_lost_a_rank(self) -> bool:
        """After SIGTERM: whether it may have been sent because another rank died."""

    def conclude(self) -> None:
        """The XP is done with, so no job that was to take over from this one should start."""

    def requeue(self, avoiding: Sequence[str] = ()) -> None: ...


_RANK_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
)
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def job_environment() -> dict[str, str]:
    """This process's environment, less what it has from a job or rank of its own and a new job must not inherit."""
    leaks = ["SUBMITIT_", "TORCHELASTIC_", "ORCH_JOB_"]
    if "SLURM_JOB_ID" in os.environ:
        leaks += ["SLURM_", "SLURMD_", "SRUN_"]
    environment = {
        name: value
        for name, value in envfile.environment().items()
        if name in _KEPT_VARIABLES or not (name.startswith(tuple(leaks)) or name in _RANK_VARIABLES)
    }
    environment.setdefault(
        "PYTHONHASHSEED", "0"
    )  # Or each rank and each attempt would have its own order of a set.
    if environment.get("GLOO_SOCKET_IFNAME") == os.environ.get("ORCH_JOB_INTERFACE"):
        environment.pop("GLOO_SOCKET_IFNAME", None)
    if environment.get("TMPDIR") == os.environ.get("ORCH_JOB_SCRATCH"):
        environment.pop("TMPDIR", None)
    return environment
