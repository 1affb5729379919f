"""The suite that every back end passes: the same grid files, commands and states."""

import json
import os
import signal

from ray_cluster import ray_state
from support import slurm_state, wait_for


def test_a_grid_completes_and_running_it_again_submits_nothing(backend, project):
    project.grid(
        "sweep", "launcher(seed=1)\nlauncher(seed=2)\nlauncher.slurm(gpus=4)(seed=1, label='wide')"
    )
    first = project.orch("grid", "sweep")
    assert f"Submitted 3 XPs to {backend}" in first.stderr
    assert first.stdout.splitlines()[-1] == "3 completed"
    assert "\x1b" not in first.stdout + first.stderr

    one, other, wide = records = project.json("status", "sweep")
    assert [(r["state"], r["epoch"], r["step"], len(r["attempts"])) for r in records] == [
        ("completed", 3, 18, 1)
    ] * 3
    assert wide["attempts"][0]["ranks"] == 4
    assert len(wide["attempts"][0]["hosts"]) == (1 if backend == "local" else 2)
    assert abs(wide["metrics"]["valid"]["loss"] - one["metrics"]["valid"]["loss"]) < 1e-5
    assert other["metrics"]["valid"]["loss"] != one["metrics"]["valid"]["loss"]
    assert "rank 3 of 4" in project.orch("logs", wide["sig"][:5], "--rank", 3).stdout
    assert "ranks 0 to 3" in project.orch("logs", wide["sig"], "--rank", 4, status=2).stderr
    assert project.json("info", "--job-id", other["job_id"])["sig"] == other["sig"]
    assert project.json("info", "seed=2")["sig"] == other["sig"]

    again = project.orch("grid", "sweep", "--json")
    assert "Nothing to submit" in again.stderr
    assert json.loads(again.stdout) == records


def test_a_solver_that_raises_fails_with_its_traceback_and_can_be_retried(backend, project):
    project.grid(
        "bad", "launcher.slurm(gpus=2)('fault.action=raise', 'fault.step=8', 'fault.rank=1')"
    )
    [record] = project.json("grid", "bad", status=1)
    assert (record["state"], record["reason"]) == ("failed", "exception")
    if backend == "slurm":
        assert slurm_state(record["job_id"]) == "FAILED"
    if backend == "ray":
        wait_for(lambda: ray_state(record["job_id"]) == "FAILED")
    report = project.orch("info", record["sig"]).stdout
    assert "Rank 1 failed first" in report
    assert 'probe.py", line' in report
    assert "ValueError: rank 1 was told to fail" in report

    assert "Add --retry" in project.orch("grid", "bad", status=1).stderr
    [record] = project.json("grid", "bad", "--retry", "-i", "0.005")
    assert [attempt["state"] for attempt in record["attempts"]] == ["failed", "completed"]


def test_ctrl_c_detaches_and_the_job_goes_on(backend, plain):
    plain.grid("gated", "launcher(x=3, gate='go')")
    watcher = plain.start("grid", "gated")
    wait_for(lambda: "running" in watcher.output.read_text())
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 130
    assert "the jobs go on" in watcher.output.read_text()
    assert "Traceback" not in watcher.output.read_text()

    [status] = plain.statuses("gated")
    assert status.state == "running"
    assert f"job {status.job_id}" in plain.orch("run", "x=3", "gate=go", status=2).stderr
    follower = plain.start("logs", "-f", status.sig)
    wait_for(lambda: "rank 0 has x=3" in follower.output.read_text())
    (plain.root / "go").touch()
    assert follower.wait() == 0
    assert follower.output.read_text().endswith("finished\n")
    assert plain.json("info", status.sig)["metrics"] == {"valid": {"loss": 3}}
    assert plain.orch("grid", "gated", "--log", 0).stdout == follower.output.read_text()
    assert plain.orch("grid", "gated", "--tail", 0).stdout == follower.output.read_text()


def test_cancel_retry_replace_and_clear(backend, plain):
    plain.grid("g", "launcher(x=1, gate='go')\nlauncher(x=2, gate='go')")
    one, two = plain.json("grid", "g", "--no-monitoring")
    wait_for(lambda: plain.states("g") == ["running", "running"])
    plain.orch("cancel", one["sig"])
    assert plain.states("g") == ["cancelled", "running"]
    if backend == "slurm":
        assert slurm_state(one["job_id"]) == "CANCELLED"
    if backend == "ray":
        wait_for(lambda: ray_state(one["job_id"]) == "STOPPED")

    def job_ids(*flags):
        return [record["job_id"] for record in plain.json("grid", "g", "--no-monitoring", *flags)]

    assert job_ids() == [one["job_id"], two["job_id"]]
    [replacement] = job_ids("x=2", "--replace")
    assert replacement != two["job_id"]
    plain.orch("grid", "g", "--cancel")
    assert plain.states("g") == ["cancelled", "cancelled"]

    (plain.root / "go").touch()
    assert [record["state"] for record in plain.json("grid", "g", "--retry")] == [
        "completed",
        "completed",
    ]
    [again] = plain.json("grid", "g", "0", "--replace-done")
    assert [attempt["state"] for attempt in again["attempts"]] == [
        "cancelled",
        "completed",
        "completed",
    ]

    assert "--yes" in plain.orch("grid", "g", "0", "--clear", status=2).stderr
    assert len(plain.statuses("g")[0].attempts) == 3
    [fresh] = plain.json("grid", "g", "0", "--clear", "--yes")
    assert (fresh["state"], len(fresh["attempts"])) == ("completed", 1)


def test_launch_follows_the_log_and_reports_the_end(backend, plain):
    done = plain.orch("launch", "x=5", "slurm.gpus=0", "+slurm.nodes=2")
    assert "rank 0 has x=5" in done.stdout
    assert "completed" in done.stdout.splitlines()[-1]
    [status] = plain.statuses()
    ranks = [
        json.loads((status.folder / f"environment{rank}.json").read_text()) for rank in range(2)
    ]
    assert [(env["RANK"], env["WORLD_SIZE"]) for env in ranks] == [("0", "2"), ("1", "2")]
    assert ranks[0]["MASTER_PORT"] == ranks[1]["MASTER_PORT"]
    assert (
        "ValueError: asked to fail"
        in plain.orch("launch", "-f", status.sig, "fail=true", status=1).stdout
    )


def test_a_rank_that_is_killed_fails_the_job_and_is_not_taken_for_a_preemption(backend, plain):
    once = (
        ["+slurm.max_num_timeout=0"] if backend == "ray" else []
    )  # There, it would be started again.
    plain.orch("launch", "gate=never", "+slurm.nodes=2", *once, "--no-tail")
    [status] = plain.statuses()
    wait_for(lambda: all((status.folder / f"environment{rank}.json").exists() for rank in range(2)))
    os.kill(status.attempt.heartbeat().process["pid"], signal.SIGKILL)
    [status] = wait_for(lambda: [status for status in plain.statuses() if not status.live])
    assert (status.state, status.reason, len(status.attempts)) == ("failed", "killed", 1)
