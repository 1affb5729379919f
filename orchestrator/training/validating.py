"""The stages that follow an epoch's training: which weights each runs on, and which state is the best."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..experiment.attempt import TRAIN
from ..text import count
from ..worker.context import Run
from . import stages, trials
from .metrics import to_jsonable
from .weights import Weights, swapped_weights, weights_of

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class Validator:
    def __init__(self, solver: "Solver", run: Run) -> None:
        self._solver, self._run = solver, run

    def _weights_for(self, stage: str) -> tuple[Weights | None, str]:
        """The weights that a stage runs on, or None for the model's own, and words for them."""
        solver, best = self._solver, self._solver.best_state
        if stage != "valid" and best.weights:
            return best.weights, f"best {'EMA ' * bool(solver.ema)}weights, of epoch {best.epoch}"
        if solver.ema:
            return solver.ema.weights, f"EMA weights of step {solver.global_step}"
        return None, f"weights of step {solver.global_step}"

    def run(self, stage: str) -> None:
        solver = self._solver
        weights, words = self._weights_for(stage)
        with swapped_weights(solver.model, weights):
            metrics = stages.run_on_record(solver, stage, words)
            if stage == "valid":
                self._consider(self._agreed(metrics))
        self.report()

    def _agreed(self, metrics: Any) -> dict[str, Any]:
        return self._solver.runtime.control_group.gather(to_jsonable(metrics))[
            0
        ]  # Ranks must agree on what is best.

    def _consider(self, metrics: dict[str, Any]) -> None:
        """Take the model's weights as the best if these metrics of theirs are."""
        solver, progress, goal = self._solver, self._solver.progress, self._solver.settings.best
        if solver.best_state.offer(metrics, weights_of(solver.model), solver.epoch):
            logger.info("New best state: %s=%.4g", goal.metric, solver.best_state.value)
            progress.worse_validations = 0
        else:
            progress.worse_validations += 1
        if (
            goal.patience
            and progress.worse_validations >= goal.patience
            and not progress.is_finishing
        ):
            since = count(progress.worse_validations, "validation")
            logger.info("%s has not improved for %s, which is best.patience.", goal.metric, since)
            progress.is_finishing = True
        if isinstance(solver.scheduler, ReduceLROnPlateau):
            solver.scheduler.step(metrics[goal.name])

    def reconsider_best(self) -> None:
        """Validate a best state that came from another XP, whose value may be of other data or another step()."""
        solver, best, progress = self._solver, self._solver.best_state, self._solver.progress
        if best.weights is None:
            return
        weights, value, epoch = best.weights, best.value, best.epoch or 0
        best.weights = best.value = best.epoch = None
        if solver.settings.valid.every == 0 or not solver.has_stage("valid"):
            logger.info("This XP has no validation, so the other XP's best state is dropped.")
            return
        with swapped_weights(solver.model, weights):
            del weights
            metrics = self._agreed(solver.run_stage("inherited", solver.without_training("valid")))
            best.offer(metrics, weights_of(solver.model), epoch)
        progress.pending.pop("inherited")
        if best.value != value:
            logger.info(
                "The inherited best state had %s=%.4g, and has %s here.",
                best.goal.metric,
                value,
                f"{metrics[best.goal.name]:.4g}",
            )
            if isinstance(solver.scheduler, ReduceLROnPlateau):
                solver.scheduler.best = (
                    solver.scheduler.mode_worse if best.value is None else best.value
                )

    def try_step(self) -> None:
        """After the first step, see that its loss and the metrics that will be averaged are means."""
        solver = self._solver
        if solver.overrides("update"):
            return  # They may be of other functions than step().
        feed = solver.orch_feeds.get(TRAIN, trains=True)
        suspects = trials.suspects_among(
            solver, solver.orch_updates.accumulation, solver.meter.names()
        )
        is_bare = any(solver.runtime.control_group.gather(solver.progress.has_bare_loss))
        splits = [] if feed.is_stream else [TRAIN]  # Reading it again could move it on.
        if solver.has_stage("valid") and not solver.overrides("valid"):
            splits.append("valid")
        for split in splits:
            if suspects:
                self._try(trials.require_means, split, suspects)
        if splits and is_bare and feed.plan.ranks * feed.plan.parts > 1:
            self._try(trials.require_mean_loss, splits[0])

    def _try(self, trial: Callable[..., None], split: str, *arguments: Any) -> None:
        with stages.evaluating(self._solver, split):
            self._solver.strategy.call(lambda: trial(self._solver, split, self._run, *arguments))

    def report(self) -> None:
        solver = self._solver
        self._run.report["sources"] = dict(solver.progress.sources)
        if solver.has_stage("valid"):
            self._run.report["best"] = solver.best_state.summary()
