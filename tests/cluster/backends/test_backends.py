"""The suite that every registered back end passes: the same grid files, commands and states."""

import json
import os
import signal

import pytest
from in_process import orch
from ray_cluster import ray_state
from support import slurm_state, train, wait_for, wait_until_ended, wait_until_running

from orchestrator.backends.registry import capabilities_of

OWN_WORDS = {
    "slurm": (slurm_state, {"failed": "FAILED", "cancelled": "CANCELLED"}),
    "ray": (ray_state, {"failed": "FAILED", "cancelled": "STOPPED"}),
}
"""How to ask a scheduler itself about a job, where the tests know how."""


def await_schedulers_word(backend, job_id, state):
    if backend in OWN_WORDS:
        ask, words = OWN_WORDS[backend]
        wait_for(lambda: ask(job_id) == words[state])


def as_json(*arguments, status=0):
    return json.loads(orch(*arguments, "--json", status=status).stdout)


def states(records):
    return [record["state"] for record in records]


def test_a_grid_completes_and_running_it_again_submits_nothing(backend, project):
    on_one_rank = train("seed=1").history[-1]
    project.grid("sweep", "launcher.slurm(gpus=2, nodes=2)(seed=1, label='wide')")
    first = project.orch("grid", "sweep")
    assert f"Submitted 1 XP to {backend}" in first.stderr
    assert first.stdout.splitlines()[-1] == "1 completed"
    assert "\x1b" not in first.stdout + first.stderr

    [wide] = as_json("status", "sweep")
    assert (wide["state"], wide["epoch"], wide["step"]) == ("completed", 3, 18)
    [attempt] = wide["attempts"]
    is_cluster = capabilities_of(project.statuses("sweep")[0].attempt.spec).is_cluster
    assert (attempt["ranks"], len(attempt["hosts"])) == (2, 2 if is_cluster else 1)
    assert abs(wide["metrics"]["valid"]["loss"] - on_one_rank["valid"]["loss"]) < 1e-5
    assert "rank 1 of 2" in orch("logs", wide["sig"][:5], "--rank", 1).stdout
    assert "ranks 0 to 1" in orch("logs", wide["sig"], "--rank", 2, status=2).stderr

    again = orch("grid", "sweep", "--json")
    assert "Nothing to submit" in again.stderr
    assert json.loads(again.stdout) == [wide]


def test_a_rank_that_raises_fails_the_job_with_its_traceback(backend, plain):
    plain.write(
        "plain.py",
        """
        import os, threading

        def main(cfg):
            if os.environ["RANK"] == "1":
                raise ValueError("rank 1 was told to fail")
            threading.Event().wait()
        """,
    )
    failed = orch("launch", "+slurm.nodes=2", status=1)
    assert "ValueError: rank 1 was told to fail" in failed.stdout + failed.stderr
    [record] = as_json("status")
    assert (record["state"], record["reason"]) == ("failed", "exception")
    await_schedulers_word(backend, record["job_id"], "failed")
    report = orch("info", record["sig"]).stdout
    assert "Rank 1 failed first" in report
    assert 'plain.py", line' in report
    plain.grid("bad", "launcher()")
    assert "Add --retry" in orch("grid", "bad", status=1).stderr


def assert_two_ranks_on_each_node(backend, status):
    """The clusters' nodes have two GPUs each, and the job has asked for four."""
    ranks = [json.loads((status.folder / f"environment{rank}.json").read_text()) for rank in "0123"]
    assert [rank["RANK"] for rank in ranks] == list("0123")
    assert len({(rank["MASTER_ADDR"], rank["MASTER_PORT"]) for rank in ranks}) == 1
    assert {rank["WORLD_SIZE"] for rank in ranks} == {"4"}
    is_cluster = capabilities_of(status.attempt.spec).is_cluster
    assert [rank["LOCAL_RANK"] for rank in ranks] == list("0101" if is_cluster else "0123")
    if backend == "ray":  # Each worker has one GPU, and NCCL must see the node's other.
        assert {rank["CUDA_VISIBLE_DEVICES"] for rank in ranks} == {"0,1"}


def test_ctrl_c_detaches_and_the_job_goes_on(backend, plain):
    plain.grid("gated", "launcher.slurm(gpus=4)(x=3, gate='go')")
    watcher = plain.start("grid", "gated")
    wait_for(lambda: "running" in watcher.output.read_text())
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 130
    assert "the jobs go on" in watcher.output.read_text()
    assert "Traceback" not in watcher.output.read_text()

    [status] = plain.statuses("gated")
    assert status.state == "running"
    assert f"job {status.job_id}" in orch("run", "x=3", "gate=go", status=2).stderr
    follower = plain.start("logs", "-f", status.sig)
    wait_for(lambda: "rank 0 has x=3" in follower.output.read_text())
    for rank in range(4):
        wait_until_running(status, rank)
    (plain.root / "go").touch()
    assert follower.wait() == 0
    log = follower.output.read_text()
    assert log.endswith("finished\n")
    assert as_json("info", status.sig)["metrics"] == {"valid": {"loss": 3}}
    assert orch("grid", "gated", "--log", 0).stdout == log
    assert orch("grid", "gated", "--tail", 0).stdout == log
    assert_two_ranks_on_each_node(backend, status)


def test_cancel_retry_and_replace(backend, plain):
    plain.grid("g", "launcher(x=1, gate='go')\nlauncher(x=2, gate='go')")
    first, second = as_json("grid", "g", "--no-monitoring")
    for status in plain.statuses("g"):
        wait_until_running(status)
    assert plain.states("g") == ["running", "running"]
    assert as_json("info", "--job-id", second["job_id"])["sig"] == second["sig"]
    assert as_json("info", "x=2", "gate=go")["sig"] == second["sig"]
    orch("cancel", first["sig"])
    assert plain.states("g") == ["cancelled", "running"]
    await_schedulers_word(backend, first["job_id"], "cancelled")

    def job_ids(*flags):
        return [record["job_id"] for record in as_json("grid", "g", "--no-monitoring", *flags)]

    assert job_ids() == [first["job_id"], second["job_id"]]
    [replacement] = job_ids("x=2", "--replace")
    assert replacement != second["job_id"]
    orch("grid", "g", "--cancel")
    assert plain.states("g") == ["cancelled", "cancelled"]

    (plain.root / "go").touch()
    followed = orch("launch", "x=1", "gate=go", "--retry").stdout
    assert "rank 0 has x=1" in followed
    assert "completed" in followed.splitlines()[-1]
    retried = as_json("info", first["sig"])
    assert states(retried["attempts"]) == ["cancelled", "completed"]
    assert retried["metrics"] == {"valid": {"loss": 1}}
    derived = as_json("launch", "-f", first["sig"], "fail=true", "--dry-run")
    assert {"x=1", "fail=true"} <= set(derived["overrides"])


@pytest.mark.usefixtures("attended")
def test_a_rank_that_is_killed_fails_the_job_and_is_not_taken_for_a_preemption(backend, plain):
    # Without requeues, since some back ends would start a killed job again.
    orch("launch", "gate=never", "+slurm.nodes=2", "+slurm.max_num_timeout=0", "--no-tail")
    [status] = plain.statuses()
    for rank in range(2):
        wait_until_running(status, rank)
    os.kill(status.attempt.heartbeat().process["pid"], signal.SIGKILL)
    status = wait_until_ended(status)
    assert (status.state, status.reason, len(status.attempts)) == ("failed", "killed", 1)


def test_doctor_finds_no_problem(backend, plain):
    findings = as_json("doctor")["findings"]
    passed = {finding["check"] for finding in findings if finding["level"] == "ok"}
    assert {"back end", "resources"} <= passed


def test_a_command_runs_once_on_each_node_from_its_snapshot(backend, builtin):
    builtin.write("job.sh", '. ./lib.sh; say "$1" > "$2/node$NODE_RANK"; say "$1"')
    builtin.write("lib.sh", 'say() { echo "[$1] $((NNODES * NPROC_PER_NODE))"; }')
    job = "launcher.slurm(gpus=2, nodes=2).command('sh job.sh {text} {folder}')"
    builtin.grid("g", f"{job}(text='a $(b)')")
    as_json("grid", "g", "--no-monitoring")
    builtin.write("lib.sh", "exit 1")
    status = wait_until_ended(builtin.statuses()[0])
    assert (status.state, status.staleness.causes) == ("completed", ["lib.sh has changed"])
    nodes = 2 if capabilities_of(status.attempt.spec).is_cluster else 1
    assert [path.read_text() for path in status.folder.glob("node*")] == ["[a $(b)] 2\n"] * nodes
    assert "[a $(b)] 2" in orch("logs", status.sig).stdout
