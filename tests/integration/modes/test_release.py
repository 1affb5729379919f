"""A mode's attempt as version 0.1 stored it, which names a module that has since moved."""

import json
import shutil
import sys

import frozen
import pytest
from in_process import orch

from orchestrator.experiment.attempt import Attempt
from orchestrator.worker.execute import execute
from orchestrator.worker.signals import StopFlag


def test_a_task_that_the_release_has_queued_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    root, _ = frozen.unpack("96db690", "solver", tmp_path)
    monkeypatch.chdir(root)
    [folder] = root.glob("outputs/xps/*/attempts/eval.*")
    attempt = Attempt.read(folder)
    assert attempt.spec.main == "orchestrator.training.modes.entry:main"

    def evaluations():
        return json.loads(orch("info", attempt.xp_folder.name, "--json").stdout)["evaluations"]

    loss = evaluations()["default"]["metrics"]["loss"]
    shutil.rmtree(attempt.xp_folder / "evaluations")
    for path in folder.iterdir():
        if path.name != "attempt.json":
            path.unlink()

    assert execute(attempt, StopFlag(), own_process=False) == 0
    assert attempt.exit_record().state == "completed"
    assert evaluations()["default"]["metrics"]["loss"] == pytest.approx(loss, rel=1e-4)
