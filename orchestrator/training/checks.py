"""Mistakes in a solver that would otherwise train quietly wrong, or fail far from their cause."""

import inspect
import logging
import math
import multiprocessing
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from ..errors import UsageError
from .strategies import Ddp

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)

BUILT = ("model", "optimizer", "settings", "runtime", "strategy", "progress", "state", "best_state")


def check_before_training(solver: "Solver", built: Mapping[str, Any]) -> None:
    """`built` holds what the base class's constructor gave each attribute in BUILT."""
    for name, value in built.items():
        if getattr(solver, name) is not value:
            advice = f"Override build_{name}() instead." if hasattr(solver, f"build_{name}") else "Use another name."
            raise UsageError(f"{type(solver).__name__} replaces self.{name}, which orch has already set up. {advice}")
    if solver.optimizer and (isinstance(solver.strategy, Ddp) or solver.strategy.orch_runs_together):
        of_model = set(solver.model.parameters())
        if any(p not in of_model for group in solver.optimizer.param_groups for p in group["params"]):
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
    dataset = solver.datasets.get("train")
    if isinstance(dataset, IterableDataset) and not hasattr(dataset, "state_dict"):
        logger.warning(
            "The train dataset, a %s, is iterable and has no state_dict(). After a stop, its pass starts again, so "
            "the resumed run will differ. Add state_dict() and load_state_dict() to resume exactly.",
            type(dataset).__name__,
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
        raise UsageError(f"{stage}() gives each rank another {decisive}, as if each had measured its share. {advice}")
    if differing:
        logger.warning("%s differs between ranks, and rank 0's is recorded. %s", ", ".join(differing), advice)
