"""Whether what `step` returns is a mean: a mean comes out the same in batches of any size."""

import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..errors import UsageError
from ..worker.context import Run
from .accumulation import Accumulation, MetricObjects
from .passes import run_steps
from .randomness import is_generator, preserved_generators
from .stepping import Stepper

if TYPE_CHECKING:
    from .solver import Solver

_SELDOM_A_MEAN = re.compile(
    r"(?<![a-z])(f1|f_?(score|measure|beta)|precision|recall|sensitivity|specificity|auc|auroc|auprc|m?ap|mcc|kappa|r2"
    r"|m?iou|dice|bleu|wer|cer|rmse|perplexity|ppl|pearson|spearman|corr(elation)?|macro|balanced)(?![a-z])"
)
_TRIAL_SAMPLES = 512


def suspects_among(solver: "Solver", accumulation: Accumulation, names: Iterable[str]) -> list[str]:
    """The averaged metrics that may be no means, by their names, or since a torchmetrics object may be behind them."""
    averaged = set(names) - accumulation.paths.keys() - {"loss"}
    if not accumulation.has_called_others():
        averaged = {name for name in averaged if _SELDOM_A_MEAN.search(str(name).lower())}
    return sorted(set().union(*solver.runtime.control_group.gather(averaged)))


def _trial(
    solver: "Solver", split: str, run: Run, batch_size: int, seed: int = 0
) -> dict[str, float]:
    """The means of `step` over the start of a split. It leaves no trace in torchmetrics objects."""
    feed, objects = (
        solver.orch_feeds.make(split, trains=False, batch_size=batch_size),
        MetricObjects(solver),
    )
    feed.plan.limit = min(feed.plan.limit or _TRIAL_SAMPLES, _TRIAL_SAMPLES)
    stepper = Stepper(Accumulation(objects, gathers=False), solver.progress.has_bare_loss)
    with objects.untouched():
        return run_steps(solver, feed, run, stepper, lambda: None, seed)


def _depends_on_batches(
    solver: "Solver", split: str, run: Run, names: list[str], tolerance: float
) -> tuple[str, str] | None:
    """The first of these results of `step` that differs between two sizes of batch, and words for how.

    Nothing can be told if the step draws random numbers, nor of a metric if the loss differs too.
    """
    plan = solver.orch_feeds.get(split).plan
    each = min(plan.batch_size // plan.ranks, solver.orch_feeds.samples_at_once())
    large, small = each * plan.ranks, max(1, each // 2) * plan.ranks
    with preserved_generators([value for value in vars(solver).values() if is_generator(value)]):
        first, halved = _trial(solver, split, run, large), _trial(solver, split, run, small)

        def differs(name: str) -> bool:
            one, other = first.get(name, math.nan), halved.get(name, math.nan)
            return math.isfinite(one + other) and not math.isclose(
                one, other, rel_tol=tolerance, abs_tol=1e-6
            )

        name = next(filter(differs, names), None)
        if name is None or (name != "loss" and differs("loss")):
            return None
        again = _trial(solver, split, run, large, seed=1)
    if not all(math.isclose(again[key], first[key], rel_tol=1e-7) for key in ("loss", name)):
        return None
    values = (
        f"{first[name]:.4g} in batches of {large}, and {halved[name]:.4g} in batches of {small}"
    )
    return name, f"on the same {split} samples it is {values}"


def require_means(solver: "Solver", split: str, run: Run, suspects: list[str]) -> None:
    """Refuse a metric of `step` whose mean over batches is not its value, such as an F1 that is taken of each batch."""
    if found := _depends_on_batches(
        solver, split, run, suspects, 1e-3 if solver.dtype == torch.float32 else 2e-2
    ):
        name, how = found
        raise UsageError(
            f"The metric {name!r} of step() is not a mean: {how}. Return {{{name!r}: Gathered(function, predictions, "
            "targets)} or a torchmetrics object, which orch computes over the whole split."
        )


def require_mean_loss(solver: "Solver", split: str, run: Run) -> None:
    """Refuse a bare loss whose gradient would depend on how the ranks and accumulation split a batch."""
    if found := _depends_on_batches(solver, split, run, ["loss"], tolerance=2e-2):
        raise UsageError(
            f"The loss that step() returns is not a mean: {found[1]}. If it is a sum, return Step(loss, weight). If it "
            "is a mean, or relates the samples of a batch on purpose, return Step.mean(loss, weight)."
        )
