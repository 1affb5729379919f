"""Cancelling jobs when the disk is full."""

import pytest
from in_process import orch
from small_disk import mount_small_disk
from support import live_jobs, wait_for

import orchestrator


@pytest.fixture
def disk(plain):
    yield from mount_small_disk(plain)


@pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)
def test_cancel_stops_jobs_and_they_stay_cancelled(anywhere, plain, disk, monkeypatch):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    held = (
        "launcher.slurm(additional_parameters={'hold': True})"
        if anywhere == "slurm"
        else "launcher"
    )
    plain.grid("g", f"launcher(gate='never')\n{held}(gate='never', x=1)")
    running, _ = orchestrator.run_grid("g", monitor=False)
    wait_for(
        lambda: running.attempt.log().exists() and "has x=0" in running.attempt.log().read_text()
    )
    assert plain.states("g") == ["running", "pending"]
    disk.fill()
    assert "No space left" in orch("grid", "g", "--replace", "--no-monitoring", status=1).stderr
    assert plain.states("g") == ["running", "pending"]
    disk.fill()
    assert orch("cancel", "g").stdout.count("cancelled") == 2
    assert not live_jobs(plain, anywhere)
    disk.make_room()
    again = orchestrator.run_grid("g", monitor=False)
    assert [(status.state, len(status.attempts)) for status in again] == [("cancelled", 1)] * 2
