"""Jobs that end before their worker can say why. Their states are true, and they are retried."""

import shutil
import signal

import psutil
import pytest
from in_process import orch
from support import FIXTURES, shell, slurm_state, wait_for, wait_until_ended

import orchestrator
from orchestrator import run_grid
from orchestrator.backends.base import scheduler_log
from orchestrator.backends.slurm.inside import SlurmJob
from orchestrator.config.resources import Resources
from orchestrator.experiment.attempt import Start
from orchestrator.util import processes

pytestmark = pytest.mark.usefixtures("attended")

HELD = {"additional_parameters": {"hold": True}}


def test_a_waiting_member_of_an_array_is_cancelled_although_accounting_lags(
    slurm, plain, monkeypatch
):
    plain.grid("g", f"for x in range(3):\n    launcher.slurm(**{HELD})(x=x)")
    victim = run_grid("g", monitor=False, silent=True)[1]
    array, token = victim.job_id.partition("_")[0], victim.attempt.spec.token
    plain.wrap(
        monkeypatch, "sacct", f"echo '{array}_[0-2]|PENDING|JobHeldUser|None assigned|g:{token}'"
    )
    shell("scancel", victim.job_id)
    assert plain.states("g") == ["pending", "cancelled", "pending"]


def test_jobs_that_meet_a_crash_of_the_controller_are_retried(own_cluster, plain):
    """One is forgotten. The others' srun finds nobody, at a first start and after a requeue."""
    cluster = own_cluster("--no-accounting", "MessageTimeout=2")
    setup = ['if [ -e "stall$SLURM_JOB_ID" ]; then touch "stalled$SLURM_JOB_ID"; fi']
    setup.append('while [ -e "stall$SLURM_JOB_ID" ]; do sleep 0.05; done')
    plain.grid(
        "g",
        "for x in (1, 2, 3):\n"
        f"    launcher.slurm(nodelist=f'node{{x}}', setup={setup}, **{HELD})(x=x, gate='go')",
    )
    _, first, requeued = run_grid("g", monitor=False, silent=True)
    shell("scontrol", "release", requeued.job_id)
    wait_for(requeued.attempt.heartbeat)
    stalls = [plain.write(f"stall{status.job_id}", "") for status in (first, requeued)]
    shell("scancel", "--signal=USR2", requeued.job_id)
    wait_for(lambda: slurm_state(requeued.job_id) == "PENDING")
    shell("scontrol", "update", f"JobId={requeued.job_id}", "ReqNodeList=node4", "StartTime=now")
    shell("scontrol", "release", first.job_id)
    wait_for(lambda: len(list(plain.root.glob("stalled*"))) == 2)
    cluster.kill("slurmctld")
    for stall in stalls:
        stall.unlink()
    logs = list(plain.root.glob("outputs/submissions/*/0.log"))
    wait_for(lambda: all("Unable to contact" in log.read_text() for log in logs))
    cluster.start_controller(forget=True)
    statuses = plain.statuses("g")
    assert [(status.state, status.reason) for status in statuses] == [("failed", "killed")] * 3
    assert "no record of its job" in statuses[0].message
    assert all("Unable to contact slurm controller" in status.message for status in statuses[1:])
    assert "Submitted 3 XPs" in orch("grid", "g", "--no-monitoring").stderr


@pytest.fixture
def forgotten_start(own_cluster, plain, tmp_path):
    """An XP that trains on node1, while a crashed controller holds its job for node2."""
    cluster = own_cluster("--no-accounting")
    shutil.copy(FIXTURES / "resuming.py", plain.root / "plain.py")
    plain.write(
        "config/config.yaml",
        "{x: 0, steps: 100000, seconds: 0.1, stops_itself: false, slurm: {gpus: 0}}",
    )
    journal = plain.write("journal/0", "")
    [status] = orchestrator.launch(
        slurm={"nodelist": "node1", "setup": ["test ! -e broken"], **HELD}
    )
    cluster.kill("slurmctld")
    shutil.copytree(cluster.folder / "state", tmp_path / "state")
    cluster.start_controller()
    shell("scontrol", "release", status.job_id)
    wait_for(lambda: "saved" in journal.read_text())
    cluster.kill("slurmd-node1")  # Until it reports the job, Slurm doesn't end the first start.
    cluster.kill("slurmctld")
    shutil.copytree(tmp_path / "state", cluster.folder / "state", dirs_exist_ok=True)
    cluster.start_controller()
    shell("scontrol", "update", f"JobId={status.job_id}", "ReqNodeList=node2")
    yield status
    cluster.run("slurmd", "-N", "node1")


def test_a_job_that_the_controller_starts_twice_runs_once_at_a_time(forgotten_start):
    status, first = forgotten_start, wait_for(forgotten_start.attempt.heartbeat)
    shell("scontrol", "release", status.job_id)
    second = wait_for(lambda: (latest := status.xp.latest()).number > 1 and latest.heartbeat())
    assert not processes.is_alive(first.process)
    assert (second.job_id, second.hosts) == (first.job_id, ["node2"])
    assert "stops without writing" in status.attempt.log().read_text()


def test_a_signal_does_not_start_a_job_beside_a_worker_that_is_slow_to_stop(forgotten_start):
    status, first = (
        forgotten_start,
        psutil.Process(wait_for(forgotten_start.attempt.heartbeat).process["pid"]),
    )
    first.suspend()
    try:
        shell("scontrol", "release", status.job_id)
        second = wait_for(lambda: (latest := status.xp.latest()).number > 1 and latest)
        shell("scancel", "--signal=TERM", f"{status.job_id}.0")
        assert wait_for(second.heartbeat).started - second.spec.created > 9
    finally:
        first.resume()


def test_a_worker_is_running_although_a_second_start_of_its_job_has_failed(forgotten_start, plain):
    plain.write("broken", "")
    shell("scontrol", "release", forgotten_start.job_id)
    wait_for(lambda: slurm_state(forgotten_start.job_id) == "FAILED")
    assert plain.states() == ["running"]


def test_a_job_whose_srun_is_killed_is_killed(slurm, plain):
    [status] = orchestrator.launch(
        slurm={"python": "sh -c 'touch started; sleep 600'", "setup": ["echo $$ > script"]}
    )
    wait_for((plain.root / "started").exists)
    [srun] = psutil.Process(int((plain.root / "script").read_text())).children()
    srun.kill()
    assert wait_until_ended(status, 180).reason == "killed"


def test_a_job_that_is_told_to_stop_before_its_worker_listens_is_retried(slurm, plain):
    """As in a preemption's grace time. Slurm doesn't requeue a job that ends by itself in it."""
    [status] = orchestrator.launch(slurm={"python": "sh -c 'touch started; exec sleep 600'"})
    wait_for((plain.root / "started").exists)
    shell("scancel", "--signal=TERM", f"{status.job_id}.0")
    assert (wait_until_ended(status, 180).reason, wait_until_ended(status, 180).message) == (
        "killed",
        "Rank 0 was killed by SIGTERM.",
    )
    assert orchestrator.launch(slurm=HELD)[0].state == "pending"


def test_a_job_that_slurm_is_still_signalling_is_not_cancelled(slurm, plain, monkeypatch):
    plain.wrap(monkeypatch, "squeue", 'set -o pipefail; $REAL "$@" | sed s/RUNNING/SIGNALING/')
    [status] = orchestrator.launch(["gate=go"])
    wait_for(status.attempt.heartbeat)
    shell("scancel", "--signal=TERM", f"{status.job_id}.0")
    assert wait_for(status.attempt.exit_record).state == "requeued"


@pytest.mark.parametrize(
    ("notice", "ending"),
    [
        ("CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION", ("requeued", "preempted")),
        ("FAILED (non-zero exit code or other failure mode)", ("failed", "killed")),
        (None, ("cancelled", "interrupted")),
    ],
)
def test_a_worker_believes_its_own_output_where_the_controller_has_forgotten(
    slurm, plain, monkeypatch, notice, ending
):
    plain.wrap(monkeypatch, "squeue", 'set -o pipefail; $REAL "$@" | sed s/RUNNING/COMPLETING/')
    of_earlier_start = (
        "echo '*** JOB 1 ON node1 CANCELLED AT 2025-01-01T00:00:00 DUE TO PREEMPTION ***'"
    )
    [status] = orchestrator.launch(["gate=go"], slurm={"setup": [of_earlier_start]})
    worker = wait_for(status.attempt.heartbeat).process
    with scheduler_log(status.attempt).open("a") as output:
        output.write(f"slurmstepd: error: *** JOB 1 ON node1 {notice} ***\n" if notice else "")
    processes.send(worker, signal.SIGTERM)
    recorded = wait_for(status.attempt.exit_record)
    assert (recorded.state, recorded.reason) == ending


def test_a_forgotten_job_whose_worker_had_begun_was_killed(slurm, plain, monkeypatch):
    [status] = orchestrator.launch(slurm={"setup": ["exit 3"]})
    assert wait_until_ended(status, 180).reason == "never started"
    status.attempt.begin(Start(status.job_id, 0))
    for command in ("squeue", "sacct"):
        plain.wrap(monkeypatch, command, "true")
    assert wait_until_ended(status, 180).reason == "killed"


def test_a_node_that_srun_cannot_reach_has_failed(own_cluster, plain):
    cluster = own_cluster("--no-accounting", "MessageTimeout=2")
    setup = ["touch stalled", "until [ -e go ]; do sleep 0.05; done"]
    [status] = orchestrator.launch(slurm={"setup": setup, "nodelist": "node1"})
    wait_for((plain.root / "stalled").exists)
    cluster.kill("slurmd-node1")
    plain.write("go", "")
    wait_for(lambda: "Task launch" in scheduler_log(status.attempt).read_text())
    cluster.run("slurmd", "-N", "node1")
    now = wait_until_ended(status, 180)
    assert (now.state, now.reason, now.derived.nodes) == ("failed", "node failure", ["node1"])


@pytest.mark.parametrize("row", ["RUNNING|None", "REQUEUED|BeginTime"])
def test_what_accounting_says_of_a_live_job_is_no_cause_of_a_requeue(
    slurm, plain, monkeypatch, row
):
    [status] = orchestrator.launch(["x=1"], slurm=HELD)
    plain.wrap(
        monkeypatch, "sacct", f"echo '{status.job_id}|{row}|node1|g:{status.attempt.spec.token}'"
    )
    assert SlurmJob(Resources()).earlier_exit(status.attempt).reason == "the scheduler requeued it"
