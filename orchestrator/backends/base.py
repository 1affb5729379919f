"""What a back end is: it submits many jobs, tells the states of many, and cancels many."""

import shlex
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from ..config.resources import Resources, pack_size_in
from ..errors import BackendError, OrchError
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DORA
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.clusters import Profile
from ..util import records
from ..util.findings import Section
from .job_spec import PACKING, JobSpec
from .running import RunningJob

GIVEN_UP = "given-up"
"""A file in a submission's folder: its launcher has left it, though that process may live on."""


class SubmitLimit(BackendError):
    """The site takes no more jobs for now, or not that many."""


class NoAnswer(BackendError):
    """A call to the scheduler timed out, so what it asked for may or may not have happened."""


class MaybeSubmitted(BackendError):
    """The scheduler didn't answer a submission, so the job may exist."""


class Elsewhere(OrchError):
    """The job is on a host or cluster that can't be asked from here."""


@dataclass
class Job:
    """What a back end knows of an attempt's job. It is `unknown` if it has been forgotten."""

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
        if self.reason:  # A back end may give its own words as plain text.
            self.reason = Reason(self.reason)

    @property
    def is_live(self) -> bool:
        return self.is_hidden or self.state in (State.PENDING, State.RUNNING)


JobKey = tuple[str, int]
"""A submission's token, and a job's index in it. A scheduler's own ids come round again."""


def key_of(attempt: Attempt) -> JobKey:
    """What a back end knows an attempt's job by."""
    return attempt.spec.token, attempt.spec.index


def job_log(submission: Path, index: int) -> Path:
    """The file for what a job prints outside its workers."""
    return submission / f"{index}.log"


def submission_of(attempt: Attempt) -> Path:
    """The folder of an attempt's submission."""
    return Store.of(XP(attempt.xp_folder)).submission(attempt.spec.token)


def scheduler_log(attempt: Attempt) -> Path:
    """The `job_log` of an attempt: its set-up lines' output, and the scheduler's own errors."""
    submission, pack_size = submission_of(attempt), pack_size_in(attempt.spec.resources)
    is_packed = pack_size > 1 and records.exists(submission / PACKING)
    return job_log(submission, attempt.spec.index // (pack_size if is_packed else 1))


@dataclass(frozen=True)
class Capabilities:
    """What a back end declares about its jobs. The rest of orch goes by this, never by its name.

    The defaults describe a plain queue on one machine.
    """

    is_queued: bool = True
    """Jobs are submitted, with the `slurm.*` resources. Not so `orch run`, which is its own job."""
    runs_worker: bool = True
    """Jobs run orch's worker, which keeps the attempt's records. Not so those of Dora."""
    is_cluster: bool = False
    """Jobs run on other machines, which must share the XP folder."""
    starts_ranks: bool = False
    """The scheduler itself opens a job's log and starts each rank, as `sbatch` and `srun` do."""
    grants_exact_gpus: bool = False
    """A job has as many GPUs as it asked for, and needn't record how many it got."""
    runs_containers: bool = False
    """Ranks run in the image that `slurm.container` names."""
    runs_packs: bool = False
    """A job runs `slurm.xps_per_job` attempts, by way of `packs`. Otherwise each has its own."""
    divides_gpus: bool = False
    """With `slurm.share_gpus`, each job reserves one part in `slurm.xps_at_once` of its GPU."""
    requeues_unasked: bool = False
    """The scheduler may start a job again by itself, even after its worker recorded an exit."""
    runs_tails: bool = False
    """A job runs its tail if its `JobSpec` asks for that. See `tails`."""
    loses_jobs: bool = False
    """A scheduler that crashes may forget jobs that it had accepted."""


class Keeper(ABC):
    """A job that holds nothing while it waits, and carries a launch on if its tails were lost."""

    @abstractmethod
    def arm(self, resources: Resources, job_ids: Sequence[str] | None, seconds: float) -> None:
        """See to it that there is one, and say when it is to run.

        Args:
            resources: Those of an XP, for the account and the like.
            job_ids: It waits until one of these has ended. With None, one that exists stays as is.
            seconds: It waits at least so long.

        Raises:
            SubmitLimit: If there is no room for it.
            BackendError: If it is refused.
        """

    @abstractmethod
    def is_wanted(self) -> bool:
        """Whether it has been armed, or that was tried, since it was last dismissed."""

    @abstractmethod
    def dismiss(self) -> None:
        """Take it out of the queue."""


class JobSource(ABC):
    """Whatever can tell the state of attempts' jobs, and cancel them."""

    name: ClassVar[str]
    """As stored in each attempt. For a back end, it is also the name of its package."""
    capabilities: ClassVar[Capabilities] = Capabilities()

    @classmethod
    def at(cls, store: Store, place: str) -> "JobSource":
        """The source to ask about the attempts of this XP folder that were submitted to `place`."""
        return cls()

    @classmethod
    def running_job_class(cls) -> type[RunningJob]:
        """The class through which a worker sees its job."""
        return RunningJob

    def place(self) -> str:
        """Which scheduler or host this is. A job that was sent elsewhere can't be asked about."""
        return socket.gethostname()

    @abstractmethod
    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        """Each attempt's job, found by `key_of(attempt)`. None if there is none.

        Raises:
            BackendError: If that can't be known.
        """

    @abstractmethod
    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """Ask the jobs to stop, as by SIGTERM. They may take a moment, to save."""

    def stranded(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those of this user's pending attempts that can no longer start as submitted."""
        return []

    def this_job_id(self) -> str | None:
        """In a job's tail: the job's id, where one submission can be started as several jobs."""
        return None

    def is_stopping_this_job(self) -> bool:
        """In a job's tail: whether the scheduler is cancelling or requeueing it."""
        return False


class Backend(JobSource):
    """Where attempts run. A subclass needs a `name`, `submit`, `states` and `cancel`."""

    def __init__(self, store: Store, profile: Profile | None = None) -> None:
        self.store = store
        self.profile = profile or Profile()

    @classmethod
    def at(cls, store: Store, place: str) -> JobSource:
        return cls(store)

    @classmethod
    def is_set_up_here(cls) -> bool:
        """Whether to use this back end where the user has chosen none."""
        return False

    @classmethod
    def place_of_submission(cls, submission: Path) -> str | None:
        """Where to look for a submission's jobs when their attempts' records can't be read.

        Returns:
            The place, "" for this one, or None if the folder shows that it wasn't sent here.
        """
        return ""

    def is_at(self, name: str, place: str) -> bool:
        """Whether a record with this back end and place means this one."""
        return name == self.name and place == self.place()

    def was_sent(self, attempt: Attempt) -> bool:
        """Whether the attempt was submitted to this back end, at this very place."""
        return self.is_at(attempt.spec.backend, attempt.spec.place)

    def must_know_state_of(self, attempt: Attempt) -> bool:
        """Whether nothing may be submitted here while this attempt's job can't be asked about."""
        return attempt.spec.backend in (self.name, DORA)

    def ranks(self, resources: Resources) -> int:
        """How many ranks these resources give here. Raises UsageError if they can't be had."""
        return 1 if resources.one_task_per_node else resources.gpus or resources.cpu_ranks

    def render(self, spec: JobSpec) -> str:
        """The request for these jobs, which `--script` prints and `submit` is given."""
        return f"cd {shlex.quote(str(spec.project))}\n{shlex.join(spec.worker_command())} INDEX\n"

    @abstractmethod
    def submit(self, spec: JobSpec, request: str) -> list[str]:
        """Queue the jobs, and return each attempt's job id. `request` is what `render` made.

        Raises:
            SubmitLimit: If the site doesn't take that many now.
            MaybeSubmitted: If there was no answer, so that the jobs may exist.
            BackendError: If they were refused.
        """

    def max_batch_size(self) -> int:
        """The most jobs that one submission may have."""
        return 1_000_000

    def batch_size(self, resources: Resources) -> int:
        """The most attempts with these resources that one submission may have."""
        jobs = self.max_batch_size() if resources.may_be_in_array else 1
        return jobs * (resources.pack_size if self.capabilities.runs_packs else 1)

    def room(self, spec: JobSpec) -> int:
        """How many of the attempts the site would take now."""
        return spec.size

    def avoiding(
        self, resources: Resources, earlier: Sequence[str], suspects: Sequence[str]
    ) -> list[str]:
        """The nodes to keep a retried job off, as far as it still fits.

        Args:
            earlier: Those that its last attempt avoided.
            suspects: Those that it has just failed on.
        """
        return []

    # Going on with nobody watching. See `tails`.

    def keeper(self, launch_folder: Path) -> Keeper | None:
        """The keeper of a launch, where a job can wait for the end of others."""
        return None

    def why_jobs_cannot_submit(self, resources: Sequence[Resources]) -> str | None:
        """What keeps jobs with these resources from submitting others, if that is known."""
        return None

    def locating_variables(self) -> dict[str, str]:
        """The environment variables with which a job finds this very scheduler."""
        return {}

    # What `orch doctor` asks.

    def describe(self) -> str:
        """What there is to run jobs on, in a line. Raises if it doesn't answer."""
        return f"{self.name} on {self.place()}"

    def check_site(self, scheduler: Section, profile: Section, resources: Resources | None) -> bool:
        """Report on the scheduler, and on how the cluster profile fits it.

        Returns:
            Whether the scheduler answers.
        """
        check = "cluster" if self.capabilities.is_cluster else "machine"
        with scheduler.checking(check, "Correct the variable or the setting, and run this again."):
            scheduler.ok(check, self.describe())
            return True
        return False

    def try_request(self, request: str) -> bool:
        """Have the scheduler judge a request without queueing it. False if it has no way to.

        Raises:
            BackendError: If it would refuse the request.
        """
        return False

    def pending_advice(self, job: Job) -> str | None:
        """What to do about a job that stays pending, if its reason tells."""
        return None

    def cancel_command(self, spec: JobSpec, job_id: str | None) -> str | None:
        """The scheduler's own command that cancels a job, for when orch has failed to."""
        return None
