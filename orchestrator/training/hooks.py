"""Hooks: code that runs at set points of a solver's run, on every rank."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..config import settings

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class Hook:
    """Code that runs at set points of training, on every rank.

    Override the methods that you need, and return an instance from `Solver.build_hooks`. Each
    method gets the solver, and may read it, change it or call its `stop`.
    """

    def on_start(self, solver: "Solver") -> None:
        """Called once the state is restored, before this attempt's first step."""

    def on_epoch_start(self, solver: "Solver") -> None:
        """Called before an epoch's first step, and again if a later attempt goes on with it."""

    def before_step(self, solver: "Solver") -> None:
        """Called before each update. `solver.global_step` doesn't count this step yet."""

    def after_step(self, solver: "Solver") -> None:
        """Called after the update, the scheduler and the EMA. `solver.global_step` counts it."""

    def on_epoch_end(self, solver: "Solver") -> None:
        """Called once `solver.history` has the epoch, before its checkpoint."""

    def on_checkpoint(self, solver: "Solver", path: Path) -> None:
        """Called when a checkpoint has been started in the background.

        Args:
            solver: The solver whose state is saved.
            path: Where the checkpoint's folder appears once it is written.
        """

    def on_end(self, solver: "Solver") -> None:
        """Called when the attempt has finished, or has been stopped and saved."""


def acts_on_steps(hook: Any) -> bool:
    """Whether the hook has a `before_step` or an `after_step` of its own."""
    for name in ("before_step", "after_step"):
        method = getattr(hook, name, None)
        if getattr(method, "__func__", method) is not getattr(Hook, name):
            return True
    return False


class ProfilerHook(Hook):
    """Writes a trace of a few steps of this attempt, for Perfetto or chrome://tracing."""

    def __init__(self, options: settings.Profiler, path: Path) -> None:
        self._options = options
        self._path = path
        self._steps = 0
        self._profile: torch.profiler.profile | None = None

    def before_step(self, solver: "Solver") -> None:
        if self._steps == self._options.skip_steps:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def after_step(self, solver: "Solver") -> None:
        self._steps += 1
        if self._steps == self._options.skip_steps + self._options.steps:
            self.on_end(solver)

    def on_end(self, solver: "Solver") -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
            logger.info("Wrote a trace to %s", self._path)
