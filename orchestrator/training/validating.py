"""The stages after an epoch's training: which weights each runs on, and which state is the best."""

import logging
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..text import count
from ..worker.context import Run
from . import stages
from .metrics import to_jsonable
from .weights import Weights, swapped_weights, weights_of

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class Validator:
    """Runs `valid`, `evaluate` and `generate` for the trainer, and keeps the best state."""

    def __init__(self, solver: "Solver", run: Run) -> None:
        self._solver = solver
        self._run = run

    def run(self, stage: str) -> None:
        """Run a stage on the weights that it is meant for."""
        weights, description = self._weights_for(stage)
        with swapped_weights(self._solver.model, weights):
            metrics = self._run_noting_source(stage, description)
            if stage == "valid":
                self._update_best(self._of_rank_zero(metrics))
        self.report()

    def _weights_for(self, stage: str) -> tuple[Weights | None, str]:
        """The weights that a stage runs on, or None for the model's own, and their description."""
        solver, best = self._solver, self._solver.best_state
        kind = "EMA weights" if solver.ema else "weights"
        if stage != "valid" and best.weights:
            return best.weights, f"best {kind}, of epoch {best.epoch}"
        return solver.ema.weights if solver.ema else None, f"{kind} of step {solver.global_step}"

    def _run_noting_source(self, stage: str, weights: str) -> Any:
        """Run a stage, and note which splits and which `weights` its result is of."""
        solver, datasets = self._solver, self._solver.datasets
        used_before, datasets.used = datasets.used, set()
        try:
            metrics = solver.run_stage(stage, solver.without_training(stage))
            splits = " and ".join(sorted(datasets.used))
        finally:
            datasets.used |= used_before
        solver.progress.sources[stage] = {"split": splits, "weights": weights}
        if stage != "generate":
            source = f"{splits} split, with the {weights}" if splits else weights
            logger.info("%s is of the %s.", stage.capitalize(), source)
        return metrics

    def _of_rank_zero(self, metrics: Any) -> dict[str, Any]:
        """Rank 0's metrics, so that all ranks agree on what is best."""
        return self._solver.runtime.control_group.gather(to_jsonable(metrics))[0]

    def _update_best(self, metrics: dict[str, Any]) -> None:
        """Keep the model's weights if these metrics are the best, or else lose patience."""
        solver, progress, goal = self._solver, self._solver.progress, self._solver.settings.best
        if solver.best_state.offer(metrics, weights_of(solver.model), solver.epoch):
            logger.info("New best state: %s=%.4g", goal.metric, solver.best_state.value)
            progress.worse_validations = 0
        else:
            progress.worse_validations += 1
        is_out_of_patience = goal.patience and progress.worse_validations >= goal.patience
        if is_out_of_patience and not progress.is_finishing:
            since = count(progress.worse_validations, "validation")
            logger.info("%s has not improved for %s, which is best.patience.", goal.metric, since)
            progress.is_finishing = True
        if isinstance(solver.scheduler, ReduceLROnPlateau):
            solver.scheduler.step(metrics[goal.name])

    def reconsider_best(self) -> None:
        """Validate a parent's best state, whose value may be of other data or another `step`."""
        solver, best = self._solver, self._solver.best_state
        if best.weights is None:
            return
        weights, old_value, epoch = best.weights, best.value, best.epoch or 0
        best.weights = best.value = best.epoch = None
        if not stages.is_on(solver, "valid"):
            logger.info("This XP has no validation, so the other XP's best state is dropped.")
            return
        with swapped_weights(solver.model, weights):
            del weights
            metrics = solver.run_stage("inherited", solver.without_training("valid"))
            metrics = self._of_rank_zero(metrics)
            best.offer(metrics, weights_of(solver.model), epoch)
        solver.progress.pending.pop("inherited")
        if best.value == old_value:
            return
        logger.info(
            f"The inherited best state had {best.goal.metric}={old_value:.4g}, and has "
            f"{metrics[best.goal.name]:.4g} here."
        )
        scheduler = solver.scheduler
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.best = scheduler.mode_worse if best.value is None else best.value

    def report(self) -> None:
        """Put the best state, and what each result is of, in the heartbeat."""
        self._run.report["sources"] = dict(self._solver.progress.sources)
        if self._solver.has_stage("valid"):
            self._run.report["best"] = self._solver.best_state.summary()
