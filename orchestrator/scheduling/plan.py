"""What to do with an XP, from what is wanted and what was observed. It reads and writes nothing."""

from dataclasses import dataclass
from enum import Enum

from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason, policy_of
from ..experiment.state import State
from .options import Rules


class Action(Enum):
    """What a launcher does with an XP."""

    LEAVE = "leave"
    SUBMIT = "submit"
    REPLACE = "replace"
    """Cancel the job, wait for it to end, then submit."""
    RECOVER = "recover"
    """Submit again without `--retry`, with the code that it had, as a requeue would."""


@dataclass(frozen=True)
class ObservedXP:
    """All that the decision about an XP depends on."""

    state: State
    reason: Reason | None = None
    recent_failures: int | None = None
    """Its retryable failures since it last saved a new step. None if they can't be counted."""
    has_drifted: bool = False
    is_obstructed: bool = False
    """Its saved work was made with data, variables or code that it can't have back."""
    has_only_looked: bool = False
    """Its job left no result, and had an excluded key such as `show=true` that isn't wanted now."""
    may_be_cancelled: bool = False
    """It counts as failed, but its user may have cancelled its job through the scheduler."""
    stays_pruned: bool = False
    """If it is pruned, that is as its grid wants it."""


def should_retry(xp: ObservedXP) -> bool:
    """Whether a failed XP is submitted again without `--retry`."""
    if xp.state is not State.FAILED or xp.reason is None or not xp.reason.is_retryable:
        return False
    return xp.recent_failures is not None and xp.recent_failures <= MAX_AUTOMATIC_RETRIES


def _needs_a_choice(xp: ObservedXP, rules: Rules) -> bool:
    """Whether the XP's inputs have changed, and the user hasn't said what to do about that."""
    return xp.is_obstructed or (xp.has_drifted and rules.on_drift is None)


def decide(xp: ObservedXP, rules: Rules) -> Action:
    """Return what a command does with an XP when it starts."""
    if _needs_a_choice(xp, rules):
        return Action.LEAVE
    if xp.state is State.UNKNOWN:
        has_no_job = xp.reason is Reason.DORA_LEFT_NO_RECORD
        return Action.SUBMIT if has_no_job and rules.retry else Action.LEAVE

    takes_new_config = xp.has_drifted and rules.accepts_drift
    if xp.state in (State.PENDING, State.RUNNING):
        return Action.REPLACE if rules.replace or takes_new_config else Action.LEAVE
    if xp.state is State.COMPLETED:
        is_wanted_anew = rules.replace_done or takes_new_config or xp.has_only_looked
        return Action.SUBMIT if is_wanted_anew else Action.LEAVE
    if xp.state is State.PRUNED:
        return Action.LEAVE if xp.stays_pruned else Action.SUBMIT
    if xp.state in (State.NEW, State.WAITING) or rules.retry or takes_new_config:
        return Action.SUBMIT
    # Its grid wants it back, or a launcher was killed before it submitted the replacement.
    if xp.state is State.CANCELLED and policy_of(xp.reason).is_resubmitted:
        return Action.SUBMIT
    return Action.RECOVER if should_retry(xp) else Action.LEAVE


def decide_later(xp: ObservedXP) -> Action:
    """Return what is done with an XP of a launch that is being carried on.

    That only carries through what a command began, and never undoes what another has done since.
    """
    if xp.has_drifted:
        return Action.LEAVE
    if xp.state is State.NEW and policy_of(xp.reason).is_waiting:
        return Action.SUBMIT
    if xp.state is State.PRUNED and not xp.stays_pruned:
        return Action.SUBMIT
    return Action.RECOVER if should_retry(xp) and not xp.may_be_cancelled else Action.LEAVE
