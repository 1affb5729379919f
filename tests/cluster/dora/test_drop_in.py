"""Typing `orch` for `dora` on Slurm, beside jobs that real Dora has submitted."""

import json
from functools import partial

import pytest
from dora.conf import SlurmConfig
from dora_projects import CONFIG, HYDRA, as_new_command, made_by_dora, open_lab, records
from in_process import orch
from support import shell, slurm_state, wait_for

import orchestrator
from orchestrator.backends.slurm import dora_jobs

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*version_base")


@pytest.fixture
def lab(builtin, monkeypatch):
    yield from open_lab(builtin, HYDRA, monkeypatch)


def test_first_under_dora_then_under_orch(slurm, lab):
    before = [
        "launcher(x=2)",
        "with launcher.job_array():",
        "    launcher(x=1, workers=8)",
        "    launcher(x=3, gate='go')",
    ]
    dropped = "launcher.slurm(setup=['sleep 600'])(x=5)"
    lab.grid("g", *before, dropped)
    lab.dora("grid", "g", "--no_monitoring")
    jobs = {
        path.parent.name: json.loads(path.read_text())["job_id"]
        for path in lab.xps.glob("*/job.json")
    }

    def told():
        return {record["name"].partition(" ")[0]: record for record in records("status", "g")}

    states = {"x=1": "completed", "x=2": "failed", "x=3": "running", "x=5": "running"}
    wait_for(
        lambda: (
            {name: record["state"] for name, record in told().items()} == states
            and told()["x=3"]["epoch"]
        )
    )
    found = told()
    assert {record["sig"]: record["job_id"] for record in found.values()} == jobs
    assert (found["x=1"]["metrics"], found["x=2"]["reason"]) == (
        {"valid": {"loss": 10}},
        "exception",
    )
    assert "two is unlucky" in orch("info", found["x=2"]["sig"]).stdout
    assert "working on 1" in orch("logs", found["x=1"]["job_id"]).stdout
    assert "which Dora submitted" in orch("run", "x=3", "gate=go", status=2).stderr

    reads = (
        f"main.get_xp_history(main.get_xp_from_sig({found['x=1']['sig']!r}))[-1]['valid']['loss']"
    )
    lab.grid("g", *before, f"launcher(x={reads})")
    (lab.root / "mended").touch()
    done = orch("grid", "g", "--no_monitoring", "--yes", "--retry")
    assert "Submitted 2 XPs to slurm" in done.stderr
    assert "x1:COMPLETED:True" in done.stdout
    assert "x3:RUNNING:False" in done.stdout
    assert "10.00" in done.stdout
    assert slurm_state(found["x=5"]["job_id"]) in ("COMPLETING", "CANCELLED")
    (lab.root / "go").touch()
    retried, *doras, new = records("grid", "g")
    assert [(record["state"], record["job_id"]) for record in doras] == [
        ("completed", found[x]["job_id"]) for x in ("x=1", "x=3")
    ]
    assert [(record["backend"], record["state"]) for record in retried["attempts"]] == [
        ("dora", "failed"),
        ("slurm", "completed"),
    ]
    runs = [
        (lab.xps / record["sig"] / "runs.txt").read_text().count("ran")
        for record in (retried, *doras, new)
    ]
    assert runs == [2, 1, 1, 1]
    assert {link.resolve() for link in (lab.root / "runs/grids/g").iterdir()} == {
        lab.xps / record["sig"] for record in (retried, *doras, new)
    }
    assert "TimeLimit=00:07:00" in shell("scontrol", "show", "job", new["job_id"])
    assert '{"valid": {"loss": 100}}' in lab.dora("info", "-f", new["sig"], "-m")

    lab.write("conf/config.yaml", CONFIG.replace("0.1", "0.2"))
    lab.forget()
    drifts = [record["drift"] for record in records("grid", "g", status=2)]
    assert drifts == [{"lr": {"old": 0.1, "new": 0.2}}] * 4


def test_jobs_that_slurm_has_long_forgotten(no_accounting, lab):
    stranger = shell("sbatch", "--parsable", "--hold", "--wrap=true")
    made_by_dora(["x=1"], stranger, ("success", None))
    made_by_dora(["x=2"], "999991", ("error", "Traceback...\nKeyError: 7"))
    made_by_dora(["x=3"], stranger)
    made_by_dora(["x=4"])
    (made_by_dora(["x=5"], "999992").folder / "job.pkl").write_bytes(b"\x80\x04\x95")
    lab.grid(
        "g",
        "for x in range(1, 6):",
        "    launcher.slurm(additional_parameters={'hold': True})(x=x)",
    )
    found = records("grid", "g", "--dry_run")
    assert [(record["state"], record["epoch"]) for record in found] == [
        (state, 1) for state in ("completed", "failed", "unknown", "new", "unknown")
    ]
    assert "job.pkl" in found[4]["reason"]
    assert [record["state"] for record in records("grid", "g", "--retry", "--no_monitoring")] == [
        *("completed", "pending", "pending", "pending", "unknown")
    ]
    orch("grid", "g", "--cancel")
    lab.grid("g", "pass")
    orch("grid", "g")
    orchestrator.import_xps(orchestrator.share(found[0]["sig"]))
    orch("gc", "--yes")
    assert (lab.xps / found[0]["sig"]).is_dir()
    (lab.root / "runs/grids/old").mkdir()
    (lab.root / "runs/grids/old" / found[0]["sig"]).symlink_to(lab.xps / found[0]["sig"])
    orch("gc", "--yes", "--forget", "old")
    assert (lab.xps / found[0]["sig"] / "history.json").exists()
    assert not (lab.root / "runs/grids/old").exists()
    assert slurm_state(stranger) == "PENDING"
    shell("scancel", stranger)


def test_a_job_of_doras_that_was_requeued_is_judged_by_its_last_start(slurm, lab):
    xp = made_by_dora(["x=1"])
    job = shell(
        "sbatch", "--parsable", "--hold", f"--job-name={lab.package}_{xp.sig}", "--wrap=true"
    )
    made_by_dora(["x=1"], job, ("error", "Traceback...\nKeyError: 7"))
    preempted = (
        "slurmstepd: error: *** JOB 1 ON node1 CANCELLED AT 2022-01-01T00:00:00 "
        "DUE TO PREEMPTION ***\n"
    )
    for x, log in {
        2: preempted,
        3: f"{preempted}Starting with JobEnvironment(...)\nAll done",
    }.items():
        (made_by_dora([f"x={x}"], "999993").folder / "submitit/999993_0_log.out").write_text(log)
    lab.grid("g", "for x in (1, 2, 3):", "    launcher(x=x)")
    done = orch("grid", "g", "--no_monitoring", "--json")
    assert [record["state"] for record in json.loads(done.stdout)] == [
        "pending",
        "failed",
        "unknown",
    ]
    assert "Nothing to submit" in done.stderr
    assert "Nothing to submit" in orch("grid", "g", "0", "--retry", "--no_monitoring").stderr
    orch("cancel", xp.sig)
    assert slurm_state(job) == "CANCELLED"


def test_every_slurm_setting_of_doras_has_its_effect(slurm, lab):
    effects = {
        "gpus": (4, "--gres=gpu:2"),
        "mem_per_gpu": (1.5, "--mem=3072M"),
        "time": (9, "--time=9"),
        "cpus_per_gpu": (2, "--cpus-per-task=4"),
        "one_task_per_node": (True, "--ntasks-per-node=1"),
        "partition": ("dev", "--partition=dev"),
        "comment": ("hi", "--comment=hi"),
        "setup": (["module load it"], "\nmodule load it\n"),
        "constraint": ("[a|b]", "--constraint='[a|b]'"),
        "array_parallelism": (1, "--array=0-1%1"),
        "exclude": ("node1", "--exclude=node1"),
        "nodelist": (["node2", "node3"], "--nodelist=node2,node3"),
        "qos": ("high", "--qos=high"),
        "account": ("lab", "--account=lab"),
        "container_chdir": (True, f"--container-workdir {lab.root}"),
        "srun_args": (["--label"], " --label "),
        "python": ("apptainer exec it python", " apptainer exec it python -u"),
    }
    others = {
        "cpus_per_task": 3,
        "container_chdir": True,
        "force_chdir": False,
        "dependents": 1,
        "max_num_timeout": 2,
    }
    assert {*effects, *others} == set(vars(SlurmConfig()))
    asked = {key: value for key, (value, _) in effects.items()}
    lab.grid("g", f"launcher.slurm_(**{asked!r})", "launcher(x=1)", "launcher(x=3)")
    script = orch("grid", "g", "--script").stdout
    assert [key for key, (_, words) in effects.items() if words not in script] == []
    lab.grid("g", f"launcher.slurm(**{others!r})(x=1)")
    script = orch("grid", "g", "--script", "--dev", "-p", "main", status=2).stderr
    assert "'devlab'" in script
    script = orch("grid", "g", "--script").stdout
    assert all(
        words in script
        for words in ("--cpus-per-task=3", "--no-requeue", "--time=7", "--mem=1024M")
    )
    assert "--container-workdir" not in script


def test_the_slurm_defaults_are_the_projects_and_a_profile_wins_over_them(slurm, lab):
    lab.write("conf/model/big.yaml", "# @package _global_\nslurm: {time: 99}")
    assert (
        "--time=7" in orch("launch", "model=big", "--script").stdout
    )  # Dora reads them from the defaults alone.
    assert "--time=5" in orch("launch", "slurm.time=5", "--script").stdout
    lab.sandbox.write(
        "pyproject.toml",
        f'[tool.orch]\npackage = "{lab.package}"\nclusters.sandbox.partition = "dev"',
    )
    assert "--partition=dev" in orch("launch", "--script").stdout


def test_dependents_take_over_from_a_job_that_fails_and_go_when_it_completes(slurm, plain):
    plain.write(
        "plain.py", "import os\ndef main(cfg):\n    assert os.environ.get('ORCH_JOB_LINK') or cfg.x"
    )
    plain.grid("g", "launcher.slurm_(dependents=2)\nlauncher(x=0)\nlauncher(x=1)")
    second_time, first_time = records("grid", "g")
    assert [attempt["state"] for attempt in second_time["attempts"]] == ["failed", "completed"]
    assert len({attempt["job_id"] for attempt in second_time["attempts"]}) == 2
    assert [attempt["state"] for attempt in first_time["attempts"]] == ["completed"]
    plain.grid("g", "launcher.slurm(dependents=2, setup=['sleep 600'])(x=2)")
    orch("grid", "g", "--no-monitoring")
    assert shell("squeue", "--noheader", "--format=%o").count(str(plain.root)) == 3
    orch("grid", "g", "--cancel")
    assert str(plain.root) not in shell("squeue", "--noheader", "--format=%o")


def test_a_dry_run_makes_the_folders_of_a_grid_for_another_cluster(slurm, lab):
    lab.grid("g", "launcher.slurm(partition='learnlab')(x=1)")
    assert "no such partition" in orch("grid", "g", "--dry_run", status=2).stderr
    assert "no such partition" in orch("grid", "g", "--init", status=2).stderr
    assert not lab.xps.exists()
    assert "would be refused" in orch("grid", "g", "--dry_run", "--init").stderr
    assert [record["name"] for record in records("status")] == ["x=1"]


def test_a_job_of_doras_that_orch_has_cancelled_stays_cancelled(no_accounting, lab, monkeypatch):
    xp = made_by_dora(["x=1"])
    name = f"--job-name={lab.package}_{xp.sig}"
    job = shell("sbatch", "--parsable", "--hold", name, "--wrap=true")
    made_by_dora(["x=1"], job)
    orch("cancel", xp.sig)
    (xp.folder / "job.pkl").touch()
    assert [record["state"] for record in records("status")] == ["cancelled"]
    monkeypatch.setattr(dora_jobs, "list_queue", lambda uids: [])  # Slurm has forgotten it.
    assert [record["state"] for record in records("status")] == ["cancelled"]


def test_a_remembered_grid_submits_shows_and_cancels_real_jobs(slurm, lab):
    lab.write("train.py", f"{HYDRA}print('imported')")
    lab.grid("g", "launcher.slurm(additional_parameters={'hold': True})(x=1)")
    grid = partial(as_new_command, lab, "grid", "g", "--no_monitoring")
    assert "x1:None" in grid("--dry_run")
    assert all(map(grid().__contains__, ["imported", "Submitted 1 XP", "x1:PENDING"]))
    again = grid()
    assert "Nothing to submit" in again and "x1:PENDING" in again and "imported" not in again
    assert "x1:CANCELLED" in grid("--cancel")  # Its table asks for the job's state.
