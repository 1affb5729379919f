"""When skipped updates count as divergence."""

import pytest

from orchestrator.config.settings import WatchdogLimits
from orchestrator.training.data import Position
from orchestrator.training.progress import Progress
from orchestrator.worker.exits import RunFailure

WATCHDOG = WatchdogLimits(non_finite_steps=4, max_skipped=0.1)


def after(steps):
    """The progress after a step for each character. An x is one whose loss wasn't finite."""
    progress = Progress()
    for step in steps:
        progress.note_update(step != "x")
        progress.advance(Position())
    return progress


def verdict(check):
    try:
        check(WATCHDOG)
    except RunFailure as failure:
        return "streak" if "since step" in str(failure) else "share"
    return None


@pytest.mark.parametrize(
    ("steps", "after_epoch", "at_end"),
    [
        ("....", None, None),
        ("...x", None, None),
        ("x", None, "streak"),
        ("..xx", None, "streak"),
        (".xxxx", "streak", "streak"),
        ("x.x.", None, None),
        ("x.x.x.", None, "share"),
        ("x.x.x.x.", "share", "share"),
        ("x........." * 5, None, None),
    ],
)
def test_a_streak_or_a_large_share_of_skipped_steps_is_divergence(steps, after_epoch, at_end):
    progress = after(steps)
    assert verdict(progress.check_after_epoch) == after_epoch
    assert verdict(progress.check_at_end) == at_end
