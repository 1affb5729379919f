"""Split models on CPU ranks, against one process."""

import functools
import json
import shutil

import in_process
import pytest
import torch
from kills import differences, recorded
from support import FIXTURES, failure, train

import orchestrator

BRIEF = (
    "optim.epochs=1 optim.updates_per_epoch=3 dataset.batch_size=8 dataset.valid.num_samples=7 "
    "model.context=16 model.layers=2 solver.sample_bytes=2 schedule.name=constant "
    "schedule.warmup=0 evaluate.every=0 logging.level=WARNING num_threads=1"
)
LAYOUT_KEYS = ("tp=", "pp=", "cp=", "ep=", "interleave=", "micro_batch=", "recompute=")
OWN = "solver._target_=split.Split"


def overrides(*parts):
    words = " ".join([BRIEF, *parts]).split()
    return [f"parallel.{word}" if word.startswith(LAYOUT_KEYS) else word for word in words]


def xp(*parts):
    return orchestrator.info(overrides=overrides(*parts))


def run_on(sandbox, ranks, runs):
    processes = sandbox.start_ranks(ranks, [overrides(run) for run in runs])
    assert [process.wait() for process in processes] == [0] * ranks


@functools.cache
def weights_in(folder, load_best):
    return orchestrator.get_solver_from_xp(folder, load_best=load_best).model.state_dict()


def assert_trains_alike(split, alone):
    """Compare each step's loss and gradient, validation, and the weights that a notebook gets."""
    assert split.state == "completed", split.name
    steps, expected = recorded(split), recorded(alone)
    for name in ("loss", "grad_norm"):
        assert steps[name] == pytest.approx(expected[name], rel=2e-5), f"{name} of {split.name}"
    assert split.metrics["valid"]["loss"] == pytest.approx(
        alone.metrics["valid"]["loss"], rel=2e-5
    ), split.name
    for best in (True, False):
        weights, wanted = weights_in(split.folder, best), weights_in(alone.folder, best)
        torch.testing.assert_close(weights, wanted, rtol=0, atol=3e-4)


def test_layouts_alone_train_as_one_process_and_resume_as_one_another(builtin):
    dense = ["tp=2", "cp=2 recompute=full", "pp=2 micro_batch=2"]
    interleaved = "model.layers=4 pp=2 interleave=2 micro_batch=2 recompute=selective"
    moe = "model=moe model.layers=1"
    resumed = f"cp=2 fsdp.use=true optim.epochs=2 resume_from={xp('pp=2 micro_batch=2').sig}"
    run_on(builtin, 2, [*dense, interleaved, f"{moe} ep=2", resumed])
    alone = train(*overrides())
    for layout in dense:
        assert_trains_alike(xp(layout), alone)
    assert_trains_alike(xp(interleaved), train(*overrides("model.layers=4")))
    assert_trains_alike(xp(moe, "ep=2"), train(*overrides(moe)))
    longer = train(*overrides("optim.epochs=2"))
    assert_trains_alike(xp(resumed), longer)
    assert_trains_alike(train(*overrides(f"optim.epochs=2 resume_from={xp('tp=2').sig}")), longer)
    loss = orchestrator.evaluate(
        xp("pp=2 micro_batch=2").sig, overrides=["dataset.evaluate.num_samples=7"]
    )
    assert loss.metrics["loss"] == pytest.approx(alone.metrics["valid"]["loss"], rel=2e-5)


def test_layouts_combine_on_four_ranks(builtin):
    # Torch plans each of an optimizer's operations for each mesh, and Adam has many. The sum for
    # SGD's weight decay alone takes each rank seconds.
    sgd = "optim.optimizer=sgd optim.lr=0.1 optim.weight_decay=0"
    # Neither 6 nor 3 experts divide among the ranks that shard them.
    moe = f"model=moe model.experts=6 model.layers=1 {sgd}"
    first = f"{moe} ep=2 fsdp.use=true"
    resumed = f"{moe} tp=2 fsdp.use=true fsdp.stage=2 optim.epochs=2 resume_from={xp(first).sig}"
    plain = f"{sgd} optim.ema.use=false"
    dense = [
        f"{plain} tp=2 pp=2 micro_batch=4",
        f"{plain} cp=2 pp=2 fsdp.use=true fsdp.stage=1 micro_batch=4",
    ]
    run_on(builtin, 4, [*dense, first, resumed])
    alone = train(*overrides(plain))
    for layout in dense:
        assert_trains_alike(xp(layout), alone)
    assert_trains_alike(xp(first), train(*overrides(moe)))
    assert_trains_alike(xp(resumed), train(*overrides(moe, "optim.epochs=2")))


def test_layouts_of_a_users_solver_hold_a_part_each_and_resume_to_the_bit(builtin):
    shutil.copy(FIXTURES / "split.py", builtin.root)
    noisy = f"{OWN} pp=2 micro_batch=2 model.dropout=0.3 optim.updates_per_epoch=6"
    tied, piped = f"{OWN} +tied=true tp=2", f"{OWN} pp=2"
    changed = f"{piped} +skips=true"  # A pipeline would train another model, so it is refused.
    runs = [tied, piped, noisy, f"{noisy} label=stopped", f"{noisy} label=stopped", changed]
    assert 0 not in [rank.wait() for rank in builtin.start_ranks(2, list(map(overrides, runs)))]
    assert "uses a result of embedding after its first block" in xp(changed).message
    assert_trains_alike(xp(tied), train(*overrides(OWN, "+tied=true")))
    assert_trains_alike(xp(piped), alone := train(*overrides(OWN)))

    def held(status, rank):
        return json.loads((status.folder / f"rank{rank}.json").read_text())

    assert held(alone, 0) == ["cpu", 2464]
    assert [held(xp(piped), rank) for rank in (0, 1)] == [["meta", 1232]] * 2
    assert held(xp(tied), 1) == ["meta", 128 + 4 * (272 + 8)]
    stopped = xp(noisy, "label=stopped")
    assert [attempt.exit_record().state for attempt in stopped.attempts] == [
        "cancelled",
        "completed",
    ]
    assert 0 < stopped.attempts[1].heartbeat().first_step < 6
    assert differences(stopped, xp(noisy)) == []


@pytest.mark.parametrize(
    ("gpus", "layout", "words"),
    [
        (
            6,
            "tp=2 pp=2",
            "a multiple of parallel.tp=2 x parallel.pp=2 = 4 ranks, and this run has 6. Ask for 8",
        ),
        (4, "tp=4", "model.kv_heads=2 doesn't divide by parallel.tp=4"),
        (8, "tp=2 cp=4", "model.heads=4 doesn't divide by parallel.tp=2 x parallel.cp=4 = 8"),
        (
            2,
            "pp=2 interleave=3",
            "parallel.pp=2 x parallel.interleave=3 = 6 stages need a layer each",
        ),
        (2, "ep=2", "parallel.ep=2 needs experts"),
        (
            3,
            "model=moe ep=3 dataset.batch_size=9",
            "model.experts=4 doesn't divide by parallel.ep=3",
        ),
        (
            4,
            "tp=2 micro_batch=3",
            "doesn't divide among 2 data-parallel ranks x parallel.micro_batch=3",
        ),
        (1, "micro_batch=2 optim.grad_accumulation=2", "makes 4 parts of a rank's 8 samples"),
        (2, "pp=2 interleave=2 dataset.batch_size=5", "5 micro-batches in 2 rounds"),
        (1, "interleave=2", "needs a pipeline"),
        (2, "tp=2 dtype=float16", "Use bfloat16"),
        (2, "tp=0", "parallel.tp is 0"),
    ],
)
def test_an_impossible_layout_is_refused_before_submission(builtin, gpus, layout, words):
    error = in_process.orch("launch", *overrides(layout), "--gpus", gpus, status=2).stderr
    assert words in " ".join(error.split())
    assert not list(builtin.root.glob("outputs/xps/*"))


@pytest.mark.parametrize("layout", ["parallel.tp=2", "fsdp.use=true fsdp.stage=1"])
def test_a_solver_that_declares_nothing_is_refused_before_submission(project, layout):
    error = in_process.orch("launch", *layout.split(), "--gpus", 2, status=2).stderr
    assert (
        f"{layout.split()[-1]} needs to know how the model splits, and probe.Probe doesn't say"
        in error
    )
    assert not list(project.root.glob("outputs/xps/*"))


def test_a_kind_that_the_declaration_leaves_out_is_neither_submitted_nor_planned(builtin):
    shutil.copy(FIXTURES / "split.py", builtin.root)
    assert (
        "parallel.cp=2 needs `attention`"
        in in_process.orch("launch", OWN, "parallel.cp=2", "-g", 2, status=2).stderr
    )
    estimates = orchestrator.plan(overrides=[OWN], gpus=2, seq_len=8192).estimates
    layouts = [estimate.layout for estimate in estimates]
    degrees = {(layout.tp, layout.pp, layout.cp) for layout in layouts}
    assert degrees == {(1, 1, 1), (2, 1, 1), (1, 2, 1)}


def test_an_initializer_that_misses_a_mask_is_named(project, custom):
    solver = custom("""
    def build_model(self):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
        return model

    def declare_parallelism(self):
        from orchestrator import Parallelism
        return Parallelism(nn.Linear.reset_parameters, "blocks")
    """)
    assert "doesn't set mask, of a Linear" in failure(solver)


def test_an_initializer_that_misses_a_parameter_is_named(project, custom):
    solver = custom("""
    def declare_parallelism(self):
        from orchestrator import Parallelism
        return Parallelism(lambda module: nn.init.ones_(module.weight), "blocks")
    """)
    assert "doesn't set first.bias, of a Linear" in failure(solver)


def test_without_checkpoints_none_is_written(project):
    status = train("checkpoint.use=false", "checkpoint.every_steps=1")
    assert status.history
    assert not list(status.folder.glob("checkpoints/*"))
