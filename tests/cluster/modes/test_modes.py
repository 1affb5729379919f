"""A mode as a job on Slurm."""

from pathlib import Path

import pytest
from in_process import orch
from support import endings, shell, wait_for
from trained import ECHO, lines, open_copy

import orchestrator
from orchestrator.modes.api import predict


@pytest.fixture
def work(tmp_path_factory, tmp_path, monkeypatch):
    yield from open_copy(tmp_path_factory, tmp_path, monkeypatch)


def test_a_preempted_mode_runs_again(lone_slurm, work):
    [xp] = work.statuses()
    job = predict(
        xp,
        ["a", "wait"],
        batch_size=1,
        overrides=[ECHO],
        slurm={"partition": "scavenge", "gpus": 1},
        wait=False,
    )
    wait_for(Path("started").exists)
    [node] = wait_for(lambda: orchestrator.info(xp.sig)["attempts"][1]["hosts"])
    shell(
        "sbatch",
        "--partition=urgent",
        f"--nodelist={node}",
        "--gres=gpu:2",
        "--output=/dev/null",
        "--wrap=true",
    )
    done = orch("predict", xp.sig, ECHO, "--input", "a", "wait", "--batch-size", 1, "--submit")
    assert [line["input"] for line in lines(done)] == ["a", "wait"]
    assert f"as job {job.job_id}" in done.stderr and "from Python" in done.stderr
    assert endings(orchestrator.info(xp.sig)) == [
        ("completed", None),
        ("requeued", "preempted"),
        ("completed", None),
    ]
