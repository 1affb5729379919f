"""Finishing what other launchers left undone, and writing down what the scheduler will forget."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ..backends.registry import get_source
from ..errors import OrchError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.config import to_yaml
from ..experiment.owners import other_owner_of_job
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..states.derivation import DerivedStatus
from ..states.observation import by_source
from ..states.status import Status
from .stopping import cancel_attempts
from .wanted import WantedXP

STRAY_SECONDS = 86400
"""How long after an attempt was abandoned its job may still turn up."""


def tidy_up(store: Store, statuses: Sequence[Status]) -> None:
    """Settle what was left half done. An XP that loses its job gets its status changed."""
    _withdraw_stranded(store, statuses)
    strays: list[Attempt] = []
    for status in statuses:
        attempt = status.attempt
        if attempt is None or status.derived is None:
            continue
        with suppress(OrchError, FileNotFoundError):
            if status.job_id and not attempt.spec.job_id:
                attempt.record_job(status.job_id)
            _record_exit(attempt, status.derived)
            strays += filter(_may_have_a_stray_job, status.attempts)
            if status.state is State.PENDING and attempt.is_cancelled():
                strays.append(attempt)  # Whoever cancelled it was killed halfway.
    cancel_attempts(store, [attempt for attempt in strays if attempt.spec.uid == os.getuid()])


def takes_place_of_stranded(wanted: WantedXP, status: Status) -> bool:
    """Whether the next attempt only stands in for a job that couldn't start.

    Not if the config has changed since: that job's code may not fit it.
    """
    attempt = status.attempt
    if attempt is None or not status.policy.keeps_code or other_owner_of_job(attempt):
        return False
    return attempt.spec.config == to_yaml(wanted.composed.config)


def _record_exit(attempt: Attempt, derived: DerivedStatus) -> None:
    """Write the exit record of an abandoned attempt, or one that only the scheduler saw end."""
    if derived.is_from_scheduler or derived.reason is Reason.ABANDONED:
        state = State.UNSUBMITTED if derived.state is State.NEW else derived.state
        attempt.end(ExitRecord(state, derived.reason, derived.message, nodes=derived.nodes))


def _may_have_a_stray_job(attempt: Attempt) -> bool:
    """Whether its launcher was given up for dead, and what that sent may yet be in the queue."""
    if attempt.spec.job_id or time.time() - attempt.spec.created > STRAY_SECONDS:
        return False
    exit_record = attempt.exit_record()
    return exit_record is not None and exit_record.reason is Reason.ABANDONED


def _withdraw_stranded(store: Store, statuses: Sequence[Status]) -> None:
    """Cancel the jobs that can't start any more, and mark their XPs as still to be submitted.

    A new attempt, unlike the old job in another environment, records what it really runs with.
    """
    pending = [status for status in statuses if status.state is State.PENDING]
    attempts = [status.attempt for status in pending if status.attempt]
    stranded = []
    for (backend, place), group in by_source(attempts).items():
        stranded += get_source(backend, store, place).stranded(group)
    folders = {attempt.folder for attempt in stranded}
    for status in pending:
        attempt = status.attempt
        if attempt and attempt.folder in folders and not attempt.is_cancelled():
            attempt.end(ExitRecord(State.UNSUBMITTED, Reason.STRANDED))
            status.state, status.reason, status.live = State.NEW, Reason.STRANDED, False
    cancel_attempts(store, stranded)
