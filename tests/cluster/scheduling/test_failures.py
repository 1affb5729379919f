"""Why a job failed, and which failures are tried again, and where."""

import signal
import time
from contextlib import suppress

import psutil
import pytest
from in_process import orch
from support import shell, slurm_state, wait_for

import orchestrator
from orchestrator import run_grid

HANGS = """
    import time
    from orchestrator.worker.context import current_run

    def main(cfg):
        run = current_run()
        if run.attempt.number <= cfg.x:
            run.hang_seconds = 0.2
            time.sleep(600)
    """
EATS = """
    import time

    def main(cfg):
        food = bytearray(b"x") * 400_000_000
        time.sleep(600)
    """


def attempts_of(status):
    return [(row["state"], row["reason"], row["hosts"]) for row in status["attempts"]]


def ended(sandbox):
    return wait_for(lambda: [status for status in sandbox.statuses() if not status.live])[0]


def test_a_hang_is_retried_elsewhere_a_bounded_number_of_times_and_an_exception_is_not(
    no_accounting, plain
):
    plain.write("plain.py", HANGS + "    assert cfg.x, 'a bug of the user'\n")
    plain.grid("g", "for x in (0, 1, 99):\n    launcher(x=x)")
    watched = orch("grid", "g", status=1)
    buggy, once, always = plain.statuses("g")
    assert [reason for _, reason, _ in attempts_of(buggy)] == ["exception"]
    assert [reason for _, reason, _ in attempts_of(once)] == ["hang", None]
    assert [reason for _, reason, _ in attempts_of(always)] == ["hang"] * 4
    assert f"Retrying {once.sig} (hang)" in watched.stderr
    assert len({attempt.spec.snapshot for attempt in always.attempts}) == 1
    assert len({hosts[0] for _, _, hosts in attempts_of(always)}) == 4
    assert "Nothing to submit" in orch("grid", "g", status=1).stderr
    assert "stacks.txt" in orch("info", always.sig).stdout


def test_a_job_that_needs_every_node_is_retried_on_them(slurm, plain):
    plain.write("plain.py", HANGS)
    done = orch("launch", "x=1", "+slurm.nodelist=node2")
    assert "Retrying" in done.stderr
    assert attempts_of(plain.statuses()[0]) == [
        ("failed", "hang", ["node2"]),
        ("completed", None, ["node2"]),
    ]


def crash(cluster, status):
    """Take the job's node down as a power cut does, with no last word from any process."""
    heartbeat = wait_for(status.attempt.heartbeat)
    [node] = heartbeat.hosts
    # Slurm tells the time of a restart in whole seconds.
    wait_for(lambda: time.time() > heartbeat.started + 1)
    cluster.kill(f"slurmd-{node}")
    steps = [p for p in psutil.process_iter() if is_step_of(p, cluster, status.job_id)]
    victims = [*steps, *(child for step in steps for child in step.children(recursive=True))]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    return node


def is_step_of(process, cluster, job_id):
    with suppress(psutil.Error):
        if f"slurmstepd: [{job_id}." in " ".join(process.cmdline()):
            return any(
                child.environ().get("SLURM_CONF") == str(cluster.conf)
                for child in process.children()
            )
    return False


@pytest.mark.parametrize(
    "accounting", [[], ["--no-accounting"]], ids=["accounting", "no accounting"]
)
def test_a_node_failure_is_named_and_retried_away_from_the_node(own_cluster, plain, accounting):
    cluster = own_cluster(*accounting)
    # JobRequeue=0 is not enough: Slurm 24.11 then still requeues a job that has asked for it.
    plain.grid("g", "launcher.slurm(additional_parameters={'no_requeue': True})(gate='go')")
    [status] = run_grid("g", monitor=False, silent=True)
    node = crash(cluster, status)
    assert (ended(plain).state, ended(plain).reason) == ("failed", "node failure")
    assert "on other nodes" in orch("info", status.sig).stdout
    cluster.run("slurmd", "-N", node)
    wait_for(
        lambda: (
            shell("sinfo", "--noheader", f"--nodes={node}", "--partition=main", "--format=%T")
            == "idle"
        )
    )
    (plain.root / "go").touch()
    assert f"(node failure), away from {node}" in orch("grid", "g").stderr
    first, second = attempts_of(plain.statuses()[0])
    assert first == ("failed", "node failure", [node])
    assert second[0] == "completed"
    assert second[2] != [node]


def test_a_job_that_slurm_requeues_onto_the_failed_node_moves_off_it(own_cluster, plain):
    cluster = own_cluster("--no-accounting")
    [status] = orchestrator.launch(["gate=go"])
    node = crash(cluster, status)
    cluster.run("slurmd", "-N", node)
    wait_for(
        lambda: (
            shell("sinfo", "--noheader", f"--nodes={node}", "--partition=main", "--format=%T")
            == "idle"
        )
    )
    (plain.root / "go").touch()
    status = ended(plain)
    assert [(state, reason) for state, reason, _ in attempts_of(status)] == [
        ("requeued", "node failure"),
        ("requeued", f"to leave {node}, which had failed"),
        ("completed", None),
    ]
    assert attempts_of(status)[-1][2] != [node]


def test_slurm_kills_a_job_that_is_out_of_memory(own_cluster, plain):
    gathering = ["JobAcctGatherType=jobacct_gather/linux", "JobAcctGatherFrequency=1"]
    cluster = own_cluster("--no-accounting", *gathering, "JobAcctGatherParams=OverMemoryKill")
    plain.write("plain.py", EATS)
    done = orch("launch", "+slurm.mem_per_gpu=0.25", status=1)
    assert "failed (host out of memory)" in done.stdout
    assert "Raise slurm.mem_per_gpu" in done.stdout
    cluster.kill("slurmctld")
    cluster.start_controller(forget=True)
    assert plain.statuses()[0].reason == "host out of memory"
    assert "Nothing to submit" in orch("launch", "--no-tail").stderr


def test_a_job_that_slurm_ends_at_its_time_limit_says_so_after_slurm_forgets(own_cluster, plain):
    cluster = own_cluster("--no-accounting")
    [status] = orchestrator.launch(slurm={"setup": ["sleep 600"], "time": 10})
    wait_for(lambda: slurm_state(status.job_id) == "RUNNING")
    cluster.run("scontrol", "update", f"JobId={status.job_id}", "EndTime=now+1")
    assert ended(plain).reason == "time limit"
    cluster.kill("slurmctld")
    cluster.start_controller(forget=True)
    assert plain.statuses()[0].reason == "time limit"
