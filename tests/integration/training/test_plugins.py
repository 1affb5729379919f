"""Plugins of the config and of other packages."""

import sys

import pytest
import torch
from in_process import orch
from support import REPOSITORY, shell, train, without_timings

import orchestrator
from orchestrator import get_solver_from_xp
from orchestrator.config import plugin_names

SOURCE = """
import weakref

import probe
from orchestrator import Plugin

events = []


class Witness(Plugin):
    def __init__(self, size=16):
        self.size, self.steps = size, 0

    def supply_datasets(self, solver):
        return {"train": probe.Points(self.size, 0)}

    def after_model(self, solver, model):
        self.model = weakref.ref(other := probe.Net(3, 0, False))
        return other

    def after_step(self, solver):
        self.steps += 1
        events.append("after_step")

    def after_training(self, xp, cfg):
        epochs = len(xp.history()), cfg.optim.epochs
        events.append(("after_training", self.model(), self.steps, *epochs))

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


for name in "on_start on_epoch_start before_step on_epoch_end on_checkpoint on_end".split():
    setattr(Witness, name, lambda self, solver, *more, name=name: events.append(name))


class Meddler(Witness):
    automatic = True


class Vague(Plugin):
    def after_model(self, solver, model):
        return "done"
"""


@pytest.fixture
def witness(project, monkeypatch):
    project.write("witness.py", SOURCE)
    monkeypatch.syspath_prepend(project.root)
    sys.modules.pop("witness", None)
    plugin_names.installed.cache_clear()
    yield __import__("witness")
    plugin_names.installed.cache_clear()


def test_each_hook_runs_in_its_place_and_a_plugins_state_is_resumed(witness):
    settings = [
        "plugins=[{_target_: witness.Witness, size: 8}]",
        "optim.epochs=2",
        "optim.updates_per_epoch=null",
    ]
    assert (
        orchestrator.run(
            [*settings, "fault.action=SIGTERM", "fault.when=save", "fault.step=1"]
        ).state
        == "cancelled"
    )
    status = train(*settings)
    attempt = [
        "on_start",
        "on_epoch_start",
        "before_step",
        "after_step",
        "on_epoch_end",
        "on_checkpoint",
        "on_end",
    ]
    assert witness.events == [*attempt, *attempt, ("after_training", None, 2, 2, 2)]
    assert list(status.history[0]) == ["train"]
    assert get_solver_from_xp(status).model.first.out_features == 3


def test_plugins_of_another_package(witness, project, tmp_path, monkeypatch):
    flags = [
        "--no-build-isolation",
        "--no-index",
        "--no-deps",
        "--target",
        site := tmp_path / "site",
    ]
    shell(sys.executable, "-m", "pip", "install", *flags, REPOSITORY / "examples" / "plugin")
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text(
        "[orch.plugins]\ngone = nowhere:Gone\nmeddler = witness:Meddler\n"
    )
    monkeypatch.syspath_prepend(site)
    assert "Did you mean 'freeze'?" in orch("launch", "plugins=[freez]", status=2).stderr

    status = train("plugins=[{_target_: freeze, prefix: first}]")
    before, after = (get_solver_from_xp(status, restore=restore).model for restore in (False, True))
    assert torch.allclose(before.first.weight, after.first.weight)
    assert not torch.allclose(before.last.weight, after.last.weight)
    log = status.attempt.log().read_text()
    assert log.count(f"XP {status.sig} is ready after 3 epochs.") == 1
    assert (
        "nowhere:Gone is left out" in log
        and "witness:Meddler is left out" in log
        and witness.events == []
    )


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ("[witness.Witnes]", "Did you mean 'Witness'?"),
        ("[probe.Journal]", "not a subclass of orchestrator.Plugin"),
        ("[{_target_: witness.Witness, sise: 1}]", "are: size."),
        ("[witness.Witness,witness.Witness]", "both supply the train dataset"),
        ("witness.Vague", "returned a str"),
    ],
)
def test_mistakes(witness, plugins, message):
    ending = orchestrator.run([f"plugins={plugins}"]).exit_record
    assert message in ending.message and not ending.traceback


def test_activation_checkpointing_keeps_less_and_changes_nothing(project):
    def kept(status):
        model, sizes = get_solver_from_xp(status).model.train(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: sizes.append(one.numel()), lambda one: one
        ):
            model(torch.ones(64, 4))
        return sum(sizes)

    plain, recomputed = (
        train("net.dropout=0.2"),
        train("net.dropout=0.2", "plugins=[activation_checkpointing]"),
    )
    assert without_timings(plain.history) == without_timings(recomputed.history)
    assert kept(recomputed) < kept(plain) / 2
