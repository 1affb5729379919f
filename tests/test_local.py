import json
import os
import signal

import psutil
from support import wait_for

from orchestrator import cancel, launch, run_grid


def runners(sandbox):
    processes = psutil.process_iter(["cmdline"])
    return [
        p
        for p in processes
        if "local.runner" in (line := " ".join(p.info["cmdline"] or [])) and str(sandbox.root) in line
    ]


def environment(status):
    path = status.folder / "environment0.json"
    return json.loads(wait_for(lambda: path.exists() and path.read_text()))


def test_the_queue_is_bounded_survives_its_runner_and_exits_when_idle(plain):
    plain.grid("g", "for x in range(3):\n    launcher(x=x, gate=f'go{x}')")
    plain.orch("grid", "g", "--no-monitoring", env={"A_SECRET": "hunter2"})
    wait_for(lambda: plain.states("g") == ["running", "running", "pending"])
    first = environment(plain.statuses("g")[0])
    assert (first["A_SECRET"], first["OMP_NUM_THREADS"]) == ("hunter2", "1")
    stored = [path for path in (plain.root / "outputs").rglob("*") if path.is_file() and "environment" not in path.name]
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
        plain.orch("launch", f"x={x}", f"gate=go{x}", "--gpus", 1, "--no-tail")
    wait_for(lambda: plain.states() == ["running", "running", "pending"])
    assert [environment(status)["CUDA_VISIBLE_DEVICES"] for status in plain.statuses()[:2]] == ["3", "5"]
    (plain.root / "go1").touch()
    assert environment(plain.statuses()[2])["CUDA_VISIBLE_DEVICES"] == "5"


def test_a_killed_job_shows_as_failed_and_the_next_grid_restarts_it(plain):
    plain.grid("g", "launcher(gate='go')")
    [status] = run_grid("g", monitor=False, silent=True)
    os.kill(wait_for(status.attempt.pulse).process["pid"], signal.SIGKILL)
    wait_for(lambda: plain.states() == ["failed"])
    assert plain.statuses()[0].reason == "killed"
    (plain.root / "go").touch()
    [status] = run_grid("g", silent=True)
    assert (status.state, len(status.attempts)) == ("completed", 2)


def test_a_cancelled_job_that_never_stops_is_killed(plain, monkeypatch):
    monkeypatch.setattr("orchestrator.experiment.attempt.KILL_AFTER_SECONDS", 1)
    [status] = launch(["gate=never"])
    worker = psutil.Process(wait_for(status.attempt.pulse).process["pid"])
    worker.suspend()
    [stopped] = cancel(status.sig)
    assert (stopped.state, stopped.reason, stopped.live) == ("cancelled", "by request", False)
    wait_for(lambda: not worker.is_running())
