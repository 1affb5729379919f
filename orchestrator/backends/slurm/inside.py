"""Slurm as a worker sees it, from inside its job."""

import math
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from submitit.slurm.slurm import SlurmJobEnvironment

from ...config.resources import Resources, seconds_of
from ...errors import BackendError, UsageError
from ...experiment.attempt import Attempt, ExitRecord
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...util import records
from .. import hardware
from ..base import job_log
from ..log_causes import cause_in_log, tail_of
from ..running import SUBMISSION, Placement, RunningJob
from . import sbatch
from .commands import own_job_id, slurm, without_advice
from .layout import list_nodes, with_partition
from .nodes import avoidable, failed_since, unusable_nodes
from .script import render_successor
from .states import accounted_runs, cancel_ids, queued_jobs

_PAUSES = (0.5, 1, 2, 0)
"""Seconds after each try. A job that is being ended has only KillWait, which is 30 by default."""
_REFUSED = re.compile(
    "disabled|not permitted|not supported|denied|already (finished|completing)", re.IGNORECASE
)


class _Facts(NamedTuple):
    """By the names of squeue's fields."""

    State: str
    Reason: str
    RestartCnt: str
    PreemptTime: str
    TimeLimit: str
    TimeLeft: str

    @property
    def was_preempted(self) -> bool:
        return self.PreemptTime[:1].isdigit()

    @property
    def is_running(self) -> bool:
        """A running job is SIGNALING until each of its nodes has confirmed a signal, such as a preemption's."""
        return self.State in ("RUNNING", "SIGNALING")


class SlurmJob(RunningJob):
    is_asked_by_all = False

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._link = int(os.environ.get("ORCH_JOB_LINK", 0))
        self._requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._starts = self._link + int(os.environ.get("ORCH_JOB_STARTS", 0)) + self._requeues
        """How often this job, and those that it took over from, had started before."""
        output = records.current_stat(self._output) if SUBMISSION in os.environ else None
        self._output_offset = output.st_size if output else 0
        """What comes before it may be of an earlier start."""

    def placement(self) -> Placement:
        job = (
            SlurmJobEnvironment()
        )  # Named, since an --export may have dropped the variable that submitit goes by.
        local_ranks = max(1, job.num_tasks // job.num_nodes)
        cpus = (
            os.environ.get("SLURM_CPUS_PER_TASK")
            or int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // local_ranks
        )
        return Placement(
            rank=job.global_rank,
            ranks=job.num_tasks,
            local_rank=job.local_rank,
            local_ranks=local_ranks,
            cpus=max(1, int(cpus)),
            hosts=list(job.hostnames),
            job_id=own_job_id(),
            restart=self._starts,
            address=job.hostnames[0],
        )

    def launch_id(self) -> str | None:
        """Where this start's srun listens."""
        port = os.environ.get("SLURM_SRUN_COMM_PORT")
        return f"{self.placement().address}:{port}" if port else None

    def granted_gpus(self) -> int:
        """Those of the job on this node, or of this task where Slurm binds them."""
        on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
        granted = int(on_node) if on_node.isdecimal() else 0
        if listed := os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
            granted = len(listed.split(","))
        visible = len(hardware.gpus()) if os.environ.get("CUDA_VISIBLE_DEVICES") else 0
        return min(granted, visible or granted)

    def scheduler_error(self) -> str | None:
        try:
            slurm("scontrol", "show", "job", own_job_id())
        except BackendError as error:
            return without_advice(error)
        return None

    def _facts(self, pauses: Sequence[float] = _PAUSES) -> _Facts:
        """What the controller says of this job. A busy one may time out or answer with nothing, and is asked again."""
        fields = "--Format=" + ",".join(f"{field}:|" for field in _Facts._fields)
        for pause in pauses:
            try:
                answer = slurm(
                    "squeue", "--noheader", "--states=all", f"--jobs={own_job_id()}", fields
                )
                values = answer.strip().partition("\n")[0].split("|")[:-1]
                if len(values) == len(_Facts._fields):
                    return _Facts(*(value.strip() for value in values))
                failure = BackendError(
                    f"`squeue` answered {answer.strip()[:200]!r} for job {own_job_id()}."
                )
            except BackendError as error:
                failure = error
            time.sleep(pause)
        raise failure

    def stop_time(self) -> float:
        facts = self._facts(
            pauses=[0]
        )  # Slurm's warning stands in for it, and the time is needed for saving.
        if not facts.TimeLimit[:1].isdigit():
            return math.inf
        seconds_left = seconds_of(facts.TimeLeft) if facts.TimeLeft[:1].isdigit() else 0
        return (
            time.time() + seconds_left - self.resources.warning_seconds(seconds_of(facts.TimeLimit))
        )

    def interruption(self) -> Reason | None:
        # Preemption and scancel both send SIGTERM. Only in a preemption's grace period is the job still RUNNING.
        facts = self._facts()
        if facts.Reason == "TimeLimit" or facts.State == "TIMEOUT":
            return Reason.TIME_LIMIT
        if facts.State == "NODE_FAIL" or facts.Reason == "NodeDown":
            return Reason.NODE_FAILURE
        if self._is_requeued(facts):
            return Reason.PREEMPTED if facts.was_preempted else Reason.REQUEUED_BY_SCHEDULER
        if facts.is_running or facts.State == "PREEMPTED":
            return Reason.PREEMPTED
        # A controller that has crashed may have forgotten what it did, or that this is its job.
        notice = self._last_notice(self._output_offset)
        if facts.State in ("FAILED", "COMPLETED") or " FAILED " in notice:
            return Reason.KILLED
        was_preempted = facts.was_preempted or "PREEMPTION" in notice
        return Reason.PREEMPTED if was_preempted and not self._was_cancelled() else None

    def _was_cancelled(self) -> bool:
        """A job that ends is COMPLETING, whoever did it. Only its output tells `scancel` from preemption."""
        notice = self._last_notice()
        return bool(notice) and "PREEMPTION" not in notice

    def _last_notice(self, offset: int = 0) -> str:
        """The last line in which Slurm tells the job's output that it ends the job."""
        notices = re.findall(
            r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED AT|FAILED) .*",
            tail_of(self._output, offset),
        )
        return notices[-1] if notices else ""

    @property
    def _output(self) -> Path:
        return job_log(self._submission, int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))

    @property
    def _submission(self) -> Path:
        return Path(os.environ[SUBMISSION])

    def _waiting(self) -> list[str]:
        """The ids of the jobs that wait to take over from this one."""
        key = self._submission.name, int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        jobs = queued_jobs([os.getuid()]).get(key, [])
        return [
            job.job_id
            for job in jobs
            if job.job_id and job.job_id != own_job_id() and job.state == State.PENDING
        ]

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        spec, heartbeat = earlier.spec, earlier.heartbeat()
        runs = accounted_runs([spec], [spec.job_id or own_job_id()]).get(
            (spec.token, spec.index), []
        )
        place = max(
            0, spec.restart - (self._starts - self._requeues)
        )  # Among the starts of this job.
        told = runs[place] if place < len(runs) else None
        if (
            not (told and told.reason) or told.is_live
        ):  # Accounting lags, or says why the job then had to wait.
            told = cause_in_log(earlier)
        hosts = heartbeat.hosts if heartbeat else told.nodes if told else []
        failed = (
            failed_since(hosts, heartbeat.started if heartbeat else time.time()) if hosts else []
        )
        reason = (told and told.reason) or (
            Reason.NODE_FAILURE if failed else Reason.REQUEUED_BY_SCHEDULER
        )
        nodes = failed or (told and told.nodes) or hosts
        ended = heartbeat.heartbeat if heartbeat else time.time()
        return ExitRecord(
            State.REQUEUED, reason, time=ended, nodes=nodes if reason is Reason.NODE_FAILURE else []
        )

    def conclude(self) -> None:
        if self._link < self.resources.dependents:
            cancel_ids(self._waiting())

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        if self._link < self.resources.dependents:
            return False
        resources = with_partition(self.resources).without_nodes(self._excluded())
        with suppress(UsageError):
            return avoidable(resources, nodes, list_nodes(), unusable_nodes()) == list(nodes)
        return False

    def _excluded(self) -> list[str]:
        listed = slurm(
            "squeue", "--noheader", "--states=all", f"--jobs={own_job_id()}", "--format=%x"
        )
        return listed.replace("(null)", "").split()

    def _is_requeued(self, facts: _Facts) -> bool:
        """Where preemption has no grace period, Slurm requeues the job before it sends the signal."""
        return int(facts.RestartCnt) > self._requeues

    def has_lost_a_rank(self) -> bool:
        # When a task fails, srun ends the others with SIGTERM, and the job is RUNNING as it is in a preemption.
        facts = self._facts()
        return facts.is_running and not facts.was_preempted

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        if self._link < self.resources.dependents:
            return  # The next job of the chain starts when this one has failed.
        excluded = ",".join([*self._excluded(), *avoiding]) if avoiding else None
        if not self._is_requeued(self._facts()):
            try:
                slurm("scontrol", "requeue", own_job_id())
            except BackendError as error:
                if not _REFUSED.search(str(error)):
                    raise
                return self._submit_successor(excluded)
        if excluded:  # Only a pending job can be changed so. Slurm leaves this process KillWait seconds to do it.
            slurm("scontrol", "update", f"JobId={own_job_id()}", f"ExcNodeList={excluded}")

    def _submit_successor(self, excluded: str | None) -> None:
        """Where a job can't be requeued, go on as a new one. It has the same token, so it is taken for this one."""
        submission, index = self._submission, os.environ.get("SLURM_ARRAY_TASK_ID")
        own = submission / f"dependent-{self._link}" if self._link else submission
        starts = self._starts + 1
        options = {"dependency": f"afterany:{own_job_id()}", "array": index, "exclude": excluded}
        script = (own / "job.sbatch").read_text(encoding="utf-8", errors="surrogateescape")
        script = render_successor(
            script, {name: value for name, value in options.items() if value}, starts - self._link
        )
        (folder := submission / f"successor-{index or 0}-{starts}").mkdir(exist_ok=True)
        if not (
            sbatch.fate_of(folder).size and self._waiting()
        ):  # An earlier try may have had no answer, and worked.
            sbatch.send(folder, script, 1)
