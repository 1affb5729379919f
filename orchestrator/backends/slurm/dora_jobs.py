"""Jobs that Dora submitted: orch follows and cancels them, and submits none of their kind."""

from collections.abc import Sequence
from contextlib import suppress

from ...experiment.attempt import Attempt
from ...experiment.clusters import has_slurm
from ...experiment.dora_records import DORA, NO_RECORD, DoraAttempt
from ..base import Job, State
from ..last_words import MAX_BYTES, last_words_in
from .states import Row, accounting_rows, cancel_ids, most_telling, queue_rows


def _own_jobs(attempt: Attempt, rows: dict[str, Row]) -> list[Job]:
    """Ids come round again, so the job must also have the name that Dora gave it, or its script."""
    assert isinstance(attempt, DoraAttempt)
    mark = attempt.xp_folder.name if attempt.outputs.name == "submitit" else attempt.outputs.name
    return [row.job for job_id in attempt.job_ids if (row := rows.get(job_id)) and mark in row.names]


def _has_raised(attempt: Attempt) -> bool:
    """Hydra prints an exception and exits, which leaves submitit no result."""
    with suppress(OSError), open(attempt.log(), "rb") as log:
        log.seek(max(0, attempt.log().stat().st_size - MAX_BYTES))
        return b"Traceback (most recent call last)" in log.read()
    return False


def _ended(attempt: Attempt, job: Job | None) -> Job:
    if job is None or (job.state == State.FAILED and not job.reason):
        told = last_words_in(attempt.log())
        if told is None and (job or _has_raised(attempt)):
            told = Job(State.FAILED, "exception" if attempt.log().exists() else "never started")
        job = told or Job(State.UNKNOWN, NO_RECORD)
    job.is_whole_story = True
    return job


class DoraJobs:
    name = DORA

    def place(self) -> str:
        return DORA

    def _queued(self, attempts: Sequence[Attempt]) -> dict[str, Row]:
        return {str(row.job.job_id): row for row in queue_rows(attempt.request.uid for attempt in attempts)}

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        if not has_slurm():
            away = Job(State.UNKNOWN, "Dora's job is on a Slurm cluster, which can't be asked from here")
            return [job if (job := _ended(one, None)).state != State.UNKNOWN else away for one in attempts]
        rows, ended = self._queued(attempts), {}
        if forgotten := [one for one in attempts if isinstance(one, DoraAttempt) and not _own_jobs(one, rows)]:
            ids = {job_id.partition("_")[0] for attempt in forgotten for job_id in attempt.job_ids}
            past = accounting_rows([attempt.request for attempt in forgotten], ids)
            marks = {mark for one in forgotten for mark in (one.xp_folder.name, one.outputs.name)}
            ours = {str(r.job.job_id): r for r in past if r.names in marks or r.names.rpartition("_")[2] in marks}
            ended = {job_id: row for job_id, row in ours.items() if not row.job.is_live}
        jobs: list[Job | None] = []
        for attempt in attempts:
            own = _own_jobs(attempt, rows) or _own_jobs(attempt, ended)
            told = next((one for one in own if one.state == State.COMPLETED), None) or most_telling(own)
            jobs.append(told if told and told.is_live else _ended(attempt, told))
        return jobs

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        rows = self._queued(attempts)
        cancel_ids([str(job.job_id) for attempt in attempts for job in _own_jobs(attempt, rows) if job.is_live])
