"""Slurm as a worker sees it, from inside its job."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from submitit.slurm.slurm import SlurmJobEnvironment

from ...errors import UsageError
from ...experiment.attempt import Attempt, Ending
from ...experiment.resources import Resources, seconds_of
from ..base import REQUEUED_UNASKED, Placement
from ..last_words import last_words
from .commands import own_job_id, slurm
from .layout import list_nodes, with_partition
from .nodes import avoidable, failed_since, unusable_nodes
from .states import accounted_runs


class SlurmJob:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self._link = int(os.environ.get("ORCH_JOB_LINK", 0))
        self._requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))

    def placement(self) -> Placement:
        job = SlurmJobEnvironment()  # Named, since an --export may have dropped the variable that submitit goes by.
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
            restart=self._link + self._requeues,
            address=job.hostnames[0],
        )

    def _ask(self, fields: str) -> list[str]:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={own_job_id()}", f"--Format={fields}").split()

    def stop_time(self) -> float:
        limit, left = self._ask("TimeLimit,TimeLeft")
        if not limit[0].isdigit():
            return math.inf
        seconds_left = seconds_of(left) if left[0].isdigit() else 0
        return time.time() + seconds_left - self.resources.warning_seconds(seconds_of(limit))

    def interruption(self) -> str | None:
        # Preemption and scancel both send SIGTERM. Only in a preemption's grace period is the job still RUNNING.
        state, reason, *_ = self._ask("State,Reason")
        if reason == "TimeLimit" or state == "TIMEOUT":
            return "time limit"
        if state == "NODE_FAIL" or reason == "NodeDown":
            return "node failure"
        if self._is_requeued():
            return "preempted" if self._ask("PreemptTime")[0][0].isdigit() else REQUEUED_UNASKED
        return "preempted" if state == "RUNNING" else None

    def earlier_ending(self, earlier: Attempt) -> Ending | None:
        request, pulse = earlier.request, earlier.pulse()
        runs = accounted_runs([request], [request.job_id or own_job_id()]).get((request.token, request.index), [])
        place = max(0, request.restart - self.resources.dependents)
        told = runs[place] if place < len(runs) else None
        if not (told and told.reason):
            told = last_words(earlier)
        hosts = pulse.hosts if pulse else told.nodes if told else []
        failed = failed_since(hosts, pulse.started if pulse else time.time()) if hosts else []
        reason = (told and told.reason) or ("node failure" if failed else REQUEUED_UNASKED)
        nodes = failed or (told and told.nodes) or hosts
        ended = pulse.heartbeat if pulse else time.time()
        return Ending("requeued", reason, time=ended, nodes=nodes if reason == "node failure" else [])

    def conclude(self) -> None:
        if self._link < self.resources.dependents:
            slurm("scancel", "--quiet", "--state=PENDING", f"--name={os.environ['SLURM_JOB_NAME']}")

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        if self._link < self.resources.dependents:
            return False
        resources = with_partition(self.resources).without_nodes(self._excluded())
        with suppress(UsageError):
            return avoidable(resources, nodes, list_nodes(), unusable_nodes()) == list(nodes)
        return False

    def _excluded(self) -> list[str]:
        listed = slurm("squeue", "--noheader", "--states=all", f"--jobs={own_job_id()}", "--format=%x")
        return listed.replace("(null)", "").split()

    def _is_requeued(self) -> bool:
        """Where preemption has no grace period, Slurm requeues the job before it sends the signal."""
        return int(self._ask("RestartCnt")[0]) > self._requeues

    def has_lost_a_rank(self) -> bool:
        # When a task fails, srun ends the others with SIGTERM, and the job is RUNNING as it is in a preemption.
        state, preempted_at = self._ask("State,PreemptTime")
        return state == "RUNNING" and not preempted_at[0].isdigit()

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        if self._link < self.resources.dependents:
            return  # The next job of the chain starts when this one has failed.
        excluded = ",".join([*self._excluded(), *avoiding]) if avoiding else None
        if not self._is_requeued():
            slurm("scontrol", "requeue", own_job_id())
        if excluded:  # Only a pending job can be changed so. Slurm leaves this process KillWait seconds to do it.
            slurm("scontrol", "update", f"JobId={own_job_id()}", f"ExcNodeList={excluded}")
