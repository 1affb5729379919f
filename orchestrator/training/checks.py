"""Refusing mistakes in a solver that would train quietly wrong, or fail far from their cause."""

import inspect
import logging
import math
import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from ..errors import UsageError
from .optimizers import parameters_of
from .strategies import DdpStrategy

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

BUILT = ("model", "optimizer", "settings", "runtime", "strategy", "progress", "state", "best_state")
"""The attributes of a solver that a subclass must not replace."""
_WAYS_TO_READ = {"datasets", "measure", "batches"}


def check_before_training(solver: "Solver", built: Mapping[str, Any], hooks: Sequence[Any]) -> None:
    """Run all checks. `built` has what the base class's constructor gave each of `BUILT`."""
    _check_not_replaced(solver, built)
    _check_parameters(solver)
    _check_collate(solver)
    _check_scheduler(solver)
    if not solver.overrides("run"):
        _check_stages(solver)
        _check_validation(solver)
    _check_splits(solver, hooks)


def _check_not_replaced(solver: "Solver", built: Mapping[str, Any]) -> None:
    for name, value in built.items():
        if getattr(solver, name) is not value:
            has_builder = hasattr(solver, f"build_{name}")
            advice = f"Override build_{name}() instead." if has_builder else "Use another name."
            raise UsageError(
                f"{type(solver).__name__} replaces self.{name}, which orch has already set up. "
                f"{advice}"
            )


def _check_parameters(solver: "Solver") -> None:
    """Refuse parameters outside the model where only the model's gradients are averaged."""
    wraps_model = isinstance(solver.strategy, DdpStrategy) or solver.strategy.orch_runs_together
    if not (solver.optimizer and wraps_model):
        return
    if set(parameters_of(solver.optimizer)) - set(solver.model.parameters()):
        raise UsageError(
            "The optimizer has parameters that self.model doesn't, so the ranks wouldn't keep them "
            "equal. Make them part of the module that build_model() returns."
        )


def _check_collate(solver: "Solver") -> None:
    """Refuse a `collate` that would have the whole solver pickled for each loader worker."""
    is_bound = inspect.ismethod(solver.collate) and solver.collate.__self__ is solver
    if not (is_bound and solver.settings.dataset.num_workers):
        return
    start_method = multiprocessing.get_start_method()
    if start_method != "fork":
        raise UsageError(
            f"With mp_start_method={start_method}, loader workers can't be given a collate that "
            "needs the whole solver. Make it a @staticmethod, or set self.collate to a small "
            "object of its own."
        )


def _check_scheduler(solver: "Solver") -> None:
    """Refuse a cosine schedule that is counted in epochs."""
    scheduler, epochs = solver.scheduler, solver.settings.optim.epochs
    is_in_epochs = isinstance(scheduler, CosineAnnealingLR) and scheduler.T_max == epochs > 1
    if is_in_epochs and not solver.overrides("train") and solver.updates_per_epoch > 1:
        raise UsageError(
            f"CosineAnnealingLR has T_max={epochs}, the number of epochs, but orch steps a "
            "scheduler after each update, so the rate would swing up and down. Give it "
            "T_max=self.total_steps."
        )


def _check_stages(solver: "Solver") -> None:
    """Refuse a solver that lacks what a stage needs, before the training that leads up to it."""
    name = type(solver).__name__
    for stage in ("valid", "evaluate", "generate"):
        every = getattr(solver.settings, stage).every
        has_code = solver.overrides(stage) or solver.overrides("step")
        if every != 0 and solver.has_stage(stage) and not has_code:
            raise UsageError(
                f"The {stage} stage runs step() on the {solver.datasets.default_for(stage)!r} "
                f"split, and {name} has no step(). Add one, override {stage}(), or set "
                f"{stage}.every=0."
            )
        is_asked_for = every not in (None, 0) and (stage, every) != ("valid", 1)
        if is_asked_for and not solver.has_stage(stage):
            lack = "generate()" if stage == "generate" else f"{stage!r} split and no {stage}()"
            raise UsageError(
                f"{stage}.every={every} asks for the {stage} stage, but {name} has no {lack}. "
                f"Add one, or set {stage}.every=0."
            )


def _check_validation(solver: "Solver") -> None:
    """Refuse what acts on validation's metrics where there is no validation."""
    if solver.settings.best.patience:
        feature = "best.patience"
    elif isinstance(solver.scheduler, ReduceLROnPlateau):
        feature = "ReduceLROnPlateau"
    else:
        return
    if not solver.has_stage("valid"):
        cause = f"{type(solver).__name__} has no 'valid' split"
    elif solver.settings.valid.every == 0:
        cause = "valid.every=0 turns it off"
    else:
        return
    raise UsageError(
        f"{feature} needs the valid stage, and {cause}. Add that stage, or leave {feature} out."
    )


def _splits_of_no_stage(solver: "Solver") -> list[str]:
    of_stages = {solver.datasets.name_for(stage) for stage in ("train", "valid", "evaluate")}
    return [name for name in solver.datasets if name not in of_stages]


def unread_splits(solver: "Solver") -> list[str]:
    """The splits that are for no stage, and that nothing has asked for."""
    return [name for name in _splits_of_no_stage(solver) if name not in solver.datasets.used]


def _check_splits(solver: "Solver", hooks: Sequence[Any]) -> None:
    """Refuse a split that is for no stage, unless the user's code mentions a way to read one."""
    for owner in (solver, *hooks):
        for function in _users_methods(owner):
            if _WAYS_TO_READ & _names_in(function.__code__, function.__globals__, set()):
                return
    if unread := _splits_of_no_stage(solver):
        raise UsageError(
            f"build_datasets() gives {', '.join(map(repr, unread))}, which no stage would read. "
            "train reads 'train', valid reads 'valid' or 'val', and evaluate reads 'evaluate' or "
            f"'test'. Rename it, or override evaluate() and call self.measure({unread[0]!r})."
        )


def _users_methods(owner: Any) -> Iterator[FunctionType]:
    """Yield the methods that the user wrote for a solver or a hook, `build_datasets` aside."""
    libraries = ("orchestrator.", "flashy.")
    classes = [base for base in type(owner).__mro__ if not base.__module__.startswith(libraries)]
    for namespace in (owner, *classes):
        for name, method in getattr(namespace, "__dict__", {}).items():
            if inspect.isfunction(method) and name != "build_datasets":
                yield inspect.unwrap(method)


def _names_in(code: CodeType, scope: Mapping[str, Any], visited: set[CodeType]) -> set[str]:
    """The names that some code uses, with those in the global functions that it calls."""
    if code in visited:
        return set()
    visited.add(code)
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant, scope, visited)
    for function in filter(inspect.isfunction, map(scope.get, code.co_names)):
        names |= _names_in(function.__code__, function.__globals__, visited)
    return names


def check_agreement(stage: str, by_rank: Sequence[Mapping[str, Any]], best_metric: str) -> None:
    """Warn of metrics that differ between ranks, and refuse such a `best_metric`.

    Only rank 0's are recorded, so they must not be those of its share alone.
    """
    differing = [
        key
        for key, value in by_rank[0].items()
        if isinstance(value, float)
        and math.isfinite(value)
        and not all(math.isclose(value, other.get(key, value), rel_tol=1e-4) for other in by_rank)
    ]
    advice = f"Have {stage}() return self.average(metrics, weight)."
    if best_metric in differing:
        raise UsageError(
            f"{stage}() gives each rank another {best_metric}, as if each had measured its share. "
            f"{advice}"
        )
    if differing:
        names = ", ".join(differing)
        logger.warning("%s differs between ranks, and rank 0's is recorded. %s", names, advice)
