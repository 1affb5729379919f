"""Jobs that Dora submitted: orch follows and cancels them, and submits none of their kind."""

from collections.abc import Sequence

from ...experiment.attempt import Attempt
from ...experiment.dora_format import DORA, DoraAttempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...project.clusters import has_slurm
from ..base import Capabilities, Job, JobSource
from ..log_causes import last_words_in, tail_of
from ..registry import register
from .states import Row, accounting_rows, cancel_ids, has_ended, most_telling, queue_rows


def _own_jobs(attempt: Attempt, rows: dict[str, Row]) -> list[Job]:
    """Ids come round again, so the job must also have the name that Dora gave it, or its script."""
    assert isinstance(attempt, DoraAttempt)
    mark = attempt.xp_folder.name if attempt.outputs.name == "submitit" else attempt.outputs.name
    return [
        row.job for job_id in attempt.job_ids if (row := rows.get(job_id)) and mark in row.names
    ]


def _last_output(attempt: Attempt) -> str:
    """The end of the log, without what the job wrote before it was last requeued."""
    return tail_of(attempt.log()).rpartition("Starting with JobEnvironment")[2]


def _ended(attempt: Attempt, job: Job | None) -> Job:
    if job is None or (job.state == State.FAILED and not job.reason):
        told = last_words_in(output := _last_output(attempt))
        # Hydra prints an exception and exits, which leaves submitit no result.
        if told is None and (job or "Traceback (most recent call last)" in output):
            told = Job(
                State.FAILED, Reason.EXCEPTION if attempt.log().exists() else Reason.NEVER_STARTED
            )
        job = told or Job(State.UNKNOWN, Reason.DORA_LEFT_NO_RECORD)
    job.is_whole_story = True
    return job


@register
class DoraJobs(JobSource):
    name = DORA
    capabilities = Capabilities(runs_worker=False, is_cluster=True, requeues_unasked=True)

    def place(self) -> str:
        return DORA

    def _queued(self, attempts: Sequence[Attempt]) -> dict[str, Row]:
        return {
            str(row.job.job_id): row for row in queue_rows(attempt.spec.uid for attempt in attempts)
        }

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        if not has_slurm():
            away = Job(
                State.UNKNOWN,
                Reason("Dora's job is on a Slurm cluster, which can't be asked from here"),
            )
            return [
                job if (job := _ended(one, None)).state != State.UNKNOWN else away
                for one in attempts
            ]
        rows, ended = self._queued(attempts), {}
        unlisted = [
            one for one in attempts if isinstance(one, DoraAttempt) and not _own_jobs(one, rows)
        ]
        if forgotten := [one for one in unlisted if not has_ended(one)]:
            ids = {job_id.partition("_")[0] for attempt in forgotten for job_id in attempt.job_ids}
            past = accounting_rows([attempt.spec for attempt in forgotten], ids)
            marks = {mark for one in forgotten for mark in (one.xp_folder.name, one.outputs.name)}
            ours = {
                str(r.job.job_id): r
                for r in past
                if r.names in marks or r.names.rpartition("_")[2] in marks
            }
            ended = {job_id: row for job_id, row in ours.items() if not row.job.is_live}
        jobs: list[Job | None] = []
        for attempt in attempts:
            own = _own_jobs(attempt, rows) or _own_jobs(attempt, ended)
            told = next((one for one in own if one.state == State.COMPLETED), None) or most_telling(
                own
            )
            jobs.append(told if told and told.is_live else _ended(attempt, told))
        return jobs

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        rows = self._queued(attempts)
        cancel_ids(
            [
                str(job.job_id)
                for attempt in attempts
                for job in _own_jobs(attempt, rows)
                if job.is_live
            ]
        )
