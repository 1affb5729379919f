"""Dora's entry points in orch's worker, on Slurm."""

import pytest
from dora_entry import edit, facts, here, only_xp, open_lab, project_lines
from support import shell, wait_for

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra)")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    yield from open_lab(tmp_path, monkeypatch)


def test_ranks_on_two_slurm_nodes_meet_through_a_file(slurm, lab, monkeypatch):
    monkeypatch.setenv("DORA_PACKAGE", "arg")
    edit("arg/train.py", "time=10", "time=10, gpus=4, one_task_per_node=True")
    here("launch", "--no-tail", "--", "--do", "ranks", "wait")
    folder = only_xp().folder
    (folder / "rendezvous.txt").write_text("left by a job that was killed")
    wait_for(
        lambda: (
            len(list(folder.glob("waiting*"))) == 2 or (folder / "attempts/1/ending.json").exists()
        )
    )
    attempt = only_xp().attempt
    shell("scancel", "--signal=USR2", attempt.spec.job_id)
    ending = wait_for(attempt.exit_record)
    assert ending.state == "requeued", ending
    for rank in (0, 1):
        seen = facts(folder, rank)
        spec = {
            "rank": rank,
            "world_size": 2,
            "local_rank": 0,
            "node_rank": rank,
            "num_nodes": 2,
            "source": "submitit",
        }
        assert (seen["sum"], seen["spec"]) == (3, spec)
        assert "host='node'" in seen["given"]  # A default that depends on the machine is no drift.
        log = attempt.log(rank).read_text()
        assert project_lines(log) == [
            f"INFO|info of rank {rank}",
            f"WARNING|warning of rank {rank}",
        ]
    assert (folder / "stopped.txt").read_text() == "0 MainThread\n"
