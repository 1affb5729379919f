"""What each stage reads, and the stages that use a model without training it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UsageError, did_you_mean
from ..experiment.attempt import TRAIN
from ..worker.context import Run
from ..worker.signals import Stopped
from .attention import attention_backend
from .checkpoint import origin, parent
from .checks import check_agreement
from .data import Plan, Position, shares, to_device
from .metrics import Meter, means, merge, plain
from .randomness import derive, preserved, seed_all

if TYPE_CHECKING:
    from .solver import Solver


def plan(solver: "Solver", split: str, endless: bool) -> Plan:
    if split not in solver.datasets:
        raise UsageError(f"build_datasets() gives no {split!r} dataset, only: {', '.join(solver.datasets)}.")
    options, trains = solver.settings.dataset, endless and split == TRAIN
    mesh, batch_size = solver.runtime.mesh, options.batch_size_of(split)
    if not trains and (micro_batch := solver.settings.parallel.micro_batch or int(mesh.layout.pp > 1)):
        batch_size = min(batch_size, micro_batch * mesh.data_size)
    return Plan(
        split,
        solver.datasets[split],
        solver.collate,
        batch_size,
        solver.settings.seed,
        rank=mesh.data_rank,
        ranks=mesh.data_size,
        parts=solver.settings.micro_batches(mesh.data_size) if trains else 1,
        shuffle=trains and options.shuffle,
        limit=options.num_samples_of(split),
        endless=trains,
    )


@contextmanager
def evaluating(solver: "Solver", stage: str) -> Iterator[None]:
    """No gradients, no dropout, and the same random numbers each time, so that results can be compared."""
    modes = [(module, module.training) for module in solver.model.modules()]
    solver.model.eval()
    try:
        with torch.no_grad(), preserved(solver.device), attention_backend(solver.settings.efficient_attention_backend):
            seed_all(derive(solver.settings.seed, stage, solver.runtime.mesh.data_rank), solver.device)
            with solver.runtime.autocast():
                yield
    finally:
        for module, mode in modes:
            module.training = mode


def run_without_training(solver: "Solver", stage: str) -> Any:
    """Call the stage's method without gradients and with rank 0's buffers, as a checkpoint has them."""
    solver.strategy.synchronize(solver.model.buffers())
    generators = solver.state.generators()
    try:
        with evaluating(solver, stage):
            metrics = solver.strategy.call(getattr(solver, stage))
    except Stopped:
        solver.state.load_generators(generators)  # The stage will run again from its start.
        raise
    if stage in ("valid", "evaluate"):
        decisive = solver.settings.best.metric.removeprefix("valid.")
        check_agreement(stage, solver.runtime.team.gather(plain(metrics or {})), decisive)
    return metrics


def own_batches(solver: "Solver", split: str, run: Run) -> Iterator[tuple[Any, bool]]:
    """This rank's batches of one pass, each with whether it counts."""
    with closing(shares(solver.plan(split, endless=False), Position(), solver.settings.dataset.num_workers)) as source:
        for share in source:
            seed = derive(solver.settings.seed, split, share.after.offset, solver.runtime.mesh.data_rank)
            seed_all(seed, solver.device)
            run.progressed()
            yield to_device(share.batches[0], solver.device), not share.is_filler


def measure(solver: "Solver", split: str, run: Run, check_in: Callable[[], None]) -> dict[str, float]:
    meter = Meter()
    for batch, counts in own_batches(solver, split, run):
        step = solver.runtime.mesh.run_step(solver.step, batch)
        if counts and solver.runtime.mesh.counts:
            meter.add(step)
        check_in()
    return means(merge(solver.runtime.team.gather(meter.totals())))


def execute_only(solver: "Solver", stage: str, run: Run) -> None:
    """Run one stage on stored weights. Its metrics go to the attempt's record, and the XP's history stays as it is."""
    from .solver import Solver

    own = [name for name in dir(type(solver)) if not hasattr(Solver, name) and callable(getattr(type(solver), name))]
    stages = ["valid", "evaluate", *["generate"] * solver.overrides("generate"), *own]
    if stage not in stages:
        raise UsageError(
            f"execute_only is {stage!r}, but {type(solver).__name__} has no such stage.{did_you_mean(stage, stages)} "
            f"It has: {', '.join(stages)}."
        )
    team = solver.runtime.team
    if solver.settings.execute_inplace:
        run.report["loaded"] = origin.load_own_best(run, solver.state, team)
    else:
        run.report["loaded"] = parent.inherit(run, solver.settings, solver.state, team)
    solver.progress.pending = {}
    run.stops_itself = False  # There is nothing to save, so a signal can end it anywhere.
    run.report["result"] = plain(solver.run_stage(stage, solver.without_training(stage)))
