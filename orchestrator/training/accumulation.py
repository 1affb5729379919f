"""Metrics that aren't means over batches: torchmetrics objects, and functions of all the predictions."""

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from ..errors import UsageError
from .control_group import ControlGroup
from .metrics import require_number, to_jsonable

if TYPE_CHECKING:
    from .solver import Solver

States = dict[str, dict[str, Any]]


class Gathered:
    """A metric of a `Step` that is `function(*columns)` over a whole split, from all batches and ranks.

    Each column has a row for each sample: a tensor, an array or a list. Training doesn't compute it.
    """

    def __init__(self, function: Callable[..., Any], *columns: Any) -> None:
        if not (callable(function) and columns):
            raise UsageError(
                "Gathered takes a function and then its columns, as in Gathered(f1, predicted, targets)."
            )
        self.function, self.columns = function, columns


def on_host(rows: Any) -> Any:
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().to(
            "cpu", copy=True
        )  # A view would keep, and send, all that it is a view of.
        return rows.float() if rows.dtype == torch.bfloat16 else rows  # NumPy has no such type.
    return [on_host(row) for row in rows] if isinstance(rows, list | tuple) else rows


def concatenate(parts: Sequence[Any]) -> Any:
    """Rows from several batches or ranks as one tensor, array or list."""
    parts = [part for part in parts if not isinstance(part, list) or part]
    try:
        if parts and all(isinstance(part, torch.Tensor) for part in parts):
            return torch.cat([torch.atleast_1d(part) for part in parts])
        if parts and all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate([np.atleast_1d(part) for part in parts])
        return [row for part in parts for row in part]
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(
            f"These values can't be gathered: {error} Give a tensor with a row for each sample, or a list if the rows "
            "differ in length."
        ) from None


def _is_a(value: Any, *kinds: str) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(
        value, tuple(getattr(library, kind) for kind in kinds)
    )


def _modules(value: Any, path: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield from value.named_modules(prefix=path)
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value[:100])
        for key, member in members:
            yield from (
                member.named_modules(prefix=f"{path}.{key}")
                if isinstance(member, nn.Module)
                else ()
            )


def _state_of(metric: Any) -> dict[str, Any]:
    """A copy. The tensors in a list are never changed, and may belong to the graph of a step."""
    return {
        name: [item.detach() if torch.is_tensor(item) else item for item in value]
        if isinstance(value, list)
        else value.detach().clone()
        for name, value in metric.metric_state.items()
    }


class MetricObjects:
    """The torchmetrics objects that a solver or its model has, by the path of their attribute."""

    def __init__(self, solver: "Solver") -> None:
        self.all: dict[str, Any] = {}
        for name, value in vars(solver).items() if "torchmetrics" in sys.modules else ():
            found = {
                path: module
                for path, module in _modules(value, name)
                if _is_a(module, "Metric", "MetricCollection")
            }
            self.all |= {path: module.to(solver.device) for path, module in found.items()}
        self.single = {path: metric for path, metric in self.all.items() if _is_a(metric, "Metric")}

    def path_of(self, value: Any) -> str | None:
        """Of the object that `value` is, or that has just given `value` for one batch."""
        for path, metric in self.all.items():
            if value is metric or value is getattr(metric, "_forward_cache", self):
                return path
        return None

    def states(self) -> States:
        return {path: _state_of(metric) for path, metric in self.single.items()}

    def reset(self) -> None:
        for metric in self.single.values():
            metric.reset()

    def load(self, states: States) -> None:
        for path, metric in self.single.items():
            if path in states:
                metric.reset()
                for name, value in states[path].items():
                    moved = (
                        [item.to(metric.device) for item in value]
                        if isinstance(value, list)
                        else value.to(metric.device)
                    )
                    setattr(metric, name, moved)

    def merge(self, parts: Sequence[States]) -> None:
        """Take the states of several ranks."""
        for path, metric in self.single.items():
            for number, states in enumerate(states for states in parts if path in states):
                earlier = _state_of(metric)
                self.load({path: states[path]})
                if number:
                    metric._reduce_states(earlier)

    @contextmanager
    def syncing_over(self, control_group: ControlGroup) -> Iterator[None]:
        """torchmetrics' own way aborts the process if a rank has seen no sample, since its empty state has no type."""

        def gather(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
            parts = [part.to(state.device) for part in control_group.gather(state.detach().cpu())]
            return [part for part in parts if part.numel()] or parts

        unset = [metric for metric in self.single.values() if metric.dist_sync_fn is None]
        for metric in unset:
            metric.dist_sync_fn = gather
        try:
            yield
        finally:
            for metric in unset:
                metric.dist_sync_fn = None

    @contextmanager
    def untouched(self) -> Iterator[None]:
        before = [
            (vars(metric), vars(metric) | _state_of(metric)) for metric in self.single.values()
        ]
        try:
            yield
        finally:
            for attributes, values in before:
                attributes.update(values)

    @contextmanager
    def apart(self, kept: Iterable[str]) -> Iterator[None]:
        """The objects start empty. Afterwards the `kept` ones, and those not used inside, are as they were."""
        states = self.states()
        self.reset()
        try:
            yield
        finally:
            unused = {path for path, metric in self.single.items() if not metric.update_called}
            inside_kept = {
                path for path in states for outer in kept if f"{path}.".startswith(f"{outer}.")
            }
            self.load({path: states[path] for path in unused | inside_kept})


class Accumulation:
    """The metrics of one stage that aren't means."""

    def __init__(self, objects: MetricObjects, gathers: bool) -> None:
        self.objects, self._gathers = objects, gathers
        self.paths: dict[str, str] = {}
        """The path of each metric's object."""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._batches: dict[str, list[list[Any]]] = {}

    def take(self, metrics: Mapping[str, Any], counts: bool) -> dict[str, Any]:
        """Note those of a step's metrics that aren't means, and return the numbers."""
        numbers = {}
        for name, value in metrics.items():
            if path := self.objects.path_of(value):
                self.paths[name] = path
            if isinstance(value, Gathered):
                self._functions[name] = value.function
                if counts and self._gathers:
                    self._batches.setdefault(name, []).append(on_host(value.columns))
            elif not path and _is_a(value, "Metric", "MetricCollection"):
                raise UsageError(
                    f"The metric {name!r} is a torchmetrics object that the solver doesn't keep. Make it once, in "
                    "__init__ or build_model, as an attribute of the solver or the model."
                )
            elif not path or (isinstance(value, torch.Tensor) and value.numel() == 1):
                numbers[name] = require_number(value, name)
        return numbers

    def has_called_others(self) -> bool:
        """Whether a step has called an object for its batch's value, and has not returned that as it was."""
        returned = tuple(f"{path}." for path in self.paths.values())
        called = (
            path
            for path, metric in self.objects.single.items()
            if metric._forward_cache is not None
        )
        return any(not f"{path}.".startswith(returned) for path in called)

    def results(self, solver: "Solver") -> dict[str, Any]:
        """Over all ranks, which call this together."""
        control_group, mesh = solver.runtime.control_group, solver.runtime.mesh
        of_ranks = control_group.gather((self.paths, self._batches))
        paths = {name: path for own, _ in of_ranks for name, path in own.items()}
        if paths and (mesh.tp_rank or mesh.pp_rank < mesh.layout.pp - 1):
            self.objects.reset()  # Another rank has seen the same samples.
        values = {}
        with warnings.catch_warnings(), self.objects.syncing_over(control_group):
            warnings.filterwarnings(
                "ignore", "The ``compute`` method of metric"
            )  # A rank may have had no sample.
            for name, path in paths.items():
                values[name] = self.objects.all[path].compute()
        for name in dict.fromkeys(name for _, batches in of_ranks for name in batches):
            batches = [batch for _, own in of_ranks for batch in own.get(name, ())]
            columns = [concatenate(parts) for parts in zip(*batches, strict=True)]
            values[name] = control_group.on_rank_zero(
                lambda name=name, columns=columns: to_jsonable(self._functions[name](*columns))  # type: ignore[misc]
            )
        results: dict[str, Any] = {}
        for name, value in to_jsonable(values).items():
            results |= value if isinstance(value, dict) else {name: value}
        return results
