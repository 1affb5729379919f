"""States that stay true when Slurm lags, forgets or is down."""

import json

import pytest
from in_process import files_under, orch
from support import live_jobs, shell, slurm_state, wait_for

import orchestrator
from orchestrator import run_grid

pytestmark = pytest.mark.usefixtures("attended")

HELD = "additional_parameters={'hold': True}"
EACH_KIND = """
    launcher(x=1)
    launcher(fail=True)
    launcher.slurm(setup=["exit 3"])(x=2)
    launcher(x=3, gate="never")
    launcher(x=4, gate="never")
    """
ENDED = [
    ("completed", None),
    ("failed", "exception"),
    ("failed", "never started"),
    ("failed", "killed"),
]


def outcomes(sandbox, grid="g"):
    return [(status.state, status.reason) for status in sandbox.statuses(grid)]


def end_in_each_way(sandbox):
    sandbox.grid("g", EACH_KIND)
    *_, killed, cancelled = run_grid("g", monitor=False, silent=True)
    shell("kill", "-9", str(wait_for(killed.attempt.heartbeat).process["pid"]))
    wait_for(cancelled.attempt.heartbeat)
    shell("scancel", cancelled.job_id)
    wait_for(lambda: not any(status.live for status in sandbox.statuses("g")))
    return [*ENDED, ("cancelled", "interrupted")]


@pytest.mark.parametrize(
    "accounting", [[], ["--no-accounting"]], ids=["accounting", "no accounting"]
)
def test_states_outlast_slurms_memory_and_its_job_ids(own_cluster, plain, accounting):
    cluster = own_cluster(*accounting)
    expected = end_in_each_way(plain)
    assert outcomes(plain) == expected
    cluster.kill("slurmctld")
    cluster.start_controller(forget=True)
    assert shell("squeue", "--noheader", "--states=all") == ""
    assert outcomes(plain) == expected

    strangers = [shell("sbatch", "--parsable", "--hold", "--array=0-3", "--wrap=true")]
    strangers += [shell("sbatch", "--parsable", "--hold", "--wrap=true") for _ in range(5)]
    assert {status.job_id.partition("_")[0] for status in plain.statuses("g")} <= set(strangers)
    assert outcomes(plain) == expected
    orch("grid", "g", "--cancel")
    assert set(shell("squeue", "--noheader", "--states=all", "--format=%T").split()) == {"PENDING"}


def test_a_lagging_sacct_neither_hides_a_new_job_nor_revives_an_old_one(slurm, plain, monkeypatch):
    plain.wrap(monkeypatch, "sacct", '$REAL "$@" | sed -E "s/^([^|]*)[|][^|]*/\\1|RUNNING/"')
    plain.grid(
        "g",
        f"launcher.slurm(setup=['exit 3'])(x=1)\nlauncher.slurm({HELD})(x=2)",
    )
    dead, _ = run_grid("g", monitor=False, silent=True)
    wait_for(lambda: slurm_state(dead.job_id) == "FAILED")
    wait_for(
        lambda: (
            "RUNNING"
            in shell(
                "sacct",
                "--noheader",
                "--parsable2",
                "--format=JobID,State",
                f"--jobs={dead.job_id}",
            )
        )
    )
    plain.wrap(monkeypatch, "squeue", 'set -o pipefail; $REAL "$@" | sed /FAILED/d')
    assert outcomes(plain) == [("failed", "never started"), ("pending", "JobHeldUser")]


def test_the_number_of_scheduler_calls_is_fixed(any_slurm, plain, monkeypatch, tmp_path):
    plain.grid(
        "g",
        f"for x in range(40):\n    launcher.slurm(time=1 + x % 4, {HELD})(x=x)",
    )
    statuses = run_grid("g", monitor=False, silent=True)
    shell("scancel", *[status.job_id for status in statuses[:9]])
    for command in ("squeue", "sacct", "scontrol", "sinfo"):
        plain.wrap(monkeypatch, command, f'echo {command} >>{tmp_path}/calls; exec $REAL "$@"')
    assert plain.states("g") == ["cancelled"] * 9 + ["pending"] * 31
    assert (tmp_path / "calls").read_text().split() in (["squeue"], ["squeue", "sacct"])

    def calls_of(**options):
        (tmp_path / "calls").write_text("")
        waiting = [str(row) for row in range(9, 40)]
        outcome = run_grid("g", patterns=waiting, monitor=False, silent=True, **options)
        assert [status.job_id for status in outcome] == [status.job_id for status in statuses[9:]]
        return (tmp_path / "calls").read_text().split()

    assert calls_of() == ["squeue"]
    assert "sacct" not in calls_of(cancel=True)


def test_a_renamed_job_is_still_known(slurm, plain):
    [status] = orchestrator.launch(slurm={"additional_parameters": {"hold": True}})
    shell("scontrol", "update", f"JobId={status.job_id}", "JobName=mine|now")
    assert plain.states() == ["pending"]


def test_a_failed_job_that_slurm_requeues_is_pending_and_not_submitted_again(slurm, plain):
    plain.grid("g", "launcher(fail=True)")
    [status] = run_grid("g", silent=True)
    shell("scontrol", "requeuehold", status.job_id)
    assert outcomes(plain) == [("pending", "requeued: exception")]
    assert "Nothing to submit" in orch("grid", "g", "--retry", "--no-monitoring").stderr
    assert live_jobs(plain, "slurm") == {status.sig: 1}


def test_with_the_controller_down_nothing_is_known_or_changed(own_cluster, plain):
    cluster = own_cluster("--no-accounting", "MessageTimeout=2")
    plain.grid(
        "g",
        f"launcher(x=1)\nlauncher(gate='go')\nlauncher.slurm({HELD})(x=2)",
    )
    _, running, _ = before = run_grid("g", monitor=False, silent=True)
    wait_for(
        lambda: (
            plain.states("g") == ["completed", "running", "pending"] and running.attempt.heartbeat()
        )
    )
    watcher = plain.start("grid", "g", "--interval", 0.01)
    wait_for(lambda: "running" in watcher.output.read_text())
    cluster.kill("slurmctld")
    wait_for(lambda: "unknown" in watcher.output.read_text())

    def records():
        return {
            path: held
            for path, held in files_under(plain.root / "outputs").items()
            if "pulse" not in path.name
        }

    stored = records()
    refused = orch("grid", "g", "--retry", "--replace", "--json", status=1)
    assert [record["state"] for record in json.loads(refused.stdout)] == [
        "completed",
        "unknown",
        "unknown",
    ]
    assert "Nothing was changed" in refused.stderr
    assert "No job was cancelled" in orch("cancel", running.sig, status=1).stderr
    orch("grid", "g", "--clear", "--yes", status=1)
    orch("run", "gate=go", status=2)
    plain.grid("g", "launcher(x=9)")
    orch("grid", "g", "--yes", status=1)
    assert records() == stored

    cluster.start_controller()
    wait_for(lambda: plain.states("g") == ["completed", "running", "pending"])
    assert [status.job_id for status in plain.statuses("g")] == [status.job_id for status in before]
    assert watcher.poll() is None
