"""Grids that go on by themselves on real clusters."""

import os
import socket

import psutil
import pytest
from in_process import orch
from support import endings, launch, shell, slurm_state, wait_for
from unattended import environment_of, wait_for_end, worker_of

CHAIN = "launcher.after(launcher(gate='go'))(x=2)"


def keepers(sandbox):
    """The id and the state of each of the sandbox's keepers that is in the queue."""
    lines = shell("squeue", "--noheader", "--format=%i %T %Z").splitlines()
    return [line.split()[:2] for line in lines if f"{sandbox.root}/outputs/launches" in line]


def script_of(worker):
    """The shell of the batch script whose `srun` has started a worker."""
    job_id = worker.environ()["SLURM_JOB_ID"]
    cluster = os.path.dirname(os.environ["SLURM_CONF"]) + "/"
    for process in psutil.process_iter(["cmdline"]):
        script = "".join((process.info["cmdline"] or [])[1:2])
        if script.startswith(cluster) and script.endswith(f"job{job_id:0>5}/slurm_script"):
            return process
    raise AssertionError(f"job {job_id} has no script")


@pytest.mark.parametrize("backend", ["slurm", "ray"], indirect=True)
def test_a_tail_decides_and_submits_without_what_set_up_lines_did(backend, plain):
    plain.grid(
        "g",
        """
        setup = ["set -eu", "export FROM_SETUP=1 PYTHONHASHSEED=7"]
        best = launcher.best([launcher.slurm(setup=setup)(x=1)], "valid.loss", mode="min")
        launcher.after(best)(x=2)
        """,
    )
    orch("grid", "g", "--no-monitoring")
    statuses = wait_for_end(plain)
    assert [endings(status) for status in statuses] == [[("completed", None)]] * 2
    parent, child = map(environment_of, statuses)
    assert (parent["FROM_SETUP"], parent["PYTHONHASHSEED"]) == ("1", "7")
    assert "FROM_SETUP" not in child and child["PYTHONHASHSEED"] != "7"
    [log] = plain.root.glob("outputs/launches/*/g/log")
    assert "tail: Submitted 1 XP" in log.read_text()


def test_a_killed_job_of_a_plain_grid_is_retried_with_no_other_job(slurm, plain):
    status = launch("gate=go")
    worker_of(status).kill()
    plain.write("go", "")
    wait_for(lambda: plain.states() == ["completed"])
    assert endings(plain.statuses()[0]) == [("failed", "killed"), ("completed", None)]
    assert not list(plain.root.glob("outputs/launches/*/*/keeper"))


def test_the_keeper_holds_nothing_and_takes_over_from_a_job_that_is_lost_whole(slurm, plain):
    plain.grid("g", CHAIN)
    orch("grid", "g", "--no-monitoring")
    worker = worker_of(plain.statuses("g")[0])
    [(keeper, state)] = keepers(plain)
    assert (state, shell("squeue", "--noheader", f"--jobs={keeper}", "--format=%b")) in [
        ("PENDING", "N/A"),
        ("PENDING", "(null)"),
    ]
    script_of(worker).kill()
    worker.kill()
    plain.write("go", "")
    parent, child = wait_for_end(plain)
    assert [endings(parent)[-1], *endings(child)] == [("completed", None)] * 2
    assert "keeper: Retrying" in next(plain.root.glob("outputs/launches/*/g/log")).read_text()
    wait_for(lambda: not keepers(plain))


def test_cancelling_a_grid_leaves_nothing_in_the_queue(slurm, plain):
    plain.grid("g", CHAIN)
    orch("grid", "g", "--no-monitoring")
    [(keeper, _)] = keepers(plain)
    orch("cancel", "g")
    assert (slurm_state(keeper), plain.states("g")) == ("CANCELLED", ["cancelled"] * 2)


def test_scancel_is_not_undone_and_a_site_without_submitting_jobs_is_named(own_cluster, plain):
    closed = f"PartitionName=closed Nodes=ALL AllocNodes={socket.gethostname()},localhost"
    own_cluster("--no-accounting", closed)
    # With a trap, the script outlives the signal, and gets as far as its tail.
    plain.grid(
        "g",
        "launcher.slurm_(setup=['trap : TERM'])\nlauncher(gate='go')\n"
        "launcher.after(launcher(gate='go', x=1))(x=2)",
    )
    assert "warning" not in orch("grid", "g", "--no-monitoring").stderr
    for status in plain.statuses("g")[:2]:
        worker_of(status)
    shell("scancel", "--me")
    wait_for(lambda: not shell("squeue", "--noheader"))
    assert plain.states("g") == ["cancelled", "cancelled", "waiting"]
    assert not list(plain.root.glob("outputs/launches/*/g/log"))

    told = orch("launch", "x=7", "--no-tail", "--partition", "closed").stderr
    assert "Jobs can't submit others here, since the partition closed takes jobs only from" in told
