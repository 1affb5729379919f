"""The local queue: its runners, and the environment that a job gets."""

import json
import os
import shutil
import signal
import stat

import psutil
import pytest
from local_queue import (
    environment,
    kill_runners,
    orch_in,
    private_files,
    runners,
    stored_environments,
)
from support import wait_for

from orchestrator import cancel, launch, run_grid


@pytest.fixture
def queued(plain, monkeypatch):
    """The grid `g`, submitted with CORPUS=full. One job runs until `../go` exists, one waits."""
    monkeypatch.setenv("ORCH_LOCAL_CPUS", "1")
    plain.grid("g", f"launcher(x=1, gate='{plain.root.parent}/go')\nlauncher(x=2)")
    before = os.umask(0o027)
    orch_in(plain, "grid", "g", "--no-monitoring", CORPUS="full")
    os.umask(before)
    environment(plain.statuses("g")[0])
    return plain


def test_the_queue_is_bounded_survives_its_runner_and_exits_when_idle(plain):
    plain.grid("g", "for x in range(3):\n    launcher(x=x, gate=f'go{x}')")
    orch_in(plain, "grid", "g", "--no-monitoring", A_SECRET="hunter2")
    wait_for(lambda: plain.states("g") == ["running", "running", "pending"])
    first = environment(plain.statuses("g")[0])
    assert (first["A_SECRET"], first["OMP_NUM_THREADS"]) == ("hunter2", "1")
    stored = [
        path
        for path in (plain.root / "outputs").rglob("*")
        if path.is_file() and "environment" not in path.name
    ]
    assert not [path for path in stored if b"hunter2" in path.read_bytes()]

    [runner] = runners(plain)
    runner.kill()
    wait_for(lambda: not runners(plain))
    assert plain.states("g") == ["running", "running", "pending"]
    (plain.root / "go0").touch()
    wait_for(lambda: plain.states("g") == ["completed", "running", "running"])
    (plain.root / "go1").touch()
    (plain.root / "go2").touch()
    wait_for(lambda: plain.states("g") == ["completed"] * 3 and not runners(plain))
    assert not os.path.exists(first["TMPDIR"])


def test_each_job_gets_its_own_gpus(plain, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    for x in range(3):  # Separate commands share the machine too.
        orch_in(plain, "launch", f"x={x}", f"gate=go{x}", "--gpus", 1, "--no-tail")
    wait_for(lambda: plain.states() == ["running", "running", "pending"])
    assert [environment(status)["CUDA_VISIBLE_DEVICES"] for status in plain.statuses()[:2]] == [
        "3",
        "5",
    ]
    (plain.root / "go1").touch()
    assert environment(plain.statuses()[2])["CUDA_VISIBLE_DEVICES"] == "5"


@pytest.mark.usefixtures("attended")
def test_a_killed_job_shows_as_failed_and_the_next_grid_restarts_it(plain):
    plain.grid("g", "launcher(gate='go')")
    [status] = run_grid("g", monitor=False, silent=True)
    os.kill(wait_for(status.attempt.heartbeat).process["pid"], signal.SIGKILL)
    wait_for(lambda: plain.states() == ["failed"])
    assert plain.statuses()[0].reason == "killed"
    (plain.root / "go").touch()
    [status] = run_grid("g", silent=True)
    assert (status.state, len(status.attempts)) == ("completed", 2)


def test_a_cancelled_job_that_never_stops_is_killed(plain, monkeypatch):
    monkeypatch.setattr("orchestrator.experiment.attempt.KILL_AFTER_SECONDS", 1)
    [status] = launch(["gate=never"])
    worker = psutil.Process(wait_for(status.attempt.heartbeat).process["pid"])
    worker.suspend()
    [stopped] = cancel(status.sig)
    assert (stopped.state, stopped.reason, stopped.live) == ("cancelled", "by request", False)
    wait_for(lambda: not worker.is_running())


def test_after_its_runner_died_a_job_gets_its_submitters_environment_and_not_the_readers(queued):
    [stored] = stored_environments()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (stored, stored.parents[2])] == [
        0o600,
        0o700,
    ]
    kill_runners(queued)
    (queued.root.parent / "go").touch()
    orch_in(queued, "status", CORPUS="toy", OF_THE_READER="1")
    second = queued.statuses("g")[1]
    assert environment(second)["CORPUS"] == "full"
    assert "OF_THE_READER" not in environment(second)
    assert stat.S_IMODE((second.folder / "environment0.json").stat().st_mode) == 0o640
    wait_for(lambda: queued.states("g") == ["completed"] * 2 and not runners(queued))
    assert private_files() == []


def test_without_its_environment_a_job_waits_says_why_and_holds_up_no_other(queued):
    kill_runners(queued)
    shutil.rmtree(os.environ["XDG_STATE_HOME"])
    (queued.root.parent / "go").touch()
    orch_in(queued, "launch", "x=3")
    waiting = queued.statuses("g")[1]
    assert waiting.state == "pending"
    assert "is gone; `orch grid`" in waiting.reason
    assert not waiting.attempt.start()

    queued.write("plain.py", "raise SystemExit('half edited')")
    _, record = json.loads(orch_in(queued, "grid", "g", "--json", CORPUS="again").stdout)
    assert [attempt["state"] for attempt in record["attempts"]] == ["unsubmitted", "completed"]
    assert environment(waiting)["CORPUS"] == "again"


def test_a_cancelled_job_leaves_no_environment_behind(queued):
    kill_runners(queued)
    orch_in(queued, "cancel", "g")
    assert queued.states("g") == ["cancelled"] * 2
    wait_for(lambda: not runners(queued))
    assert stored_environments() == []


def test_the_jobs_of_a_renamed_project_wait_and_run_in_its_new_place(queued, monkeypatch):
    old = queued.root
    queued.root = old.rename(old.with_name("renamed"))
    monkeypatch.chdir(queued.root)
    assert "its project has moved; `orch grid`" in queued.statuses("g")[1].reason
    wait_for(lambda: queued.states("g") == ["failed", "pending"] and not stored_environments())
    (old.parent / "go").touch()
    assert [status.state for status in run_grid("g", silent=True)] == ["completed"] * 2
    assert not old.exists()


def test_a_job_that_left_the_queue_just_as_its_project_moved_is_submitted_again(
    queued, monkeypatch
):
    kill_runners(queued)
    [entry] = queued.root.glob("outputs/queue/*/waiting/[0-9]*")
    entry.unlink()
    queued.root = queued.root.rename(queued.root.with_name("renamed"))
    monkeypatch.chdir(queued.root)
    assert queued.states("g")[1] == "new"
    queued.write("plain.py", "raise SystemExit('half edited')")
    assert run_grid("g", patterns=["1"], silent=True)[0].state == "completed"
