"""Gathering what an attempt's state depends on: its records, and its back end's answer.

This module does all the reading, and `derivation` all the judging. A job changes while it is looked
at, so the order of reads matters:

1. `is_being_submitted`. A launcher that is gone by now can't submit after the next step.
2. `ask_backends`.
3. `observe_attempt`. A job that had ended in step 2 has written all that it ever will.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..backends.base import GIVEN_UP, Elsewhere, Job, scheduler_log
from ..backends.log_causes import cause_in_log
from ..backends.packs import is_member
from ..backends.registry import capabilities_of, get_source
from ..errors import OrchError
from ..experiment.attempt import SILENT_AFTER_SECONDS, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util import processes, records
from .copies import original_of
from .derivation import SETTLING_SECONDS, Observation

Answer = Job | OrchError | None
"""What a back end says of an attempt: its job, why it can't be asked, or that there is no job."""


def needs_asking(attempt: Attempt, exit_record: ExitRecord | None) -> bool:
    """Whether the back end has a say in the attempt's state."""
    if not _may_have_a_job(attempt, exit_record):
        return False
    if not capabilities_of(attempt.spec).runs_worker:
        return True  # Only the scheduler knows how such a job ended.
    return original_of(attempt) is None  # In a copy of an XP folder, the job is the original's.


def _may_have_a_job(attempt: Attempt, exit_record: ExitRecord | None) -> bool:
    if exit_record is None or exit_record.state is State.REQUEUED:
        return True
    capabilities = capabilities_of(attempt.spec)
    if capabilities.requeues_unasked and not exit_record.is_final:
        return True
    if exit_record.state is State.UNSUBMITTED or not capabilities.is_queued:
        return False
    return time.time() - exit_record.time < SETTLING_SECONDS


def is_being_submitted(attempt: Attempt) -> bool:
    """Whether a launcher is still submitting this attempt.

    A launcher touches its submission's folder as it works, which shows from other hosts that it is
    alive.
    """
    spec = attempt.spec
    if spec.job_id or not capabilities_of(spec).is_queued:
        return False
    if processes.is_alive(spec.launcher) is False:
        return False
    touched, submission = spec.created, scheduler_log(attempt).parent
    with suppress(OSError):
        if stat := records.current_stat(submission):
            touched = max(touched, stat.st_mtime)
    is_recent = time.time() - touched < SILENT_AFTER_SECONDS
    return is_recent and not records.exists(submission / GIVEN_UP)


def by_source(attempts: Iterable[Attempt]) -> dict[tuple[str, str], list[Attempt]]:
    """Group attempts by the back end and the place that they were submitted to."""
    groups = defaultdict(list)
    for attempt in attempts:
        groups[attempt.spec.backend, attempt.spec.place].append(attempt)
    return groups


def ask_backends(store: Store, attempts: Iterable[Attempt]) -> dict[int, Answer]:
    """Ask each back end once about all its attempts. The keys are the attempts' `id`."""
    answers: dict[int, Answer] = {}
    for (backend, place), group in by_source(attempts).items():
        jobs: Sequence[Answer]
        try:
            source = get_source(backend, store, place)
            if source.place() != place:
                raise Elsewhere(f"its job is on {place}, which can't be asked from here")
            jobs = source.states(group)
        except OrchError as error:
            jobs = [error] * len(group)
        answers.update(zip(map(id, group), jobs, strict=True))
    return answers


def observe_attempt(
    attempt: Attempt, exit_record: ExitRecord | None, answer: Answer, being_submitted: bool
) -> Observation:
    """Read what the attempt's state depends on, and no more.

    An attempt with a live job costs no read, and most that have an exit record cost none either.

    Args:
        attempt: The newest attempt of its kind.
        exit_record: Unless the job is live, this must have been read after the back end answered.
        answer: What its back end said, or None if that wasn't asked.
        being_submitted: What `is_being_submitted` said before the back end was asked.
    """
    spec = attempt.spec
    seen = Observation(
        now=time.time(),
        backend=spec.backend,
        capabilities=capabilities_of(spec),
        created=spec.created,
        has_job_id=spec.job_id is not None,
        exit_record=exit_record,
        job=answer if isinstance(answer, Job) else None,
        error=answer if isinstance(answer, OrchError) else None,
        is_being_submitted=being_submitted,
    )
    if seen.has_live_job or (seen.capabilities.runs_worker and not seen.has_exited):
        seen.original = original_of(attempt)
    if seen.original:
        seen.job = None

    if seen.has_exited:
        _read_after_exit(attempt, seen)
    elif seen.original:
        pass
    elif seen.error:
        _read_without_answer(attempt, seen)
    elif seen.job and seen.job.is_hidden:
        _read_whether_beating(attempt, seen)
    elif not seen.has_live_job and not seen.is_on_its_way:
        _read_after_job(attempt, seen)
    return seen


def _read_after_exit(attempt: Attempt, seen: Observation) -> None:
    """Read what can overrule an exit record."""
    assert seen.exit_record
    if seen.exit_record.state is State.UNSUBMITTED or seen.may_be_requeued:
        seen.cancellation = attempt.cancellation()
    if seen.exit_record.reason is Reason.KILLED and not seen.scheduler_names_failure:
        # A pack's output goes on to tell of other members.
        is_shared = seen.capabilities.runs_packs and is_member(attempt)
        seen.logged_cause = None if is_shared else cause_in_log(attempt)


def _read_without_answer(attempt: Attempt, seen: Observation) -> None:
    """Read what tells of a job whose back end can't be asked."""
    seen.heartbeat = attempt.heartbeat()
    if not seen.heartbeat and not seen.capabilities.requeues_unasked:
        seen.is_being_submitted = is_being_submitted(attempt)
    if seen.is_presumed_dead:
        seen.exit_record = None  # A requeue that never had a job explains nothing.
        _read_traces(attempt, seen)
    elif isinstance(seen.error, Elsewhere) and not seen.is_running_elsewhere:
        seen.cancellation = attempt.cancellation()


def _read_whether_beating(attempt: Attempt, seen: Observation) -> None:
    if seen.exit_record is None:
        heartbeat = attempt.heartbeat()
        seen.is_beating = heartbeat is not None and heartbeat.is_beating()


def _read_after_job(attempt: Attempt, seen: Observation) -> None:
    """Read what tells of an attempt whose job is over, by its back end's account."""
    seen.has_successor = XP(attempt.xp_folder).latest(attempt.spec.kind) not in (None, attempt)
    if seen.has_successor:
        return
    if seen.is_forgotten:
        _read_whether_beating(attempt, seen)
    if not seen.is_beating:
        _read_traces(attempt, seen)


def _read_traces(attempt: Attempt, seen: Observation) -> None:
    """Read what a job that left no exit record has left, until something explains its end."""
    seen.cancellation = attempt.cancellation()
    if seen.cancellation or seen.scheduler_knows_all:
        return
    seen.logged_cause = cause_in_log(attempt)
    seen.has_hung = attempt.has_hung()
    if seen.exit_record or seen.is_cancelled_by_scheduler or seen.believed_cause:
        return
    seen.heartbeat = attempt.heartbeat()
    if seen.heartbeat is None and seen.is_forgotten:
        seen.has_started = attempt.start() is not None
        seen.has_output = records.exists(scheduler_log(attempt))
