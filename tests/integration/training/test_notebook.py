"""Opening a trained XP with `get_solver_from_sig` and `get_solver_from_xp`."""

import random

import pytest
import torch
from feeds import on_ranks
from support import wait_for

import orchestrator
from orchestrator import OrchError, get_solver_from_sig, get_solver_from_xp


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_the_best_validation_loss_is_reproduced_on_one_process(project):
    # Too few samples for this model, so it overfits and its best epoch is an early one.
    overrides = [
        "data.train=8",
        "optim.epochs=6",
        "schedule.name=constant",
        "optim.ema.decay=0.5",
        "data.noise=0.01",
    ]
    on_ranks(project, 2, [overrides])
    [status] = project.statuses()
    losses = [entry["valid"]["loss"] for entry in status.history]
    assert min(losses) < losses[-1] * 0.99

    before, generators = listing(status.folder), (torch.get_rng_state(), random.getstate())
    for _ in range(2):
        solver = get_solver_from_sig(status.sig)
        assert solver.valid()["loss"] == pytest.approx(min(losses), rel=1e-5)
        assert solver.history == status.history
        assert (solver.folder, solver.world_size, solver.model.training) == (
            status.folder,
            1,
            False,
        )
        solver.log_text("generate", "note", "goes nowhere")
    assert get_solver_from_sig(status.sig[:4], load_best=False).valid()["loss"] > min(losses)
    for verb in (solver.run, solver.commit):
        with pytest.raises(OrchError, match="opened for reading"):
            verb()
    assert listing(status.folder) == before
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


def test_the_arguments(project):
    status = orchestrator.run(["optim.updates_per_epoch=null", "device=cpu"])
    trained = get_solver_from_xp(status.folder, {"dataset": {"batch_size": 3}, "data.valid": 5})
    assert (trained.cfg.dataset.batch_size, len(trained.datasets["valid"])) == (3, 5)
    assert trained.optimizer.state
    assert "datasets" not in vars(get_solver_from_xp(status))

    untrained = get_solver_from_sig(status.sig, restore=False)
    assert untrained.history == []
    assert not torch.equal(untrained.model.last.weight, trained.model.last.weight)
    light = get_solver_from_sig(
        status.sig, ignore_state_keys=["optimizer", "ema"], disable_fsdp=False
    )
    assert not light.optimizer.state
    assert torch.equal(light.model.last.weight, trained.model.last.weight)

    with pytest.raises(OrchError, match="Did you mean 'optimizer'"):
        get_solver_from_sig(status.sig, ignore_state_keys=["optimiser"])
    with pytest.raises(OrchError, match=r"Did you mean 'optim.lr'"):
        get_solver_from_sig(status.sig, {"optim.lrr": 1})
    with pytest.raises(
        OrchError, match=r"first.weight is \(64, 4\) in the checkpoint and \(3, 4\) here"
    ):
        get_solver_from_sig(status.sig, {"model.width": 3})
    with pytest.raises(OrchError, match=f"Did you mean '{status.sig}'"):
        get_solver_from_sig(status.sig[:-1] + "z")


def test_an_xp_opens_while_it_trains_and_replaces_its_checkpoints(project):
    run = project.fork(
        "run", "optim.epochs=100000", "checkpoint.every_steps=1", "checkpoint.keep_last=1"
    )
    [status] = wait_for(lambda: [status for status in project.statuses() if status.epoch])
    steps = set()
    wait_for(lambda: steps.add(get_solver_from_sig(status.sig).global_step) or len(steps) == 12)
    assert run.poll() is None


def test_a_main_that_builds_its_own_solver(project):
    project.write("own_main.py", "from probe import Probe\n\ndef main(cfg):\n    Probe(cfg).run()")
    project.write("pyproject.toml", '[tool.orch]\nmain = "own_main:main"')
    status = orchestrator.run(["~solver", "optim.epochs=1"])
    assert get_solver_from_sig(status.sig).valid()["loss"] == status.metrics["valid"]["loss"]
