"""Real Slurm with the settings that real sites use, and what a busy controller does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from in_process import orch
from late_saving import assert_saves_and_goes_on
from support import (
    endings,
    launch,
    preempt_all,
    shell,
    slurm_state,
    unavailable,
    wait_for,
    wait_until_ended,
    wait_until_running,
)

import orchestrator
from orchestrator.backends.base import scheduler_log

NOBODY = 65534


def test_evenly_spaced_members_of_an_array_are_all_seen(slurm, plain):
    plain.grid(
        "g", "for x in range(16):\n    launcher.slurm(additional_parameters={'hold': True})(x=x)"
    )
    statuses = orchestrator.run_grid("g", monitor=False)
    shell("scancel", *(status.job_id for status in statuses[1::2]))
    assert "[0-14:2]" in shell(
        "squeue", "--noheader", "--format=%i", f"--jobs={statuses[0].job_id[:-2]}"
    )
    assert plain.states("g") == ["pending", "cancelled"] * 8


def test_a_job_in_a_state_that_orch_does_not_know_is_left_alone(slurm, plain, monkeypatch):
    status = launch("x=1", additional_parameters={"hold": True})
    plain.wrap(monkeypatch, "squeue", '$REAL "$@" | sed s/PENDING/REVOKED/')
    now = orchestrator.info(status.sig)
    assert (now.state, now.live, "another cluster" in now.reason) == ("unknown", True, True)


def test_a_harsh_site(own_cluster, plain):
    """It cancels preempted jobs, requeues only those that ask, and gives the last rank a second."""
    own_cluster(
        "--no-accounting",
        "JobRequeue=0",
        "WaitTime=1",
        "PartitionName=harsh Nodes=ALL PreemptMode=CANCEL",
    )
    assert_saves_and_goes_on(plain, "+linger=3", partition="harsh")
    report = orch("doctor").stdout
    for setting in ("PreemptMode=CANCEL in harsh", "JobRequeue=0", "WaitTime=1"):
        assert setting in report


def test_a_job_that_may_not_be_requeued_goes_on_as_a_new_one(any_slurm, plain):
    plain.grid(
        "g",
        """
        for x in (1, 2):
            launcher.slurm(additional_parameters={'no_requeue': True})(x=x, gate='go')
        """,
    )
    other, status = orchestrator.run_grid("g", monitor=False)
    for number in (1, 2):
        job_id = wait_for(
            lambda number=number: (
                (now := orchestrator.info(status.sig)).attempt.number == number
                and now.attempt.heartbeat()
            )
        ).job_id
        shell("scancel", "--signal=USR2", job_id)
    wait_for(lambda: orchestrator.info(status.sig).attempt.number == 3)
    plain.write("go", "")
    status = wait_until_ended(status)
    assert [state for state, _ in endings(status)] == ["requeued", "requeued", "completed"]
    assert len({attempt["job_id"] for attempt in status["attempts"]}) == 3
    assert endings(wait_until_ended(other)) == [("completed", None)]


def test_a_successor_can_be_cancelled_and_the_last_of_a_chain_has_successors(slurm, plain):
    status = launch(
        "gate=go", dependents=1, additional_parameters={"no_requeue": True, "job_name": None}
    )
    bystander = launch("x=2", additional_parameters={"hold": True, "job_name": None})
    for number in (1, 2, 3):
        wait_for(
            lambda number=number: (
                len(attempts := orchestrator.info(status.sig).attempts) == number
                and attempts[-1].heartbeat()
            )
        )
        if number == 3:
            script = next(plain.root.glob("outputs/submissions/*/dependent-1/job.sbatch"))
            script.write_text(script.read_text().replace("#SBATCH", "#SBATCH --hold\n#SBATCH", 1))
        shell("scancel", "--signal=USR2", orchestrator.info(status.sig).attempt.heartbeat().job_id)
    waiting = wait_for(
        lambda: (now := orchestrator.info(status.sig)).job_id != now.attempt.spec.job_id and now
    )
    assert (waiting.state, len(waiting.attempts)) == ("pending", 3)
    orchestrator.cancel(status.sig)
    assert (wait_until_ended(status).state, orchestrator.info(bystander.sig).state) == (
        "cancelled",
        "pending",
    )


def test_scancel_in_a_preemptions_grace_time_holds(own_cluster, plain):
    own_cluster("--no-accounting", "PartitionName=slow Nodes=ALL PreemptMode=REQUEUE GraceTime=120")
    plain.write(
        "plain.py",
        """
        import os, time
        from orchestrator.worker.context import current_run
        from orchestrator.worker.signals import Stopped

        def main(cfg):
            run = current_run()
            run.stops_itself = True
            open("started", "w").close()
            while not run.stop.requested:
                time.sleep(0.05)
            open("saving", "w").close()
            while not os.path.exists("saved"):
                time.sleep(0.05)
            raise Stopped
        """,
    )
    status = launch("x=1", partition="slow")
    wait_for((plain.root / "started").exists)
    preempt_all()
    wait_for((plain.root / "saving").exists)
    shell("scancel", status.job_id)
    wait_for(lambda: "CANCELLED AT" in scheduler_log(status.attempt).read_text())
    plain.write("saved", "")
    assert endings(wait_until_ended(status)) == [("cancelled", "interrupted")]


def test_a_job_is_requeued_although_rank_0_has_finished(slurm, plain):
    plain.write(
        "plain.py",
        """
        import os, time

        def main(cfg):
            open(os.environ["RANK"], "w").close()
            time.sleep(600 * int(os.environ["RANK"]))
        """,
    )
    status = launch("x=1", nodes=2)
    wait_for(lambda: all((plain.root / rank).exists() for rank in "01"))
    shell("scancel", "--signal=USR2", status.job_id)
    wait_for(lambda: slurm_state(status.job_id) in ("PENDING", "FAILED"))
    assert status.attempt.exit_record().state == "requeued"


def test_only_rank_0_asks_the_controller_and_it_asks_again(slurm, plain, monkeypatch, tmp_path):
    plain.wrap(
        monkeypatch,
        "squeue",
        f"""
        [ -n "$ORCH_TEST_RANK" ] || exec $REAL "$@"
        echo "$ORCH_TEST_RANK" >> {tmp_path}/calls
        case $(($(wc -l < {tmp_path}/calls) % 3)) in
            1) echo "slurm_load_jobs error: Socket timed out on send/recv operation" >&2
               exit 1 ;;
            2) exit 0 ;;
        esac
        exec $REAL "$@"
        """,
    )
    python = f"bash -c 'ORCH_TEST_RANK=$SLURM_PROCID exec {sys.executable} \"$@\"' orch"
    status = launch("gate=go", nodes=3, python=python)
    wait_until_running(status, rank=2)
    shell("scancel", "--signal=USR2", status.job_id)
    wait_for(
        lambda: (
            orchestrator.info(status.sig).state == "pending"
            and slurm_state(status.job_id) == "PENDING"
        )
    )
    assert set((tmp_path / "calls").read_text().split()) == {"0"}


def test_time_in_which_a_job_is_suspended_is_no_hang(slurm, plain):
    plain.write(
        "plain.py",
        """
        import os, time
        from orchestrator.worker.context import current_run

        def main(cfg):
            run = current_run()
            run.hang_seconds = 3
            while not os.path.exists("go"):
                run.progressed()
                time.sleep(1.5)
        """,
    )
    status = launch("x=1")
    wait_for(status.attempt.stacks.exists)
    shell("scontrol", "suspend", status.job_id)
    since = status.attempt.heartbeat().heartbeat
    wait_for(lambda: time.time() - since > 18)  # Longer than the watchdog and its sentinel wait.
    assert orchestrator.info(status.sig).state == "running"
    shell("scontrol", "resume", status.job_id)
    wait_for(
        lambda: status.attempt.heartbeat().heartbeat > since + 18 or status.attempt.exit_record()
    )
    plain.write("go", "")
    assert endings(wait_until_ended(status)) == [("completed", None)]


def test_a_site_that_picks_partitions_and_hides_jobs(own_cluster, plain, monkeypatch):
    lines = [
        "JobSubmitPlugins=all_partitions",
        "PrivateData=jobs",
        "NodeName=cpu1 NodeAddr=127.0.0.1 Port=1",
    ]
    cluster = own_cluster("--no-accounting", *lines, "PartitionName=cpu Nodes=cpu1 Default=YES")
    status = launch("x=1", gpus=1)
    assert (
        "--partition" not in next(plain.root.glob("outputs/submissions/*/job.sbatch")).read_text()
    )
    assert wait_until_ended(status).state == "completed"

    waiting = launch("x=2", additional_parameters={"hold": True})
    cluster.folder.chmod(0o755)
    with monkeypatch.context() as patch:
        plain.wrap(patch, "squeue", f'exec setpriv --reuid={NOBODY} $REAL "$@"')
        patch.setattr(os, "getuid", lambda: NOBODY)
        seen = orchestrator.info(waiting.sig)
        assert (seen.state, "PrivateData=jobs" in seen.reason) == ("unknown", True)
        assert orchestrator.info(status.sig).state == "completed"
        with suppress(orchestrator.OrchError):
            orchestrator.launch(["x=2"], retry=True)
    assert [len(now.attempts) for now in plain.statuses()] == [1, 1]
    assert orchestrator.info(waiting.sig).state == "pending"


def test_setup_lines_may_say_where_the_ranks_meet(slurm, plain):
    status = wait_until_ended(
        launch(
            "x=1", nodes=2, setup=["export MASTER_ADDR=127.0.0.9 MASTER_PORT=29876 WORLD_SIZE=7"]
        )
    )
    for rank in "01":
        seen = json.loads((status.folder / f"environment{rank}.json").read_text())
        assert [seen[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK")] == [
            "127.0.0.9",
            "29876",
            "2",
            rank,
        ]


def test_a_setup_line_that_fails_fails_the_job_with_its_output(slurm, plain):
    plain.write("site.sh", "false\ntrue\n")
    harmless = [
        "[ -f missing ] && source missing",
        "source site.sh",
        "if false; then",
        "echo",
        "fi",
    ]
    assert wait_until_ended(launch("x=1", setup=harmless)).state == "completed"
    status = wait_until_ended(launch("x=2", setup=[*harmless, "ls /no/such/module", "touch later"]))
    assert status.reason == "setup failed"
    assert "status 2: ls /no/such/module\n" in status.message
    assert "No such file or directory" in status.message
    assert not (plain.root / "later").exists()
    plain.write("config/config.yaml", "x: 0\nslurm: {gpus: 0, setup: [ls /no/such/module]}\n")
    assert "ls /no/such/module" in orch("doctor", "--job", status=1).stdout


def test_gloo_gets_the_interface_that_leads_to_the_other_ranks():
    """In a network of its own, where the host's name is loopback's."""
    if os.getuid() or not shutil.which("ip"):
        unavailable("needs root and iproute2")
    code = "import os; from orchestrator.worker.environment import _export_interface as export"
    code += "; export(['localhost', '192.0.2.7']); print(os.environ['GLOO_SOCKET_IFNAME'])"
    script = "ip link add fast type veth peer other; ip addr add 192.0.2.1/24 dev fast"
    script += "; ip link set fast up; ip link set lo up"
    script += f'; hostname localhost; {sys.executable} -c "{code}"'
    assert (
        subprocess.check_output(["unshare", "--net", "--uts", "sh", "-ec", script], text=True)
        == "fast\n"
    )


@pytest.mark.parametrize(
    "name", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS", "SBATCH_OUTPUT", "SBATCH_ARRAY_INX"]
)
def test_a_variable_that_cannot_be_honoured_is_refused_by_name(slurm, plain, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setenv(name, "other")
        assert name in orch("launch", "x=1", status=2).stderr
    assert plain.statuses() == []


def test_any_line_of_the_script_can_be_dropped(slurm, plain, monkeypatch):
    lines = [
        "nodes",
        "ntasks-per-node",
        "chdir",
        "signal",
        "requeue",
        "open-mode",
        "output",
        "job-name",
        "array",
    ]
    plain.grid(
        "g",
        f"for x in (1, 2):\n    launcher.slurm(additional_parameters={dict.fromkeys(lines)})(x=x)",
    )
    statuses = orchestrator.run_grid("g", monitor=False)
    assert not any(
        "#SBATCH" in path.read_text()
        for path in plain.root.glob("outputs/submissions/*/job.sbatch")
    )
    assert [wait_until_ended(status).state for status in statuses] == ["completed"] * 2


@pytest.mark.parametrize(
    ("anywhere", "ranks", "name", "reason"),
    [
        ("local", 1, "SIGKILL", "killed"),
        ("local", 2, "SIGSEGV", "crashed"),
        ("slurm", 1, "SIGSEGV", "crashed"),
        ("slurm", 2, "SIGKILL", "killed"),
        ("no_accounting", 1, "SIGKILL", "killed"),
        ("no_accounting", 2, "SIGSEGV", "crashed"),
    ],
    indirect=["anywhere"],
)
@pytest.mark.usefixtures("attended")
def test_a_signal_is_named_and_a_crash_is_not_retried(anywhere, plain, ranks, name, reason):
    plain.write(
        "plain.py",
        f"""
        import os, resource, time

        def main(cfg):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            if os.environ["RANK"] == "{ranks - 1}":
                os.kill(os.getpid(), {int(getattr(signal, name))})
            time.sleep(600)
        """,
    )
    status = wait_until_ended(launch("x=1", nodes=ranks))
    assert (status.reason, status.message) == (reason, f"Rank {ranks - 1} was killed by {name}.")
    assert len(launch("x=1", nodes=ranks).attempts) == (1 if reason == "crashed" else 2)
