"""One live job per XP, whatever happens to the launchers."""

import multiprocessing
import os
import signal
import sys
from itertools import count

import psutil
import pytest
from in_process import orch
from support import live_jobs, shell, slurm_state, wait_for

import orchestrator
from orchestrator import run_grid
from orchestrator.backends.slurm import sbatch
from orchestrator.project.discovery import find_project
from orchestrator.scheduling import reconciler
from orchestrator.states import observation

FORK = multiprocessing.get_context("fork")
CHANGES = ("os.mkdir", "os.link", "os.rename", "os.remove", "subprocess.Popen")
on_both_queues = pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)


def submit(grid, **options):
    return run_grid(grid, monitor=False, silent=True, **options)


def signal_at(step, number):
    """Count what this process changes or starts from here on, and signal it before that step."""
    steps = count()

    def hook(event, arguments):
        if event in CHANGES and next(steps) == step:
            os.kill(os.getpid(), number)

    sys.addaudithook(hook)


def stall(folder):
    """Shell commands that make the file `called`, and wait for the file `go`."""
    return f"touch {folder}/called; until [ -e {folder}/go ]; do sleep 0.05; done"


def forked(function):
    process = FORK.Process(target=function)
    process.start()
    return process


def has_one_job_each(sandbox, backend, statuses):
    jobs = live_jobs(sandbox, backend)
    return [jobs[status.sig] for status in statuses] == [1] * len(statuses)


@on_both_queues
def test_eight_launchers_at_once(anywhere, held):
    held.grid("g", "for x in range(12):\n    launcher.slurm(time=1 + x % 3)(x=x)")
    barrier = FORK.Barrier(8)
    launchers = [forked(lambda: (barrier.wait(), submit("g"))) for _ in range(8)]
    for launcher in launchers:
        launcher.join()
    assert [launcher.exitcode for launcher in launchers] == [0] * 8
    statuses = held.statuses("g")
    assert [(status.state, len(status.attempts)) for status in statuses] == [("pending", 1)] * 12
    assert has_one_job_each(held, anywhere, statuses)


@on_both_queues
def test_launchers_that_replace_at_once_leave_one_job(anywhere, held):
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")
    submit("g")
    barrier = FORK.Barrier(4)
    launchers = [forked(lambda: (barrier.wait(), submit("g", replace=True))) for _ in range(4)]
    for launcher in launchers:
        launcher.join()
    assert [launcher.exitcode for launcher in launchers] == [0] * 4
    assert held.states("g") == ["pending", "pending"]
    assert has_one_job_each(held, anywhere, held.statuses("g"))


@on_both_queues
def test_a_launcher_killed_at_each_step(anywhere, held):
    project = find_project()  # It keeps its composer, which spares each launcher Hydra's start.
    adopted = 0

    def launch(step):
        def explorer(launcher):
            launcher(x=2 * step + 2)
            launcher(x=2 * step + 3)

        return submit(explorer, name=f"g{step}", project=project)

    launch(-1)  # It takes the snapshot, so that every later launcher goes through the same steps.
    for step in range(100):
        launcher = forked(lambda step=step: (signal_at(step, signal.SIGKILL), launch(step)))
        launcher.join()
        queued = sum(live_jobs(held, anywhere).values())
        statuses = launch(step)
        assert [status.state for status in statuses] == ["pending", "pending"], step
        assert all(
            status.attempt.spec.job_id == status.job_id is not None for status in statuses
        ), step
        assert has_one_job_each(held, anywhere, statuses), step
        if launcher.exitcode == 0:
            break
        assert launcher.exitcode == -signal.SIGKILL
        adopted += sum(live_jobs(held, anywhere).values()) == queued
    assert 15 < step < 99
    assert adopted > 1
    assert set(live_jobs(held, anywhere).values()) == {1}


def test_the_job_of_a_launcher_killed_during_sbatch_is_adopted_and_runs(
    no_accounting, plain, monkeypatch, tmp_path
):
    slow = f'{stall(tmp_path)}; exec $REAL "$@"'
    wrapper = plain.wrap(monkeypatch, "sbatch", slow)
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    first = plain.start("grid", "g")
    wait_for((tmp_path / "called").exists)
    first.kill()
    first.wait()
    wrapper.unlink()
    second = plain.start("grid", "g")
    wait_for(lambda: "Waiting for another launcher" in second.output.read_text())
    assert "is submitting it" in orch("run", "x=1", status=2).stderr
    (tmp_path / "go").touch()
    assert second.wait() == 0
    assert "Nothing to submit" in second.output.read_text()
    assert [(status.state, len(status.attempts)) for status in plain.statuses()] == [
        ("completed", 1)
    ] * 2


TIMEOUT = (
    'echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" '
    ">&2; exit 1"
)


@pytest.mark.parametrize(
    ("any_slurm", "then"),
    [("no_accounting", TIMEOUT), ("slurm", "exec sleep 600")],
    ids=["says so", "hangs"],
    indirect=["any_slurm"],
)
def test_sbatch_times_out_after_the_job_was_accepted(any_slurm, plain, monkeypatch, then):
    monkeypatch.setattr(sbatch, "TIMEOUT_SECONDS", 6)
    plain.wrap(monkeypatch, "sbatch", f'$REAL --hold "$@" >/dev/null; {then}')
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    assert "Submitted 2 XPs" in orch("grid", "g", "--no-monitoring").stderr
    assert "Nothing to submit" in orch("grid", "g", "--no-monitoring").stderr
    assert [slurm_state(status.attempt.spec.job_id) for status in plain.statuses()] == [
        "PENDING"
    ] * 2
    assert has_one_job_each(plain, "slurm", plain.statuses())


def test_a_job_that_turns_up_after_it_was_given_up_on_does_nothing_and_is_cancelled(
    slurm, plain, monkeypatch
):
    monkeypatch.setattr(sbatch, "DOUBT_SECONDS", 0)
    wrapper = plain.wrap(monkeypatch, "sbatch", TIMEOUT)
    plain.grid("g", "launcher(gate='go')")
    assert "it adopts the job if Slurm took it" in orch("grid", "g", status=1).stderr
    wrapper.unlink()
    [script] = plain.root.glob("outputs/submissions/*/job.sbatch")
    [status] = submit("g")
    late = shell("sbatch", "--parsable", script)
    wait_for(lambda: slurm_state(late) == "FAILED")
    assert "has a newer job" in (script.parent / "0.log").read_text()
    late = shell("sbatch", "--parsable", "--hold", script)
    assert submit("g")[0].job_id == status.job_id
    assert slurm_state(late) == "CANCELLED"


def test_a_script_that_is_submitted_twice_runs_once(slurm, plain):
    [status] = orchestrator.launch(["gate=go"])
    wait_for(status.attempt.heartbeat)
    [script] = plain.root.glob("outputs/submissions/*/job.sbatch")
    again = shell("sbatch", "--parsable", script)
    wait_for(lambda: slurm_state(again) == "FAILED")
    [now] = plain.statuses()
    assert (now.state, now.job_id, now.attempt.heartbeat().job_id) == (
        "running",
        status.job_id,
        status.job_id,
    )


@on_both_queues
def test_a_frozen_launcher_that_wakes_after_a_takeover_leaves_one_job(anywhere, held, monkeypatch):
    held.grid("g", "launcher(x=1)\nlauncher(x=2)")

    def freeze_before_sending():
        def hook(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith("manifest.json"):
                os.kill(os.getpid(), signal.SIGSTOP)

        sys.addaudithook(hook)
        submit("g")

    frozen = forked(freeze_before_sending)
    try:
        wait_for(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
        monkeypatch.setattr(reconciler, "PATIENCE_SECONDS", 0)
        assert [status.reason for status in submit("g")] == ["being submitted"] * 2
        with monkeypatch.context() as later:
            later.setattr(observation, "SILENT_AFTER_SECONDS", 0)
            ids = [status.job_id for status in submit("g")]
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
        frozen.join()
    assert frozen.exitcode == 0
    assert [status.job_id for status in held.statuses("g")] == ids
    assert has_one_job_each(held, anywhere, held.statuses("g"))


def test_a_cancel_during_sbatch_reaches_the_job(slurm, plain, monkeypatch, tmp_path):
    slow = f'{stall(tmp_path)}; exec $REAL --hold "$@"'
    plain.wrap(monkeypatch, "sbatch", slow)
    plain.grid("g", "launcher()")
    launcher = plain.start("grid", "g")
    wait_for((tmp_path / "called").exists)
    launcher.kill()
    canceller = plain.start("cancel", "g")
    wait_for(plain.statuses()[0].attempt.is_cancelled)
    (tmp_path / "go").touch()
    assert canceller.wait() == 0
    assert plain.states() == ["cancelled"]
    assert not live_jobs(plain, "slurm")
