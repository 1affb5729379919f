"""`should_stop()` in a `main` and in a command, with real signals and without torch."""

import signal
import sys

import pytest
from in_process import orch
from support import launch, wait_for, wait_until_ended

import orchestrator

LOOP = """
import os, signal, sys, time
from pathlib import Path
import orchestrator

def main(cfg=None):
    rank, step = int(os.environ.get("RANK", 0)), 0
    while not orchestrator.should_stop():
        step += 1
        time.sleep(0.002 if rank else 0.01)  # Nothing keeps the ranks in step.
        if step == 20 and rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.3)  # A save, which the worker has to wait for.
    assert orchestrator.should_stop() and "torch" not in sys.modules
    Path(f"../saved{rank}").write_text(str(step))
    return 1.0

if __name__ == "__main__":
    main()
"""


def test_it_is_false_outside_a_job():
    handler = signal.getsignal(signal.SIGTERM)
    assert orchestrator.should_stop() is False
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_stop_at_the_same_call_and_a_return_is_no_completion(plain, ranks):
    plain.write("plain.py", LOOP)
    status = wait_until_ended(launch(tasks_per_node=ranks))
    assert (status.state, status.metrics) == ("cancelled", {})
    [step] = {(plain.root.parent / f"saved{rank}").read_text() for rank in range(ranks)}
    assert int(step) >= 20


def test_a_command_that_returns_after_true_has_not_completed(plain):
    plain.write("loop.py", LOOP)
    orch("sweep", "--", sys.executable, "loop.py", status=1)
    assert plain.states() == ["cancelled"]
    assert (plain.root.parent / "saved0").read_text() == "20"


def test_code_that_asks_no_more_is_ended_when_its_time_is_up(plain):
    plain.write(
        "plain.py",
        """
        import time
        import orchestrator
        from orchestrator.worker.context import current_run

        def main(cfg):
            orchestrator.should_stop()
            current_run().stop.requested = True  # As the monitor does near the time limit.
            time.sleep(600)
        """,
    )
    status = launch(signal_delay_s=1)
    wait_for(lambda: not orchestrator.info(status.sig).live, 60)
    assert "has not stopped in time" in status.attempt.log().read_text()
