"""Several ranks on this machine."""

import socket

from support import launch, steps_taken, wait_for

import orchestrator

ENDLESS = "optim.updates_per_epoch=1000000"


def test_a_cancelled_local_job_on_two_ranks_saves(project):
    status = launch(ENDLESS, gpus=2)
    wait_for(lambda: len(steps_taken(status)) >= 3)
    [status] = orchestrator.cancel(status.sig)
    assert (status.state, status.reason) == ("cancelled", "by request")
    assert orchestrator.get_solver_from_xp(status).global_step == steps_taken(status)[-1]


def test_machines_with_different_xp_folders_say_so(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "LOCAL_RANK": "0",
    }
    ranks = [
        project.fork("run", env=shared | {"RANK": rank, "ORCH_DIR": f"{project.root}/disk{rank}"})
        for rank in ("0", "1")
    ]
    for rank in ranks:
        assert rank.wait() == 1
        assert "don't see the same XP folder" in rank.output.read_text()
