"""Copies of a model's weights, sharded as the model is: the moving average and the best state."""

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
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def weights_of(model: nn.Module) -> Weights:
    """The tensors of the model's `state_dict()`."""
    state = model.state_dict()
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _clone(weights: Weights, device: torch.device) -> Weights:
    return {name: tensor.detach().to(device, copy=True) for name, tensor in weights.items()}


def copy_weights(targets: Weights, sources: Weights) -> None:
    """Copy into each target the source of the same name."""
    for name, target in targets.items():
        local_shard(target).copy_(local_shard(sources[name]))


@contextmanager
def swapped_weights(model: nn.Module, weights: Weights | None) -> Iterator[None]:
    """Give the model other weights for a while. With None it keeps its own."""
    if weights is None:
        yield
        return
    original = _clone(weights_of(model), CPU)
    copy_weights(weights_of(model), weights)
    try:
        yield
    finally:
        copy_weights(weights_of(model), original)


class ModelEma:
    """An exponential moving average of the weights that owes nothing to their initial values."""

    def __init__(self, model: nn.Module, decay: float, device: torch.device) -> None:
        self._model = model
        self._decay = decay
        self._device = device
        self.reset()

    def reset(self) -> None:
        """Start again from the model's present weights."""
        self.count = 0
        # In half precision, most small updates would round to nothing.
        self.weights: Weights = {
            name: tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
            for name, tensor in _clone(weights_of(self._model), self._device).items()
        }

    def update(self) -> None:
        """Take in the model's present weights."""
        self.count += 1
        share = (1 - self._decay) / (1 - self._decay**self.count)
        parameters = self._model.named_parameters(remove_duplicate=False)
        trained = {name for name, parameter in parameters if parameter.requires_grad}
        averages, values = [], []
        for name, tensor in weights_of(self._model).items():
            average, value = local_shard(self.weights[name]), local_shard(tensor)
            if name not in trained:  # Running statistics are averages, and masks may be infinite.
                average.copy_(value)
            elif (value.device, value.dtype) != (average.device, average.dtype):
                average.lerp_(value.to(average), share)  # All at once would take another copy.
            else:
                averages.append(average)
                values.append(value)
        if averages:
            torch._foreach_lerp_(averages, values, share)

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
        """Keep the weights if their metrics are finite and the best yet. Returns whether so."""
        name = self.goal.name
        if name not in metrics:
            raise UsageError(
                f"best.metric is {name!r}, but validation gives no such metric."
                f"{did_you_mean(name, metrics)} It gives: {', '.join(metrics)}."
            )
        value = float(metrics[name])
        sign = 1 if self.goal.direction == "min" else -1
        is_better = self.value is None or sign * value < sign * self.value
        if not (math.isfinite(value) and is_better):
            return False
        if self.weights is None:
            self.weights = _clone(weights, CPU)
        else:
            copy_weights(self.weights, weights)
        self.value, self.epoch = value, epoch
        return True

    def summary(self) -> dict[str, Any]:
        """The state without its weights."""
        return {
            "metric": f"valid.{self.goal.name}",
            "mode": self.goal.direction,
            "value": self.value,
            "epoch": self.epoch,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, **self.summary()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if any(state[key] != self.summary()[key] for key in ("metric", "mode")):
            return  # The best by another measure says nothing about this one.
        self.weights, self.value, self.epoch = state["weights"], state["value"], state["epoch"]
        if self.weights:
            self.weights = {name: tensor.to(CPU) for name, tensor in self.weights.items()}
