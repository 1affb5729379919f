"""Lightning and the Trainer in a project's `main`: stopped anywhere, they end as if unbroken."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from frameworks import differing, in_forks, preload
from omegaconf import OmegaConf
from support import FIXTURES, Sandbox

import orchestrator
from orchestrator.experiment.retries import has_saved_since
from orchestrator.experiment.steps import read_steps

CONFIG = """
package: lightning.pytorch
lr: 0.1
data: plain
workers: 0
folds: 1
patience: 0
checkpoints: null
ckpt: null
trainer: {}
"""
LIBRARIES = {"lit": ["lightning.pytorch"], "hf": ["transformers.trainer"]}


class Lab:
    """A project with one of the fixtures as its `main`."""

    def __init__(self, root, module):
        preload(*LIBRARIES[module])
        self.module = module
        self.sandbox = sandbox = Sandbox(root)
        for name in (module, "stops"):
            shutil.copy(FIXTURES / "frameworks" / f"{name}.py", root)
        sandbox.write("pyproject.toml", f'[tool.orch]\nmain = "{module}:main"\n')
        sandbox.write("config/config.yaml", f"{CONFIG}label: null\nslurm: {{gpus: 0}}\n")

    def _files(self, label):
        folder = self.sandbox.root.parent
        return {"STEPS_FILE": f"{folder}/{label}.txt", "WEIGHTS_FILE": f"{folder}/{label}.pt"}

    def run(self, label, *overrides, ranks=1, **variables):
        overrides = [f"label={label}", *(f"++{override}" for override in overrides)]
        variables |= self._files(label)
        self.output = in_forks(lambda: orchestrator.run(overrides), ranks, **variables)
        print(self.output)
        [status] = [xp for xp in self.sandbox.statuses() if f"label={label}" in xp.overrides]
        return status

    def run_by_hand(self, label, *overrides):
        def call():
            sys.path.insert(0, str(self.sandbox.root))
            cfg = OmegaConf.merge(OmegaConf.create(CONFIG), OmegaConf.from_dotlist(overrides))
            importlib.import_module(self.module).main(cfg)

        print(in_forks(call, **self._files(label)))

    def lines(self, label):
        return Path(self._files(label)["STEPS_FILE"]).read_text().split()

    def weights(self, label):
        return torch.load(self._files(label)["WEIGHTS_FILE"])

    def break_and_compare(self, stops, *overrides, ranks=1):
        """Stop an XP at each of these points in turn, and hold it against an unbroken one."""
        unbroken = self.run("whole", *overrides, ranks=ranks)
        assert unbroken.state == "completed"
        for stop in stops:
            status = self.run("broken", *overrides, ranks=ranks, STOP_AT=str(stop))
            assert status.state == "cancelled"
        status = self.run("broken", *overrides, ranks=ranks)
        assert status.state == "completed"
        assert self.lines("broken").count("step") == self.lines("whole").count("step")
        assert differing(self.weights("broken"), self.weights("whole")) == []
        assert status.history == unbroken.history
        assert curves(status) == curves(unbroken)
        assert not (status.folder / "orch-resume").exists()
        return status


def curves(status):
    series = read_steps(status.folder).items()
    return {name: list(zip(points.steps, points.values, strict=True)) for name, points in series}


@pytest.fixture
def lab(request, tmp_path, monkeypatch):
    lab = Lab(tmp_path / "project", request.param)
    monkeypatch.chdir(lab.sandbox.root)
    return lab


def on(*modules):
    return pytest.mark.parametrize("lab", modules, indirect=True)


@on("lit", "hf")
def test_stops_in_and_after_training_change_nothing(lab):
    """In a validation, which comes first after step 4; inside an epoch; at its end; at the last."""
    status = lab.break_and_compare([2, "validation", 1, 3, 4, "test"])
    assert lab.lines("broken") == ["step"] * 12 + ["trained"] * 2
    assert len(status.history) == 3
    assert {"train", "valid"} <= status.history[0].keys()
    assert {"loss", "valid.loss"} <= curves(status).keys()
    if lab.module == "lit":  # Only the suffixes that Lightning has added are taken off.
        assert curves(status).keys() == {"loss", "valid.loss", "samples_per_step"}
        assert status.history[0]["train"].keys() == {"loss", "size"}
        assert [epoch["own"]["epoch_from_0"] for epoch in status.history] == [0, 1, 2]
    assert [step for step, _ in curves(status)["valid.loss"]] == [4, 8, 12]
    assert "loss" in status.history[-1]["test" if lab.module == "lit" else "final"]
    assert all(has_saved_since(attempt) for attempt in status.attempts[:1])
    lab.run_by_hand("plain")
    assert differing(lab.weights("plain"), lab.weights("whole")) == []


@on("lit")
def test_two_ranks_stop_together_when_one_is_told_to(lab):
    lab.break_and_compare([6], ranks=2)
    assert lab.lines("broken").count("step") == 12


@on("hf")
def test_each_of_several_trainings_resumes_its_own_checkpoint(lab):
    status = lab.break_and_compare([14], "folds=2")
    assert len(status.history) == 6
    assert [step for step, _ in curves(status)["valid.loss"]] == [4, 8, 12, 16, 20, 24]


@on("lit")
@pytest.mark.parametrize(
    ("stops", "overrides"),
    [
        ([2], ["workers=1", "data=persistent", "trainer.max_epochs=1"]),
        ([3], ["workers=1", "data=generator", "trainer.accumulate_grad_batches=2"]),
        ([6], ["data=stream", "package=pytorch_lightning"]),
        ([4, 3], ["data=counting", "trainer.max_steps=7", "trainer.val_check_interval=1"]),
    ],
    ids=["persistent", "generator", "stream", "stateful"],
)
def test_lightning_goes_on_at_the_same_batch(lab, stops, overrides):
    if "package=pytorch_lightning" in overrides:
        preload("pytorch_lightning")
    lab.break_and_compare(stops, *overrides)


@on("hf")
@pytest.mark.parametrize(
    ("stops", "overrides"),
    [
        (
            [3, 2],
            [
                *("workers=1", "trainer.gradient_accumulation_steps=2", "trainer.max_steps=5"),
                *("trainer.save_only_model=true", "trainer.enable_jit_checkpoint=true"),
            ],
        ),
        (
            [9, 3],
            ["patience=2", "trainer.load_best_model_at_end=true", "trainer.num_train_epochs=9"],
        ),
    ],
    ids=["accumulation and last step", "early stopping"],
)
def test_the_trainer_makes_up_for_what_was_due(lab, stops, overrides):
    lab.break_and_compare(stops, *overrides)


@on("hf")
def test_a_kill_loses_only_the_steps_since_the_last_timed_save(lab):
    lab.run("whole")
    status = lab.run("killed", STOP_AT="7", STOP_WITH="KILL", ORCH_SAVE_MINUTES="0")
    assert [path.name for path in status.folder.glob("orch-resume/*/*/*")] == ["001-00006-step6"]
    assert lab.run("killed").state == "completed"
    assert lab.lines("killed").count("step") == 13
    assert differing(lab.weights("killed"), lab.weights("whole")) == []


@on("lit", "hf")
def test_xps_that_share_a_folder_load_none_of_each_others_checkpoints(lab):
    shared = ["checkpoints=runs"] if lab.module == "lit" else []
    first = lab.run("first", *shared)
    kept = {path: path.stat().st_mtime_ns for path in Path("runs").glob("*[ek][pt]*[-=]*")}
    second = lab.run("second", *shared, "lr=0.2")
    assert kept and all(path.stat().st_mtime_ns == time for path, time in kept.items())
    assert list(Path("runs", second.sig).glob("*[-=]*"))
    earliest = min(kept, key=kept.get)
    refused = lab.run("third", *shared, f"ckpt='{earliest}'")
    assert refused.state == "failed" and f"where XP {first.sig} saves" in refused.message

    # From elsewhere it is a start, which the XP's own checkpoint wins over after a stop.
    start = shutil.move(earliest, lab.sandbox.root.parent / "start.ckpt")
    lab.break_and_compare([2], f"ckpt={start}")
    assert lab.lines("broken").count("step") == 8


@on("lit")
def test_with_other_ranks_lightning_starts_the_epoch_again(lab):
    lab.run("moved", ranks=2, STOP_AT="6")
    status = lab.run("moved")
    assert (status.state, len(status.history)) == ("completed", 3)
    assert lab.lines("moved").count("step") == 6 + 8


@on("lit")
@pytest.mark.parametrize(("devices", "ranks"), [(2, 1), (1, 2)])
def test_devices_that_arent_the_jobs_ranks_are_an_error(lab, devices, ranks):
    status = lab.run("wrong", f"trainer.devices={devices}", ranks=ranks)
    assert status.state == "failed"
    assert f"devices={devices} and num_nodes=1, but this job has {ranks} rank" in status.message
