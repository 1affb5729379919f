"""Copies of a model's weights, which stay sharded if the model is: the moving average and the best state."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..config import settings
from ..errors import UsageError, did_you_mean

Weights = dict[str, torch.Tensor]
CPU = torch.device("cpu")


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor. Writing to it writes to the tensor."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def weights_of(model: nn.Module) -> Weights:
    return {
        name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)
    }


def clone(weights: Weights, device: torch.device) -> Weights:
    return {name: tensor.detach().to(device, copy=True) for name, tensor in weights.items()}


def copy_weights(targets: Weights, sources: Weights) -> None:
    for name, target in targets.items():
        local_shard(target).copy_(local_shard(sources[name]))


@contextmanager
def swapped_weights(model: nn.Module, weights: Weights | None) -> Iterator[None]:
    """The model with other weights for a while, or with its own for None."""
    if weights is None:
        yield
        return
    own = clone(weights_of(model), CPU)
    copy_weights(weights_of(model), weights)
    try:
        yield
    finally:
        copy_weights(weights_of(model), own)


class ModelEma:
    """An exponential moving average of the weights, corrected so that it owes nothing to their initial values."""

    def __init__(self, model: nn.Module, decay: float, device: torch.device) -> None:
        self._model, self._decay, self._device = model, decay, device
        self.weights: Weights = {}
        self.count = 0
        self.reset()

    def reset(self) -> None:
        self.count = 0
        # In half precision, most small updates would round to nothing.
        self.weights = {
            name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
            for name, tensor in clone(weights_of(self._model), self._device).items()
        }

    def update(self) -> None:
        self.count += 1
        share = (1 - self._decay) / (1 - self._decay**self.count)
        learned = {
            name
            for name, value in self._model.named_parameters(remove_duplicate=False)
            if value.requires_grad
        }
        averages, values = [], []
        for name, tensor in weights_of(self._model).items():
            average, value = local_shard(self.weights[name]), local_shard(tensor)
            if (
                name not in learned
            ):  # Running statistics are averages already, and masks may hold infinities.
                average.copy_(value)
            elif (value.device, value.dtype) != (average.device, average.dtype):
                average.lerp_(
                    value.to(average), share
                )  # One at a time, or there would be another whole copy.
            else:
                averages.append(average)
                values.append(value)
        if averages:
            torch._foreach_lerp_(
                averages, values, share
            )  # On a GPU, a few kernels in place of one a tensor.

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "count": self.count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        copy_weights(self.weights, state["weights"])
        self.count = state["count"]


class BestState:
    """The weights that gave the best validation so far, kept in host memory."""

    def __init__(self, goal: settings.Best) -> None:
        self.goal = goal
        self.weights: Weights | None = None
        self.value: float | None = None
        self.epoch: int | None = None

    def offer(self, metrics: Mapping[str, Any], weights: Weights, epoch: int) -> bool:
        """Keep the weights if their metrics are the best yet. NaN and infinities never are."""
        name = self.goal.name
        if name not in metrics:
            raise UsageError(
                f"best.metric is {name!r}, but validation gives no such metric.{did_you_mean(name, metrics)} "
                f"It gives: {', '.join(metrics)}."
            )
        value, sign = float(metrics[name]), 1 if self.goal.direction == "min" else -1
        if not math.isfinite(value) or (
            self.value is not None and sign * value >= sign * self.value
        ):
            return False
        if self.weights is None:
            self.weights = clone(weights, CPU)
        else:
            copy_weights(self.weights, weights)
        self.value, self.epoch = value, epoch
        return True

    def summary(self) -> dict[str, Any]:
        metric = f"valid.{self.goal.name}"
        return {
            "metric": metric,
            "mode": self.goal.direction,
            "value": self.value,
            "epoch": self.epoch,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, **self.summary()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if any(state[key] != self.summary()[key] for key in ("metric", "mode")):
            return  # The best by another measure says nothing about this one.
        self.weights = state["weights"] and {
            name: tensor.to(CPU) for name, tensor in state["weights"].items()
        }
        self.value, self.epoch = state["value"], state["epoch"]
