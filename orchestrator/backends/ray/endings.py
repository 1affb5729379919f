"""How a start ended, where its ranks couldn't say, and whether the job starts again."""

from dataclasses import dataclass, field

from ...experiment.attempt import Attempt, ExitRecord
from ...experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ...experiment.retries import count_recent_failures
from ...experiment.state import State
from ...experiment.xp import XP
from ...text import some
from ..ranks import first_failure
from .submission import SHARE_ADVICE


@dataclass
class RanksOutcome:
    """What the workers saw of their ranks. It travels as plain data."""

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


def ending_of(outcome: RanksOutcome, store: str, has_started: bool) -> ExitRecord:
    """The failure of a start whose ranks left no exit record.

    Args:
        store: The XP folder.
        has_started: Whether rank 0 came as far as its first heartbeat.
    """
    if outcome.blind:
        message = (
            f"Ray's node {some(outcome.blind)} doesn't see the XP folder {store}, "
            f"or can't write there. {SHARE_ADVICE}"
        )
        return ExitRecord(State.FAILED, Reason.FOLDER_NOT_SHARED, message)
    if outcome.lost:
        message = f"Ray has lost a worker: {outcome.lost}"
        if "low on memory" in outcome.lost:
            return ExitRecord(State.FAILED, Reason.HOST_OUT_OF_MEMORY, message)
        reason = Reason.NODE_FAILURE if outcome.dead_nodes else Reason.KILLED
        return ExitRecord(State.FAILED, reason, message, nodes=outcome.dead_nodes)
    if outcome.is_overdue:
        message = "The job didn't stop at its time limit, and was killed."
        return ExitRecord(State.FAILED, Reason.TIME_LIMIT, message)
    failures = outcome.exits or {0: 0}  # Ranks that leave without a record have failed too.
    exit_record = first_failure(failures, outcome.was_oom_kill, outcome.hosts)
    if not has_started and min(failures.values()) >= 0:
        exit_record.reason = Reason.NEVER_STARTED
    return exit_record


def with_retry(attempt: Attempt, exit_record: ExitRecord) -> ExitRecord:
    """The failure as a requeue, if the job was lost and that hasn't happened too often."""
    spec = attempt.spec
    if not exit_record.policy.job_is_lost or spec.restart >= spec.resources["max_num_timeout"]:
        return exit_record
    attempts = XP(attempt.xp_folder).attempts()
    failures = count_recent_failures([other for other in attempts if other.spec.kind == spec.kind])
    if failures <= MAX_AUTOMATIC_RETRIES:
        exit_record.state = State.REQUEUED
    else:
        exit_record.message = (
            f"{exit_record.message}\n"
            f"The XP has failed likewise {failures} times without saving a new step."
        )
    return exit_record
