"""Metrics that are computed over a whole split, since they are not the mean of its batches'."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from .control_group import ControlGroup
from .metric_objects import MetricObjects, is_metric_object
from .metrics import Gathered, require_number, to_jsonable
from .runtime import Runtime


def _to_host(rows: Any) -> Any:
    """The rows with each tensor copied to the CPU. A view would keep, and send, all of its base."""
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().to("cpu", copy=True)
        return rows.float() if rows.dtype == torch.bfloat16 else rows  # NumPy has no such type.
    return [_to_host(row) for row in rows] if isinstance(rows, list | tuple) else rows


def _concatenate(parts: Sequence[Any]) -> Any:
    """The rows of several batches or ranks as one tensor, array or list."""
    parts = [part for part in parts if not isinstance(part, list) or part]
    try:
        if parts and all(isinstance(part, torch.Tensor) for part in parts):
            return torch.cat([torch.atleast_1d(part) for part in parts])
        if parts and all(isinstance(part, np.ndarray) for part in parts):
            return np.concatenate([np.atleast_1d(part) for part in parts])
        return [row for part in parts for row in part]
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(
            f"These values can't be gathered: {error} Give a tensor with a row for each sample, "
            "or a list if the rows differ in length."
        ) from None


def gather_rows(batches: Any, group: ControlGroup) -> Any:
    """The rows of all ranks, on the CPU, as `Solver.gather` describes."""
    rows = _to_host(batches)
    if isinstance(rows, list) and rows and all(hasattr(batch, "shape") for batch in rows):
        rows = _concatenate(rows)
    return _concatenate(group.gather(rows))


class StageMetrics:
    """Collects the torchmetrics objects and `Gathered` values that a stage's steps return.

    Without `gathers`, as in training, `Gathered` values are dropped.
    """

    def __init__(self, objects: MetricObjects, gathers: bool) -> None:
        self.objects = objects
        self.paths: dict[str, str] = {}
        """For each metric that is a torchmetrics object, its path in `objects`."""
        self._gathers = gathers
        self._functions: dict[str, Callable[..., Any]] = {}
        self._columns: dict[str, list[list[Any]]] = {}
        """For each `Gathered` metric, the columns of each batch."""

    def take(self, metrics: Mapping[str, Any], is_counted: bool) -> dict[str, Any]:
        """Keep those of a step's metrics that aren't means, and return the plain numbers."""
        numbers = {}
        for name, value in metrics.items():
            path = self.objects.path_of(value)
            if path:
                self.paths[name] = path
            if isinstance(value, Gathered):
                self._functions[name] = value.function
                if is_counted and self._gathers:
                    self._columns.setdefault(name, []).append(_to_host(value.columns))
            elif not path and is_metric_object(value):
                raise UsageError(
                    f"The metric {name!r} is a torchmetrics object that the solver doesn't keep. "
                    "Make it once, in __init__ or build_model, as an attribute of the solver or "
                    "the model."
                )
            elif not path or (isinstance(value, torch.Tensor) and value.numel() == 1):
                numbers[name] = require_number(value, name)
        return numbers

    def has_unreturned_objects(self) -> bool:
        """Whether a step called an object for its batch's value, and didn't return just that."""
        returned = tuple(f"{path}." for path in self.paths.values())
        return any(not f"{path}.".startswith(returned) for path in self.objects.called())

    def compute(self, runtime: Runtime) -> dict[str, Any]:
        """The value of each metric over all ranks, which call this together."""
        group, mesh = runtime.control_group, runtime.mesh
        paths: dict[str, str] = {}
        columns: dict[str, list[list[Any]]] = {}
        for rank_paths, rank_columns in group.gather((self.paths, self._columns)):
            paths |= rank_paths
            for name, batches in rank_columns.items():
                columns.setdefault(name, []).extend(batches)
        if paths and (mesh.tp_rank or mesh.pp_rank < mesh.layout.pp - 1):
            self.objects.reset()  # Another rank has seen the same samples.
        with warnings.catch_warnings(), self.objects.syncing_over(group):
            # It warns on a rank that has had no sample.
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            values = {name: self.objects.all[path].compute() for name, path in paths.items()}
        for name, batches in columns.items():
            values[name] = self._compute_gathered(name, batches, group)
        results: dict[str, Any] = {}
        for name, value in to_jsonable(values).items():
            results |= value if isinstance(value, dict) else {name: value}
        return results

    def _compute_gathered(self, name: str, batches: list[list[Any]], group: ControlGroup) -> Any:
        columns = [_concatenate(parts) for parts in zip(*batches, strict=True)]
        return group.on_rank_zero(lambda: to_jsonable(self._functions[name](*columns)))
