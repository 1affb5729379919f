"""Checking that what `step` returns is a mean: a mean comes out the same in batches of any size."""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..errors import UsageError
from ..experiment.attempt import TRAIN
from ..worker.context import Run
from .gathering import StageMetrics
from .metric_objects import MetricObjects
from .passes import evaluating, run_steps
from .randomness import is_generator, preserved_generators
from .stepping import StepRunner

if TYPE_CHECKING:
    from .solver import Solver

_SELDOM_A_MEAN = re.compile(
    r"(?<![a-z])(f1|f_?(score|measure|beta)|precision|recall|sensitivity|specificity|auc|auroc"
    r"|auprc|m?ap|mcc|kappa|r2|m?iou|dice|bleu|wer|cer|rmse|perplexity|ppl|pearson|spearman"
    r"|corr(elation)?|macro|balanced)(?![a-z])"
)
_TRIAL_SAMPLES = 512


def check_first_step(solver: "Solver", run: Run) -> None:
    """After the first step, check that its loss and the metrics that are averaged are means."""
    if solver.overrides("update"):
        return  # They may come from other functions than step().
    feed = solver.orch_feeds.get(TRAIN, trains=True)
    suspects = suspects_among(solver, solver.orch_updates.stage_metrics, solver.meter.names())
    is_bare = any(solver.runtime.control_group.gather(solver.progress.has_bare_loss))
    splits = [] if feed.is_stream else [TRAIN]  # Reading a stream again could move it on.
    if solver.has_stage("valid") and not solver.overrides("valid"):
        splits.append("valid")

    def run_check(check: Callable[..., None], split: str) -> None:
        with evaluating(solver, split):
            solver.strategy.call(lambda: check(solver, split, run))

    if suspects:
        for split in splits:
            run_check(partial(require_means, suspects=suspects), split)
    if splits and is_bare and feed.plan.ranks * feed.plan.micro_batches > 1:
        run_check(_require_mean_loss, splits[0])


def suspects_among(solver: "Solver", metrics: StageMetrics, names: Iterable[str]) -> list[str]:
    """The averaged metrics that may be no means, by name or since torchmetrics may be behind."""
    suspects = set(names) - metrics.paths.keys() - {"loss"}
    if not metrics.has_unreturned_objects():
        suspects = {name for name in suspects if _SELDOM_A_MEAN.search(str(name).lower())}
    return sorted(set().union(*solver.runtime.control_group.gather(suspects)))


def _trial(
    solver: "Solver", split: str, run: Run, batch_size: int, seed: int = 0
) -> dict[str, float]:
    """The means of `step` over the start of a split. It leaves no trace in torchmetrics objects."""
    feed = solver.orch_feeds.make(split, trains=False, batch_size=batch_size)
    feed.plan.limit = min(feed.plan.limit or _TRIAL_SAMPLES, _TRIAL_SAMPLES)
    objects = MetricObjects(solver)
    runner = StepRunner(StageMetrics(objects, gathers=False), solver.progress.has_bare_loss)
    with objects.untouched():
        return run_steps(solver, feed, run, runner, lambda: None, seed)


def _depends_on_batch_size(
    solver: "Solver", split: str, run: Run, names: list[str], tolerance: float
) -> tuple[str, str] | None:
    """The first of these results of `step` that differs between two batch sizes, and how.

    Nothing can be told if the step draws random numbers, nor of a metric if the loss differs too.
    """
    plan = solver.orch_feeds.get(split).plan
    per_rank = min(plan.batch_size // plan.ranks, solver.orch_feeds.micro_batch_size())
    large, small = per_rank * plan.ranks, max(1, per_rank // 2) * plan.ranks
    with preserved_generators([value for value in vars(solver).values() if is_generator(value)]):
        in_large, in_small = _trial(solver, split, run, large), _trial(solver, split, run, small)

        def differs(name: str) -> bool:
            pair = in_large.get(name, math.nan), in_small.get(name, math.nan)
            is_close = math.isclose(*pair, rel_tol=tolerance, abs_tol=1e-6)
            return math.isfinite(sum(pair)) and not is_close

        name = next(filter(differs, names), None)
        if name is None or (name != "loss" and differs("loss")):
            return None
        reseeded = _trial(solver, split, run, large, seed=1)
    if not all(math.isclose(reseeded[key], in_large[key], rel_tol=1e-7) for key in ("loss", name)):
        return None
    return name, (
        f"on the same {split} samples it is {in_large[name]:.4g} in batches of {large}, and "
        f"{in_small[name]:.4g} in batches of {small}"
    )


def require_means(solver: "Solver", split: str, run: Run, suspects: list[str]) -> None:
    """Refuse a metric whose mean over batches is not its value, such as an F1 of each batch."""
    tolerance = 1e-3 if solver.dtype == torch.float32 else 2e-2
    if difference := _depends_on_batch_size(solver, split, run, suspects, tolerance):
        name, how = difference
        raise UsageError(
            f"The metric {name!r} of step() is not a mean: {how}. Return {{{name!r}: "
            "Gathered(function, predictions, targets)} or a torchmetrics object, which orch "
            "computes over the whole split."
        )


def _require_mean_loss(solver: "Solver", split: str, run: Run) -> None:
    """Refuse a bare loss whose gradient would depend on how a batch is split."""
    if difference := _depends_on_batch_size(solver, split, run, ["loss"], tolerance=2e-2):
        raise UsageError(
            f"The loss that step() returns is not a mean: {difference[1]}. If it is a sum, return "
            "Step(loss, weight). If it is a mean, or relates the samples of a batch on purpose, "
            "return Step.mean(loss, weight)."
        )
