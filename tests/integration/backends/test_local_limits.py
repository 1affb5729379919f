"""`slurm.time` in the local queue."""

import psutil
from local_queue import kill_runners, stored_environments
from support import endings, launch, steps_taken, wait_for, wait_until_ended

import orchestrator


def test_a_solver_saves_at_the_limit_and_goes_on_without_losing_or_repeating_a_step(project):
    status = launch(
        "optim.updates_per_epoch=1000000", "fault.pace=0.2", time="0:40", signal_delay_s=10
    )
    wait_for(lambda: len(orchestrator.info(status.sig).attempts) == 2)
    first = status.attempt.heartbeat()
    assert 0 < first.saved_step == steps_taken(status)[-1]
    assert status.attempt.exit_record().time - status.attempt.spec.created > 29
    wait_for(lambda: len(steps_taken(status)) > first.saved_step)
    [status] = orchestrator.cancel(status.sig)
    assert endings(status) == [("requeued", "time limit"), ("cancelled", "by request")]
    assert steps_taken(status) == list(range(1, len(steps_taken(status)) + 1))


def test_requeues_are_bounded_and_need_no_living_runner(plain):
    status = launch("gate=never", time="0:04", max_num_timeout=2)
    wait_for(status.attempt.heartbeat)
    kill_runners(plain)
    assert endings(wait_until_ended(status)) == [("requeued", "time limit")] * 2 + [
        ("failed", "time limit")
    ]
    wait_for(lambda: not stored_environments())


def test_a_job_of_two_ranks_is_requeued_as_one(plain):
    status = launch("gate=go", nodes=2, time="0:12")
    wait_for(status.attempt.exit_record)
    (plain.root / "go").touch()
    assert endings(wait_until_ended(status)) == [("requeued", "time limit"), ("completed", None)]


def test_a_job_that_does_not_stop_is_killed_even_by_a_later_runner(plain):
    plain.write(
        "frozen.py",
        "import os, signal\n\ndef main(cfg):\n    os.kill(os.getpid(), signal.SIGSTOP)\n",
    )
    plain.write("pyproject.toml", '[tool.orch]\nmain = "frozen:main"\n')
    status = launch(time="0:15")
    worker = psutil.Process(wait_for(status.attempt.heartbeat).process["pid"])
    kill_runners(plain)
    assert endings(wait_until_ended(status)) == [("failed", "time limit")]
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
