"""One call of a framework's `fit` or `train`: when it saves and stops, on all ranks together."""

import dataclasses
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...errors import UsageError
from ...experiment.attempt import Attempt
from ...text import say
from ...worker.process_rank import process_rank
from ...worker.recording import renumber_epochs
from ...worker.stopping import Stopper, current_stopper
from . import folders
from .folders import BegunTrainings, ResumePoint
from .metric_log import MetricLog, Stages, UserEpochs

logger = logging.getLogger(__name__)

SAVE_MINUTES = "ORCH_SAVE_MINUTES"
DEFAULT_SAVE_MINUTES = 10
LONG_EVALUATION_SECONDS = 3
"""A stop waits for an evaluation that is shorter than this. A longer one has a save before it."""


def command_nodes() -> int:
    """On how many nodes a command has been started, each of which may start ranks of its own."""
    return int(os.environ.get("NNODES", 1)) if running_attempt()[1].is_command else 1


def _save_seconds() -> float:
    text = os.environ.get(SAVE_MINUTES) or DEFAULT_SAVE_MINUTES
    with suppress(ValueError):
        if float(text) >= 0:
            return 60 * float(text)
    raise UsageError(f"{SAVE_MINUTES} is {text!r}, but must be a number of minutes, such as 10.")


def running_attempt() -> tuple[Attempt, Stopper]:
    """The attempt that this process is part of, with the process's stopper."""
    stopper = current_stopper()
    attempt = Attempt.read(stopper.attempt_folder) if stopper else None
    if stopper is None or attempt is None:
        raise UsageError("The XP that this process trains for has been cleared.")
    return attempt, stopper


def record_separate_evaluation(stages: Stages) -> None:
    """Record an evaluation that is no part of a training. Call it on rank 0."""
    attempt, _ = running_attempt()
    ledger = BegunTrainings.read(attempt)
    if stages and not folders.is_catching_up(attempt, ledger):
        MetricLog(**ledger.metric_log).add_separate_evaluation(stages)


class Training:
    """Finds a training's checkpoint, and decides when to write the next. Every rank has one.

    Args:
        model: With a command's script, its class tells this training from the XP's others.
        output: So does this, which says where the user's code puts the training's results.
        ranks: How many ranks train together. If several, they have a process group.
        device: Where that group wants its tensors.
        write: Writes a checkpoint into a folder. Every rank calls it.
    """

    def __init__(
        self,
        model: object,
        output: object,
        ranks: int,
        device: torch.device,
        write: Callable[[Path], None],
    ) -> None:
        self.attempt, self._stopper = running_attempt()
        if self._stopper.has_stopped:
            self._stopper.stop()
        self.ranks = ranks
        self.rank = process_rank().rank if ranks > 1 else 0
        self._device = device
        self._write = write
        self._save_seconds = _save_seconds()
        script, *arguments = sys.argv if self._stopper.is_command else [""]
        kind = folders.digest(os.path.basename(script), type(model).__name__)
        self._label = folders.digest(arguments, output)
        self._folder, newest = self._from_rank_0(
            lambda: folders.take_folder(self.attempt, kind, self._label)
        )
        self.checkpoint: Path | None = newest[0] if newest else None
        """What to resume from."""
        self.saved: ResumePoint | None = newest[1] if newest else None
        self.metrics = MetricLog()
        """Only rank 0 may use it."""
        if self.rank == 0:
            self.metrics = MetricLog(**(self.saved or BegunTrainings.read(self.attempt)).metric_log)
        self._user_epochs = UserEpochs(self.metrics)
        renumber_epochs(self._user_epochs.row_of)
        self._hold = ExitStack()
        self._saves = 0
        self._saved_step = self.saved.step if self.saved else None
        self._saved_at = time.monotonic()
        self._evaluation_seconds = math.inf

    @property
    def is_finished(self) -> bool:
        """Whether an earlier attempt has trained this to its end."""
        return self.saved is not None and self.saved.is_finished

    def _from_rank_0(self, function: Callable[[], Any]) -> Any:
        values = [function() if self.rank == 0 else None]
        if self.ranks > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def _on_any_rank(self, *conditions: bool) -> list[bool]:
        if self.ranks == 1:
            return list(conditions)
        flags = torch.tensor(conditions, dtype=torch.int32, device=self._device)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        return [bool(flag) for flag in flags.tolist()]

    def begin(self, step: int) -> None:
        """Begin to record metrics, now that the framework has loaded whatever it starts from."""
        if self.rank:
            return
        if self.saved is None:
            self.metrics.steps_before = max(0, self.metrics.step - step)
        elif self.is_finished:
            say(f"An earlier attempt has finished this training, at step {step}.")
        else:
            say(f"Resuming at step {step}.")
            self.metrics.resume()

    def hold(self) -> None:
        """Have a stop wait for the next step's end. Until now there was nothing to lose."""
        self._hold.enter_context(self._stopper.holding())

    def close(self) -> None:
        """Let a stop end the process again."""
        self._hold.close()

    def _release(self) -> None:
        self.close()
        if self._stopper.is_command and self._stopper.flag.requested:
            self._stopper.stop()  # The signal came just too early to end the process.

    def after_step(self, step: int, will_evaluate: bool) -> None:
        """Save if that is due, and stop if any rank was told to."""
        self._user_epochs.note_step()
        is_due = time.monotonic() - self._saved_at >= self._save_seconds
        is_long_wait = will_evaluate and self._evaluation_seconds > LONG_EVALUATION_SECONDS
        stops, saves = self._on_any_rank(self._stopper.flag.requested, is_due or is_long_wait)
        if (stops or saves) and step != self._saved_step:
            self._save(step, is_finished=False)
        if stops:
            self._stop(step)

    @contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """Time an evaluation. If its step is saved, a stop ends it, and it is done again later."""
        started = time.monotonic()
        is_saved = step == self._saved_step
        if is_saved:
            self._release()
        yield
        if is_saved:
            self.hold()
        self._evaluation_seconds = time.monotonic() - started

    def finish(self, step: int) -> None:
        """Save the result, so that a stop in the code that follows doesn't cost the training."""
        self._user_epochs.running = None
        if not self.is_finished:
            self._save(step, is_finished=True)
        if self.rank == 0:
            ledger = BegunTrainings.read(self.attempt)
            ledger.metric_log = dataclasses.asdict(self.metrics)
            ledger.write(self.attempt)
        if any(self._on_any_rank(self._stopper.flag.requested)):
            self._stop(step)
        self._release()

    def _stop(self, step: int) -> None:
        if self.rank == 0:
            say(f"Stopping at step {step}.")
        self._stopper.stop()

    def _fails(self, action: Callable[[], object]) -> bool:
        """Whether a part of a save fails on any rank. That mustn't end what would run by hand."""
        has_failed = False
        try:
            action()
        except Exception:
            logger.exception("orch can't save the checkpoint that a requeue would resume from.")
            has_failed = True
        return any(self._on_any_rank(has_failed))

    def _save(self, step: int, is_finished: bool) -> None:
        self._saves += 1
        draft = self._folder / f"draft-{self.attempt.number}-{self._saves}"

        def publish() -> None:
            if self.rank == 0:
                self.metrics.reach(step)
                metric_log = dataclasses.asdict(self.metrics)
                saved = ResumePoint(self._label, step, self.ranks, is_finished, metric_log)
                folders.publish(self.attempt, draft, self._saves, saved)

        has_failed = (
            self._fails(lambda: draft.mkdir(exist_ok=True))
            or self._fails(lambda: self._write(draft))
            or self._fails(publish)
        )
        if has_failed:
            shutil.rmtree(draft, ignore_errors=True)
        else:
            self._saved_step = step
        self._saved_at = time.monotonic()
