"""Failures that are not the user's fault, and the bound on trying again after them."""

from collections.abc import Sequence

from ..util import records
from .attempt import TRAIN, Attempt
from .checkpoints import FLASHY_CHECKPOINT, last_attempt_to_save

MAX_AUTOMATIC_RETRIES = 3
BAD_NODE = ("node failure", "hang")
"""Retried at once, on other nodes."""
BAD_LUCK = (*BAD_NODE, "killed", "preempted")
"""Retried by the next `orch grid`. Whoever kills a job that is being watched doesn't want it back at once."""


def has_saved_since(attempt: Attempt) -> bool:
    """Whether this attempt, or a later one, has published a checkpoint. That is what counts as progress.

    The checkpoints themselves are asked, since a kill can come before the next heartbeat tells of one.
    """
    if attempt.spec.kind != TRAIN:
        return False
    if last_attempt_to_save(attempt.xp_folder) >= attempt.number:
        return True
    try:
        found = records.current_stat(attempt.xp_folder / FLASHY_CHECKPOINT)
    except OSError:
        return False
    return found is not None and found.st_mtime > attempt.spec.created


def count_setbacks(attempts: Sequence[Attempt]) -> int:
    """How many of an XP's attempts have been unlucky since it last got somewhere, the one that did included."""
    setbacks = 0
    for attempt in reversed(attempts):
        exit_record = attempt.exit_record()
        if exit_record is None:
            setbacks += (
                bool(attempt.heartbeat() or attempt.spec.job_id) and not attempt.is_cancelled()
            )
        elif exit_record.state == "completed":
            break
        else:
            setbacks += exit_record.reason in (
                BAD_LUCK if exit_record.state == "failed" else (*BAD_NODE, "killed")
            )
        if has_saved_since(attempt):
            break
    return setbacks
