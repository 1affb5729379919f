"""How a start ended, where its ranks couldn't say, and whether the job starts again."""

from dataclasses import dataclass, field

from ...experiment.attempt import Attempt, ExitRecord
from ...experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ...experiment.retries import count_recent_failures
from ...experiment.state import State
from ...experiment.xp import XP
from ...text import some
from ..ranks import first_failure
from .submission import SHARE


@dataclass
class Outcome:
    """What the workers found. It travels as plain data."""

    hosts: list[str] = field(default_factory=list)
    """Of each rank."""
    blind: list[str] = field(default_factory=list)
    """The hosts that don't see the submission's folder. If there are any, no rank was started."""
    exits: dict[int, int] = field(default_factory=dict)
    """The first ranks that failed, with their statuses."""
    was_oom_kill: bool = False
    is_overdue: bool = False
    """The ranks were killed, since they ran on past the time limit."""
    lost: str | None = None
    """Ray's words, if it lost a worker or couldn't start one."""
    dead_nodes: list[str] = field(default_factory=list)


def ending_of(outcome: Outcome, store: str, has_started: bool) -> ExitRecord:
    if outcome.blind:
        message = f"Ray's node {some(outcome.blind)} doesn't see the XP folder {store}, or can't write there. {SHARE}"
        return ExitRecord(State.FAILED, Reason.FOLDER_NOT_SHARED, message)
    if outcome.lost:
        message = f"Ray has lost a worker: {outcome.lost}"
        if "low on memory" in outcome.lost:
            return ExitRecord(State.FAILED, Reason.HOST_OUT_OF_MEMORY, message)
        return ExitRecord(
            State.FAILED,
            Reason.NODE_FAILURE if outcome.dead_nodes else Reason.KILLED,
            message,
            nodes=outcome.dead_nodes,
        )
    if outcome.is_overdue:
        return ExitRecord(
            State.FAILED,
            Reason.TIME_LIMIT,
            "The job didn't stop at its time limit, and was killed.",
        )
    failures = outcome.exits or {0: 0}
    exit_record = first_failure(failures, outcome.was_oom_kill, outcome.hosts)
    if not has_started and min(failures.values()) >= 0:
        exit_record.reason = Reason.NEVER_STARTED
    return exit_record


def with_retry(attempt: Attempt, exit_record: ExitRecord) -> ExitRecord:
    """The ending as a requeue, if it was bad luck and the job hasn't had too much of that."""
    spec = attempt.spec
    if not exit_record.policy.job_is_lost or spec.restart >= spec.resources["max_num_timeout"]:
        return exit_record
    attempts = [one for one in XP(attempt.xp_folder).attempts() if one.spec.kind == spec.kind]
    if (failures := count_recent_failures(attempts)) > MAX_AUTOMATIC_RETRIES:
        exit_record.message = f"{exit_record.message}\nThe XP has failed likewise {failures} times without saving a new step."
    else:
        exit_record.state = State.REQUEUED
    return exit_record
