"""The stages that use a model without training it: valid, evaluate, generate and a solver's own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, did_you_mean
from ..worker.context import Run
from ..worker.signals import Stopped
from .checkpoint import origin
from .checks import check_agreement
from .data import stage_of
from .gathering import StageMetrics
from .metric_objects import MetricObjects
from .metrics import to_jsonable
from .passes import evaluating, run_steps
from .stepping import StepRunner
from .trials import require_means, suspects_among

if TYPE_CHECKING:
    from .solver import Solver

AFTER_TRAINING = ("valid", "evaluate", "generate")


def is_on(solver: "Solver", stage: str) -> bool:
    """Whether the stage has something to do, and the config doesn't turn it off."""
    return getattr(solver.settings, stage).every != 0 and solver.has_stage(stage)


def run_without_training(solver: "Solver", stage: str) -> Any:
    """Call the stage's method in eval mode, with rank 0's buffers as a checkpoint has them."""
    solver.strategy.synchronize(solver.model.buffers())
    generator_states = solver.state.generators()
    try:
        with evaluating(solver, stage):
            metrics = solver.strategy.call(getattr(solver, stage))
    except Stopped:
        solver.state.load_generators(generator_states)  # The stage will run again from its start.
        raise
    if stage in ("valid", "evaluate"):
        by_rank = solver.runtime.control_group.gather(to_jsonable(metrics or {}))
        check_agreement(stage, by_rank, solver.settings.best.name)
    return metrics


def measure(
    solver: "Solver", split: str, run: Run, check_in: Callable[[], None], is_training: bool
) -> dict[str, Any]:
    """The loss and metrics of `step` over one pass and all ranks.

    `check_in` is called after each batch. `is_training` says that the train stage is under way,
    whose torchmetrics objects must get their state back.
    """
    in_use = list(solver.orch_updates.stage_metrics.paths.values()) if is_training else []

    def measure_pass() -> dict[str, Any]:
        metrics = StageMetrics(MetricObjects(solver), gathers=True)
        runner = StepRunner(metrics, solver.progress.has_bare_loss, solver.runtime.mesh.is_counted)
        with metrics.objects.started_anew(restore=in_use):
            means = run_steps(solver, solver.orch_feeds.get(split), run, runner, check_in)
            computed = metrics.compute(solver.runtime)
            suspects = suspects_among(solver, metrics, means)
        if suspects:
            require_means(solver, split, run, suspects)
        return means | computed

    with evaluating(solver, stage_of(split)):
        return solver.strategy.call(measure_pass)


def execute_only(solver: "Solver", stage: str, run: Run, base: type) -> None:
    """Run one stage on stored weights, for the attempt's record. The history stays as it is.

    Any method that the solver's class adds to `base` counts as a stage.
    """
    solver_class = type(solver)
    stages = ["valid", "evaluate"]
    if solver.overrides("generate"):
        stages.append("generate")
    added = [name for name in dir(solver_class) if not hasattr(base, name)]
    stages += [name for name in added if callable(getattr(solver_class, name))]
    if stage not in stages:
        raise UsageError(
            f"execute_only is {stage!r}, but {solver_class.__name__} has no such stage."
            f"{did_you_mean(stage, stages)} It has: {', '.join(stages)}."
        )
    group = solver.runtime.control_group
    if solver.settings.execute_inplace:
        run.report["loaded"] = origin.load_own_best(run, solver.state, group)
    else:
        run.report["loaded"] = origin.inherit(run, solver.settings, solver.state, group)
    solver.progress.pending = {}
    run.stops_itself = False  # There is nothing to save, so a signal can end it anywhere.
    run.report["result"] = to_jsonable(solver.run_stage(stage, solver.without_training(stage)))
