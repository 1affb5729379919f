"""The job source for jobs that Dora submitted. orch follows and cancels them, and submits none."""

from collections.abc import Sequence

from ...experiment.attempt import Attempt
from ...experiment.dora_format import DORA, DoraAttempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...project.clusters import has_slurm
from ..base import Capabilities, Job, JobSource
from ..log_causes import cause_in_text, tail_of
from ..registry import register
from .queue import ListedJob, cancel_ids, current_job, list_accounting, list_queue
from .states import has_ended

_NO_SLURM = Reason("Dora's job is on a Slurm cluster, which can't be asked from here")

_Listing = dict[str | None, ListedJob]
"""By job id."""


@register
class DoraJobs(JobSource):
    """Dora's jobs are Slurm's, but have no token in their names and no worker of orch's."""

    name = DORA
    capabilities = Capabilities(runs_worker=False, is_cluster=True, requeues_unasked=True)

    def place(self) -> str:
        return DORA

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        if not has_slurm():
            return [_without_slurm(attempt) for attempt in attempts]
        queued = _queued(attempts)
        forgotten = [
            attempt
            for attempt in attempts
            if isinstance(attempt, DoraAttempt)
            and not _jobs_of(attempt, queued)
            and not has_ended(attempt)
        ]
        accounted = _accounted(forgotten) if forgotten else {}
        return [
            _deciding_job(attempt, _jobs_of(attempt, queued) or _jobs_of(attempt, accounted))
            for attempt in attempts
        ]

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        queued = _queued(attempts)
        jobs = [job for attempt in attempts for job in _jobs_of(attempt, queued)]
        cancel_ids([str(job.job_id) for job in jobs if job.is_live])


def _queued(attempts: Sequence[Attempt]) -> _Listing:
    queue = list_queue(attempt.spec.uid for attempt in attempts)
    return {listed.job.job_id: listed for listed in queue}


def _accounted(attempts: Sequence[DoraAttempt]) -> _Listing:
    """The last start of each of these attempts' jobs, if accounting says that it has ended."""
    array_ids = {job_id.partition("_")[0] for attempt in attempts for job_id in attempt.job_ids}
    names = {attempt.xp_folder.name for attempt in attempts}
    names |= {attempt.outputs.name for attempt in attempts}
    last_starts = {
        listed.job.job_id: listed
        for listed in list_accounting([attempt.spec for attempt in attempts], array_ids)
        if listed.names in names or listed.names.rpartition("_")[2] in names
    }
    return {job_id: listed for job_id, listed in last_starts.items() if not listed.job.is_live}


def _jobs_of(attempt: Attempt, listing: _Listing) -> list[Job]:
    """The attempt's jobs. Ids come round again, so each must also have the name that Dora gave."""
    assert isinstance(attempt, DoraAttempt)
    name = attempt.xp_folder.name if attempt.outputs.name == "submitit" else attempt.outputs.name
    with_same_id = [listing[job_id] for job_id in attempt.job_ids if job_id in listing]
    return [listed.job for listed in with_same_id if name in listed.names]


def _deciding_job(attempt: Attempt, jobs: list[Job]) -> Job:
    """Of an attempt's job and its dependents, the one that gives the attempt's state."""
    job = next((job for job in jobs if job.state == State.COMPLETED), None) or current_job(jobs)
    return job if job and job.is_live else _ended(attempt, job)


def _without_slurm(attempt: Attempt) -> Job:
    job = _ended(attempt, None)
    return Job(State.UNKNOWN, _NO_SLURM) if job.state == State.UNKNOWN else job


def _ended(attempt: Attempt, job: Job | None) -> Job:
    """How a job ended, from Slurm's word on it and, where that gives no reason, from its log."""
    if job is None or (job.state == State.FAILED and not job.reason):
        job = _cause_in_log(attempt, is_known_failure=job is not None)
    job.is_whole_story = True
    return job


def _cause_in_log(attempt: Attempt, is_known_failure: bool) -> Job:
    # Without what the job wrote before it was last requeued.
    output = tail_of(attempt.log()).rpartition("Starting with JobEnvironment")[2]
    if job := cause_in_text(output):
        return job
    # Hydra prints an exception and exits, which leaves submitit no result.
    if is_known_failure or "Traceback (most recent call last)" in output:
        reason = Reason.EXCEPTION if attempt.log().exists() else Reason.NEVER_STARTED
        return Job(State.FAILED, reason)
    return Job(State.UNKNOWN, Reason.DORA_LEFT_NO_RECORD)
