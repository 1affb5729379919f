"""An XP whose parent is missing or has stopped is not submitted."""

import pytest
from fake_backend import FakeJob
from in_process import orch

import orchestrator
from orchestrator import run_grid
from orchestrator.errors import UsageError
from orchestrator.experiment.reasons import Reason


def child_of(*overrides):
    return f"continue_from={orchestrator.info(overrides=overrides).sig}"


def test_a_parent_that_fails_holds_up_its_descendants_and_ends_the_watch(fake_backend, project):
    child = child_of()
    project.grid("g", f"launcher()\nlauncher({child!r})\nlauncher({child_of(child)!r})")
    fake_backend.on_submit = FakeJob.fail
    outcome = run_grid("g", silent=True, interval=0)
    first, second, _ = (status.sig for status in outcome)
    cause = f"{first} has failed (exception)"
    assert [(status.state, status.reason) for status in outcome] == [
        ("failed", Reason.EXCEPTION),
        ("waiting", f"for {first}, but {cause}"),
        ("waiting", f"for {second}, but {cause}"),
    ]
    assert cause in orch("grid", "g", "--no-monitoring", status=2).stderr
    fake_backend.on_submit = None
    retried = run_grid("g", silent=True, retry=True, monitor=False)
    assert [status.reason for status in retried[1:]] == [f"for {first}", f"for {second}"]
    orchestrator.cancel("g")
    assert project.states("g") == ["cancelled"] * 3


def test_a_missing_parent_is_refused(fake_backend, project):
    with pytest.raises(UsageError, match="No XP has the signature"):
        orchestrator.launch(["continue_from=0123abcd"])
    assert not fake_backend.jobs
