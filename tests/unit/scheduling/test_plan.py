"""What to submit, as a table."""

import pytest

from orchestrator.experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from orchestrator.experiment.state import XP_STATES, State
from orchestrator.scheduling.options import Rules
from orchestrator.scheduling.plan import Action, ObservedXP, decide, decide_later

LEAVE, SUBMIT, REPLACE, RECOVER = Action.LEAVE, Action.SUBMIT, Action.REPLACE, Action.RECOVER
EVERY_FLAG = Rules(retry=True, replace=True, replace_done=True)

# The action with no flag, --retry, --replace and --replace-done, and while watching.
TABLE = [
    ("new", None, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, LEAVE)),
    ("new", Reason.SUBMIT_LIMIT, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, SUBMIT)),
    ("new", Reason.WAITING_FOR_PARENT, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, SUBMIT)),
    ("new", Reason.ABANDONED, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, SUBMIT)),
    ("new", Reason.PARENT_STOPPED, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, LEAVE)),
    ("new", Reason.REFUSED, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, LEAVE)),
    ("pending", Reason("Priority"), (LEAVE, LEAVE, REPLACE, LEAVE, LEAVE)),
    ("running", None, (LEAVE, LEAVE, REPLACE, LEAVE, LEAVE)),
    ("completed", None, (LEAVE, LEAVE, LEAVE, SUBMIT, LEAVE)),
    ("failed", Reason.EXCEPTION, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("failed", Reason.CRASHED, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("failed", Reason.TIME_LIMIT, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("failed", Reason("of a later release"), (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("failed", Reason.KILLED, (RECOVER, SUBMIT, RECOVER, RECOVER, RECOVER)),
    ("failed", Reason.PREEMPTED, (RECOVER, SUBMIT, RECOVER, RECOVER, RECOVER)),
    ("failed", Reason.NODE_FAILURE, (RECOVER, SUBMIT, RECOVER, RECOVER, RECOVER)),
    ("failed", Reason.HANG, (RECOVER, SUBMIT, RECOVER, RECOVER, RECOVER)),
    ("cancelled", Reason.BY_REQUEST, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("cancelled", Reason.INTERRUPTED, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
    ("cancelled", Reason.DROPPED, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, LEAVE)),
    ("cancelled", Reason.REPLACED, (SUBMIT, SUBMIT, SUBMIT, SUBMIT, LEAVE)),
    ("unknown", Reason("squeue timed out"), (LEAVE, LEAVE, LEAVE, LEAVE, LEAVE)),
    ("unknown", Reason.DORA_LEFT_NO_RECORD, (LEAVE, SUBMIT, LEAVE, LEAVE, LEAVE)),
]


@pytest.mark.parametrize(("state", "reason", "actions"), TABLE)
def test_each_state_under_each_flag(state, reason, actions):
    xp = ObservedXP(State(state), reason, recent_failures=1)
    flags = [Rules(), Rules(retry=True), Rules(replace=True), Rules(replace_done=True)]
    assert (*(decide(xp, rules) for rules in flags), decide_later(xp)) == actions


@pytest.mark.parametrize(
    ("failures", "action"),
    [(MAX_AUTOMATIC_RETRIES, RECOVER), (MAX_AUTOMATIC_RETRIES + 1, LEAVE), (None, LEAVE)],
)
def test_automatic_retries_are_bounded(failures, action):
    xp = ObservedXP(State.FAILED, Reason.HANG, recent_failures=failures)
    assert decide(xp, Rules()) is decide_later(xp) is action
    assert decide(xp, Rules(retry=True)) is SUBMIT


@pytest.mark.parametrize(
    ("state", "if_kept", "if_accepted"),
    [
        ("new", SUBMIT, SUBMIT),
        ("pending", LEAVE, REPLACE),
        ("running", LEAVE, REPLACE),
        ("completed", LEAVE, SUBMIT),
        ("failed", LEAVE, SUBMIT),
        ("cancelled", LEAVE, SUBMIT),
        ("unknown", LEAVE, LEAVE),
    ],
)
def test_a_drifted_xp_needs_a_choice(state, if_kept, if_accepted):
    xp = ObservedXP(State(state), has_drifted=True)
    assert decide(xp, EVERY_FLAG) is LEAVE
    assert decide(xp, Rules(on_drift="keep")) is if_kept
    assert decide(xp, Rules(on_drift="accept")) is if_accepted


@pytest.mark.parametrize("doubt", ["has_drifted", "may_be_cancelled"])
def test_what_needs_its_user_is_not_retried_later(doubt):
    xp = ObservedXP(State.FAILED, Reason.KILLED, recent_failures=1, **{doubt: True})
    assert decide_later(xp) is LEAVE


@pytest.mark.parametrize("state", XP_STATES)
def test_an_xp_that_cannot_have_its_inputs_back_is_left(state):
    xp = ObservedXP(state, Reason.HANG, recent_failures=1, is_obstructed=True)
    rules = Rules(retry=True, replace=True, replace_done=True, on_drift="keep")
    assert decide(xp, rules) is LEAVE
