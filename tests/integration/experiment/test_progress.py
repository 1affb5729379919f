"""An attempt that published a checkpoint has made progress, whatever its last heartbeat said."""

import json
import os
import time

import pytest
from support import wait_for

import orchestrator
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.checkpoints import checkpoint_name
from orchestrator.experiment.reasons import MAX_AUTOMATIC_RETRIES
from orchestrator.experiment.retries import count_recent_failures
from orchestrator.worker.context import Run
from orchestrator.worker.exits import exhausted

DIES_AFTER_SAVING = """
    import os
    import signal

    from orchestrator.experiment.checkpoints import checkpoint_name
    from orchestrator.worker.context import current_run

    def main(cfg):
        run = current_run()
        step = run.attempt.number
        (run.xp.folder / "checkpoints" / checkpoint_name(step, 1, step)).mkdir(parents=True)
        if step < cfg.x:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def add_attempt(shelf, ending, saves=False):
    """One more attempt of the shelf's XP, whose heartbeat knows of no checkpoint."""
    xp = shelf.add(state="running", first_step=0)
    attempt = xp.latest()
    attempt.end(ending)
    if saves:
        (xp.folder / "checkpoints" / checkpoint_name(attempt.number, 1, attempt.number)).mkdir(
            parents=True
        )
    return xp


def test_an_xp_that_is_killed_just_after_each_checkpoint_is_retried_to_its_end(plain):
    """No heartbeat tells of these checkpoints."""
    steps = MAX_AUTOMATIC_RETRIES + 2
    plain.write("plain.py", DIES_AFTER_SAVING)
    plain.grid("unlucky", f"launcher(x={steps})")
    for _ in range(steps):
        orchestrator.run_grid("unlucky", monitor=False)
        wait_for(lambda: not plain.statuses()[0].live)
    [status] = plain.statuses()
    assert (status.state, len(status.attempts)) == ("completed", steps)


@pytest.mark.parametrize(
    ("saves", "failures"), [("----", 4), ("s---", 4), ("-s--", 3), ("-s-s", 1)]
)
def test_failures_count_from_the_last_attempt_that_saved(shelf, saves, failures):
    for mark in saves:
        xp = add_attempt(shelf, ExitRecord("failed", "killed"), saves=mark == "s")
    assert count_recent_failures(xp.attempts()) == failures


def test_a_download_or_a_damaged_checkpoint_is_no_progress(shelf):
    for _ in range(2):
        xp = add_attempt(shelf, ExitRecord("failed", "killed"))
    for name in (checkpoint_name(0, 0, 50), f"{checkpoint_name(2, 1, 60)}.damaged"):
        (xp.folder / "checkpoints" / name).mkdir(parents=True)
    assert count_recent_failures(xp.attempts()) == 2


def test_a_checkpoint_of_flashy_is_progress_too(shelf):
    for _ in range(3):
        xp = add_attempt(shelf, ExitRecord("failed", "killed"))
    (checkpoint := xp.folder / "checkpoint.th").touch()
    os.utime(checkpoint, (0, xp.attempts()[0].spec.created - 1))
    assert count_recent_failures(xp.attempts()) == 3
    os.utime(checkpoint, (0, time.time()))
    assert count_recent_failures(xp.attempts()) == 1


@pytest.mark.parametrize(
    ("saves", "is_stuck"), [("---", True), ("s--", False), ("--s", False), ("s---", True)]
)
def test_the_bound_on_requeues_goes_by_the_checkpoints(shelf, saves, is_stuck):
    for mark in saves:
        xp = add_attempt(shelf, ExitRecord("requeued", "preempted"), saves=mark == "s")
    for path in xp.folder.glob("attempts/*/attempt.json"):
        one_job = {"token": "0" * 12, "resources": {"max_num_timeout": 100}}
        path.write_text(json.dumps(json.loads(path.read_text()) | one_job))
    ending = exhausted(Run(xp, shelf.root, {}, stops_itself=True), xp.latest(), "preempted")
    assert (ending and ending.reason) == ("no progress" if is_stuck else None)
