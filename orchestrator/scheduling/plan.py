"""What to do with an XP, from what is wanted and what was observed. Pure: it reads and writes nothing."""

from dataclasses import dataclass
from enum import Enum

from ..errors import UsageError
from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason, Retry, policy_of
from ..experiment.state import State
from ..experiment.task import check_code_choice


class Action(Enum):
    LEAVE = "leave"
    SUBMIT = "submit"
    REPLACE = "replace"
    """Cancel the job, wait for it to end, then submit."""
    RECOVER = "recover"
    """Submit again unasked, with the code that it had, as a requeue would."""


@dataclass(frozen=True)
class Rules:
    retry: bool = False
    replace: bool = False
    replace_done: bool = False
    on_drift: str | None = None
    on_stale: str | None = None
    code: str | None = None
    """Which code an XP with saved work goes on with: "own" or "today". By default its own, unless that has failed."""
    watching: bool = False
    """A monitor only carries through what was begun. It never undoes what another command has done since."""

    def __post_init__(self) -> None:
        if self.on_drift not in (None, "keep", "accept"):
            raise UsageError(f"--on-drift is {self.on_drift!r}, but must be keep or accept.")
        if self.on_stale not in (None, "redo", "keep"):
            raise UsageError(f"--on-stale is {self.on_stale!r}, but must be redo or keep.")
        check_code_choice(self.code)


@dataclass(frozen=True)
class Seen:
    state: State
    reason: Reason | None = None
    drifted: bool = False
    recent_failures: int = 0
    """Unlucky attempts since one last saved a new step."""
    waiting: bool = False
    """A launcher meant to submit it, and hasn't."""
    obstructed: bool = False
    """Its saved work is of data, variables or code that it can't have back."""


def decide(seen: Seen, rules: Rules) -> Action:
    if seen.obstructed or (seen.drifted and rules.on_drift is None):
        return Action.LEAVE
    if seen.state == State.UNKNOWN:
        return (
            Action.SUBMIT
            if seen.reason is Reason.DORA_LEFT_NO_RECORD and rules.retry
            else Action.LEAVE
        )
    retried = [Retry.AT_ONCE] if rules.watching else [Retry.AT_ONCE, Retry.NEXT_LAUNCH]
    was_unlucky = seen.state == State.FAILED and policy_of(seen.reason).retry in retried
    unasked = (
        Action.RECOVER
        if was_unlucky and seen.recent_failures <= MAX_AUTOMATIC_RETRIES
        else Action.LEAVE
    )
    if rules.watching:
        return Action.SUBMIT if seen.waiting else unasked
    adopts = seen.drifted and rules.on_drift == "accept"
    if seen.state in (State.PENDING, State.RUNNING):
        return Action.REPLACE if rules.replace or adopts else Action.LEAVE
    if seen.state == State.COMPLETED:
        return Action.SUBMIT if rules.replace_done or adopts else Action.LEAVE
    # A launcher may have been killed between cancelling a job and submitting its replacement.
    wanted_again = seen.state == State.CANCELLED and policy_of(seen.reason).is_resubmitted
    return (
        Action.SUBMIT
        if seen.state == State.NEW or rules.retry or wanted_again or adopts
        else unasked
    )
