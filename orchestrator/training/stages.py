"""What each stage reads, and the stages that use a model without training it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UsageError, did_you_mean
from ..worker.context import Run
from ..worker.signals import Stopped
from .accumulation import Accumulation, MetricObjects
from .attention import attention_backend
from .checkpoint import origin, parent
from .checks import check_agreement
from .metrics import to_jsonable
from .passes import run_steps
from .randomness import derive, preserved_rng, seed_all
from .stepping import Stepper
from .trials import require_means, suspects_among

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

AFTER_TRAINING = ("valid", "evaluate", "generate")


@contextmanager
def evaluating(solver: "Solver", stage: str) -> Iterator[None]:
    """No gradients, no dropout, and the same random numbers each time, so that results can be compared."""
    modes = [(module, module.training) for module in solver.model.modules()]
    solver.model.eval()
    try:
        with (
            torch.no_grad(),
            preserved_rng(solver.device),
            attention_backend(solver.settings.efficient_attention_backend),
        ):
            seed_all(
                derive(solver.settings.seed, stage, solver.runtime.mesh.data_rank), solver.device
            )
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
        decisive = solver.settings.best.name
        check_agreement(
            stage, solver.runtime.control_group.gather(to_jsonable(metrics or {})), decisive
        )
    return metrics


def measure(
    solver: "Solver", split: str, run: Run, check_in: Callable[[], None], kept: Iterable[str]
) -> dict[str, Any]:
    """`kept` are the paths of the torchmetrics objects that training is in the middle of."""
    accumulation = Accumulation(MetricObjects(solver), gathers=True)
    stepper = Stepper(accumulation, solver.progress.has_bare_loss, solver.runtime.mesh.counts)
    with accumulation.objects.apart(kept):
        averaged = run_steps(solver, solver.orch_feeds.get(split), run, stepper, check_in)
        accumulated = accumulation.results(solver)
        suspects = suspects_among(solver, accumulation, averaged)
    if suspects:
        require_means(solver, split, run, suspects)
    return averaged | accumulated


def run_on_record(solver: "Solver", stage: str, weights: str) -> Any:
    """Run a stage without training, and note which splits and which `weights` its result is of."""
    datasets = solver.datasets
    used_before, datasets.used = datasets.used, set()
    try:
        metrics = solver.run_stage(stage, solver.without_training(stage))
        splits = " and ".join(sorted(datasets.used))
    finally:
        datasets.used |= used_before
    solver.progress.sources[stage] = {"split": splits, "weights": weights}
    if stage != "generate":
        logger.info(
            "%s is of the %s%s.",
            stage.capitalize(),
            f"{splits} split, with the " if splits else "",
            weights,
        )
    return metrics


def execute_only(solver: "Solver", stage: str, run: Run, own: list[str]) -> None:
    """Run one stage on stored weights. Its metrics go to the attempt's record, and the XP's history stays as it is."""
    stages = ["valid", "evaluate", *["generate"] * solver.overrides("generate"), *own]
    if stage not in stages:
        raise UsageError(
            f"execute_only is {stage!r}, but {type(solver).__name__} has no such stage.{did_you_mean(stage, stages)} "
            f"It has: {', '.join(stages)}."
        )
    control_group = solver.runtime.control_group
    if solver.settings.execute_inplace:
        run.report["loaded"] = origin.load_own_best(run, solver.state, control_group)
    else:
        run.report["loaded"] = parent.inherit(run, solver.settings, solver.state, control_group)
    solver.progress.pending = {}
    run.stops_itself = False  # There is nothing to save, so a signal can end it anywhere.
    run.report["result"] = to_jsonable(solver.run_stage(stage, solver.without_training(stage)))
