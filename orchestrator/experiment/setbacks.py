"""Failures that are not the user's fault, and the bound on trying again after them."""

from collections.abc import Sequence

from .attempt import Attempt

MAX_AUTOMATIC_RETRIES = 3
BAD_NODE = ("node failure", "hang")
"""Retried at once, on other nodes."""
BAD_LUCK = (*BAD_NODE, "killed", "preempted")
"""Retried by the next `orch grid`. Whoever kills a job that is being watched doesn't want it back at once."""


def count_setbacks(attempts: Sequence[Attempt]) -> int:
    """How many of an XP's attempts have been unlucky since it last got somewhere, the one that did included."""
    setbacks = 0
    for attempt in reversed(attempts):
        ending, pulse = attempt.ending(), attempt.pulse()
        if ending is None:
            setbacks += bool(pulse or attempt.request.job_id)
        elif ending.state == "completed":
            break
        else:
            setbacks += ending.reason in (BAD_LUCK if ending.state == "failed" else (*BAD_NODE, "killed"))
        if pulse and pulse.saved_a_new_step:
            break
    return setbacks
