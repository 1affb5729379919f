"""An XP has one writer at a time, also when that is `orch run`."""

import json
import os
import signal

import psutil
from in_process import orch
from support import wait_for

import orchestrator


def test_a_second_writer_is_refused_until_the_holder_dies(fake_backend, plain):
    holder = plain.start("run", "gate=go")
    wait_for(
        lambda: (
            plain.statuses()
            and plain.statuses()[0].attempt
            and plain.statuses()[0].attempt.heartbeat()
        )
    )
    assert (
        f"held by `orch run` (process {holder.pid} on " in orch("run", "gate=go", status=2).stderr
    )
    assert "Nothing to submit" in orch("launch", "gate=go", "--no-tail").stderr
    holder.kill()
    holder.wait()
    [status] = orchestrator.launch(["gate=go"])
    assert len(status.attempts) == 2
    assert f"held by fake job {status.job_id}" in orch("run", "gate=go", status=2).stderr


def test_a_holder_that_comes_back_from_the_dead_cannot_write(plain):
    plain.write(
        "plain.py",
        """
        import os, signal

        def main(cfg):
            from dora import get_xp

            get_xp().link.push_metrics({"by": "the dead"})
            os.kill(os.getpid(), signal.SIGSTOP)
            while True:
                get_xp().link.push_metrics({"by": "the dead"})
        """,
    )
    dead = plain.fork("run")
    wait_for(lambda: psutil.Process(dead.pid).status() == psutil.STATUS_STOPPED)
    [status] = plain.statuses()
    assert status.history == [{"by": "the dead"}]
    # As another machine sees it, long after its last heartbeat.
    for name, changes in {
        "attempt.json": {"place": "elsewhere"},
        "pulse.json": {"heartbeat": 1.0},
    }.items():
        path = status.attempt.folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    plain.write(
        "plain.py",
        """
        from orchestrator.worker.context import current_run

        def main(cfg):
            (current_run().xp.folder / "history.json").write_text('[{"by": "the living"}]')
        """,
    )
    plain.orch("run", "--code", "today")
    records = {path: path.read_bytes() for path in status.folder.rglob("*.json")}
    os.kill(dead.pid, signal.SIGCONT)
    assert dead.wait() == 1
    assert "stops without writing" in dead.output.read_text()
    assert {path: path.read_bytes() for path in status.folder.rglob("*.json")} == records
    assert plain.statuses()[0].history == [{"by": "the living"}]
