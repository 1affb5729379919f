"""A pipeline and a search under a limit of five jobs, with nobody watching and much going wrong."""

from contextlib import suppress

import psutil
import pytest
from support import endings, shell, wait_for
from unattended import wait_for_end

from orchestrator.experiment.store import Store
from orchestrator.scheduling.turns import Turns

GRID = """
data = launcher.command("python prepare.py --out {folder}")()
train = launcher.bind({"datasource.train": data.path("train.bin")})
parents = [train({"model.width": width}) for width in (64, 256)]
best = launcher.best(parents, "valid.loss", mode="min")
for seed in range(3):
    train(continue_from=best, seed=seed)

def space(trial):
    return {"optim.lr": trial.suggest_float("lr", 1e-5, 1e-1, log=True)}

winner = train.search(space, "valid.loss", mode="min", trials=4, parallel=2, prune="asha")
"""
CONFIG = """
seed: 0
continue_from: null
datasource: {train: null}
model: {width: 8}
optim: {lr: 0.5}
slurm: {gpus: 0, partition: scavenge}
"""
PREPARE = """
import os, sys, time

while not os.path.exists("prepare"):
    time.sleep(0.1)
open(os.path.join(sys.argv[2], "train.bin"), "w").write("1")
"""
TRAIN = """
import os, time
from pathlib import Path

import orchestrator
from orchestrator.worker.context import current_run

def main(cfg):
    epochs = current_run().xp.folder / "epochs.txt"
    epochs.touch()
    while not os.path.exists("train") and not orchestrator.should_stop():
        time.sleep(0.1)
    loss = int(Path(cfg.datasource.train).read_text()) / cfg.model.width + cfg.optim.lr
    for epoch in range(len(epochs.read_text()) + 1, 4):
        if orchestrator.should_stop():
            return
        with open(epochs, "a") as file:
            file.write(str(epoch))
        orchestrator.log_epoch({"valid": {"loss": loss / epoch}}, epoch=epoch)
"""


@pytest.fixture
def five_jobs(own_cluster):
    """A cluster that lets the user have five jobs, besides those of the account `other`."""
    cluster = own_cluster("AccountingStorageEnforce=limits")
    for change in (
        "modify user root set MaxSubmitJobs=5",
        "add account other",
        "add user root account=other",
    ):
        cluster.run("sacctmgr", "--immediate", *change.split())
    known = ("scontrol", "show", "assoc_mgr", "flags=assoc")
    wait_for(lambda: "Account=other UserName=root" in cluster.run(*known))
    assert "MaxSubmitJobs=5" in cluster.run(*known)


def training(sandbox):
    """The XPs whose workers are in the user's code."""
    statuses = [status for status in sandbox.statuses("g") if status.state == "running"]
    return [s for s in statuses if (s.folder / "epochs.txt").exists() and s.attempt.heartbeat()]


def kill_worker(status):
    psutil.Process(status.attempt.heartbeat().process["pid"]).kill()


def kill_whole_job_of(caller, sandbox):
    """Wait until a tail or a keeper is at work on the grid, and kill all its job's processes."""
    arguments = ["orchestrator.grid.advance", str(sandbox.root / "outputs"), "g", caller]

    def at_work():
        processes = psutil.process_iter(["cmdline"])
        return [each for each in processes if (each.info["cmdline"] or [])[3:7] == arguments]

    process = wait_for(at_work)[0]
    script = [up for up in process.parents() if "slurm_script" in " ".join(up.cmdline())][-1]
    for victim in (script, *script.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            victim.kill()


@pytest.mark.timeout(1500)
def test_every_xp_runs_once(five_jobs, plain):
    for name, text in ("config/config.yaml", CONFIG), ("prepare.py", PREPARE), ("plain.py", TRAIN):
        plain.write(name, text)
    plain.grid("g", GRID)
    plain.orch("grid", "g", "--no-monitoring")
    for name in ("config/config.yaml", "prepare.py", "plain.py", "grids/g.py"):
        plain.write(name, "edited: [after the launch")
    plain.write("config/config.yaml", "seed: 7\n")

    queue = [line.split() for line in shell("squeue", "--noheader", "--format=%i %j").splitlines()]
    [keeper] = [job_id for job_id, name in queue if "keeper" in name]
    assert len(queue) == 2
    shell("scancel", keeper)
    plain.write("prepare", "")
    first, second, third = wait_for(lambda: len(xps := training(plain)) == 3 and xps)

    with Turns(Store(plain.root / "outputs").launches() / "g").lease():  # It holds them up.
        kill_worker(first)
        kill_whole_job_of("tail", plain)
        kill_whole_job_of("keeper", plain)
    kill_worker(second)
    killed = first, second
    wait_for(lambda: all(len(status.xp.attempts()) > len(status.attempts) for status in killed))

    urgent = "--account=other --partition=urgent --nodes=4 --exclusive --output=/dev/null"
    shell("sbatch", *urgent.split(), "--wrap=true")
    wait_for(third.attempt.exit_record)
    plain.write("train", "")

    statuses = wait_for_end(plain, seconds=1000)
    data, _, wide, *children = statuses[:6]
    trials = statuses[6:]
    assert [status.state for status in statuses[:6]] == ["completed"] * 6
    assert [status.state in ("completed", "pruned") for status in trials] == [True] * 4
    assert all(wide.sig in " ".join(child.overrides) for child in children)
    for status in statuses:
        completions = [state for state, _ in endings(status)].count("completed")
        assert completions == (status.state == "completed"), endings(status)
        if status is not data:
            assert (status.folder / "epochs.txt").read_text() == "123"[: status.epoch]
    by_sig = {status.sig: endings(status) for status in statuses}
    assert by_sig[first.sig][0] == by_sig[second.sig][0] == ("failed", "killed")
    assert by_sig[third.sig][0] == ("requeued", "preempted")
    wait_for(lambda: not shell("squeue", "--noheader"))
