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
from ..base import Job, job_log
from ..log_causes import cause_in_log, tail_of
from ..packs import is_member, job_key
from ..running import SUBMISSION, Placement, RunningJob
from . import sbatch
from .commands import slurm, without_advice
from .layout import as_sbatch_sees, avoidable
from .nodes import failed_since, list_nodes, unusable_nodes
from .queue import by_key, cancel_ids, list_accounting, list_queue
from .script import LINK, STARTS, render_successor

_RETRY_PAUSES = (0.5, 1, 2)
"""Seconds between tries. A job that is being ended has only KillWait, which is 30 by default."""
_REQUEUE_REFUSED = re.compile(
    "disabled|not permitted|not supported|denied|already (finished|completing)", re.IGNORECASE
)
_END_NOTICE = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ (?:CANCELLED AT|FAILED) .*")


class _JobFields(NamedTuple):
    """What the controller says of a job, by the names of squeue's fields."""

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
    def seconds_left(self) -> float:
        if not self.TimeLimit[:1].isdigit():
            return math.inf
        return seconds_of(self.TimeLeft) if self.TimeLeft[:1].isdigit() else 0

    @property
    def is_running(self) -> bool:
        # A running job is SIGNALING until each of its nodes has confirmed a signal.
        return self.State in ("RUNNING", "SIGNALING")


class SlurmJob(RunningJob):
    """The job that `srun` has started this process in."""

    is_asked_by_all = False

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._array_index = os.environ.get("SLURM_ARRAY_TASK_ID")
        self._link = int(os.environ.get(LINK, 0))
        self._earlier_jobs_starts = self._link + int(os.environ.get(STARTS, 0))
        """How often the jobs that this one took over from had started."""
        self._requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        log = records.current_stat(self._log) if SUBMISSION in os.environ else None
        self._log_offset = log.st_size if log else 0
        """What comes before it may be of an earlier start."""

    @property
    def _id(self) -> str:
        if self._array_index is None:
            return os.environ["SLURM_JOB_ID"]
        # An array's bare id would name all its members.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{self._array_index}"

    @property
    def _submission(self) -> Path:
        return Path(os.environ[SUBMISSION])

    @property
    def _index(self) -> int:
        return int(self._array_index or 0)

    @property
    def _log(self) -> Path:
        return job_log(self._submission, self._index)

    @property
    def _has_dependent(self) -> bool:
        """Whether one of `slurm.dependents` waits to start when this job has failed."""
        return self._link < self.resources.dependents

    def placement(self) -> Placement:
        # Not submitit's JobEnvironment: an --export may have dropped the variable that it goes by.
        job = SlurmJobEnvironment()
        local_ranks = max(1, job.num_tasks // job.num_nodes)
        share_of_node = int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // local_ranks
        is_slot = self.resources.pack_size > 1
        hosts = [os.environ["SLURMD_NODENAME"]] if is_slot else list(job.hostnames)
        return Placement(
            rank=job.global_rank,
            ranks=job.num_tasks,
            local_rank=job.local_rank,
            local_ranks=local_ranks,
            cpus=max(1, int(os.environ.get("SLURM_CPUS_PER_TASK") or share_of_node)),
            hosts=hosts,
            job_id=self._id,
            restart=self._earlier_jobs_starts + self._requeues,
            address=hosts[0],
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
            slurm("scontrol", "show", "job", self._id)
        except BackendError as error:
            return without_advice(error)
        return None

    # Why the job stops.

    def _squeue(self, format_option: str) -> str:
        return slurm("squeue", "--noheader", "--states=all", f"--jobs={self._id}", format_option)

    def _ask_once(self) -> _JobFields:
        fields = ",".join(f"{field}:|" for field in _JobFields._fields)
        answer = self._squeue(f"--Format={fields}").strip()
        values = answer.partition("\n")[0].split("|")[:-1]
        if len(values) != len(_JobFields._fields):
            raise BackendError(f"`squeue` answered {answer[:200]!r} for job {self._id}.")
        return _JobFields(*(value.strip() for value in values))

    def _ask(self) -> _JobFields:
        """Ask the controller about this job. A busy one may time out, or answer with nothing."""
        for pause in _RETRY_PAUSES:
            with suppress(BackendError):
                return self._ask_once()
            time.sleep(pause)
        return self._ask_once()

    def _is_requeued(self, job: _JobFields) -> bool:
        # Where preemption has no grace period, Slurm requeues the job before it sends the signal.
        return int(job.RestartCnt) > self._requeues

    def _last_notice(self, offset: int = 0) -> str:
        """The last line in which Slurm tells the job's output that it ends the job."""
        notices = _END_NOTICE.findall(tail_of(self._log, offset))
        return notices[-1] if notices else ""

    def stop_time(self) -> float:
        job = self._ask_once()  # If that fails, Slurm's warning signal stands in for it.
        if job.seconds_left == math.inf:
            return math.inf
        warning_seconds = self.resources.warning_seconds(seconds_of(job.TimeLimit))
        return time.time() + job.seconds_left - warning_seconds

    def seconds_left(self) -> float:
        """Until the time limit itself."""
        return self._ask().seconds_left

    def interruption(self) -> Reason | None:
        job = self._ask()
        if job.Reason == "TimeLimit" or job.State == "TIMEOUT":
            return Reason.TIME_LIMIT
        if job.State == "NODE_FAIL" or job.Reason == "NodeDown":
            return Reason.NODE_FAILURE
        if self._is_requeued(job):
            return Reason.PREEMPTED if job.was_preempted else Reason.REQUEUED_BY_SCHEDULER
        # Preemption and scancel both send SIGTERM. Only in a grace period is the job still RUNNING.
        if job.is_running or job.State == "PREEMPTED":
            return Reason.PREEMPTED
        # A controller that has crashed may have forgotten what it did, or that this is its job.
        notice = self._last_notice(self._log_offset)
        if job.State in ("FAILED", "COMPLETED") or " FAILED " in notice:
            return Reason.KILLED
        was_preempted = job.was_preempted or "PREEMPTION" in notice
        return Reason.PREEMPTED if was_preempted and not self._was_cancelled() else None

    def _was_cancelled(self) -> bool:
        """Whether `scancel` ended the job. It is COMPLETING whoever did, so only its log tells."""
        notice = self._last_notice()
        return bool(notice) and "PREEMPTION" not in notice

    def has_lost_a_rank(self) -> bool:
        # When a task fails, srun ends the others with SIGTERM, and the job is still RUNNING.
        job = self._ask()
        return job.is_running and not job.was_preempted

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        cause = self._accounted_cause(earlier) or cause_in_log(earlier)
        reason = cause.reason if cause else None
        named_nodes = cause.nodes if cause else []
        heartbeat = earlier.heartbeat()
        if heartbeat:
            hosts, started, ended = heartbeat.hosts, heartbeat.started, heartbeat.written_at
        else:
            hosts, started, ended = named_nodes, time.time(), time.time()
        failed = failed_since(hosts, started) if hosts else []
        if not reason:
            reason = Reason.NODE_FAILURE if failed else Reason.REQUEUED_BY_SCHEDULER
        exit_record = ExitRecord(State.REQUEUED, reason, time=ended)
        if reason is Reason.NODE_FAILURE:
            exit_record.nodes = failed or named_nodes or hosts
        return exit_record

    def _accounted_cause(self, earlier: Attempt) -> Job | None:
        """How accounting says that an earlier start of this job ended, if it gives a reason."""
        if is_member(earlier):  # Its starts are not those of its job.
            return None
        spec = earlier.spec
        starts = by_key(list_accounting([spec], [spec.job_id or self._id])).get(
            job_key(earlier), []
        )
        position = max(0, spec.restart - self._earlier_jobs_starts)
        if position >= len(starts):
            return None
        start = starts[position]
        # If it is live, accounting lags, or says why the job then had to wait.
        return start if start.reason and not start.is_live else None

    # Going on.

    def _waiting_to_take_over(self) -> list[str]:
        """The ids of the dependents or the successor that wait for this job."""
        jobs = by_key(list_queue([os.getuid()])).get((self._submission.name, self._index), [])
        pending = [job.job_id for job in jobs if job.state == State.PENDING]
        return [job_id for job_id in pending if job_id and job_id != self._id]

    def _excluded_nodes(self) -> list[str]:
        return self._squeue("--format=%x").replace("(null)", "").split()

    def conclude(self) -> None:
        if self._has_dependent:
            cancel_ids(self._waiting_to_take_over())

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        if self._has_dependent:
            return False
        resources = as_sbatch_sees(self.resources).without_nodes(self._excluded_nodes())
        with suppress(UsageError):
            return avoidable(resources, nodes, list_nodes(), unusable_nodes()) == list(nodes)
        return False

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        if self._has_dependent:
            return
        excluded = ",".join([*self._excluded_nodes(), *avoiding]) if avoiding else None
        if not self._is_requeued(self._ask()):
            try:
                slurm("scontrol", "requeue", self._id)
            except BackendError as error:
                if not _REQUEUE_REFUSED.search(str(error)):
                    raise
                self._submit_successor(excluded)
                return
        if excluded:
            # Only a pending job can be changed so. Slurm leaves this process KillWait to do it.
            slurm("scontrol", "update", f"JobId={self._id}", f"ExcNodeList={excluded}")

    def requeue_slot(self) -> None:
        """Nothing to do: `steps` requeues the whole job, once all its slots have ended."""

    def _submit_successor(self, excluded: str | None) -> None:
        """Go on as a new job. It has the same token, so it is taken for this one."""
        submission = self._submission
        own_folder = submission / f"dependent-{self._link}" if self._link else submission
        script = (own_folder / sbatch.SCRIPT).read_text(encoding="utf-8", errors="surrogateescape")
        options = {"dependency": f"afterany:{self._id}"}
        if self._array_index:
            options["array"] = self._array_index
        if excluded:
            options["exclude"] = excluded
        starts = self._earlier_jobs_starts + self._requeues + 1
        folder = submission / f"successor-{self._index}-{starts}"
        folder.mkdir(exist_ok=True)
        if sbatch.fate_of(folder).size and self._waiting_to_take_over():
            return  # An earlier try had no answer, and worked.
        sbatch.send(folder, render_successor(script, options, starts - self._link), 1)
