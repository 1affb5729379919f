"""The recipes that a release's `orch cp` wrote into users' projects go on working unchanged.

The fixtures end in .txt so that no formatter or refactoring tool edits them.
"""

import math

import pytest
import tiny_models
import torch
from support import FIXTURES

import orchestrator

COPIES = FIXTURES / "release" / "96db690-copies"
ONE_STEP = ["optim.epochs=1", "optim.updates_per_epoch=1", "num_threads=1"]


def train_copy(sandbox, name, overrides):
    sandbox.write(f"my_{name}.py", (COPIES / f"my_{name}.py.txt").read_text())
    status = orchestrator.run([*ONE_STEP, *overrides], recipe=f"my_{name}.py")
    assert status.state == "completed", status.exit_record
    return status


def test_the_copy_of_lm_trains_and_samples_as_the_recipe_does(builtin):
    builtin.write("book.txt", "The quick brown fox. " * 100)
    overrides = [
        "model=moe",
        "model.layers=1",
        "solver.sample_bytes=4",
        "datasource.train=book.txt",
    ]
    statuses = train_copy(builtin, "lm", overrides), orchestrator.run([*ONE_STEP, *overrides])
    assert len({status.metrics["valid"]["loss"] for status in statuses}) == 1
    copy, recipe = map(orchestrator.get_solver_from_xp, statuses)
    assert type(copy).__module__ == "my_lm"
    inputs = ["The ", {"prompt": "quick brown"}, builtin.root / "book.txt"]
    assert copy.predict_batch(inputs) == recipe.predict_batch(inputs)
    samples = set()
    for solver in (copy, recipe):
        torch.manual_seed(0)
        samples.add(solver.sample("The ", 8))
    assert len(samples) == 1


def test_the_copy_of_lm_exports_a_program(builtin):
    status = train_copy(builtin, "lm", ["model.layers=1", "valid.every=0", "generate.every=0"])
    copy = orchestrator.get_solver_from_xp(status)
    tokens = torch.arange(15).view(3, 5)
    torch.testing.assert_close(copy.export_program().module()(tokens), copy.model(tokens))


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_copy_of_a_fine_tuning_recipe_trains(builtin, name):
    tiny_models.save_model(builtin.root / "tiny")
    data = tiny_models.DATA / f"{name}.jsonl"
    status = train_copy(builtin, name, ["model.name=tiny", f"datasource.train={data}"])
    assert 0 < status.metrics["train"]["loss"] < math.inf
