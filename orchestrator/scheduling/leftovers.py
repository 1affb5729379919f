"""Finishing what other launchers left undone, and writing down what the scheduler will forget."""

import os
import time
from collections import defaultdict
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
from ..grid.expand import Wanted
from ..states.status import Status
from .stopping import cancel_attempts

STRAY_SECONDS = 86400


def _may_have_a_stray_job(attempt: Attempt) -> bool:
    """Its launcher was given up for dead, but what it sent may have reached the scheduler after all."""
    if attempt.spec.job_id or time.time() - attempt.spec.created > STRAY_SECONDS:
        return False
    return (
        exit_record := attempt.exit_record()
    ) is not None and exit_record.reason is Reason.ABANDONED


def _withdraw_stranded(store: Store, statuses: Sequence[Status]) -> None:
    """Take local jobs that can't start any more out of the queue, and mark their XPs as still to be submitted.

    A new attempt, unlike the old job in another environment, records what it really runs with.
    """
    pending = [status for status in statuses if status.state == State.PENDING]
    by_source = defaultdict(list)
    for attempt in filter(None, (status.attempt for status in pending)):
        by_source[attempt.spec.backend, attempt.spec.place].append(attempt)
    stranded = [
        attempt
        for (backend, place), attempts in by_source.items()
        for attempt in get_source(backend, store, place).stranded(attempts)
    ]
    folders = {attempt.folder for attempt in stranded}
    for status in pending:
        if (
            status.attempt
            and status.attempt.folder in folders
            and not status.attempt.is_cancelled()
        ):
            status.attempt.end(ExitRecord(State.UNSUBMITTED, Reason.STRANDED))
            status.state, status.reason, status.live = State.NEW, Reason.STRANDED, False
    cancel_attempts(store, stranded)


def takes_place_of_stranded(wanted: Wanted, status: Status) -> bool:
    """Whether the next attempt only stands in for a job that couldn't start, and so runs that job's code.

    Not if the config has changed since: the old code may not fit it.
    """
    if status.attempt is None or not status.policy.keeps_code or other_owner_of_job(status.attempt):
        return False
    return status.attempt.spec.config == to_yaml(wanted.composed.config)


def tidy_up(store: Store, statuses: Sequence[Status]) -> None:
    """Settle what was left half done. The statuses of XPs that this leaves without a job are changed to say so."""
    _withdraw_stranded(store, statuses)
    strays = []
    for status in statuses:
        attempt, verdict = status.attempt, status.verdict
        if attempt is None or verdict is None:
            continue
        with suppress(OrchError, FileNotFoundError):
            if status.job_id and not attempt.spec.job_id:
                attempt.record_job(status.job_id)
            if verdict.is_schedulers:
                state = State.UNSUBMITTED if verdict.state == State.NEW else verdict.state
                attempt.end(ExitRecord(state, verdict.reason, verdict.message, nodes=verdict.nodes))
            if status.state == State.NEW and status.reason is Reason.ABANDONED:
                attempt.end(ExitRecord(State.UNSUBMITTED, Reason.ABANDONED))
            strays += [one for one in status.attempts if _may_have_a_stray_job(one)]
            if (
                status.state == State.PENDING and attempt.is_cancelled()
            ):  # Whoever cancelled it was killed halfway.
                strays.append(attempt)
    cancel_attempts(store, [attempt for attempt in strays if attempt.spec.uid == os.getuid()])
