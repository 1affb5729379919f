"""What to do with an XP, from what is wanted and what was observed. Pure: it reads and writes nothing."""

from dataclasses import dataclass
from enum import Enum

from ..backends.base import State
from ..errors import UsageError

DROPPED = "dropped from its grid"
MAX_AUTOMATIC_RETRIES = 3
_NOT_THE_USERS_FAULT = ("killed", "node failure", "hang", "preempted")


class Action(Enum):
    LEAVE = "leave"
    SUBMIT = "submit"
    REPLACE = "replace"
    """Cancel the job, wait for it to end, then submit."""


@dataclass(frozen=True)
class Rules:
    retry: bool = False
    replace: bool = False
    replace_done: bool = False
    on_drift: str | None = None

    def __post_init__(self) -> None:
        if self.on_drift not in (None, "keep", "accept"):
            raise UsageError(f"--on-drift is {self.on_drift!r}, but must be keep or accept.")


@dataclass(frozen=True)
class Seen:
    state: State
    reason: str | None = None
    drifted: bool = False
    recent_failures: int = 0
    """Attempts in a row that ended without saving a new step."""


def decide(seen: Seen, rules: Rules) -> Action:
    if seen.state == State.UNKNOWN or (seen.drifted and rules.on_drift is None):
        return Action.LEAVE
    adopts = seen.drifted and rules.on_drift == "accept"
    if seen.state in (State.PENDING, State.RUNNING):
        return Action.REPLACE if rules.replace or adopts else Action.LEAVE
    if seen.state == State.COMPLETED:
        return Action.SUBMIT if rules.replace_done or adopts else Action.LEAVE
    wanted_again = seen.state == State.CANCELLED and seen.reason == DROPPED
    was_unlucky = seen.state == State.FAILED and seen.reason in _NOT_THE_USERS_FAULT
    retries = rules.retry or wanted_again or (was_unlucky and seen.recent_failures <= MAX_AUTOMATIC_RETRIES)
    return Action.SUBMIT if seen.state == State.NEW or retries or adopts else Action.LEAVE
