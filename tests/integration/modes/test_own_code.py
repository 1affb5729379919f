"""A trained XP is evaluated, exported and opened with the code that trained it."""

import shutil
import sys

import pytest
import torch
from in_process import orch
from support import train

import orchestrator
from orchestrator.errors import UsageError


def forget_probe(project):
    sys.modules.pop("probe", None)
    shutil.rmtree(project.root / "__pycache__", ignore_errors=True)


@pytest.fixture
def edited(project):
    """An XP with what it gave before its model's code was changed."""
    forget_probe(project)
    status = train("optim.epochs=1")
    loss = orchestrator.evaluate(status, name="before").metrics["loss"]
    [predicted] = orchestrator.predict(status, ["1,2,3,4"]).predictions
    project.write(
        "probe.py", (project.root / "probe.py").read_text().replace("nn.Tanh()", "nn.ReLU()")
    )
    forget_probe(project)
    yield status, loss, predicted["output"]
    forget_probe(project)


def test_modes_and_their_jobs_run_the_xps_own_code_and_todays_result_is_stored_apart(
    project, edited
):
    status, loss, output = edited
    today = orchestrator.evaluate(status, code="today")
    assert orchestrator.evaluate(status).metrics["loss"] == loss != today.metrics["loss"]
    assert orchestrator.evaluate(status, submit=True).metrics["loss"] == loss
    assert orchestrator.evaluate(status, name="before", code="today").name == "before_today"
    [row] = orchestrator.ls(
        columns="eval.default.loss,eval.default_today.loss,eval.before.loss"
    ).rows
    assert [row[f"eval.{name}.loss"] for name in ("default", "default_today", "before")] == [
        loss,
        today.metrics["loss"],
        loss,
    ]
    assert orchestrator.predict(status, ["1,2,3,4"]).predictions[0]["output"] == output
    assert (
        orchestrator.predict(status, ["1,2,3,4"], code="today").predictions[0]["output"] != output
    )
    orchestrator.export(status, "model.pt2")
    assert torch.export.load("model.pt2").module()(torch.tensor([[1.0, 2, 3, 4]] * 2))[
        0
    ].item() == pytest.approx(output)


def test_a_notebook_gets_todays_code_and_is_told_which_files_differ(project, edited, capsys):
    status, loss, _ = edited
    assert orchestrator.get_solver_from_sig(status.sig).measure("valid")["loss"] != loss
    assert "probe.py changed since it trained" in capsys.readouterr().err
    todays_module = sys.modules["probe"]
    assert orchestrator.get_solver_from_sig(status.sig, code="own").measure("valid")["loss"] == loss
    assert sys.modules["probe"] is todays_module


def test_todays_code_never_passes_for_code_that_is_gone(project, edited):
    shutil.rmtree(project.root / "outputs/snapshots")
    with pytest.raises(UsageError, match=r"probe\.py changed since.*--code today"):
        orchestrator.evaluate(edited[0])


def test_an_evaluation_is_stale_once_its_data_changes(project, custom):
    project.write("test.txt", "1")
    body = (
        "    def evaluate(self):\n"
        "        return {'size': float(open(self.cfg.datasource.evaluate).read())}\n"
    )
    status = train("optim.epochs=1", "evaluate.every=0", custom(body))
    orchestrator.evaluate(status, "test.txt")
    assert "stale" not in orchestrator.ls(columns="eval.test.size").rows[0]
    project.write("test.txt", "2")
    assert orchestrator.ls(columns="eval.test.size").rows[0]["stale"] is True
    assert "stale: the data in test.txt has changed" in orch("info", status.sig).stdout
    assert project.statuses()[0].stale == []


def test_code_that_only_evaluating_imports_is_the_xps_own_too(project, custom):
    project.write("scoring.py", "SCORE = 1\n")
    body = (
        "    def evaluate(self):\n        import scoring\n        return {'score': scoring.SCORE}\n"
    )
    status = train("optim.epochs=1", "evaluate.every=0", custom(body))
    project.write("scoring.py", "SCORE = 22\n")
    done = orch("eval", status.sig)
    assert "score=1," in done.stdout and "is stale: scoring.py has changed" in done.stderr
    assert orchestrator.ls(columns="eval.default.score").rows[0]["stale"] is True
    assert orchestrator.get_solver_from_sig(status.sig, code="own").evaluate() == {"score": 1}
