"""Counting the automatic retries that an XP has used since it last made progress."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..errors import RecordError
from ..util import records
from . import files
from .attempt import TRAIN, Attempt, ExitRecord
from .checkpoints import FLASHY_CHECKPOINT, last_attempt_to_save
from .reasons import Reason
from .state import State


@dataclass
class _Committed:
    """The furthest epoch of code that saves by itself, and the last attempt that got further."""

    epoch: int = 0
    attempt: int = 0


def _read_committed(attempt: Attempt) -> _Committed:
    with suppress(RecordError):
        return files.read(attempt.xp_folder, files.COMMITTED, _Committed) or _Committed()
    return _Committed()


def note_epoch(attempt: Attempt, epoch: int) -> None:
    """Count a logged or committed epoch as progress, wherever and however the code saves.

    An epoch that an earlier attempt had reached is none, or a job that never resumes would be
    retried for ever.
    """
    if epoch > _read_committed(attempt).epoch:
        with suppress(OSError):
            records.write(attempt.xp_folder / files.COMMITTED, _Committed(epoch, attempt.number))


def note_new_step(attempt: Attempt) -> None:
    """Count it as progress that the attempt has logged a step past those of all earlier ones."""
    with suppress(OSError):
        progress = _Committed(_read_committed(attempt).epoch, attempt.number)
        records.write(attempt.xp_folder / files.COMMITTED, progress)


def has_saved_since(attempt: Attempt) -> bool:
    """Whether this attempt, or a later one, has published a checkpoint or noted other progress.

    The checkpoints themselves are asked, since a kill can come before a heartbeat tells of one.
    """
    if attempt.spec.kind != TRAIN:
        return False
    resume = attempt.xp_folder / files.RESUME
    folders = [attempt.xp_folder, *(resume / name for name in records.names_in(resume))]
    if max(map(last_attempt_to_save, folders)) >= attempt.number:
        return True
    if _read_committed(attempt).attempt >= attempt.number:
        return True
    entry = attempt.spec.entry
    if entry.may_save_unseen and entry.last_saved(attempt.xp_folder) > attempt.spec.created:
        return True
    try:
        stat = records.current_stat(attempt.xp_folder / FLASHY_CHECKPOINT)
    except OSError:
        return False
    return stat is not None and stat.st_mtime > attempt.spec.created


def _uses_a_retry(attempt: Attempt, exit_record: ExitRecord | None) -> bool:
    """Whether the attempt ended in a way that counts toward `MAX_AUTOMATIC_RETRIES`."""
    if exit_record is None:
        had_a_job = attempt.heartbeat() is not None or bool(attempt.spec.job_id)
        return had_a_job and not attempt.is_cancelled()
    if exit_record.reason is Reason.PREEMPTED and exit_record.state is not State.FAILED:
        return False  # A preemption that was requeued is routine.
    return exit_record.reason is not None and exit_record.reason.is_retryable


def count_recent_failures(attempts: Sequence[Attempt]) -> int:
    """Count an XP's retryable failures, back to and including the last attempt that saved."""
    failures = 0
    for attempt in reversed(attempts):
        exit_record = attempt.exit_record()
        if exit_record and exit_record.state is State.COMPLETED:
            break
        if _uses_a_retry(attempt, exit_record):
            failures += 1
        if has_saved_since(attempt):
            break
    return failures
