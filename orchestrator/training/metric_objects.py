"""The torchmetrics objects of a solver. All use of that library's private names is here."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .control_group import ControlGroup

if TYPE_CHECKING:
    from .solver import Solver

MetricStates = dict[str, dict[str, Any]]
"""The state of each `Metric`, by its path."""


def is_metric_object(value: Any) -> bool:
    """Whether this is a `Metric` or a `MetricCollection`. torchmetrics is not imported for it."""
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def _modules_in(value: Any, path: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules in an attribute, which may be a dict or a list, with their paths."""
    if isinstance(value, nn.Module):
        yield from value.named_modules(prefix=path)
    elif isinstance(value, dict | list | tuple):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value[:100]):
            if isinstance(member, nn.Module):
                yield from member.named_modules(prefix=f"{path}.{key}")


def _state_of(metric: Any) -> dict[str, Any]:
    """A copy of a metric's state. The tensors in a list are never changed, so they are shared."""
    state: dict[str, Any] = {}
    for name, value in metric.metric_state.items():
        if isinstance(value, list):
            state[name] = [item.detach() if torch.is_tensor(item) else item for item in value]
        else:
            state[name] = value.detach().clone()
    return state


def _load_state(metric: Any, state: dict[str, Any]) -> None:
    metric.reset()
    for name, value in state.items():
        if isinstance(value, list):
            setattr(metric, name, [item.to(metric.device) for item in value])
        else:
            setattr(metric, name, value.to(metric.device))


class MetricObjects:
    """The torchmetrics objects that a solver or its model has, by the path of their attribute."""

    def __init__(self, solver: "Solver") -> None:
        self.all: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        """The same without the collections, whose members are here too."""
        library = sys.modules.get("torchmetrics")
        if library is None:
            return
        for name, value in vars(solver).items():
            for path, module in _modules_in(value, name):
                if is_metric_object(module):
                    self.all[path] = module.to(solver.device)
                if isinstance(module, library.Metric):
                    self._metrics[path] = module

    def path_of(self, value: Any) -> str | None:
        """The path of the object that `value` is, or that has just returned it for one batch."""
        for path, metric in self.all.items():
            if value is metric or value is getattr(metric, "_forward_cache", self):
                return path
        return None

    def called(self) -> list[str]:
        """The paths of the objects that were called for a batch's value."""
        return [path for path, metric in self._metrics.items() if metric._forward_cache is not None]

    def states(self) -> MetricStates:
        return {path: _state_of(metric) for path, metric in self._metrics.items()}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()

    def load_merged(self, by_rank: Sequence[MetricStates]) -> None:
        """Load the states of several ranks, added up."""
        for path, metric in self._metrics.items():
            for number, state in enumerate(states[path] for states in by_rank if path in states):
                earlier = _state_of(metric)
                _load_state(metric, state)
                if number:
                    metric._reduce_states(earlier)

    @contextmanager
    def syncing_over(self, group: ControlGroup) -> Iterator[None]:
        """Have `compute` gather the ranks' states over the control group.

        torchmetrics' own way aborts if a rank has seen no sample, as its empty state has no type.
        """

        def gather(state: torch.Tensor, **_: Any) -> list[torch.Tensor]:
            parts = [part.to(state.device) for part in group.gather(state.detach().cpu())]
            return [part for part in parts if part.numel()] or parts

        unset = [metric for metric in self._metrics.values() if metric.dist_sync_fn is None]
        for metric in unset:
            metric.dist_sync_fn = gather
        try:
            yield
        finally:
            for metric in unset:
                metric.dist_sync_fn = None

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Undo whatever happens to the objects inside."""
        before = {path: vars(metric) | _state_of(metric) for path, metric in self._metrics.items()}
        try:
            yield
        finally:
            for path, attributes in before.items():
                vars(self._metrics[path]).update(attributes)

    @contextmanager
    def started_anew(self, restore: Iterable[str]) -> Iterator[None]:
        """Empty the objects. Those under `restore`, and those left unused, get their state back."""
        states = self.states()
        prefixes = tuple(f"{path}." for path in restore)
        self.reset()
        try:
            yield
        finally:
            for path, metric in self._metrics.items():
                if not metric.update_called or f"{path}.".startswith(prefixes):
                    _load_state(metric, states[path])
