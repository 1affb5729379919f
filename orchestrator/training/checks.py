"""Mistakes in a solver that would otherwise train quietly wrong, or fail far from their cause."""

import inspect
import itertools
import logging
import math
import multiprocessing
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from ..errors import UsageError
from .strategies import DdpStrategy

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

_READERS = {"datasets", "measure", "batches"}
BUILT = ("model", "optimizer", "settings", "runtime", "strategy", "progress", "state", "best_state")


def check_before_training(solver: "Solver", built: Mapping[str, Any], hooks: Sequence[Any]) -> None:
    """`built` holds what the base class's constructor gave each attribute in BUILT."""
    for name, value in built.items():
        if getattr(solver, name) is not value:
            advice = (
                f"Override build_{name}() instead."
                if hasattr(solver, f"build_{name}")
                else "Use another name."
            )
            raise UsageError(
                f"{type(solver).__name__} replaces self.{name}, which orch has already set up. {advice}"
            )
    if solver.optimizer and (
        isinstance(solver.strategy, DdpStrategy) or solver.strategy.orch_runs_together
    ):
        of_model = set(solver.model.parameters())
        if any(
            p not in of_model for group in solver.optimizer.param_groups for p in group["params"]
        ):
            raise UsageError(
                "The optimizer has parameters that self.model doesn't, so the ranks wouldn't keep them equal. "
                "Make them part of the module that build_model() returns."
            )
    is_copied = solver.settings.dataset.num_workers and multiprocessing.get_start_method() != "fork"
    if is_copied and inspect.ismethod(solver.collate) and solver.collate.__self__ is solver:
        raise UsageError(
            f"With mp_start_method={multiprocessing.get_start_method()}, loader workers can't be given a collate that "
            "needs the whole solver. Make it a @staticmethod, or set self.collate to a small object of its own."
        )
    epochs = solver.settings.optim.epochs
    is_in_epochs = (
        isinstance(solver.scheduler, CosineAnnealingLR) and solver.scheduler.T_max == epochs > 1
    )
    if is_in_epochs and not solver.overrides("train") and solver.updates_per_epoch > 1:
        raise UsageError(
            f"CosineAnnealingLR has T_max={epochs}, the number of epochs, but orch steps a scheduler after each "
            "update, so the rate would swing up and down. Give it T_max=self.total_steps."
        )
    _check_stages(solver)
    if not may_read_any_split(solver, hooks) and (unread := unread_splits(solver, expected=True)):
        raise UsageError(
            f"build_datasets() gives {', '.join(map(repr, unread))}, which no stage would read. train reads 'train', "
            "valid reads 'valid' or 'val', and evaluate reads 'evaluate' or 'test'. Rename it, or override evaluate() "
            f"and call self.measure({unread[0]!r})."
        )


def _names_in(code: CodeType, scope: Mapping[str, Any], seen: set[CodeType]) -> set[str]:
    """The names that some code uses, with those in the functions of its module that it calls."""
    if code in seen:
        return set()
    seen.add(code)
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = set(code.co_names).union(*(_names_in(other, scope, seen) for other in inner))
    for function in filter(inspect.isfunction, map(scope.get, code.co_names)):
        names |= _names_in(function.__code__, function.__globals__, seen)
    return names


def may_read_any_split(solver: "Solver", hooks: Sequence[Any]) -> bool:
    """Whether a method of the user's solver or hooks, `build_datasets` aside, mentions a way to read one."""
    for owner in (solver, *hooks):
        classes = [
            kind
            for kind in type(owner).__mro__
            if not kind.__module__.startswith(("orchestrator.", "flashy."))
        ]
        for name, method in itertools.chain(
            *(getattr(place, "__dict__", {}).items() for place in (owner, *classes))
        ):
            function = inspect.unwrap(method) if inspect.isfunction(method) else None
            if (
                function
                and name != "build_datasets"
                and _READERS & _names_in(function.__code__, function.__globals__, set())
            ):
                return True
    return False


def unread_splits(solver: "Solver", expected: bool = False) -> list[str]:
    """Those that are for no stage. Unless that is only `expected`, they have not been asked for either."""
    datasets = solver.datasets
    read = {datasets.name_for(stage) for stage in ("train", "valid", "evaluate")} | (
        set() if expected else datasets.used
    )
    return [name for name in datasets if name not in read]


def _check_stages(solver: "Solver") -> None:
    """Refuse a solver that lacks what a stage needs, before the training that would lead up to that stage."""
    name, settings = type(solver).__name__, solver.settings
    if solver.overrides("run"):
        return
    for stage in ("valid", "evaluate", "generate"):
        every = getattr(settings, stage).every
        if (
            every != 0
            and solver.has_stage(stage)
            and not (solver.overrides(stage) or solver.overrides("step"))
        ):
            raise UsageError(
                f"The {stage} stage runs step() on the {solver.datasets.default_for(stage)!r} split, and {name} has no "
                f"step(). Add one, override {stage}(), or set {stage}.every=0."
            )
        is_asked_for = every not in (None, 0) and (stage, every) != ("valid", 1)
        if is_asked_for and not solver.has_stage(stage):
            lack = "generate()" if stage == "generate" else f"{stage!r} split and no {stage}()"
            raise UsageError(
                f"{stage}.every={every} asks for the {stage} stage, but {name} has no {lack}. "
                f"Add one, or set {stage}.every=0."
            )
    needs = {
        "best.patience": settings.best.patience,
        "ReduceLROnPlateau": isinstance(solver.scheduler, ReduceLROnPlateau),
    }
    for what in (what for what, is_used in needs.items() if is_used):
        if not solver.has_stage("valid") or settings.valid.every == 0:
            cause = (
                "valid.every=0 turns it off"
                if solver.has_stage("valid")
                else f"{name} has no 'valid' split"
            )
            raise UsageError(
                f"{what} needs the valid stage, and {cause}. Add that stage, or leave {what} out."
            )


def check_agreement(stage: str, of_ranks: Sequence[Mapping[str, Any]], decisive: str) -> None:
    """Only rank 0's metrics are recorded, so they must not be those of its share alone."""
    differing = [
        key
        for key, value in of_ranks[0].items()
        if isinstance(value, float)
        and math.isfinite(value)
        and not all(math.isclose(value, other.get(key, value), rel_tol=1e-4) for other in of_ranks)
    ]
    advice = f"Have {stage}() return self.average(metrics, weight)."
    if decisive in differing:
        raise UsageError(
            f"{stage}() gives each rank another {decisive}, as if each had measured its share. {advice}"
        )
    if differing:
        logger.warning(
            "%s differs between ranks, and rank 0's is recorded. %s", ", ".join(differing), advice
        )
