"""What a loss says of itself: whether it is a mean, and of how many samples or tokens.

Training reads that from the loss's autograd graph, which costs a step nothing. Validation has no graph, and watches
the calls instead. The names of torch's graph nodes and of their saved values are private, and are used only here.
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
_ELEMENTWISE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy)
_ELEMENTWISE += (F.binary_cross_entropy_with_logits,)  # type: ignore[assignment]
_PICKING = ("IndexBackward", "MaskedSelectBackward")
_MASKING = ("MulBackward", "MaskedFillBackward", "WhereBackward")
_DEPTH = 4
"""So many operations may lie between picking some elements and taking their mean."""
_PASSING = ("AddBackward", "SubBackward", "NegBackward", "ToCopyBackward", "CloneBackward")


def _inputs(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]


def _constant(node: Any) -> torch.Tensor | float | None:
    """The number that a node multiplies or divides by, if that needs no gradient."""
    if not node.name().startswith(("MulBackward", "DivBackward")) or len(_inputs(node)) != 1:
        return None
    return node._saved_other if node.next_functions[0][0] is not None else node._saved_self


def _count(node: Any) -> Scalar | None:
    """Of how many things the node takes the mean, if it does."""
    name = node.name()
    if name.startswith("NllLoss"):
        return node._saved_total_weight if node._saved_reduction == _MEAN else None
    if name.startswith("MeanBackward"):
        return math.prod(node._saved_self_sym_sizes)
    if getattr(node, "_saved_reduction", None) == _MEAN:
        return node._saved_self.numel()
    if (
        name.startswith("DivBackward")
        and node.next_functions[1][0] is None
        and _is_sum(_inputs(node)[0])
    ):
        return node._saved_other
    return None


def _is_sum(node: Any) -> bool:
    return (
        node.name().startswith("SumBackward") or getattr(node, "_saved_reduction", _MEAN) != _MEAN
    )


def _terms(root: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The terms that a loss adds up, from the left, each with the nodes that scale it."""
    stack: list[tuple[Any, tuple[Any, ...]]] = [(root, ())]
    seen = set()
    while stack:
        node, scales = stack.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.name().startswith(_PASSING):
            stack += [(source, scales) for source in reversed(_inputs(node))]
        elif _count(node) is None and _constant(node) is not None:
            stack.append((_inputs(node)[0], (*scales, node)))
        else:
            yield node, scales


def _is_of_a_part(mean: Any) -> bool:
    """Whether a mean is of what an index has picked, or is a masked sum over a count."""
    node = mean
    if mean.name().startswith("DivBackward"):
        [node] = _inputs(mean)
        if node.name().startswith("NllLoss") or _inputs(node)[0].name().startswith(_MASKING):
            return True
    for _ in range(_DEPTH):
        node = next(iter(_inputs(node)), node)
        if node.name().startswith(_PICKING):
            return True
    return False


def count_in_graph(loss: torch.Tensor) -> Scalar | None:
    """Of how many things the loss is a mean, if that isn't simply the samples of the batch."""
    means = (
        [node for node, _ in _terms(loss.grad_fn) if _count(node) is not None]
        if loss.grad_fn
        else []
    )
    of_targets = [node for node in means if node.name().startswith("NllLoss")]
    return next(map(_count, of_targets or filter(_is_of_a_part, means)), None)


def _averages_the_batch(node: Any, weight: float) -> bool:
    """Whether the node is a mean over what the weight counts, and not over features after a sum over the batch."""
    count = _count(node)
    if count is None or float(count) <= 1:
        return False
    if node.name().startswith("DivBackward"):
        [total] = _inputs(node)
        shape = (
            total._saved_self.shape
            if hasattr(total, "_saved_self")
            else total._saved_self_sym_sizes
        )
        return float(count) == weight and list(shape).count(weight) < 2
    if node.name().startswith("NllLoss"):
        return True
    follows_sum_of_batch = any(
        0 in getattr(source, "_saved_dim", ()) for source in _inputs(node) if _is_sum(source)
    )
    return float(count) % weight == 0 and not follows_sum_of_batch


def _factor(scales: tuple[Any, ...]) -> float:
    factors = (
        float(_constant(node) or 0) ** (-1 if node.name().startswith("Div") else 1)
        for node in scales
    )
    return abs(math.prod(factors))


def require_sum(step: Step) -> None:
    """Refuse a loss that is plainly a mean: all its terms are, one is hardly scaled, and none back to a sum."""
    terms = list(_terms(step.loss.grad_fn)) if step.loss.grad_fn else []
    if not terms or any(_count(node) is None for node, _ in terms):
        return
    weight, factors = float(step.weight), [_factor(scales) for _, scales in terms]
    is_mean = weight > 1 and all(_averages_the_batch(node, weight) for node, _ in terms)
    is_scaled_back = weight in factors or any(
        _factor((node,)) == weight for _, scales in terms for node in scales
    )
    if is_mean and not is_scaled_back and any(0.5 <= factor <= 1 for factor in factors):
        raise UsageError(
            f"step() returns Step(loss, weight={weight:g}), which takes a sum, but this loss is a mean. It would train "
            f"with 1/{weight:g} of the gradient. Return Step.mean(loss, weight, metrics), or just the loss."
        )


class _Origin(NamedTuple):
    """What `count_in_graph` would find behind a tensor."""

    since_picked: int = _DEPTH
    """Operations since an index picked its elements."""
    is_masked: bool = False
    is_masked_sum: bool = False
    size: Scalar | None = None
    is_of_targets: bool = False


class CountWatch(TorchFunctionMode):
    """Finds, for each loss that is computed inside, the count that its graph would show."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: Any = WeakIdKeyDictionary()

    def _origin(self, value: Any) -> _Origin:
        return self._origins.get(value, _Origin()) if isinstance(value, torch.Tensor) else _Origin()

    def count(self, loss: Any) -> Scalar | None:
        return self._origin(loss).size

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if (
            isinstance(result, torch.Tensor)
            and result.is_floating_point()
            and args
            and result is not args[0]
        ):
            trace = self._of_tensor if result.dim() else self._of_number
            self._origins[result] = trace(function, args, kwargs)
        return result

    def _of_tensor(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> _Origin:
        name = function.__name__.strip("_")
        indices = args[1] if name == "getitem" and isinstance(args[1], tuple) else args[1:2]
        if name in ("getitem", "masked_select") and any(
            isinstance(index, torch.Tensor) for index in indices
        ):
            return _Origin(since_picked=0)
        is_masked = name in ("mul", "rmul", "masked_fill", "where")
        return _Origin(self._origin(args[0]).since_picked + 1, is_masked)

    def _of_number(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> _Origin:
        name, first = function.__name__.strip("_"), self._origin(args[0])
        is_of_targets = (
            function in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()
        )
        if name == "sum" or kwargs.get("reduction") == "sum":
            return _Origin(
                is_masked_sum=is_of_targets or first.is_masked or first.since_picked < _DEPTH
            )
        if is_of_targets:
            targets = args[1][args[1] != kwargs["ignore_index"]]
            count = targets.numel() if kwargs["weight"] is None else kwargs["weight"][targets].sum()
            return _Origin(size=count, is_of_targets=True)
        if name == "mean" or function in _ELEMENTWISE:
            return _Origin(size=args[0].numel() if first.since_picked < _DEPTH else None)
        if name in ("div", "truediv", "true_divide") and first.is_masked_sum:
            return _Origin(size=args[1])
        counted = [origin for origin in map(self._origin, args) if origin.size is not None]
        return max(counted, key=lambda origin: origin.is_of_targets, default=_Origin())
