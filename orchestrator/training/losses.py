"""What a loss says of itself: whether it is a mean, and of how many samples or tokens.

Training reads that from the loss's autograd graph, which costs a step nothing. Validation has no
graph, and watches the calls instead. The names of torch's graph nodes and of their saved values
are private, and are used only here.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import UsageError
from .metrics import Scalar, Step

_MEAN = 1
"""torch's number for reduction="mean"."""
_ELEMENTWISE_LOSSES = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)
_PICKING = ("IndexBackward", "MaskedSelectBackward")
_MASKING = ("MulBackward", "MaskedFillBackward", "WhereBackward")
_ADDING = ("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")
_DEPTH = 4
"""So many operations may lie between picking some elements and taking their mean."""


def _is(node: Any, kinds: str | tuple[str, ...]) -> bool:
    return node.name().startswith(kinds)


def _inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _constant(node: Any) -> torch.Tensor | float | None:
    """The number that a node multiplies or divides by, if that needs no gradient."""
    if not _is(node, ("MulBackward", "DivBackward")) or len(_inputs(node)) != 1:
        return None
    return node._saved_other if node.next_functions[0][0] is not None else node._saved_self


def _is_sum(node: Any) -> bool:
    return _is(node, "SumBackward") or getattr(node, "_saved_reduction", _MEAN) != _MEAN


def _count(node: Any) -> Scalar | None:
    """Of how many things the node takes the mean, or None if it takes none."""
    if _is(node, "NllLoss"):
        return node._saved_total_weight if node._saved_reduction == _MEAN else None
    if _is(node, "MeanBackward"):
        return math.prod(node._saved_self_sym_sizes)
    if getattr(node, "_saved_reduction", None) == _MEAN:
        return node._saved_self.numel()
    divides_by_constant = _is(node, "DivBackward") and node.next_functions[1][0] is None
    if divides_by_constant and _is_sum(_inputs(node)[0]):
        return node._saved_other
    return None


def _terms(loss: torch.Tensor) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Yield the nodes that a loss adds up, from the left, each with the nodes that scale it."""
    stack: list[tuple[Any, tuple[Any, ...]]] = [(loss.grad_fn, ())] if loss.grad_fn else []
    visited = set()
    while stack:
        node, scales = stack.pop()
        if node in visited:
            continue
        visited.add(node)
        if _is(node, _ADDING):
            stack += [(source, scales) for source in reversed(_inputs(node))]
        elif _count(node) is None and _constant(node) is not None:
            stack.append((_inputs(node)[0], (*scales, node)))
        else:
            yield node, scales


def _is_of_a_subset(mean: Any) -> bool:
    """Whether a mean is of what an index has picked, or is a masked sum over a count."""
    node = mean
    if _is(mean, "DivBackward"):
        [node] = _inputs(mean)
        if _is(node, "NllLoss") or _is(_inputs(node)[0], _MASKING):
            return True
    for _ in range(_DEPTH):
        node = next(iter(_inputs(node)), node)
        if _is(node, _PICKING):
            return True
    return False


def count_in_graph(loss: torch.Tensor) -> Scalar | None:
    """Of how many things the loss is a mean, or None if that is simply the batch's samples."""
    means = [node for node, _ in _terms(loss) if _count(node) is not None]
    over_targets = [node for node in means if _is(node, "NllLoss")]
    return next(map(_count, over_targets or filter(_is_of_a_subset, means)), None)


def _averages_the_batch(node: Any, weight: float) -> bool:
    """Whether the node is a mean over what the weight counts, and not one over features."""
    count = _count(node)
    if count is None or float(count) <= 1:
        return False
    if _is(node, "DivBackward"):
        [total] = _inputs(node)
        has_input = hasattr(total, "_saved_self")
        shape = total._saved_self.shape if has_input else total._saved_self_sym_sizes
        return float(count) == weight and list(shape).count(weight) < 2
    if _is(node, "NllLoss"):
        return True
    sums = filter(_is_sum, _inputs(node))
    follows_sum_over_batch = any(0 in getattr(total, "_saved_dim", ()) for total in sums)
    return float(count) % weight == 0 and not follows_sum_over_batch


def _factor(*scales: Any) -> float:
    """By how much these nodes together scale a term."""
    factors = [float(_constant(node) or 0) ** (-1 if _is(node, "Div") else 1) for node in scales]
    return abs(math.prod(factors))


def require_sum(step: Step) -> None:
    """Refuse a `Step` whose loss is plainly a mean.

    That is so if all its terms are means, one is hardly scaled, and none is scaled back to a sum.
    """
    terms = list(_terms(step.loss))
    if not terms or any(_count(node) is None for node, _ in terms):
        return
    weight = float(step.weight)
    factors = [_factor(*scales) for _, scales in terms]
    single_factors = [_factor(node) for _, scales in terms for node in scales]
    is_mean = weight > 1 and all(_averages_the_batch(node, weight) for node, _ in terms)
    is_scaled_back = weight in factors or weight in single_factors
    if is_mean and not is_scaled_back and any(0.5 <= factor <= 1 for factor in factors):
        raise UsageError(
            f"step() returns Step(loss, weight={weight:g}), which takes a sum, but this loss is a "
            f"mean. It would train with 1/{weight:g} of the gradient. Return Step.mean(loss, "
            "weight, metrics), or just the loss."
        )


class _Trace(NamedTuple):
    """What `count_in_graph` would find behind a tensor."""

    since_picked: int = _DEPTH
    """How many operations have passed since an index picked its elements."""
    is_masked: bool = False
    is_masked_sum: bool = False
    size: Scalar | None = None
    is_over_targets: bool = False


class CountWatch(TorchFunctionMode):
    """Finds, for each loss that is computed inside, the count that its graph would show."""

    def __init__(self) -> None:
        super().__init__()
        self._traces: Any = WeakIdKeyDictionary()

    def count(self, loss: Any) -> Scalar | None:
        """What `count_in_graph` would return for this loss."""
        return self._trace(loss).size

    def _trace(self, value: Any) -> _Trace:
        return self._traces.get(value, _Trace()) if isinstance(value, torch.Tensor) else _Trace()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
        if not (is_float and args) or result is args[0]:
            return result
        if result.dim():
            self._traces[result] = self._trace_tensor(function, args)
        else:
            self._traces[result] = self._trace_scalar(function, args, kwargs)
        return result

    def _trace_tensor(self, function: Callable[..., Any], args: Any) -> _Trace:
        name = function.__name__.strip("_")
        indices = args[1] if name == "getitem" and isinstance(args[1], tuple) else args[1:2]
        if name in ("getitem", "masked_select") and any(map(torch.is_tensor, indices)):
            return _Trace(since_picked=0)
        is_masked = name in ("mul", "rmul", "masked_fill", "where")
        return _Trace(self._trace(args[0]).since_picked + 1, is_masked)

    def _trace_scalar(self, function: Callable[..., Any], args: Any, kwargs: Any) -> _Trace:
        name, source = function.__name__.strip("_"), self._trace(args[0])
        is_picked = source.since_picked < _DEPTH
        has_targets = function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()
        if name == "sum" or kwargs.get("reduction") == "sum":
            return _Trace(is_masked_sum=has_targets or source.is_masked or is_picked)
        if has_targets:
            targets = args[1][args[1] != kwargs["ignore_index"]]
            count = targets.numel() if kwargs["weight"] is None else kwargs["weight"][targets].sum()
            return _Trace(size=count, is_over_targets=True)
        if name == "mean" or function in _ELEMENTWISE_LOSSES:
            return _Trace(size=args[0].numel() if is_picked else None)
        if name in ("div", "truediv", "true_divide") and source.is_masked_sum:
            return _Trace(size=args[1])
        counted = [trace for trace in map(self._trace, args) if trace.size is not None]
        return max(counted, key=lambda trace: trace.is_over_targets, default=_Trace())
