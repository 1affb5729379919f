"""Retries and submit limits, with and without a command that watches."""

import pytest
from in_process import orch
from support import endings, launch

from orchestrator import run_grid
from orchestrator.backends.base import scheduler_log
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.reasons import MAX_AUTOMATIC_RETRIES, Policy, Reason

pytestmark = pytest.mark.usefixtures("fake_backend")


def submit(grid, **options):
    return run_grid(grid, monitor=False, silent=True, **options)


def tend(outcome):
    return outcome.tend(list(range(len(outcome))))


def test_a_watcher_retries_a_lost_node_a_bounded_number_of_times(fake_backend, plain):
    plain.grid("g", "launcher()")
    fake_backend.on_submit = lambda job: job.kill("node failure", [f"node{len(fake_backend.jobs)}"])
    [status] = run_grid("g", silent=True, interval=0)
    assert endings(status) == [("failed", "node failure")] * (MAX_AUTOMATIC_RETRIES + 1)
    assert status.attempt.spec.avoided == ["node1", "node2", "node3"]
    assert len({attempt.spec.snapshot for attempt in status.attempts}) == 1
    assert "Nothing to submit" in orch("grid", "g", status=1).stderr


def test_a_killed_job_is_retried_by_its_watcher_or_the_next_launch(fake_backend, plain):
    plain.grid("g", "launcher()")
    outcome = submit("g")
    fake_backend.jobs[0].kill()
    assert tend(outcome)[0].state == "pending"
    fake_backend.jobs[1].kill()
    assert "(killed), with the code that it had" in orch("grid", "g", "--no-monitoring").stderr


def test_jobs_that_were_replaced_while_they_waited_use_up_no_retries(fake_backend, plain):
    for _ in range(MAX_AUTOMATIC_RETRIES + 1):
        orch("launch", "--replace", "--no-tail")
    fake_backend.jobs[-1].kill()
    assert launch().state == "pending"


def test_a_job_that_is_lost_on_its_way_off_a_failed_node_is_retried(fake_backend, plain):
    status = launch()
    status.attempt.end(ExitRecord("requeued", "to leave node1, which had failed", nodes=["node1"]))
    fake_backend.job(status).lose()
    assert plain.statuses()[0].reason == "node failure"
    assert launch().attempt.spec.avoided == ["node1"]


def test_one_policy_has_a_failure_recognised_retried_and_explained(
    fake_backend, plain, monkeypatch
):
    policy = Policy(
        exceptions={"OSError": "mirror"},
        log_pattern=r"no route from (\w+)",
        is_retried=True,
        blames_node=True,
        advice="Tell the admins of {sig}.",
    )
    monkeypatch.setattr(Reason.MIRROR_UNREACHABLE, "policy", policy)
    assert Reason.of_exception(ConnectionError("the mirror is away")) == "mirror unreachable"
    plain.grid("g", "launcher()")
    outcome = submit("g")
    job = fake_backend.jobs[0].start().lose()
    scheduler_log(job.attempt).write_text("srun: error: no route from node7\n")
    assert f"Next: Tell the admins of {job.sig}." in orch("info", job.sig).stdout
    [status] = tend(outcome)
    assert (status.state, len(status.attempts)) == ("pending", 2)
    assert status.attempt.spec.avoided == ["node7"]


def test_a_watcher_tops_up_the_queue_as_room_frees_up(fake_backend, plain):
    fake_backend.limit, fake_backend.max_batch_size = 3, 2
    plain.grid("g", "for x in range(5):\n    launcher(x=x)")
    outcome = submit("g")
    assert [status.reason for status in outcome] == [None] * 3 + [Reason.SUBMIT_LIMIT] * 2
    assert [status.state for status in tend(outcome)] == ["pending"] * 3 + ["new"] * 2
    fake_backend.jobs[0].finish()
    assert [status.state for status in tend(outcome)] == ["completed", *["pending"] * 3, "new"]
    assert [spec.size for spec in fake_backend.submissions] == [2, 1, 1]


def test_a_watcher_does_not_top_up_what_was_cancelled_or_dropped(fake_backend, plain):
    fake_backend.limit = 3
    plain.grid("g", "for x in range(6):\n    launcher(x=x)")
    outcome = submit("g")
    plain.grid("g", "for x in range(5):\n    launcher(x=x)")
    assert "Cancelled what the grid has dropped" in orch("grid", "g", "--no-monitoring").stderr
    orch("grid", "g", "--cancel")
    assert [status.state for status in tend(outcome)] == ["cancelled"] * 6
    assert not fake_backend.live


def test_a_watcher_does_not_wait_for_what_it_will_never_submit(fake_backend, plain):
    plain.grid("g", "launcher(fail=True)")
    fake_backend.job(submit("g")[0]).fail()
    fake_backend.limit = 0
    [status] = outcome = submit("g", retry=True)
    assert status.is_waiting
    plain.grid("other", "launcher(fail=True)")
    orch("grid", "other", "--no-monitoring")
    plain.grid("g", "pass")
    orch("grid", "g")
    assert not tend(outcome)[0].is_waiting
    assert plain.statuses("other")[0].is_waiting
    plain.write("config/config.yaml", "x: 1\ngate: null\nfail: false\nslurm: {gpus: 0}\n")
    assert "x was 0 and is now 1" in orch("grid", "other", status=2).stderr
