"""`orch gc` on XPs that have really run."""

from gc_shelf import epochs_left, gc, names

import orchestrator
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.xp import XP


def test_a_run_that_failed_at_once_goes_and_one_that_finished_stays(plain):
    plain.write("pyproject.toml", '[tool.orch]\nmain = "writes_nothing:main"\n')
    plain.write("writes_nothing.py", "def main(cfg):\n    assert not cfg.fail\n")
    failed, finished = (orchestrator.run([f"fail={fails}"]) for fails in ("true", "false"))
    assert names(gc("--xps", "--yes")["items"]) == [failed.sig]
    assert [status.sig for status in plain.statuses()] == [finished.sig]


def test_a_trained_xp_opens_and_resumes_afterwards(project):
    xp = XP(orchestrator.run(["optim.epochs=3", "checkpoint.keep_last=9"]).folder)
    before = orchestrator.get_solver_from_sig(xp.sig).measure("valid")
    assert gc("--checkpoints", "--yes")["freed"] > 0
    assert len(epochs_left(xp)) <= 2
    assert orchestrator.get_solver_from_sig(xp.sig).measure("valid") == before
    (xp.latest().folder / "ending.json").unlink()
    xp.latest().end(ExitRecord("failed", "killed"))
    again = orchestrator.run(["optim.epochs=3"])
    assert again.state == "completed"
    assert again["attempts"][-1]["loaded"]["epoch"] == 3
