"""What only a real Slurm cluster shows."""

import json
import re

import pytest
from in_process import orch
from support import shell, slurm_state, wait_for

import orchestrator
from orchestrator.backends.job_spec import JobSpec
from orchestrator.backends.slurm.layout import NodeLayout
from orchestrator.backends.slurm.script import render
from orchestrator.config.resources import Resources


def as_json(*arguments, status=0):
    return json.loads(orch(*arguments, "--json", status=status).stdout)


def test_a_cpu_job_gets_what_was_passed_through(slurm, plain, monkeypatch):
    plain.grid(
        "g",
        """
        launcher.slurm_(cpus_per_task=2, setup=["export FROM_SETUP='a b'"])
        launcher.slurm_(srun_args=["--propagate=CORE"])
        launcher.slurm_(additional_parameters={"nice": 7, "hold": True})
        launcher.slurm(partition="main")(x=1)
        """,
    )
    monkeypatch.setenv("SBATCH_PARTITION", "dev")
    [record] = as_json("grid", "g", "--no-monitoring")
    assert (record["state"], record["reason"]) == ("pending", "JobHeldUser")
    assert "1 pending: JobHeldUser" in orch("status").stdout
    job = shell("scontrol", "show", "job", record["job_id"])
    assert "Nice=7" in job
    assert "Partition=main" in job
    assert "TimeLimit=UNLIMITED" in job
    assert "gpu" not in job.split("Command=")[0].lower()
    shell("scontrol", "release", record["job_id"])
    orch("grid", "g")
    environment = json.loads((plain.statuses()[0].folder / "environment0.json").read_text())
    assert environment["FROM_SETUP"] == "a b"
    assert environment["SLURM_CPUS_PER_TASK"] == environment["OMP_NUM_THREADS"] == "2"


def test_a_job_that_dies_before_python_shows_its_output(slurm, plain):
    plain.grid("g", "launcher.slurm(setup=['echo no such module >&2; exit 3'])()")
    [record] = as_json("grid", "g", status=1)
    assert (record["state"], record["reason"]) == ("failed", "never started")
    assert "no such module" in orch("info", record["sig"]).stdout
    assert "no such module" in orch("logs", record["sig"]).stdout


def test_a_refused_submission_leaves_the_xp_ready_to_submit(slurm, plain):
    plain.grid("g", "launcher.slurm(additional_parameters={'no-such-option': 1})()")
    refused = orch("grid", "g", status=1)
    assert "no-such-option" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert plain.states() == ["new"]
    plain.grid("g", "launcher.slurm(additional_parameters={'hold': True})()")
    assert as_json("grid", "g", "--no-monitoring")[0]["state"] == "pending"


def test_scancel_of_one_pending_member_of_an_array(slurm, plain):
    plain.grid(
        "g", "for x in range(3):\n    launcher.slurm(additional_parameters={'hold': True})(x=x)"
    )
    records = as_json("grid", "g", "--no-monitoring")
    array = records[0]["job_id"].partition("_")[0]
    assert [record["job_id"] for record in records] == [f"{array}_{index}" for index in range(3)]
    shell("scancel", records[1]["job_id"])
    wait_for(lambda: plain.states("g") == ["pending", "cancelled", "pending"], seconds=60)
    assert slurm_state(records[2]["job_id"]) == "PENDING"


AWKWARD = 'it\'s "q" # 100%j $(touch made) `touch made` ;é'


@pytest.mark.parametrize(
    ("comment", "shown"),
    [(f"{AWKWARD} C:\\dir\\", f"{AWKWARD} C:\\dir\\"), ("a\n#SBATCH -t 1", r"a\n#SBATCH -t 1")],
)
def test_awkward_text_reaches_slurm_intact(plain, slurm, comment, shown):
    [status] = orchestrator.launch(
        slurm={"comment": comment, "additional_parameters": {"hold": True}}
    )
    try:
        job = shell("scontrol", "show", "job", status.job_id)
    finally:
        shell("scancel", status.job_id)
    assert re.search(r"Comment=(.*)", job)[1].rstrip() == shown
    assert "JobHeldUser" in job
    assert "TimeLimit=UNLIMITED" in job
    assert "WCKey" not in job


def test_a_job_runs_in_a_folder_with_an_awkward_name(slurm, tmp_path):
    root = tmp_path / AWKWARD
    root.mkdir()
    # In place of Python, a command that prints where it is and what it was given.
    resources = Resources(gpus=0, time=1, python="""bash -c 'pwd; printf "%s\\n" "$@" end' orch""")
    script = tmp_path / "job.sbatch"
    script.write_text(
        render(JobSpec("token", "name", root, root, resources, 1), NodeLayout(1, 1, 0))
    )
    job_id = shell("sbatch", "--parsable", str(script))
    try:
        log = root / "0.log"
        wait_for(lambda: log.exists() and log.read_text().endswith("end\n"), 60)
    finally:
        shell("scancel", "--quiet", job_id)
    assert log.read_text().splitlines().count(str(root)) == 2
    assert list(tmp_path.rglob("made")) == []


def test_slurms_cluster_name_selects_the_profile(slurm, plain, monkeypatch, tmp_path):
    monkeypatch.setenv("TEST_SCRATCH", str(tmp_path / "scratch"))
    plain.write(
        "pyproject.toml",
        """
        [tool.orch]
        main = "plain:main"

        [tool.orch.clusters.sandbox]
        dir = "$TEST_SCRATCH/xps"
        partition = "quick"
        partitions = { quick = "dev", cheap = "scavenge" }
        account = "lab"
        setup = ["module load site"]
        exclude = "node1"
        slurm = { time = 7 }

        [tool.orch.clusters.other]
        account = "guest"
        """,
    )
    plain.grid(
        "g",
        "launcher(x=1)\nlauncher.slurm(partition='cheap', exclude='node2', setup=['mine'])(x=2)",
    )
    outcome = orchestrator.run_grid("g", dry_run=True, silent=True)
    first, second = (set(re.findall("#SBATCH --(.*)", script)) for script in outcome.requests)
    assert first >= {"partition=dev", "account=lab", "exclude=node1", "time=7"}
    assert second >= {"partition=scavenge", "exclude=node1,node2"}
    assert "\nmodule load site\nmine\n" in outcome.requests[1]
    assert outcome[0].folder.is_relative_to(tmp_path / "scratch/xps")
    assert orch("grid", "g", "--script").stdout.count("#!/bin/bash") == 2
