"""Why a job failed, and which failures are tried again, and where."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from in_process import orch
from support import shell, slurm_state, unavailable, wait_for

import orchestrator
from orchestrator import run_grid
from orchestrator.worker.failures import failure
from orchestrator.worker.ranks import _ending_from_torchrun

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
    import os, time

    def main(cfg):
        if cfg.gate:
            with open(cfg.gate, "w") as group:
                group.write(str(os.getpid()))
        food = bytearray(b"x") * 400_000_000
        time.sleep(600)
    """


def attempts_of(status):
    return [(one["state"], one["reason"], one["hosts"]) for one in status["attempts"]]


def ended(sandbox):
    return wait_for(lambda: [status for status in sandbox.statuses() if not status.live])[0]


def test_a_hang_is_retried_elsewhere_a_bounded_number_of_times_and_an_exception_is_not(
    anywhere, plain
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
    if anywhere == "slurm":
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
    """Take the job's node down as a power cut does: its daemon and the job's processes get no last word."""
    pulse = wait_for(status.attempt.heartbeat)
    [node] = pulse.hosts
    wait_for(
        lambda: time.time() > pulse.started + 1
    )  # Slurm tells the time of a restart in whole seconds.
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


@pytest.fixture
def small_memory():
    """The file through which a process joins a control group of 100 MB."""
    old = Path("/sys/fs/cgroup/memory")
    group = (old if old.is_dir() else old.parent) / f"orch-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old.is_dir() else "memory.max")).write_text(
            "100000000"
        )
    except OSError as error:
        unavailable(f"needs the right to make a memory control group: {error}")
    for name, value in (("memory.swappiness", "0"), ("memory.swap.max", "0")):
        with suppress(OSError):
            (group / name).write_text(value)
    yield group / "cgroup.procs"
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_the_kernel_kills_a_local_job_that_is_out_of_memory(small_memory, plain):
    plain.write("plain.py", EATS)
    assert "failed (host out of memory)" in orch("launch", f"gate={small_memory}", status=1).stdout


def test_a_job_that_slurm_ends_at_its_time_limit_says_so_after_slurm_forgets(own_cluster, plain):
    cluster = own_cluster("--no-accounting")
    [status] = orchestrator.launch(slurm={"setup": ["sleep 600"], "time": 10})
    wait_for(lambda: slurm_state(status.job_id) == "RUNNING")
    cluster.run("scontrol", "update", f"JobId={status.job_id}", "EndTime=now+1")
    assert ended(plain).reason == "time limit"
    cluster.kill("slurmctld")
    cluster.start_controller(forget=True)
    assert plain.statuses()[0].reason == "time limit"


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("CUDA error: out of memory"), "GPU out of memory"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "GPU out of memory",
        ),
        (RuntimeError("wandb: Connection reset by peer"), "exception"),
        (RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer"), "killed"),
        (MemoryError(), "host out of memory"),
        (ValueError("CUDA out of memory is what I fear"), "exception"),
    ],
)
def test_errors_of_memory_and_lost_ranks_are_told_from_the_users(error, reason):
    assert failure(error, 0).reason == reason


@pytest.mark.parametrize(
    ("note", "statuses", "message"),
    [
        ("", [-9, -6], "Rank 0 was killed by SIGKILL."),
        ("", [-6, 1], "Rank 0 was killed by SIGABRT."),
        (
            "Unable to shutdown process 7 via 15, forcefully exiting via 9",
            [-6, -9],
            "Rank 0 was killed by SIGABRT.",
        ),
    ],
)
def test_the_rank_that_died_first_is_told_from_those_that_followed(note, statuses, message):
    report = note + "".join(
        f"\n  rank      : {rank}\n  exitcode  : {status}" for rank, status in enumerate(statuses)
    )
    assert _ending_from_torchrun(report, Path("log"), False).message == message
