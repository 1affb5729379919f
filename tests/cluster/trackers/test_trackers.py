"""Trackers beside a job on Slurm."""

import read_back
from stepper import STEPPER, ended, flat, has_sent_steps
from support import shell, wait_for

import orchestrator


def test_a_job_that_slurm_requeues_is_one_run(slurm, plain):
    plain.write("plain.py", STEPPER)
    plain.write(
        "config/config.yaml", "gate: never\nlogging: {trackers: [tensorboard]}\nslurm: {gpus: 0}"
    )
    [status] = orchestrator.launch([])
    wait_for(lambda: has_sent_steps(plain, 1))
    shell("scancel", "--signal=USR2", status.job_id)
    assert [attempt["state"] for attempt in ended(status)["attempts"]] == ["requeued", "completed"]
    [seen] = read_back.tensorboard_runs(plain.root / "outputs/trackers/tensorboard").values()
    assert seen.curves["step/loss"] == flat([1, 2, 3]) + flat(range(4, 9), 2.0)
    assert seen.state == "completed"
