"""Calling a solver's `step`, and turning what it returns into a `Step` with a summed loss."""

from typing import Any

import torch

from ..errors import UsageError
from .data.attributes import walk
from .gathering import StageMetrics
from .losses import CountWatch, count_in_graph, require_sum
from .metrics import Step, StepFunction, as_step


def _samples_in(batch: Any) -> int:
    """The size of a batch that came ready made: the rows of its first tensor."""
    tensors = (part for part in walk(batch) if isinstance(part, torch.Tensor) and part.dim())
    return next(map(len, tensors), 1)


class StepRunner:
    """Runs the steps of one stage. Metrics that aren't means go to its `StageMetrics`."""

    def __init__(
        self, stage_metrics: StageMetrics, is_bare: bool | None = None, is_counted: bool = True
    ) -> None:
        self._stage_metrics = stage_metrics
        self._is_counted = is_counted
        self.is_bare = is_bare
        """Whether the step returns just a loss. None until that is known."""
        self._checked_losses: set[str] = set()

    def run(self, function: StepFunction, batch: Any, size: int | None, name: str = "loss") -> Step:
        """The step of a batch with `size` samples. That of a filler, with 0, weighs nothing."""
        if size == 0:
            with self._stage_metrics.objects.untouched():
                step = self._call(function, batch, None, name)
                numbers = self._stage_metrics.take(step.metrics, is_counted=False)
                return Step(step.loss * 0, step.weight * 0, numbers)
        step = self._call(function, batch, size, name)
        numbers = self._stage_metrics.take(step.metrics, self._is_counted)
        return Step(step.loss, step.weight, numbers)

    def _call(self, function: StepFunction, batch: Any, size: int | None, name: str) -> Step:
        watch = None
        if self.is_bare is False or torch.is_grad_enabled():
            result = function(batch)
        else:  # There will be no graph to tell a bare loss's weight.
            with CountWatch() as watch:
                result = function(batch)
        self.is_bare = isinstance(result, torch.Tensor)
        if not self.is_bare:
            step = as_step(result)
            if name not in self._checked_losses:
                require_sum(step)
                self._checked_losses.add(name)
            return step
        if result.numel() != 1:
            raise UsageError(
                f"step() returned a loss of shape {tuple(result.shape)}. Return its mean."
            )
        weight = watch.count(result) if watch else count_in_graph(result)
        if weight is None:
            weight = size or _samples_in(batch)
        return Step.mean(result.reshape(()), weight)
