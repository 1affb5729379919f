"""A worker that the local queue has lost."""

from support import wait_for

import orchestrator


def test_a_worker_that_the_queue_has_lost_is_running_while_it_lives(plain):
    [status] = orchestrator.launch(["gate=go"])
    wait_for(status.attempt.heartbeat)
    [entry] = plain.root.glob("outputs/queue/*/started/[0-9]*")
    entry.unlink()
    assert plain.states() == ["running"]
    assert orchestrator.cancel(status.sig)[0].state == "cancelled"
