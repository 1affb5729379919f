"""Jobs in an image without Slurm's commands or orch, under real Slurm and real Apptainer."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import packed
import pytest
from images import TORCH_MOUNT, build_image
from in_process import orch
from late_saving import assert_saves_and_goes_on
from support import (
    endings,
    launch,
    shell,
    slurm_state,
    steps_taken,
    unavailable,
    wait_for,
    wait_until_ended,
    wait_until_running,
)

import orchestrator
from orchestrator.experiment.steps import read_steps


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    if not shutil.which("apptainer"):
        unavailable("needs `apptainer` on the path (conda-forge: apptainer)")
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def image(slurm, _built, tmp_path, monkeypatch):
    """Apptainer runs in a user namespace, as it does for a user, and mounts the image with FUSE."""
    (wrapper := tmp_path / "rootless/apptainer").parent.mkdir()
    wrapper.write_text(
        f'#!/bin/sh\nexec unshare --map-root-user {shutil.which("apptainer")} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=":")
    return _built


@pytest.fixture
def elsewhere():
    """A folder that no container sees unasked, as it does /tmp, /var/tmp and the home folder."""
    with tempfile.TemporaryDirectory(dir="/srv") as folder:
        yield Path(folder)


def profile(project, text):
    with open(project.root / "pyproject.toml", "a") as file:
        file.write(f"\n[tool.orch.clusters.sandbox]\n{text}\n")


def test_a_job_runs_its_snapshot_in_the_image_and_records_it(image, plain, elsewhere, monkeypatch):
    for name in ("source", "linked", "named", "cache", "xps"):
        (elsewhere / name).mkdir()
        (elsewhere / name / "data").write_text(name)
    monkeypatch.setenv("ORCH_DIR", str(elsewhere / "xps"))
    monkeypatch.setenv("ODD", odd := "$(exit 1) `x` \"'")
    (plain.root / "latest.sif").symlink_to(image)
    (elsewhere / "scratch").symlink_to(elsewhere)
    (plain.root / "linked").symlink_to(elsewhere / "scratch/linked")
    monkeypatch.setenv("HF_HOME", str(elsewhere / "cache"))
    profile(
        plain, f"container = 'latest.sif'\nslurm.container_mounts = ['{elsewhere}/named:/mine']"
    )
    code = plain.write(
        "plain.py",
        """
        import os, shutil, subprocess, sys, only_in_image

        def main(cfg):
            subprocess.run([sys.executable, "-c", "import hydra, yaml"], check=True)
            paths = cfg.datasource, "linked/data", "/mine/data", os.environ["HF_HOME"] + "/data"
            seen = [open(path).read() for path in paths]
            print("saw", seen, shutil.which("squeue"), os.environ["ODD"])
        """,
    )
    status = launch(
        f"+datasource={elsewhere}/source/data", nodes=2, additional_parameters={"hold": True}
    )
    code.write_text("raise SystemExit(3)")
    (plain.root / "latest.sif").unlink()
    shell("scontrol", "release", status.job_id)
    status = wait_until_ended(status)
    assert endings(status) == [("completed", None)]
    for rank in (0, 1):
        assert (
            f"saw ['source', 'linked', 'named', 'cache'] None {odd}"
            in status.attempt.log(rank).read_text()
        )
    [attempt] = status["attempts"]
    assert attempt["container"] == str(image)
    assert f"in {image}" in orch("info", status.sig).stdout.replace("\n", "")
    packages = json.loads(Path(attempt["packages"]).read_text())["versions"]
    assert packages["only-in-image"] == "1.2"
    assert "hydra-core" in packages
    assert "pytest" not in packages


def test_a_command_runs_its_scripts_in_the_image_and_saves_when_it_is_requeued(image, plain):
    plain.write("job.sh", '. ./lib.sh; srun python3 loop.py "$@"; echo $word $2 >> done.txt')
    plain.write("lib.sh", "word=done")
    plain.write(
        "loop.py",
        """
        import pathlib, sys, time, only_in_image, orchestrator

        saved = pathlib.Path(sys.argv[1], "saved")
        orchestrator.log_step(1 + saved.exists(), {"loss": 1})
        if not saved.exists():
            orchestrator.should_stop()
            saved.with_name("started").touch()
            while not orchestrator.should_stop():
                time.sleep(0.05)
            saved.touch()
        """,
    )
    [status] = orchestrator.sweep(
        ["x=7"],
        command="bash job.sh {folder} {x}",
        slurm={"container": str(image)},
        monitor=False,
        silent=True,
    )
    wait_for(lambda: (status.folder / "started").exists() or status.attempt.exit_record())
    shell("scontrol", "requeue", status.job_id)
    wait_for(lambda: slurm_state(status.job_id) == "PENDING")
    shell("scontrol", "update", f"job={status.job_id}", "StartTime=now")
    status = wait_until_ended(status)
    assert [state for state, _ in endings(status)] == ["requeued", "completed"]
    assert (plain.root / "done.txt").read_text() == "done 7\n"
    assert list(read_steps(status.folder)["loss"].steps) == [1, 2]


def test_the_users_mounts_win_and_the_image_is_no_part_of_the_snapshot(
    image, plain, elsewhere, monkeypatch
):
    for name in ("data", "other", "swapped"):
        (elsewhere / name).mkdir()
        (elsewhere / name / "file").write_text(name)
    monkeypatch.setenv("ORCH_DIR", str(elsewhere / "xps"))
    monkeypatch.setenv("TOP", str(elsewhere))
    shutil.copy(image, plain.root)
    plain.write(
        "plain.py",
        """
        import os

        def main(cfg):
            print("saw", os.access(cfg.datasource[0], os.W_OK), open(cfg.datasource[1]).read())
        """,
    )
    mounts = ["$TOP/other:${TOP}/swapped", "$TOP:ro"]
    data = f"+datasource=[{elsewhere}/data/file,{elsewhere}/swapped/file]"
    status = wait_until_ended(launch(data, container="image.sif", container_mounts=mounts))
    assert status.state == "completed"
    assert "saw False other" in status.attempt.log().read_text()
    assert list(elsewhere.glob("xps/snapshots/*/plain.py"))
    assert not list(elsewhere.rglob("*.sif"))


@pytest.mark.parametrize(
    ("mount", "words"), [("$NOT_SET/a:/a", "NOT_SET is not set"), ("/a:/a,/b:/b", "each entry")]
)
def test_a_mount_that_makes_no_sense_is_refused(mount, words, image, plain):
    with pytest.raises(orchestrator.OrchError, match=words):
        launch(container=str(image), container_mounts=[mount])


@pytest.mark.parametrize("tracking", ["linuxproc", "pgid"])
def test_a_preempted_job_saves_and_goes_on(tracking, own_cluster, image, plain):
    """With linuxproc, Slurm's SIGTERM would also end the helper that mounts the image."""
    own_cluster("--no-accounting", f"ProctrackType=proctrack/{tracking}", "KillWait=60")
    shell("scontrol", "update", "PartitionName=scavenge", "GraceTime=0")
    overrides = ["+linger=1", "+late_import=only_in_image"]
    assert_saves_and_goes_on(plain, *overrides, partition="scavenge", container=str(image))
    script = next(plain.root.glob("outputs/submissions/*/job.sbatch")).read_text()
    assert ("--unsquash" in script) == (tracking == "linuxproc")


def test_a_solver_trains_in_an_image_that_has_only_torch(image, project):
    status = launch("optim.epochs=1", container=str(image), container_mounts=[TORCH_MOUNT])
    assert endings(wait_until_ended(status)) == [("completed", None)]
    assert steps_taken(status) == list(range(1, 7))


@pytest.mark.parametrize("parameters", [{}, {"no_requeue": True}], ids=["requeued", "succeeded"])
def test_a_job_that_is_told_to_stop_goes_on(parameters, image, plain):
    status = launch("gate=go", container=str(image), additional_parameters=parameters)
    wait_until_running(status)
    relay = Path(json.loads((status.folder / "environment0.json").read_text())["ORCH_JOB_RELAY"])
    assert relay.stat().st_mode & 0o077 == 0
    shell("scancel", "--signal=USR2", status.job_id)
    wait_for(lambda: len((now := orchestrator.info(status.sig)).attempts) == 2 or not now.live)
    plain.write("go", "")
    status = wait_until_ended(status)
    assert [state for state, _ in endings(status)] == ["requeued", "completed"]
    assert len({attempt["job_id"] for attempt in status["attempts"]}) == 1 + len(parameters)
    assert not relay.exists()


def test_scancel_is_told_from_preemption(image, plain):
    status = launch("gate=never", container=str(image.with_name("root")), nodes=2)
    wait_until_running(status)
    shell("scancel", status.job_id)
    status = wait_until_ended(status)
    assert (status.exit_record.state, slurm_state(status.job_id), len(status.attempts)) == (
        "cancelled",
        "CANCELLED",
        1,
    )


def test_failures_name_their_cause(image, plain, elsewhere):
    plain.write(
        "plain.py", "import os, signal\n\ndef main(cfg):\n    exec(open(f'{cfg.x}.txt').read())\n"
    )
    cases = [
        (f"os.listdir('{elsewhere}')", "add that to slurm.container_mounts"),
        ("import pytest", "which needs your packages"),
        ("import orchestrator; orchestrator.launch(['x=9'])", "A job in a container can't submit"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "killed by SIGSEGV"),
    ]
    for x, (line, _) in enumerate(cases):
        plain.write(f"{x}.txt", line)
    statuses = [launch(f"x={x}", container=str(image)) for x in range(len(cases))]
    for status, (_, words) in zip(statuses, cases, strict=True):
        assert words in wait_until_ended(status).message


def findings(status):
    return orch("doctor", "--job", "--json", status=status).stdout


def test_doctor_tries_the_image(image, plain):
    profile(plain, f"container = '{image}'")
    assert "can't import torch" in (report := findings(status=1))
    assert "The image needs" in report
    with open(plain.root / "pyproject.toml", "a") as file:
        file.write(f"slurm.container_mounts = ['{TORCH_MOUNT}']\n")
    assert f"in {image}: Python" in (report := findings(status=0))
    assert "gave the right sum" in report
    with open(plain.root / "pyproject.toml", "a") as file:
        file.write("slurm.python = 'python9'\n")
    assert "couldn't start its ranks" in (report := findings(status=1))
    assert "python9: not found" in report


def test_doctor_finds_a_job_that_cannot_reach_slurm(slurm, plain):
    quick = plain.write("quick/torch.py", "raise ImportError('It would take seconds.')").parent
    profile(plain, f"slurm.python = 'env PATH=/nowhere PYTHONPATH={quick} {sys.executable}'")
    assert "can't reach Slurm" in findings(status=1)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing.sif", "missing.sif doesn't exist"),
        (
            "nvcr.io#nvidia/pytorch:25.01-py3",
            "apptainer pull image.sif docker://nvcr.io/nvidia/pytorch:25.01-py3",
        ),
        ("docker://python:3.12", "apptainer pull image.sif docker://python:3.12"),
    ],
)
def test_an_image_that_cannot_be_run_is_refused(name, words, slurm, plain):
    with pytest.raises(orchestrator.OrchError, match=words):
        launch(container=name)
    assert orchestrator.status() == []


def test_pyxis_gets_the_same_mounts(image, plain, monkeypatch):
    """Pyxis is imitated: a wrapper of srun hands its options to Apptainer."""
    plain.wrap(
        monkeypatch,
        "srun",
        f"""
        [ "$1" = --help ] && exec echo "--container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"
        printf '%s\\n' "$@" > srun-arguments
        for word; do
            case $word in
                --container-mounts=*) own+=(--bind "${{word#*=}}") ;;
                --container-workdir=*) own+=(--pwd "${{word#*=}}") ;;
                --*container-*) ;;
                --*) options+=("$word") ;;
                *) break ;;
            esac
            shift
        done
        exec $REAL "${{options[@]}}" apptainer -q exec --no-mount home,tmp,cwd \\
            "${{own[@]}}" {image.parent}/root "$@"
        """,
    )
    status = wait_until_ended(launch(container="registry#team/image:1", gpus=1))
    assert endings(status) == [("completed", None)]
    given = (plain.root / "srun-arguments").read_text().splitlines()
    assert {"--container-image=registry#team/image:1", "--container-readonly"} <= set(given)
    assert (
        json.loads((status.folder / "environment0.json").read_text())["NVIDIA_VISIBLE_DEVICES"]
        == "all"
    )


def test_a_pack_runs_its_members_in_the_image(image, builtin):
    project = packed.write_project(builtin)
    options = {"container": str(image.with_name("root")), "xps_per_job": 3, "xps_at_once": 2}
    waiting, *_ = packed.submit(project, ["wait", "raise", None], **options)
    packed.await_states(project, "running", "failed", "completed")
    assert "APPTAINER_CONTAINER" in wait_for(lambda: packed.starts(waiting))[0]
    shell("scancel", waiting.job_id)
    packed.await_states(project, "cancelled", "failed", "completed")
