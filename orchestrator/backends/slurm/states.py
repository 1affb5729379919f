"""Finding each attempt's job, with at most one call of `squeue` and one of `sacct` in all."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ...errors import RecordError
from ...experiment.attempt import Attempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...util import records
from ..base import Job, JobKey, scheduler_log
from ..packs import job_key
from .commands import Site
from .nodes import expand_names
from .queue import by_key, current_job, list_accounting, list_queue
from .sbatch import Fate, fate_of

_HIDDEN = Reason("Slurm shows no other user's job here (PrivateData=jobs)")


def has_ended(attempt: Attempt) -> bool:
    """Whether the attempt has an exit record that isn't a requeue."""
    with suppress(RecordError):
        exit_record = attempt.exit_record()
        return exit_record is not None and exit_record.state != State.REQUEUED
    return False


def _fate(attempt: Attempt) -> Fate:
    try:
        return fate_of(scheduler_log(attempt).parent)
    except RecordError:
        return Fate()


class JobFinder:
    """One look at Slurm, for the jobs of these attempts."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self._site = Site()
        # Before asking: an `sbatch` that has ended by now can't add a job after the answer.
        unrecorded = {
            attempt.spec.token: attempt for attempt in attempts if attempt.spec.job_id is None
        }
        self._fates = {token: _fate(attempt) for token, attempt in unrecorded.items()}

        queue = list_queue(attempt.spec.uid for attempt in attempts)
        self._nodes = {listed.job.job_id: listed.nodes for listed in queue}
        chains = {
            attempt.spec.token for attempt in attempts if attempt.spec.resources.get("dependents")
        }
        self._jobs = {
            key: current_job(jobs, has_dependents=key[0] in chains)
            for key, jobs in by_key(queue).items()
        }
        self._once_running: set[JobKey] = set()
        """Jobs that the controller has forgotten, and that accounting still takes for running."""
        self._known_tokens = {token for token, _ in self._jobs}
        self._ask_accounting(attempts)
        self._known_tokens |= {token for token, _ in self._jobs}

    def job_of(self, attempt: Attempt) -> Job | None:
        """The attempt's job, or None if there is none any more."""
        spec, key = attempt.spec, job_key(attempt)
        if key in self._jobs:
            job = self._jobs[key]
            if job and spec.job_id == f"{job.job_id}_0":  # A cancelled array loses its indices.
                job = replace(job, job_id=spec.job_id)
            return None if self._works_on_elsewhere(attempt, job) else job
        job_id = self._job_id(attempt)
        if spec.uid != os.getuid() and self._site.hides_others_jobs:
            return Job(State.UNKNOWN, _HIDDEN, job_id, is_hidden=True)
        if job_id is None:
            is_open = self._fates[spec.token].is_open
            return Job(State.PENDING, Reason.BEING_SUBMITTED) if is_open else None
        if self._was_cancelled_while_pending(attempt):
            return Job(State.CANCELLED, job_id=job_id)
        return None if spec.job_id else Job(State.UNKNOWN, job_id=job_id)

    def _job_id(self, attempt: Attempt) -> str | None:
        """The recorded id, or the one that `sbatch` gave a launcher that then died."""
        spec = attempt.spec
        if spec.job_id is not None:
            return spec.job_id
        fate = self._fates[spec.token]
        _, index = job_key(attempt)
        if not fate.job_id or index >= fate.size:
            return None
        return f"{fate.job_id}_{index}" if fate.size > 1 else fate.job_id

    def _ask_accounting(self, attempts: Sequence[Attempt]) -> None:
        """Add how the jobs ended that the controller has forgotten, and that left no record."""
        specs, array_ids = [], set()
        for attempt in attempts:
            job_id = self._job_id(attempt)
            is_forgotten = job_key(attempt) not in self._jobs and not has_ended(attempt)
            if job_id and is_forgotten and not self._was_withdrawn(attempt):
                specs.append(attempt.spec)
                array_ids.add(job_id.partition("_")[0])
        if not specs:
            return
        for key, starts in by_key(list_accounting(specs, array_ids)).items():
            job = starts[-1]
            if job.state == State.RUNNING:
                self._once_running.add(key)
            elif job.state != State.PENDING:  # Only the controller can say that a job is live.
                self._jobs.setdefault(key, job)

    def _was_withdrawn(self, attempt: Attempt) -> bool:
        """Whether orch has cancelled it before it started. Accounting knows no more of that."""
        return self._was_cancelled_while_pending(attempt) and attempt.is_cancelled()

    def _was_cancelled_while_pending(self, attempt: Attempt) -> bool:
        """Such a member of an array leaves no trace, while the rest of its array is still known."""
        return (
            attempt.spec.token in self._known_tokens
            and job_key(attempt) not in self._once_running
            and not records.exists(scheduler_log(attempt))
        )

    def _works_on_elsewhere(self, attempt: Attempt, job: Job | None) -> bool:
        """Whether the job has ended on other nodes than those where its worker is still alive.

        A controller that has crashed can start a job a second time, and knows only of that start.
        """
        if job is None or job.is_live or not self._nodes.get(job.job_id):
            return False
        with suppress(RecordError):
            heartbeat = None if attempt.exit_record() else attempt.heartbeat()
            if heartbeat and heartbeat.is_beating():
                return set(heartbeat.hosts) != expand_names(self._nodes[job.job_id])
        return False
