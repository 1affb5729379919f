"""What a step returns, and its averages over steps and ranks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import flashy
import torch

from ..errors import UsageError
from ..text import shorten
from .control_group import ControlGroup

Scalar = torch.Tensor | float
Totals = dict[str, list[float]]
"""Each metric's sum and weight, by its name."""
Term = tuple[str, Scalar, Scalar]
"""A metric's name, its sum and its weight."""
StepFunction = Callable[[Any], Any]
"""From a batch to its loss, like `Solver.step`."""


class Step(NamedTuple):
    """The result of one batch, which `Solver.step` returns. For a mean loss, use `Step.mean`.

    orch divides the loss by the weight of the whole global batch, so the gradient doesn't depend
    on how ranks and accumulation split it.

    Args:
        loss: The sum of the loss over the batch's samples or tokens, as a scalar tensor.
        weight: How many samples or tokens that is over.
        metrics: Other results by name. Each is a mean over `weight`, a torchmetrics object, or a
            `Gathered`.
    """

    loss: torch.Tensor
    weight: Scalar
    metrics: Mapping[str, Any] = {}

    @classmethod
    def mean(
        cls, loss: torch.Tensor, weight: Scalar, metrics: Mapping[str, Any] | None = None
    ) -> "Step":
        """The step of a loss that is a mean, as torch's losses are by default.

        Args:
            loss: The mean of the loss, as a scalar tensor.
            weight: How many samples or tokens it is the mean of.
            metrics: As for `Step`.
        """
        as_step(cls(loss, weight))
        if isinstance(weight, torch.Tensor) and weight.is_cpu:
            weight = weight.item()
        total = (loss.float() if loss.dtype in (torch.float16, torch.bfloat16) else loss) * weight
        if isinstance(weight, torch.Tensor) or not weight:  # The mean of nothing is NaN.
            total = torch.where(torch.as_tensor(weight, device=total.device) > 0, total, 0)
        return cls(total, weight, {} if metrics is None else metrics)


class Gathered:
    """A metric of a `Step` that is computed once over a whole split, from all batches and ranks.

    Use it for what is no mean over batches, as in `{"f1": Gathered(f1, predicted, targets)}`. The
    train stage doesn't compute it.

    Args:
        function: Gets the whole split's columns, on the CPU. Returns a value, or a dict of values.
        *columns: This batch's tensors, arrays or lists, each with a row for each sample.
    """

    def __init__(self, function: Callable[..., Any], *columns: Any) -> None:
        if not (callable(function) and columns):
            raise UsageError(
                "Gathered takes a function and then its columns, as in "
                "Gathered(f1, predicted, targets)."
            )
        self.function = function
        self.columns = columns


def as_step(result: Any) -> Step:
    """What `step` returned as a `Step`. Raises a `UsageError` if it can't be one."""
    advice = (
        "Return the mean loss, or Step.mean(loss, weight, metrics), where weight is how many "
        "samples or tokens it has."
    )
    has_fields = isinstance(result, tuple) and len(result) in (2, 3)
    if not (has_fields and isinstance(result[0], torch.Tensor)):
        kind = type(result).__name__
        if isinstance(result, Step):
            kind = f"Step whose loss is a {type(result.loss).__name__}"
        raise UsageError(f"step() returned a {kind}. {advice}")
    step = result if isinstance(result, Step) else Step(*result)
    if step.loss.dim():
        shape = tuple(step.loss.shape)
        raise UsageError(f"step() returned a loss of shape {shape}, and not one number. {advice}")
    if not _is_number(step.weight):
        weight = _describe(step.weight)
        raise UsageError(f"step() returned {weight} in place of the weight. {advice}")
    if not hasattr(step.metrics, "items"):
        raise UsageError(
            f"step() returned {_describe(step.metrics)} as its metrics. Give a dict, such as "
            "{'f1': f1}."
        )
    return step


def detached(step: Step) -> Step:
    """The step without its autograd graph."""
    metrics = {
        key: value.detach() if isinstance(value, torch.Tensor) else value
        for key, value in step.metrics.items()
    }
    return Step(step.loss.detach(), step.weight, metrics)


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    is_numpy_scalar = getattr(value, "size", None) == 1 and hasattr(value, "item")
    return isinstance(value, int | float) or is_numpy_scalar


def _describe(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + (f" of shape {tuple(shape)}" if shape is not None else "")


def require_number(value: Any, name: str) -> Scalar:
    """A step's metric as one number. Raises a `UsageError` if it is none."""
    if not _is_number(value):
        raise UsageError(
            f"The metric {name!r} of step() is {_describe(value)}, and a step records one number "
            "for each. Return its mean, a metric for each element, or Gathered(function, ...) to "
            "compute it over a whole split."
        )
    if isinstance(value, torch.Tensor):
        return value.reshape(()) if value.dim() else value
    return value if isinstance(value, int | float) else value.item()


def _as_double(value: Scalar) -> Scalar:
    """The value in double precision. One on a GPU stays there, so that the host never waits."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    if value.is_cpu or value.is_mps:  # MPS has no doubles.
        return value.item()
    return value.detach().double()


class Meter:
    """One rank's weighted sums of the loss and the metrics."""

    def __init__(self, totals: Totals | None = None) -> None:
        self._totals: dict[str, Any] = dict(totals or {})

    def include(self, terms: Iterable[Term]) -> None:
        for key, total, weight in terms:
            old_total, old_weight = self._totals.get(key, (0.0, 0.0))
            self._totals[key] = old_total + total, old_weight + weight

    def add(self, step: Step, loss_name: str = "loss") -> list[Term]:
        """Add a step's loss and metrics. Returns what was added, the loss first."""
        weight = _as_double(step.weight)
        terms = [(loss_name, _as_double(step.loss), weight)]
        for key, mean in step.metrics.items():
            total = _as_double(mean) * weight
            # A batch with nothing to count has a mean of 0/0.
            if isinstance(weight, torch.Tensor):
                total = torch.where(weight > 0, total, 0)
            elif not weight:
                total = 0.0
            terms.append((key, total, weight))
        self.include(terms)
        return terms

    def names(self) -> list[str]:
        return list(self._totals)

    def totals(self) -> Totals:
        """The sums as numbers. This waits for a GPU."""
        return {key: [float(total), float(weight)] for key, (total, weight) in self._totals.items()}


def merge_totals(by_rank: Iterable[Totals]) -> Totals:
    merged = Meter()
    for totals in by_rank:
        merged.include((key, total, weight) for key, (total, weight) in totals.items())
    return merged.totals()


def means_over_ranks(totals: Totals, group: ControlGroup) -> dict[str, float]:
    """Each metric's mean, from the totals of all ranks, which call this together."""
    merged = merge_totals(group.gather(totals)).items()
    return {key: total / weight if weight else float("nan") for key, (total, weight) in merged}


class Formatter(flashy.Formatter):
    """flashy's formatter, but a metric that is no number, such as a text, is shown as it is."""

    def __call__(self, metrics: dict[str, Any]) -> dict[str, str]:
        shown = to_jsonable(self.get_relevant_metrics(metrics))
        numbers = {key: value for key, value in shown.items() if isinstance(value, int | float)}
        formatted = super().__call__(numbers)
        return {key: formatted.get(key) or shorten(repr(value)) for key, value in shown.items()}


def to_jsonable(value: Any) -> Any:
    """Metrics in types that JSON can hold."""
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float | str) else str(value)
