"""Real preemption, time limits and cancellation on Slurm."""

import os
import signal
import sys

import pytest
from in_process import orch
from kills import NOISY, differences
from support import (
    endings,
    launch,
    shell,
    slurm_state,
    steps_taken,
    wait_for,
    wait_until_ended,
    wait_until_running,
)

import orchestrator
from orchestrator.experiment.retries import has_saved_since

ENDLESS = "optim.updates_per_epoch=1000000"


def preempt(status):
    node = status.attempt.heartbeat().hosts[1]
    shell(
        "sbatch",
        "--partition=urgent",
        f"--nodelist={node}",
        "--gres=gpu:2",
        "--output=/dev/null",
        "--wrap=true",
    )
    wait_for(lambda: orchestrator.info(status.sig).reason == "requeued: preempted")


@pytest.fixture
def paced(project):
    """A solver that is slow until its job is told to stop for the first time."""
    project.write(
        "paced.py",
        """
        from probe import *

        class Paced(Probe):
            def step(self, batch):
                is_first = "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
                if is_first and not self._run.stop.requested:
                    time.sleep(1.5)
                return super().step(batch)
        """,
    )
    return [*NOISY, "solver._target_=paced.Paced", "optim.epochs=2", "optim.updates_per_epoch=15"]


def test_a_preempted_job_on_two_nodes_loses_and_repeats_no_step(lone_slurm, project, paced):
    status = launch(*paced, "dataset.num_workers=1", gpus=2, nodes=2, partition="scavenge")
    wait_for(lambda: len(steps_taken(status)) >= 3)
    preempt(status)
    unbroken = project.start_ranks(2, [[*paced, "label=unbroken"]])
    assert [rank.wait() for rank in unbroken] == [0, 0]
    status = wait_until_ended(status)
    assert endings(status) == [("requeued", "preempted"), ("completed", None)]
    assert steps_taken(status) == list(range(1, 31))
    assert differences(status, project.statuses()[1]) == []


def test_a_job_at_its_time_limit_loses_and_repeats_no_step(slurm, project, paced):
    status = launch(*paced, time=1)
    unbroken = orchestrator.run([*paced, "label=unbroken"])
    status = wait_until_ended(status)
    assert endings(status) == [("requeued", "time limit"), ("completed", None)]
    assert 0 < status.attempts[0].heartbeat().saved_step < 30
    assert steps_taken(status) == list(range(1, 31))
    assert differences(status, unbroken) == []


@pytest.mark.parametrize("canceller", ["scancel", "orch"])
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, project, canceller):
    status = launch(
        ENDLESS,
        "dataset.num_workers=1",
        "fault.pace=0.05",
        nodes=2 if canceller == "scancel" else 1,
    )
    wait_for(lambda: len(steps_taken(status)) >= 3)
    if canceller == "scancel":
        shell("scancel", status.job_id)
    else:
        orch("cancel", status.sig)
    status = wait_until_ended(status)
    assert (status.state, slurm_state(status.job_id), len(status.attempts)) == (
        "cancelled",
        "CANCELLED",
        1,
    )
    assert "Restarts=0" in shell("scontrol", "show", "job", status.job_id)
    assert orchestrator.get_solver_from_xp(status).global_step == steps_taken(status)[-1]


def test_requeues_are_bounded_and_need_progress(slurm, plain):
    plain.write(
        "plain.py",
        """
        import os, signal
        from orchestrator.worker.context import current_run
        from orchestrator.worker.signals import Stopped

        def main(cfg):
            run = current_run()
            run.stops_itself = True
            os.kill(os.getpid(), signal.SIGTERM)
            if cfg.saves:
                (run.xp.folder / "checkpoint.th").write_text("saved")
            raise Stopped
        """,
    )
    stuck = launch("+saves=false")
    bounded = launch("+saves=true", max_num_timeout=2)
    stuck, bounded = wait_until_ended(stuck), wait_until_ended(bounded)
    requeues = [("requeued", "preempted")] * 2
    assert endings(stuck) == [*requeues, ("failed", "no progress")]
    assert endings(bounded) == [*requeues, ("failed", "too many requeues")]
    assert slurm_state(stuck.job_id) == slurm_state(bounded.job_id) == "FAILED"


@pytest.mark.parametrize(("when", "steps"), [("start", []), ("step", [1])])
def test_a_solver_that_is_stopped_has_made_progress_if_it_took_a_step(project, when, steps):
    status = orchestrator.run(["fault.action=SIGTERM", f"fault.when={when}"])
    assert (status.state, steps_taken(status)) == ("cancelled", steps)
    assert has_saved_since(status.attempt) == bool(steps)


@pytest.mark.usefixtures("attended")
def test_requeues_that_slurm_makes_by_itself_are_bounded_too(slurm, plain):
    status = launch("gate=never", max_num_timeout=0)
    wait_for((status.folder / "environment0.json").exists)
    # It gets no chance to record anything.
    os.kill(status.attempt.heartbeat().process["pid"], signal.SIGKILL)
    wait_until_ended(status)
    shell("scontrol", "requeue", status.job_id)
    wait_for(lambda: len(status.xp.attempts()) == 2)
    assert wait_until_ended(status).reason == "too many requeues"


def test_another_entry_point_is_requeued_without_its_siblings(slurm, plain):
    plain.grid("g", "launcher(x=1, gate='go')\nlauncher(x=2, gate='go')")
    sibling, status = orchestrator.run_grid("g", monitor=False, silent=True)
    wait_until_running(sibling)
    wait_until_running(status)
    shell("scancel", "--signal=USR2", status.job_id)
    wait_for(lambda: plain.states("g") == ["running", "pending"])
    (plain.root / "go").touch()
    assert [state for state, _ in endings(wait_until_ended(status))] == ["requeued", "completed"]
    assert endings(wait_until_ended(sibling)) == [("completed", None)]


def test_another_entry_point_on_two_nodes_is_requeued_when_preempted(lone_slurm, plain):
    status = launch("gate=go", gpus=2, nodes=2, partition="scavenge")
    wait_for(lambda: all((status.folder / f"environment{rank}.json").exists() for rank in range(2)))
    preempt(status)
    assert endings(orchestrator.info(status.sig))[0] == ("requeued", "preempted")


def test_a_node_that_lacks_the_xp_folder_says_so(slurm, plain):
    # The second node gets an empty folder in its place, as if ORCH_DIR were on the first's disk.
    hide = plain.write(
        "hide.sh",
        f"""
        [ "$SLURM_NODEID" = 0 ] && exec "$@"
        exec unshare --mount sh -c 'mount -t tmpfs none {plain.root}/outputs && exec "$@"' - "$@"
        """,
    )
    status = wait_until_ended(launch("gate=never", nodes=2, python=f"sh {hide} {sys.executable}"))
    assert status.state == "failed"
    assert "doesn't see the XP folder" in orch("info", status.sig).stdout
