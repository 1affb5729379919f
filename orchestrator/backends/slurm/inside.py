"""Slurm as a worker sees it, from inside its job."""

import math
import os
import time

import submitit

from ...experiment.resources import Resources
from ..base import Placement
from .commands import own_job_id, slurm
from .script import seconds_of, warning_seconds


class SlurmJob:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources

    def placement(self) -> Placement:
        job = submitit.JobEnvironment()
        local_ranks = max(1, job.num_tasks // job.num_nodes)
        cpus = os.environ.get("SLURM_CPUS_PER_TASK") or int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // local_ranks
        return Placement(
            rank=job.global_rank,
            ranks=job.num_tasks,
            local_rank=job.local_rank,
            local_ranks=local_ranks,
            cpus=max(1, int(cpus)),
            hosts=list(job.hostnames),
            job_id=own_job_id(),
            restart=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
        )

    def _ask(self, fields: str) -> list[str]:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={own_job_id()}", f"--Format={fields}").split()

    def stop_time(self) -> float:
        limit, left = self._ask("TimeLimit,TimeLeft")
        if not limit[0].isdigit():
            return math.inf
        seconds_left = seconds_of(left) if left[0].isdigit() else 0
        return time.time() + seconds_left - warning_seconds(self.resources, seconds_of(limit))

    def interruption(self) -> str | None:
        # Preemption and scancel both send SIGTERM. Only in a preemption's grace period is the job still RUNNING.
        state, reason, *_ = self._ask("State,Reason")
        if reason == "TimeLimit" or state == "TIMEOUT":
            return "time limit"
        return "preempted" if state == "RUNNING" or self._is_requeued() else None

    def _is_requeued(self) -> bool:
        """Where preemption has no grace period, Slurm requeues the job before it sends the signal."""
        return int(self._ask("RestartCnt")[0]) > self.placement().restart

    def has_lost_a_rank(self) -> bool:
        # When a task fails, srun ends the others with SIGTERM, and the job is RUNNING as it is in a preemption.
        state, preempted_at = self._ask("State,PreemptTime")
        return state == "RUNNING" and not preempted_at[0].isdigit()

    def requeue(self) -> None:
        if not self._is_requeued():
            slurm("scontrol", "requeue", own_job_id())
