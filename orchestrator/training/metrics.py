"""What a step returns, and its averages over steps and ranks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import flashy
import torch

from ..errors import UsageError
from ..text import shorten

Scalar = torch.Tensor | float
Totals = dict[str, list[float]]
Term = tuple[str, Scalar, Scalar]
"""A metric's name, its sum and its weight."""


class Step(NamedTuple):
    """The result of one batch.

    `loss` is a sum, over samples or tokens, and `weight` says over how many. orch divides by the weight of the whole
    global batch, so the gradient doesn't depend on how that was split. For a mean loss, see `Step.mean`. Each of
    `metrics` is a mean over `weight`, or else a torchmetrics object or a `Gathered`.
    """

    loss: torch.Tensor
    weight: Scalar
    metrics: Mapping[str, Any] = {}

    @classmethod
    def mean(
        cls, loss: torch.Tensor, weight: Scalar, metrics: Mapping[str, Any] | None = None
    ) -> "Step":
        """For a loss that is the mean over `weight` samples or tokens, as torch's losses are by default."""
        as_step(cls(loss, weight))
        weight = weight.item() if isinstance(weight, torch.Tensor) and weight.is_cpu else weight
        total = (loss.float() if loss.dtype in (torch.float16, torch.bfloat16) else loss) * weight
        if (
            isinstance(weight, torch.Tensor) or not weight
        ):  # The mean of nothing is NaN, and its sum is 0.
            total = torch.where(torch.as_tensor(weight, device=total.device) > 0, total, 0)
        return cls(total, weight, {} if metrics is None else metrics)


def as_step(result: Any) -> Step:
    advice = "Return the mean loss, or Step.mean(loss, weight, metrics), where weight is how many samples or tokens it has."
    if not (
        isinstance(result, tuple) and len(result) in (2, 3) and isinstance(result[0], torch.Tensor)
    ):
        got = (
            f"a Step whose loss is a {type(result[0]).__name__}"
            if isinstance(result, Step)
            else None
        )
        raise UsageError(f"step() returned {got or f'a {type(result).__name__}'}. {advice}")
    step = result if isinstance(result, Step) else Step(*result)
    if step.loss.dim():
        raise UsageError(
            f"step() returned a loss of shape {tuple(step.loss.shape)}, and not one number. {advice}"
        )
    if not _is_number(step.weight):
        raise UsageError(
            f"step() returned {_describe(step.weight)} in place of the weight. {advice}"
        )
    if not hasattr(step.metrics, "items"):
        raise UsageError(
            f"step() returned {_describe(step.metrics)} as its metrics. Give a dict, such as {{'f1': f1}}."
        )
    return step


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    return isinstance(value, int | float) or (
        getattr(value, "size", None) == 1 and hasattr(value, "item")
    )


def _describe(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return f"a {type(value).__name__}" + (f" of shape {tuple(shape)}" if shape is not None else "")


def require_number(value: Any, name: str) -> Scalar:
    """A metric of a step as one number."""
    if not _is_number(value):
        raise UsageError(
            f"The metric {name!r} of step() is {_describe(value)}, and a step records one number for each. Return its "
            f"mean, a metric for each element, or Gathered(function, ...) to compute it over a whole split."
        )
    if isinstance(value, torch.Tensor):
        return value.reshape(()) if value.dim() else value
    return value if isinstance(value, int | float) else value.item()


def _exact(value: Scalar) -> Scalar:
    """In double precision. A value on a GPU stays there, so that the host never waits for it."""
    if not isinstance(value, torch.Tensor):
        return float(value)
    return (
        value.item() if value.is_cpu or value.is_mps else value.detach().double()
    )  # MPS has no doubles.


class Meter:
    """One rank's weighted sums."""

    def __init__(self, totals: Totals | None = None) -> None:
        self._totals: dict[str, list[Any]] = {
            key: list(pair) for key, pair in (totals or {}).items()
        }

    def include(self, terms: Iterable[Term]) -> None:
        for key, total, weight in terms:
            pair = self._totals.setdefault(key, [0.0, 0.0])
            pair[0], pair[1] = pair[0] + total, pair[1] + weight

    def add(self, step: Step, loss_name: str = "loss") -> list[Term]:
        """Returns what was added, the loss first."""
        weight = _exact(step.weight)
        terms = [(loss_name, _exact(step.loss), weight)]
        for key, mean in step.metrics.items():
            total = _exact(mean) * weight
            # A batch with nothing to count has a mean of 0/0.
            total = (
                torch.where(weight > 0, total, 0)
                if isinstance(weight, torch.Tensor)
                else total
                if weight
                else 0.0
            )
            terms.append((key, total, weight))
        self.include(terms)
        return terms

    def names(self) -> list[str]:
        return list(self._totals)

    def totals(self) -> Totals:
        return {key: [float(total), float(weight)] for key, (total, weight) in self._totals.items()}


def merge(parts: Iterable[Totals]) -> Totals:
    merged = Meter()
    for totals in parts:
        merged.include((key, total, weight) for key, (total, weight) in totals.items())
    return merged.totals()


def means(totals: Totals) -> dict[str, float]:
    return {
        key: total / weight if weight else float("nan") for key, (total, weight) in totals.items()
    }


class Formatter(flashy.Formatter):
    """flashy's, but a metric that isn't a number, such as a sample of text, is shown as it is."""

    def __call__(self, metrics: dict[str, Any]) -> dict[str, str]:
        shown = to_jsonable(self.get_relevant_metrics(metrics))
        numbers = super().__call__(
            {key: value for key, value in shown.items() if isinstance(value, int | float)}
        )
        return {key: numbers.get(key) or shorten(repr(value)) for key, value in shown.items()}


def to_jsonable(value: Any) -> Any:
    """Metrics as JSON can hold them."""
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float | str) else str(value)
