"""`orch gc` on real Slurm."""

from gc_shelf import GcShelf, gc, names
from support import slurm_state

import orchestrator
from orchestrator.experiment.attempt import ExitRecord


def test_with_the_controller_down_nothing_that_might_be_live_goes(own_cluster, plain):
    shelf = GcShelf(plain)
    cluster = own_cluster("--no-accounting", "MessageTimeout=2")
    [held] = orchestrator.launch(["x=1"], slurm={"additional_parameters": {"hold": True}})
    ending, long_done = (
        shelf.xp("ending"),
        shelf.xp("long done", state="completed", backend="slurm", place="sandbox", job_id="1"),
    )
    shelf.attempt(ending, backend="slurm", place="sandbox", job_id="2").end(
        ExitRecord("failed", time=0)
    )
    cluster.kill("slurmctld")
    garbage = gc(*shelf.store.sigs(), "--yes")
    assert names(garbage["items"]) == [long_done.sig]
    assert names(garbage["kept"]) == sorted([held.sig, ending.sig])
    assert [problem.check for problem in orchestrator.doctor(job=True).problems] == [
        "controller",
        "job",
    ]
    cluster.start_controller()
    assert slurm_state(held.job_id) == "PENDING"
