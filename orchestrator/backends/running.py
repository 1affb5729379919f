"""`RunningJob`: a back end as a worker sees it, from inside its job."""

import logging
import math
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..config.resources import Resources
from ..errors import BackendError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..util import processes
from . import hardware

logger = logging.getLogger("orchestrator.worker")

SUBMISSION = "ORCH_JOB_SUBMISSION"
"""The variable in which a worker keeps its submission's folder."""
RANKS = "ORCH_JOB_RANKS"
"""Set by a back end that starts one process for a job: how many ranks that process is to start."""
CPUS = "ORCH_JOB_CPUS"
"""The cores that those ranks share. By default, all that they may run on."""
SUPERVISOR = "ORCH_JOB_SUPERVISOR"
"""Names the process of orch's that has started this rank, and will record its death."""
TURN = "ORCH_JOB_TURN"
"""What a slot tells a rank of the member that it has taken from its pack."""
_REQUEUE_TRIES = 3


def exported_rank() -> int:
    """The rank that the environment gives this process, or 0 if it gives none."""
    return int(os.environ.get("RANK", 0))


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
    """How many times the job has been started before."""
    gpus: int | None = None
    """How many the whole job has, where only the job can tell."""
    address: str = "127.0.0.1"
    """Where the other ranks reach rank 0."""


class RunningJob:
    """What a worker can learn about its job, and ask of it.

    The defaults describe a process on one machine, alone or started with torchrun's variables,
    that has no time limit and is never requeued.
    """

    is_asked_by_all = True
    """Whether every rank may ask about the job. Only rank 0 makes calls to a scheduler."""

    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    def placement(self) -> Placement:
        """This process's rank, and the job's size and hosts."""
        rank = exported_rank()
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        cpus = int(os.environ.get(CPUS) or processes.cpu_count())
        return Placement(
            rank=rank,
            ranks=ranks,
            local_rank=int(os.environ.get("LOCAL_RANK", rank)),
            local_ranks=local_ranks,
            cpus=max(1, cpus // local_ranks),
            hosts=[socket.gethostname()],
            restart=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
        )

    def launch_id(self) -> str | None:
        """Tells apart two starts of the job that the scheduler counts as one."""
        return None

    def stop_time(self) -> float:
        """When to save and stop, ahead of the time limit. Infinite without one."""
        return math.inf

    def interruption(self) -> Reason | None:
        """After a signal: why the job stops, or None if it was cancelled."""
        return None

    def has_lost_a_rank(self) -> bool:
        """After SIGTERM: whether it may have been sent because another rank died."""
        return SUPERVISOR in os.environ  # That one knows, and records the exit either way.

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        """Have the job start again once this process has ended, on other nodes than `avoiding`."""
        raise BackendError("Its back end can't start a job again.")

    def requeue_slot(self) -> None:
        """Have this slot of a pack start again, since its time is up and members are left."""
        self.requeue()

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        """Whether the job would still fit if it were requeued without these nodes."""
        return False

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        """After a requeue: why the job's last start ended, where that left no record."""
        return None

    def conclude(self) -> None:
        """The XP is done with: call off any job that was to take over from this one."""

    def granted_gpus(self) -> int:
        """For `orch doctor`: how many GPUs the back end has given this process."""
        return len(hardware.gpus())

    def scheduler_error(self) -> str | None:
        """For `orch doctor`: why this job can't reach a scheduler that it needs for a requeue."""
        return None


def requeue(job: RunningJob, avoiding: Sequence[str] = ()) -> bool:
    """Requeue the job, and return whether that worked.

    It tries again, since the signal that a requeue sends can end the command that asked for it.
    """
    for tries in range(_REQUEUE_TRIES):
        if tries:
            time.sleep(1)
        try:
            job.requeue(avoiding)
            return True
        except BackendError as error:
            logger.error("The job can't be requeued: %s", error)
    return False
