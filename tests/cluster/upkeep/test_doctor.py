"""`orch doctor`, and its test job."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from in_process import files_under, orch
from support import shell, wait_for

import orchestrator
from orchestrator.upkeep import folder_checks

HELD = "slurm = { additional_parameters = { hold = true } }"


def doctor(*arguments, status=0):
    report = json.loads(orch("doctor", *arguments, "--json", status=status).stdout)
    assert all(finding["next"] for finding in report["findings"] if finding["level"] != "ok")
    assert report["ok"] == (status == 0)
    return report


def said(report, level, check):
    return "\n".join(
        one["message"]
        for one in report["findings"]
        if (one["level"], one["check"]) == (level, check)
    )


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
    assert said(report, "ok", "grid") == "g declares 2 XPs" and said(
        report, "ok", "back end"
    ).startswith(anywhere)
    assert all(
        said(report, "ok", check)
        for check in ("config", "entry point", "snapshot", "hard links", "resources")
    )
    if anywhere == "local":
        assert said(report, "ok", "machine") == "2 cores and 0 GPUs for jobs"
    else:
        has_accounting = request.node.callspec.params["anywhere"] == "slurm"
        assert said(report, "ok" if has_accounting else "warning", "accounting")
        assert "1,001" in said(report, "ok", "arrays") and "4 of 4" in said(report, "ok", "nodes")


def test_the_solver_is_found_without_importing_torch(project):
    project.write("pkg/__init__.py", "import torch")
    project.write("pkg/deep/solvers.py", "import torch\nclass Mine: pass")
    project.write("config/solver/my_solver.yaml", "_target_: pkg.deep.solvers.Mine")
    code = "import sys, orchestrator as o; print(o.doctor().text()); o.gc(); assert 'torch' not in sys.modules"
    assert "pkg/deep/solvers.py" in shell(sys.executable, "-P", "-c", code)


def test_every_problem_of_a_project_is_reported_at_once(plain):
    plain.write(
        "pyproject.toml", '[tool.orch]\nmain = "plain:mian"\nsnapshot = { max_files = 1 }\n'
    )
    plain.grid("a", "launcher(y=1)")
    plain.grid("b", "raise SystemExit('\\x1b[2J')")
    plain.grid("c", "launcher()")
    plain.write("outputs/xps/0123abcd/xp.json", "{")
    report = doctor(status=2)
    assert "Did you mean 'main'" in said(report, "problem", "entry point") and said(
        report, "problem", "snapshot"
    )
    assert "no key 'y'" in said(report, "problem", "grid") and "b.py, line 5" in said(
        report, "problem", "grid"
    )
    assert said(report, "ok", "grid") == "c declares 1 XP" and "0123abcd" in said(
        report, "warning", "records"
    )
    text = orch("doctor", status=2).stdout
    assert "\x1b" not in text and text.endswith("4 problems, 1 warning.\n")


@pytest.mark.parametrize(
    ("file", "text", "check", "words"),
    [
        ("pyproject.toml", "[tool.orch", "project", "TOML"),
        ("pyproject.toml", '[tool.orch]\nmain = "absent.train:main"', "entry point", "no module"),
        ("pyproject.toml", "[tool.orch]", "settings", "names no solver"),
        ("config/config.yaml", "x: [", "config", "YAML"),
        ("config/config.yaml", "slurm: {gpus: many}", "settings", "slurm.gpus"),
        ("plain.py", "def main(:", "entry point", "SyntaxError"),
        ("../user-config/orch/clusters.toml", "[", "profile", "TOML"),
    ],
)
def test_it_goes_on_after_a_problem(plain, monkeypatch, file, text, check, words):
    monkeypatch.delitem(sys.modules, "plain", raising=False)
    plain.write(file, text)
    report = doctor(status=2)
    assert words in said(report, "problem", check) and said(report, "ok", "machine")


def test_an_unusable_folder(plain, monkeypatch):
    monkeypatch.setenv("ORCH_DIR", str(plain.root / "plain.py" / "xps"))
    assert "Not a directory" in said(doctor("--job", status=1), "problem", "writable")
    monkeypatch.delenv("ORCH_DIR")

    def refuse(*paths):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(folder_checks, "LOW_BYTES", 1 << 60)
    report = doctor(status=1)
    assert "not permitted" in said(report, "problem", "hard links") and said(
        report, "warning", "free space"
    )


@pytest.mark.parametrize(
    "arguments", ["--backend slrum", "--job --wait 0", "--job --gpus -1", "--gpus 2"]
)
def test_bad_usage(plain, arguments):
    done = orch("doctor", *arguments.split(), status=2)
    assert arguments.split()[-1] in done.stderr and not done.stdout


def test_the_profile_is_held_against_the_cluster(slurm, plain, monkeypatch):
    names = 'partition = "quick"\npartitions = { quick = "dev", cheap = "scavange" }\nexclude = "node[4-5]"'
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
    assert "'node5'" in said(report, "problem", "exclude") and "node4'." not in said(
        report, "problem", "exclude"
    )
    assert "/no/data" in said(report, "warning", "paths") and "/here" in said(report, "ok", "paths")
    assert said(report, "warning", "scratch") and "under /tmp" in said(report, "warning", "shared")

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
    assert "DOWN" in said(report, "problem", "controller") and "not submitted" in said(
        report, "problem", "job"
    )
    monkeypatch.setenv("PATH", str(scontrol.parent))
    assert "sbatch" in said(doctor("--backend", "slurm", status=1), "problem", "commands")


def test_the_job(anywhere, plain):
    profile(plain, "setup = ['touch setup-ran']")
    report = doctor("--job", "--gpus", 2 if anywhere == "slurm" else 8)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1] and "2 ranks" in said(
        report, "ok", "collective"
    )
    for rank in report["ranks"]:
        assert (
            rank["sees_folder"]
            and rank["writes_folder"]
            and rank["torch"]
            and rank["python"] == sys.executable
        )
        assert (rank["gpus_granted"], rank["gpus_seen"]) == (1 if anywhere == "slurm" else 0, 0)
    if anywhere == "slurm":
        assert (
            len({rank["host"] for rank in report["ranks"]}) == 2
            and (plain.root / "setup-ran").exists()
        )
        assert "1 GPU granted, 0 seen" in said(report, "warning", "GPUs")
    assert left_behind(plain, anywhere) == []


def test_one_node_and_no_torch(slurm, plain):
    profile(plain, f"exclude = 'node[2-4]'\nscratch = '/no/$SLURM_JOB_ID'\n{without_torch(plain)}")
    report = doctor("--job", status=1)
    assert [rank["host"] for rank in report["ranks"]] == ["node1", "node1"] and said(
        report, "warning", "job"
    )
    assert "libcuda is missing" in said(report, "problem", "interpreter") and said(
        report, "warning", "scratch"
    )
    assert left_behind(plain) == []


def test_a_second_node_that_does_not_see_the_folder(slurm, plain):
    # The nodes are one machine, so the second is given a path that isn't there.
    script = f'((SLURM_PROCID)) && set -- "${{@/\\/outputs\\//\\/unmounted\\/}}"\nexec {sys.executable} "$@"'
    python = shlex.join(["bash", str(plain.write("python.sh", script))])
    profile(plain, f"slurm = {{ python = '{python}' }}\n{without_torch(plain)}")
    report = doctor("--job", status=1)
    assert said(report, "ok", "folder").startswith("rank 0") and said(
        report, "problem", "folder"
    ).startswith("rank 1")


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
    assert words in said(doctor("--job", status=1), "problem", check) and left_behind(plain) == []


def test_a_first_node_that_does_not_see_the_folder(any_slurm, plain):
    profile(plain, HELD)
    process = plain.start("doctor", "--job")
    wait_for(lambda: "Waiting up to" in process.output.read_text())
    shutil.rmtree(plain.root / "outputs")
    (plain.root / "outputs").symlink_to(
        "not/mounted"
    )  # Slurm 24.11 would create a folder that is only missing.
    subprocess.run(["scontrol", "release", *own_jobs(plain)], check=True)
    assert (
        process.wait() == 1
        and "left no log" in process.output.read_text()
        and left_behind(plain) == []
    )


def test_a_job_that_stays_pending(any_slurm, plain):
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
    assert process.wait() == 130 and "Interrupted" in process.output.read_text()
    assert left_behind(plain, backend) == [] and orchestrator.status() == []
    assert not any(
        Path("/proc", path.suffix[1:]).exists() for path in slow.parent.glob("torch.py.*")
    )
