"""What the training loop asks of checkpoints: resuming, saving, and seeing a save through."""

import json
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import UsageError
from ...experiment.checkpoints import Manifest
from ...util import records
from ...worker.context import Run
from ...worker.signals import Stopped
from . import origin
from .mirror import Mirror
from .writer import CheckpointWriter

if TYPE_CHECKING:
    from ..solver import Solver

logger = logging.getLogger(__name__)

STOP_UPLOAD_SECONDS = 5
"""How long a stopped job waits for its mirror. It may have little time left to requeue itself."""


class Checkpointer:
    """The checkpoints of one training attempt. All ranks call its methods together."""

    def __init__(self, solver: "Solver", run: Run) -> None:
        self._solver = solver
        self._run = run
        self._policy = policy = solver.settings.checkpoint
        self._group = solver.runtime.control_group
        self._was_cleared = self._group.on_rank_zero(
            lambda: any(attempt.spec.cleared for attempt in run.xp.attempts())
        )
        has_mirror = policy.remote and self._group.rank == 0
        self._mirror = Mirror(run, policy, self._was_cleared) if has_mirror else None
        self._writer = CheckpointWriter(run, policy, solver.runtime, self._mirror)
        self._saved_place: tuple[int, int, int] | None = None
        self._saved_at = time.monotonic()

    def resume(self) -> origin.Loaded | None:
        """Load the XP's newest checkpoint, from the mirror if need be. None if there is none."""
        run = self._run
        if self._policy.use:
            is_ready = self._group.on_rank_zero(
                lambda: origin.prepare_folder(run, self._mirror, self._was_cleared)
            )
            if not is_ready:
                raise Stopped
            if run.inputs:
                run.inputs.check()  # What the mirror has brought back may be of other code or data.
        loaded = origin.resume(run, self._solver.state, self._group)
        if loaded:
            self._saved_place = self._place()
            run.report["saved_step"] = self._solver.global_step
        return loaded

    def inherit(self) -> origin.Loaded | None:
        """Load what `continue_from` or `resume_from` names, as the start of a new training."""
        solver, settings = self._solver, self._solver.settings
        lineage = solver.progress.lineage
        loaded = origin.inherit(self._run, settings, solver.state, self._group)
        solver.progress.start_lineage(lineage)
        if not loaded:
            logger.info(
                "Starting from scratch: this XP has no checkpoint, and no continue_from or "
                "resume_from."
            )
        elif solver.epoch > settings.optim.epochs:
            raise UsageError(
                f"resume_from={settings.resume_from} has already trained {solver.epoch - 1} "
                f"epochs, and optim.epochs={settings.optim.epochs} counts those too. Raise it to "
                "train longer."
            )
        return loaded

    def _place(self) -> tuple[int, int, int]:
        """How many steps, epochs and stages of this epoch are done."""
        progress = self._solver.progress
        return progress.step, len(self._solver.history), len(progress.pending)

    def mark_unsaved(self) -> None:
        """Have the next `save` write, although no step or stage was added."""
        self._saved_place = None

    def is_due_by_the_clock(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed on this rank since the last save."""
        minutes = self._policy.every_minutes
        return time.monotonic() - self._saved_at > 60 * minutes if minutes else False

    def save(self) -> Path | None:
        """Start a checkpoint in the background, if one is needed. Returns where it will appear."""
        if self._saved_place == self._place():
            return None
        self._solver.orch_step_log.sum_over_ranks()
        path = None
        if self._policy.use:
            path = self._start_writing()
        elif self._group.rank == 0 and self._run.attempt and not self._run.attempt.is_superseded():
            history = json.dumps(self._solver.history)
            records.write_text(self._run.xp.history_path, history)
        self._saved_place, self._saved_at = self._place(), time.monotonic()
        self._run.progressed()
        return path

    def _start_writing(self) -> Path:
        solver, progress = self._solver, self._solver.progress
        progress.position = progress.position.with_all_lanes(self._group)
        manifest = Manifest(
            step=progress.step,
            epoch=len(solver.history),
            ends_epoch=not (progress.epoch_step or progress.pending),
            best_epoch=solver.best_state.epoch,
            suspect=progress.non_finite_steps() > 0,
            ranks=self._group.size,
            solver=f"{type(solver).__module__}.{type(solver).__qualname__}",
            lineage=progress.lineage,
            files={},
        )
        return self._writer.save(solver.state, manifest)

    def has_failed(self) -> bool:
        """Whether the write in the background has failed. One rank alone may ask."""
        return self._writer.has_failed()

    def wait(self) -> None:
        """Return once no write is in flight. If the last one failed, raise its cause."""
        self._writer.wait()

    def finish_mirror(self, stopped: bool) -> None:
        """Bring the mirror up to date, unless a stop leaves no time for that."""
        if not self._mirror:
            return
        run = self._run
        deadline = time.monotonic() + STOP_UPLOAD_SECONDS
        if run.recorder:
            run.recorder.sync()
        self._mirror.finish(
            run.progressed, lambda: time.monotonic() > deadline if stopped else run.stop.requested
        )
