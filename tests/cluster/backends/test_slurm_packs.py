"""Packs on a real Slurm: several XPs in one job, as its steps."""

import os
import signal

import psutil
import pytest
from packed import await_states, starts, submit, write_project
from support import endings, preempt_all, shell, slurm_state, wait_for

import orchestrator


@pytest.fixture
def packed(builtin):
    return write_project(builtin)


def first_starts(statuses):
    return [wait_for(lambda status=status: starts(status))[0] for status in statuses]


@pytest.mark.usefixtures("attended")
def test_steps_give_members_their_own_gpus_and_one_that_dies_takes_no_other(slurm, packed):
    doings = ["wait", "wait once", "crash", None, "wait"]
    statuses = submit(packed, doings, gpus=1, mem_per_gpu=0.5, xps_per_job=5, xps_at_once=2)
    [job_id] = {status.job_id for status in statuses}
    one, other = first_starts(statuses[:2])
    assert one["SLURM_STEP_GPUS"] != other["SLURM_STEP_GPUS"]
    assert shell("squeue", "--noheader", f"--jobs={job_id}", "--format=%m") == "1G"
    await_states(packed, "running", "running", "pending", "pending", "pending")

    os.kill(other["slot"], signal.SIGKILL)
    first_starts(statuses[4:])
    statuses = packed.statuses("g")
    assert endings(statuses[1])[0] == ("failed", "killed")
    assert [status.state for status in statuses[2:]] == ["failed", "completed", "running"]
    orchestrator.cancel(statuses[0].sig)
    await_states(packed, "cancelled", "failed", "failed", "completed", "running")


def test_cancelling_the_last_member_cancels_the_job(slurm, packed):
    first, last = submit(packed, [None] * 2, xps_per_job=2, additional_parameters={"hold": True})
    orchestrator.cancel(first.sig)
    assert (slurm_state(last.job_id), packed.states("g")) == ("PENDING", ["cancelled", "pending"])
    orchestrator.cancel(last.sig)
    assert slurm_state(last.job_id) == "CANCELLED"


def test_a_killed_pack_goes_on_with_nobody_watching(slurm, packed):
    statuses = submit(packed, ["die once", "wait once", None], xps_per_job=3)
    [start] = first_starts(statuses[1:2])
    wait_for(lambda: len(starts(statuses[0])) == 2)
    command = f"orchestrator.backends.slurm.steps {start['ORCH_JOB_SUBMISSION']}"
    for process in psutil.process_iter(["cmdline"]):
        if command in " ".join(process.info["cmdline"] or ()):
            process.kill()
    wait_for(lambda: starts(statuses[2]))
    *killed, last = await_states(packed, *["completed"] * 3)
    assert [endings(status)[0] for status in killed] == [("failed", "killed")] * 2
    assert len(starts(last)) == 1


def test_members_share_gpus_if_asked_and_scancel_stops_them_all(slurm, packed):
    statuses = submit(packed, ["wait"] * 3, gpus=1, xps_per_job=3, xps_at_once=2, share_gpus=True)
    one, other = first_starts(statuses[:2])
    assert (one["SLURM_STEP_GPUS"], one["slot"]) == (other["SLURM_STEP_GPUS"], other["slot"])
    shell("scancel", statuses[0].job_id)
    await_states(packed, *["cancelled"] * 3)


def test_an_array_of_packs_fits_under_a_limit_on_arrays(slurm, packed, monkeypatch):
    packed.wrap(monkeypatch, "scontrol", '$REAL "$@" | sed "s/^MaxArraySize .*/MaxArraySize = 2/"')
    submit(packed, [None] * 5, xps_per_job=2)
    job_ids = [status.job_id for status in await_states(packed, *["completed"] * 5)]
    array = job_ids[0].partition("_")[0]
    assert job_ids[:4] == [f"{array}_0", f"{array}_0", f"{array}_1", f"{array}_1"]
    assert "_" not in job_ids[4]


def test_a_failed_set_up_line_fails_every_member(slurm, packed):
    submit(packed, [None] * 2, xps_per_job=2, setup=["false"])
    statuses = await_states(packed, "failed", "failed")
    assert {status.reason for status in statuses} == {"setup failed"}


def test_a_preemption_and_a_time_limit_lose_no_member(lone_slurm, packed):
    options = {"xps_per_job": 2, "partition": "scavenge", "time": 60}
    preempted = submit(packed, ["wait once", None], **options)
    first_starts(preempted[:1])
    preempt_all()
    wait_for(lambda: packed.statuses("g")[0].reason == "requeued: preempted")

    statuses = submit(packed, ["wait once", None] * 2, **options | {"partition": "main"})
    first_starts(statuses[2:3])
    shell("scontrol", "update", f"JobId={statuses[2].job_id}", "TimeLimit=2")
    shell("scancel", "--signal=USR2", statuses[2].job_id)
    statuses = await_states(packed, *["completed"] * 4)
    assert [len(status.attempts) for status in statuses] == [2, 1, 2, 1]
    assert endings(statuses[0])[0] == ("requeued", "preempted")
    assert endings(statuses[2])[0][0] == "requeued"
