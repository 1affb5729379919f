"""The states of XPs, jobs and attempts."""

from enum import StrEnum


class State(StrEnum):
    """Where an XP, a job or an attempt stands. Each is equal to its text."""

    NEW = "new"
    WAITING = "waiting"
    """It has no job, since a parent or a decision isn't ready. No record has this state."""
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    PRUNED = "pruned"
    """Stopped since its rivals did better. Records have it as a cancellation, for that reason."""
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"

    REQUEUED = "requeued"
    """Only of an attempt: its job goes on in the next one, and its XP is pending."""
    UNSUBMITTED = "unsubmitted"
    """Only of an attempt: the back end refused its job or had no room, and its XP is new."""

    @property
    def is_settled(self) -> bool:
        """Whether the XP has ended as it was meant to."""
        return self in (State.COMPLETED, State.PRUNED)


XP_STATES = tuple(state for state in State if state not in (State.REQUEUED, State.UNSUBMITTED))
EXIT_STATES = (State.COMPLETED, State.FAILED, State.CANCELLED, State.REQUEUED, State.UNSUBMITTED)
"""The states that an exit record can have."""
