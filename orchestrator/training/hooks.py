"""Hooks: code that runs at set points of a solver's run, on every rank."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..config import settings

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class Hook:
    """Override what you need, and return the hook from `Solver.build_hooks`."""

    def on_start(self, solver: "Solver") -> None:
        """Once the state is restored, before this attempt's first step."""

    def on_epoch_start(self, solver: "Solver") -> None:
        """Before the epoch's first step, and again if a later attempt goes on with its steps."""

    def before_step(self, solver: "Solver") -> None:
        pass

    def after_step(self, solver: "Solver") -> None:
        """After the update, the scheduler and the EMA. `solver.global_step` counts this step."""

    def on_epoch_end(self, solver: "Solver") -> None:
        """Once `solver.history` has the epoch, before its checkpoint."""

    def on_checkpoint(self, solver: "Solver", path: Path) -> None:
        """The state has been copied. The folder appears at `path` when it has been written."""

    def on_end(self, solver: "Solver") -> None:
        """When the attempt has finished, or has been stopped and saved."""


class ProfilerHook(Hook):
    """Writes a trace of a few steps of this attempt, for Perfetto or chrome://tracing."""

    def __init__(self, plan: settings.Profiler, path: Path) -> None:
        self._plan, self._path, self._steps = plan, path, 0
        self._profile: torch.profiler.profile | None = None

    def before_step(self, solver: "Solver") -> None:
        if self._steps == self._plan.skip_steps:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def after_step(self, solver: "Solver") -> None:
        self._steps += 1
        if self._steps == self._plan.skip_steps + self._plan.steps:
            self.on_end(solver)

    def on_end(self, solver: "Solver") -> None:
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
            logger.info("Wrote a trace to %s", self._path)
