"""Calling a solver's step: what it returns becomes a `Step` with a summed loss, whose metrics are numbers."""

from typing import Any

import torch

from ..errors import UsageError
from .accumulation import Accumulation
from .data.attributes import walk
from .losses import CountWatch, count_in_graph, require_sum
from .metrics import Step, as_step
from .strategies import StepFunction


def _samples_in(batch: Any) -> int:
    """Of a batch that came ready made: the rows of its first tensor."""
    return next(
        (len(part) for part in walk(batch) if isinstance(part, torch.Tensor) and part.dim()), 1
    )


class Stepper:
    """Of one stage."""

    def __init__(
        self, accumulation: Accumulation, is_bare: bool | None = None, is_counted: bool = True
    ) -> None:
        self.accumulation, self._is_counted = accumulation, is_counted
        self.is_bare = is_bare
        """Whether the step returns just a loss. None until that is known."""
        self._checked: set[str] = set()

    def run(self, function: StepFunction, batch: Any, size: int | None, name: str = "loss") -> Step:
        """The step of a batch with `size` samples. That of a filler, which has 0, weighs nothing."""
        if size == 0:
            with self.accumulation.objects.untouched():
                step = self._call(function, batch, None, name)
                return Step(
                    step.loss * 0,
                    step.weight * 0,
                    self.accumulation.take(step.metrics, counts=False),
                )
        step = self._call(function, batch, size, name)
        if not step.metrics:
            return step
        return Step(step.loss, step.weight, self.accumulation.take(step.metrics, self._is_counted))

    def _call(self, function: StepFunction, batch: Any, size: int | None, name: str) -> Step:
        watch = None
        if self.is_bare is False or torch.is_grad_enabled():
            result = function(batch)
        else:
            with CountWatch() as watch:
                result = function(batch)
        self.is_bare = isinstance(result, torch.Tensor)
        if self.is_bare:
            if result.numel() != 1:
                raise UsageError(
                    f"step() returned a loss of shape {tuple(result.shape)}. Return its mean."
                )
            count = watch.count(result) if watch else count_in_graph(result)
            return Step.mean(
                result.reshape(()), (size or _samples_in(batch)) if count is None else count
            )
        step = as_step(result)
        if name not in self._checked:
            require_sum(step)
            self._checked.add(name)
        return step
