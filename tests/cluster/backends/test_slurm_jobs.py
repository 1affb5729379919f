"""What only a real Slurm cluster shows."""

import json

from support import shell, slurm_state, wait_for


def test_a_cpu_job_gets_what_was_passed_through(slurm, plain):
    plain.grid(
        "g",
        """
        launcher.slurm_(cpus_per_task=2, setup=["export FROM_SETUP='a b'"], srun_args=["--propagate=CORE"])
        launcher.slurm_(additional_parameters={"nice": 7, "hold": True})
        launcher.slurm(partition="main")(x=1)
        """,
    )
    [record] = plain.json("grid", "g", "--no-monitoring", env={"SBATCH_PARTITION": "dev"})
    assert (record["state"], record["reason"]) == ("pending", "JobHeldUser")
    assert "1 pending: JobHeldUser" in plain.orch("status").stdout
    job = shell("scontrol", "show", "job", record["job_id"])
    assert "Nice=7" in job
    assert "Partition=main" in job
    assert "TimeLimit=UNLIMITED" in job
    assert "gpu" not in job.split("Command=")[0].lower()
    shell("scontrol", "release", record["job_id"])
    plain.orch("grid", "g")
    environment = json.loads((plain.statuses()[0].folder / "environment0.json").read_text())
    assert environment["FROM_SETUP"] == "a b"
    assert environment["SLURM_CPUS_PER_TASK"] == environment["OMP_NUM_THREADS"] == "2"


def test_a_job_that_dies_before_python_shows_its_output(slurm, plain):
    plain.grid("g", "launcher.slurm(setup=['echo no such module >&2; exit 3'])()")
    [record] = plain.json("grid", "g", status=1)
    assert (record["state"], record["reason"]) == ("failed", "never started")
    assert "no such module" in plain.orch("info", record["sig"]).stdout
    assert "no such module" in plain.orch("logs", record["sig"]).stdout


def test_a_refused_submission_leaves_the_xp_ready_to_submit(slurm, plain):
    plain.grid("g", "launcher.slurm(additional_parameters={'no-such-option': 1})()")
    refused = plain.orch("grid", "g", status=1)
    assert "no-such-option" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert plain.states() == ["new"]
    plain.grid("g", "launcher.slurm(additional_parameters={'hold': True})()")
    assert plain.json("grid", "g", "--no-monitoring")[0]["state"] == "pending"


def test_scancel_of_one_pending_member_of_an_array(slurm, plain):
    plain.grid(
        "g", "for x in range(3):\n    launcher.slurm(additional_parameters={'hold': True})(x=x)"
    )
    records = plain.json("grid", "g", "--no-monitoring")
    array = records[0]["job_id"].partition("_")[0]
    assert [record["job_id"] for record in records] == [f"{array}_{index}" for index in range(3)]
    shell("scancel", records[1]["job_id"])
    wait_for(lambda: plain.states("g") == ["pending", "cancelled", "pending"], seconds=60)
    assert slurm_state(records[2]["job_id"]) == "PENDING"
