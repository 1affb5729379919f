"""`orch doctor` on each scheduler, and its test job."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from doctor_reports import doctor, said
from in_process import files_under
from support import shell, wait_for

import orchestrator

HELD = "slurm = { additional_parameters = { hold = true } }"


def profile(plain, text):
    plain.write(
        "pyproject.toml",
        f'[tool.orch]\nmain = "plain:main"\n[tool.orch.clusters.sandbox]\n{text}\n',
    )


def own_jobs(plain):
    """The cluster is shared, so jobs are told apart by their folder."""
    rows = [
        line.split(" ", 1) for line in shell("squeue", "--noheader", "--format=%i %Z").splitlines()
    ]
    return [job_id for job_id, folder in rows if folder == str(plain.root)]


def left_behind(plain, backend="slurm"):
    files = [
        path
        for name in ("xps", "submissions", "queue/*/waiting")
        for path in plain.root.glob(f"outputs/{name}/*")
    ]
    return files + (own_jobs(plain) if backend == "slurm" else [])


def without_torch(plain):
    """A set-up line after which torch can't be imported, which also makes the job quick."""
    broken = plain.write("broken/torch.py", "raise ImportError('libcuda is missing')")
    return f"setup = ['export PYTHONPATH={broken.parent}:$PYTHONPATH']"


def test_a_sound_project_has_no_problem_and_is_left_as_it_was(anywhere, plain, request):
    plain.grid("g", "launcher(x=1); launcher(x=2)")
    before = files_under(plain.root)
    report = doctor()
    assert files_under(plain.root) == before
    assert said(report, "ok", "grid") == "g declares 2 XPs"
    assert said(report, "ok", "back end").startswith(anywhere)
    assert all(
        said(report, "ok", check)
        for check in ("config", "entry point", "snapshot", "hard links", "resources")
    )
    if anywhere == "local":
        assert said(report, "ok", "machine") == "2 cores and 0 GPUs for jobs"
    else:
        has_accounting = request.node.callspec.params["anywhere"] == "slurm"
        assert said(report, "ok" if has_accounting else "warning", "accounting")
        assert "1,001" in said(report, "ok", "arrays")
        assert "4 of 4" in said(report, "ok", "nodes")


def test_the_profile_is_held_against_the_cluster(slurm, plain, monkeypatch):
    names = 'partition = "quick"\npartitions = { quick = "dev", cheap = "scavange" }'
    names += '\nexclude = "node[4-5]"'
    profile(
        plain,
        f'{names}\nscratch = "/no/scratch"\npaths = {{ "/data" = "/no/data", "/here" = "." }}',
    )
    monkeypatch.setenv("ORCH_DIR", "/tmp/orch-folder-that-is-never-made")
    report = doctor(status=2)
    assert "name of this Slurm cluster" in said(report, "ok", "profile")
    assert said(report, "problem", "partitions").endswith(
        "no partition 'scavange'. Did you mean 'scavenge'?"
    )
    assert "'node5'" in said(report, "problem", "exclude")
    assert "node4'." not in said(report, "problem", "exclude")
    assert "/no/data" in said(report, "warning", "paths")
    assert "/here" in said(report, "ok", "paths")
    assert said(report, "warning", "scratch")
    assert "under /tmp" in said(report, "warning", "shared")

    profile(plain, "slurm = { gpus = 64 }")
    assert "slurm.gpus=64" in said(doctor(status=2), "problem", "resources")
    profile(plain, "slurm = { mem_per_gpu = 9000 }")
    assert "--mem=9216000M" in said(doctor(status=1), "problem", "resources")
    plain.write("pyproject.toml", '[tool.orch]\nmain = "plain:main"\n[tool.orch.clusters.other]\n')
    assert "named 'sandbox'" in said(doctor(), "warning", "profile")


def test_a_scheduler_that_is_missing_or_down(slurm, plain, monkeypatch):
    scontrol = plain.write("bin/scontrol", "#!/bin/sh\necho 'Slurmctld(primary) at head is DOWN'")
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(scontrol.parent), prepend=os.pathsep)
    report = doctor("--job", status=1)
    assert "DOWN" in said(report, "problem", "controller")
    assert "not submitted" in said(report, "problem", "job")
    monkeypatch.setenv("PATH", str(scontrol.parent))
    assert "sbatch" in said(doctor("--backend", "slurm", status=1), "problem", "commands")


@pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)
def test_the_job(anywhere, plain):
    profile(plain, "setup = ['touch setup-ran']")
    report = doctor("--job", "--gpus", 2 if anywhere == "slurm" else 8)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert "2 ranks" in said(report, "ok", "collective")
    for rank in report["ranks"]:
        assert rank["sees_folder"]
        assert rank["writes_folder"]
        assert rank["torch"]
        assert rank["python"] == sys.executable
        assert (rank["gpus_granted"], rank["gpus_seen"]) == (1 if anywhere == "slurm" else 0, 0)
    if anywhere == "slurm":
        assert len({rank["host"] for rank in report["ranks"]}) == 2
        assert (plain.root / "setup-ran").exists()
        assert "1 GPU granted, 0 seen" in said(report, "warning", "GPUs")
    assert left_behind(plain, anywhere) == []


def test_one_node_and_no_torch(slurm, plain):
    profile(plain, f"exclude = 'node[2-4]'\nscratch = '/no/$SLURM_JOB_ID'\n{without_torch(plain)}")
    report = doctor("--job", status=1)
    assert [rank["host"] for rank in report["ranks"]] == ["node1", "node1"]
    assert said(report, "warning", "job")
    assert "libcuda is missing" in said(report, "problem", "interpreter")
    assert said(report, "warning", "scratch")
    assert left_behind(plain) == []


def test_a_second_node_that_does_not_see_the_folder(slurm, plain):
    # The nodes are one machine, so the second is given a path that isn't there.
    script = '((SLURM_PROCID)) && set -- "${@/\\/outputs\\//\\/unmounted\\/}"'
    script += f'\nexec {sys.executable} "$@"'
    python = shlex.join(["bash", str(plain.write("python.sh", script))])
    profile(plain, f"slurm = {{ python = '{python}' }}\n{without_torch(plain)}")
    report = doctor("--job", status=1)
    assert said(report, "ok", "folder").startswith("rank 0")
    assert said(report, "problem", "folder").startswith("rank 1")


@pytest.mark.parametrize(
    ("text", "check", "words"),
    [
        ("slurm = { python = '/no/such/python' }", "interpreter", "can't be started"),
        (f"slurm = {{ python = '{sys.executable} -I -S' }}", "interpreter", "lacks orch"),
        ("setup = ['echo no such module; exit 3']", "job", "no such module"),
    ],
    ids=["no python", "no orch", "set-up fails"],
)
def test_a_job_whose_ranks_never_start(slurm, plain, text, check, words):
    profile(plain, text)
    assert words in said(doctor("--job", status=1), "problem", check)
    assert left_behind(plain) == []


def test_a_first_node_that_does_not_see_the_folder(any_slurm, plain):
    profile(plain, HELD)
    process = plain.start("doctor", "--job")
    wait_for(lambda: "Waiting up to" in process.output.read_text())
    shutil.rmtree(plain.root / "outputs")
    # Slurm 24.11 would create a folder that is only missing.
    (plain.root / "outputs").symlink_to("not/mounted")
    subprocess.run(["scontrol", "release", *own_jobs(plain)], check=True)
    assert process.wait() == 1
    assert "left no log" in process.output.read_text()
    assert left_behind(plain) == []


def test_a_job_that_stays_pending(slurm, plain):
    profile(plain, HELD)
    assert "still pending (JobHeld" in said(
        doctor("--job", "--wait", 1, status=1), "problem", "job"
    )
    assert left_behind(plain) == []


@pytest.mark.parametrize("backend", ["local", "slurm"], indirect=True)
def test_ctrl_c_cancels_the_job(backend, plain, monkeypatch):
    profile(plain, HELD)
    slow = plain.write(
        "slow/torch.py", "import os, time\nopen(f'{__file__}.{os.getpid()}', 'w')\ntime.sleep(300)"
    )
    process = plain.start(
        "doctor", "--job", env={"PYTHONPATH": f"{slow.parent}:{os.environ.get('PYTHONPATH', '')}"}
    )
    wait_for(lambda: "Waiting up to" in process.output.read_text())
    wait_for(lambda: backend == "slurm" or len(list(slow.parent.glob("torch.py.*"))) == 2)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert "Interrupted" in process.output.read_text()
    assert left_behind(plain, backend) == []
    assert orchestrator.status() == []
    assert not any(
        Path("/proc", path.suffix[1:]).exists() for path in slow.parent.glob("torch.py.*")
    )
