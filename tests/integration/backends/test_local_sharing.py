"""Projects and users that share one machine through the local queue."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from local_queue import environment, kill_runners, orch_in, private_files, runners
from support import Sandbox, shell, wait_for

from orchestrator.backends import hardware

COLLEAGUE = 61002


@pytest.fixture
def other(tmp_path):
    """A second project, with an XP folder of its own."""
    sandbox = Sandbox.with_plain_main(tmp_path / "other")
    yield sandbox
    sandbox.close()


@pytest.fixture
def two_gpus(plain, monkeypatch):
    plain.wrap(monkeypatch, "nvidia-smi", "echo 0, GPU-aaaa; echo 1, GPU-bbbb")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    hardware.installed_gpus.cache_clear()
    yield
    hardware.installed_gpus.cache_clear()


def submit(sandbox, *arguments, **variables):
    orch_in(sandbox, "launch", *arguments, "--no-tail", **variables)
    return sandbox.statuses()[-1]


def wait_for_line(length):
    """Until that many jobs have looked for room, and found none."""
    wait_for(lambda: sum(path.name.startswith("waiting@") for path in private_files()) == length)


@pytest.mark.usefixtures("attended")
def test_projects_share_the_gpus_under_any_name_and_a_dead_job_frees_its_own(
    plain, other, two_gpus
):
    first = submit(plain, "gate=never", "--gpus", 1)
    assert environment(first)["CUDA_VISIBLE_DEVICES"] == "0"
    second = submit(other, "gate=never", "--gpus", 1)
    assert environment(second)["CUDA_VISIBLE_DEVICES"] == "1"
    third = submit(other, "x=3", "--gpus", 1, CUDA_VISIBLE_DEVICES="GPU-aa")
    wait_for_line(1)
    assert other.states() == ["running", "pending"]

    kill_runners(plain)  # Nobody is left to give the GPU back.
    os.kill(first.attempt.heartbeat().process["pid"], signal.SIGKILL)
    assert environment(third)["CUDA_VISIBLE_DEVICES"] == "GPU-aa"


def test_orch_run_takes_a_free_gpu_and_keeps_queued_jobs_off_it(plain, other, two_gpus):
    environment(submit(other, "gate=never", "--gpus", 1))
    plain.start("run", "gate=go")
    [run] = wait_for(plain.statuses)
    assert environment(run)["CUDA_VISIBLE_DEVICES"] == "1,0"
    queued = submit(other, "x=2", "--gpus", 1)
    wait_for_line(1)
    assert "shares GPU 1 " in plain.orch("run", "+device=cuda:1").stderr
    assert "shares GPU" not in plain.orch("run", "+device=cpu").stderr
    (plain.root / "go").touch()
    assert environment(queued)["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_wide_job_is_not_overtaken_by_later_jobs_of_another_project(plain, other, two_gpus):
    environment(submit(plain, "gate=go", "--gpus", 1))
    submit(other, "gate=never", "--gpus", 2, "+slurm.one_task_per_node=true")
    wait_for_line(1)
    submit(plain, "x=2", "--gpus", 1)
    wait_for_line(2)
    (plain.root / "go").touch()
    assert environment(other.statuses()[0])["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert plain.states() == ["completed", "pending"]


def test_projects_share_the_cores_each_within_its_own_limit(plain, other):
    environment(submit(plain, "gate=go"))
    submit(other, "x=1", ORCH_LOCAL_CPUS="1")
    wait_for_line(1)
    environment(submit(plain, "x=2", ORCH_LOCAL_CPUS="3"))
    assert other.states() == ["pending"]
    (plain.root / "go").touch()
    wait_for(lambda: other.states() == ["completed"])


LAUNCHING = """
import orchestrator, plain

def main(cfg):
    if cfg.x == 0:
        plain.main(cfg)
        [child] = orchestrator.launch(["x=1"], slurm={"gpus": 1})
        while orchestrator.info(child.sig).live:
            plain.time.sleep(0.2)
        [child] = orchestrator.launch(["x=2", "gate=later"], slurm={"gpus": 1})
        while not orchestrator.info(child.sig).attempt.heartbeat():
            plain.time.sleep(0.2)
    else:
        plain.main(cfg)
"""


@pytest.mark.parametrize("gpus", ["", "7"])
def test_a_job_can_wait_for_a_job_that_it_launched_and_can_leave_one_behind(
    plain, monkeypatch, gpus
):
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    plain.write("launching.py", LAUNCHING)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "launching:main"\n')
    submit(plain, "gate=go", "--gpus", 1)
    submit(plain, "x=9", "--gpus", 1)  # It is ahead of the children, and waits for their parent.
    (plain.root / "go").touch()
    wait_for(lambda: plain.states() == ["completed", "pending", "completed", "running"])
    (plain.root / "later").touch()
    wait_for(lambda: plain.states() == ["completed"] * 4)


def test_orch_run_can_wait_for_a_job_that_it_launched_on_its_own_gpu(plain, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    plain.write("launching.py", LAUNCHING)
    plain.write("pyproject.toml", '[tool.orch]\nmain = "launching:main"\n')
    plain.write("later", "")
    plain.start("run")
    wait_for(lambda: plain.states() == ["completed"] * 3)


COLLEAGUES_LOOK = f"""
import json, os, sys
from pathlib import Path
from orchestrator.backends.local.backend import LocalBackend
from orchestrator.errors import UsageError
from orchestrator.experiment.attempt import Attempt
from orchestrator.experiment.store import Store

attempts = [Attempt.read(Path(folder)) for folder in sys.argv[1:]]
os.setuid({COLLEAGUE})  # After the imports, since the colleague may not read this Python.
backend = LocalBackend(Store(attempts[0].xp_folder.parent.parent))
refusals = []
for attempt in attempts:
    try:
        backend.cancel([attempt])
    except UsageError as error:
        refusals.append(str(error))
reasons = [job.reason for job in backend.states(attempts)]
print(json.dumps([reasons, len(backend.stranded(attempts)), refusals]))
"""


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to be another user")
def test_a_colleague_neither_starts_nor_takes_over_nor_cancels_a_job(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to others.
        shared = Sandbox.with_plain_main(Path(folder, "project"))
        monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
        monkeypatch.setenv("XDG_STATE_HOME", folder)
        try:
            running, waiting = submit(shared, "gate=never"), submit(shared, "x=1")
            environment(running)
            kill_runners(shared)
            for path in (Path(folder), shared.root, *shared.root.glob("outputs/queue/**/")):
                path.chmod(0o777)
            printed = shell(
                sys.executable,
                "-c",
                COLLEAGUES_LOOK,
                running.attempt.folder,
                waiting.attempt.folder,
            )
            reasons, taken_over, refusals = json.loads(printed)
            assert reasons == [None, "its runner has died; it waits for root to run `orch grid`"]
            assert (taken_over, runners(shared)) == (0, [])
            assert refusals == [
                f"The job of {status.sig} belongs to root. Ask them to cancel it."
                for status in (running, waiting)
            ]
            assert shared.states() == ["running", "pending"]
        finally:
            shared.close()
            wait_for(lambda: not runners(shared))
