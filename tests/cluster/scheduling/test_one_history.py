"""A job on Slurm goes on with what its XP began with."""

import pytest
from in_process import orch
from support import shell, wait_for, wait_until_ended

from orchestrator import run_grid


def stop_halfway(lab, trouble="stop"):
    lab.write("trouble", trouble)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORCH_UNATTENDED", "0")  # Or a kill would be retried at once.
        [status] = run_grid("g", silent=True, monitor=False)
    assert wait_until_ended(status).epoch == 2


def test_a_killed_job_goes_on_with_its_own_code(no_accounting, counting):
    stop_halfway(counting, "kill")
    counting.write("helper.py", "VERSION = 22\n")
    assert "without the changes to helper.py" in orch("grid", "g").stderr
    assert counting.made_of("code") == [1] * 4


def test_a_queued_job_refuses_data_that_changed_while_it_waited(slurm, counting):
    stop_halfway(counting)
    [queued] = run_grid(
        "g", silent=True, retry=True, monitor=False, slurm={"additional_parameters": {"hold": True}}
    )
    counting.write("data.txt", "2")
    shell("scontrol", "release", queued.job_id)
    wait_for(lambda: counting.states() == ["failed"])
    [status] = counting.statuses()
    assert (status.reason, status.mixed, counting.made_of("data")) == ("drift", None, [1, 1])
