"""Writing an attempt's steps, epochs, result and media, on rank 0."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..experiment import files, retries, steps
from ..experiment.attempt import TRAIN, Attempt, has_completed
from ..experiment.history import Epoch
from ..experiment.media import MediaWriter
from ..experiment.steps import MAX_STEP, StepWriter
from .epochs import EpochLog
from .event_records import Scalar
from .resume_watch import ResumeWatch
from .returned import ResultLog

logger = logging.getLogger(__name__)

SYNC_SECONDS = 1.0


class Recorder:
    """Writes to the attempt's folder, and syncs to the disk from a thread of its own.

    No fault in here stops the run: the first of each kind is logged, and no more.

    Args:
        attempt: The attempt that holds the claim.
        folder: That of an earlier attempt, to record what that one was killed too early to.
    """

    def __init__(self, attempt: Attempt, folder: Path | None = None) -> None:
        self.attempt = attempt
        self.folder = folder or attempt.folder
        self.last_step: int | None = None
        self.collectors: list[Callable[[], None]] = []
        """Each writes the steps that a solver has queued. The syncing thread calls them."""
        self._first_step: int | None = None
        self._steps: StepWriter | None = None
        self._media: MediaWriter | None = None
        self._epochs: EpochLog | None = None
        self._result = ResultLog(attempt, self.folder)
        self._runs_solver = attempt.spec.entry.runs_solver
        self._is_linked = False
        """The code writes the history through Dora's link."""
        self._has_unwritten_epochs = False
        # A solver's progress is its checkpoints.
        self._notes_progress = not (self._runs_solver or folder)
        self._has_new_step = False
        self._lock = threading.RLock()  # A preemption callback may log in the middle of a call.
        self._syncing = threading.Lock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._warned: set[str] = set()
        self._is_dirty = False
        self._has_thread = False
        self._resume_watch: ResumeWatch | None = None

    def watch_for_resume(self) -> None:
        """Before the code runs: prepare to tell whether epochs without numbers are done again."""
        folder = self.attempt.xp_folder
        if self._runs_solver or (folder / files.NUMBERING).exists():
            return
        if (folder / files.HISTORY).exists():
            with self.guarded("Earlier attempts' epochs"):
                self._resume_watch = ResumeWatch(self.attempt)

    def _end_resume_watch(self) -> bool:
        """Return whether this process has started over, if that was being watched."""
        watch, self._resume_watch = self._resume_watch, None
        return watch is not None and watch.close()

    @property
    def is_open(self) -> bool:
        """Whether it can be written to. Not so in a forked child, where the lock may be stuck."""
        return not self._closed.is_set() and os.getpid() == self._pid

    @property
    def takes_steps(self) -> bool:
        """Whether step metrics are recorded, which they are only in training."""
        return self.attempt.spec.kind == TRAIN and self.is_open

    @property
    def awaits_solver(self) -> bool:
        """Whether a solver has yet to say at which step it resumes."""
        return self._runs_solver and self._first_step is None

    @property
    def has_unnumbered_epochs(self) -> bool:
        """Whether the code logs epochs without saying which they are."""
        return self._epochs is not None and not self._epochs.is_numbered

    @contextmanager
    def guarded(self, what: str = "Step metrics") -> Iterator[None]:
        """Turn an error of the block into a warning, given once for each `what`."""
        try:
            yield
        except Exception as error:
            if what not in self._warned:
                self._warned.add(what)
                cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
                logger.warning(
                    "%s can't be recorded in %s: %s. The run goes on, and this is said only once.",
                    what,
                    self.folder,
                    cause,
                )

    def _mark_dirty(self) -> None:
        self._is_dirty = True
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._keep_syncing, name="orch-recorder", daemon=True).start()

    def begin(self, first_step: int) -> None:
        """Supersede the steps of earlier attempts after this one. Only the first call counts."""
        if self._first_step is None:
            self._first_step = first_step
            with self.writing():
                pass

    def _open_steps(self) -> None:
        # After a --clear, the folder at this path may be another worker's.
        if self._first_step is not None and self.is_open and not self.attempt.is_superseded():
            self._steps = StepWriter(self.folder, self._first_step)

    @contextmanager
    def writing(self) -> Iterator[StepWriter | None]:
        """The writer of steps, if there can be one. After the block, a SIGKILL loses nothing."""
        with self._lock:
            with self.guarded():
                self._mark_dirty()
                if self._steps is None:
                    self._open_steps()
            with self.guarded():
                yield self._steps
                if self._steps:
                    self._steps.flush()

    def write_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record a step of the user's own loop."""
        self.last_step = step
        self._write_step(step, metrics, first_step=step - 1)

    def add_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record a step from another process, which says nothing of where a solver is."""
        if metrics and self._runs_solver:
            self._write_step(step, metrics, first_step=MAX_STEP)
        elif metrics:
            self.write_step(step, metrics)

    def _write_step(self, step: int, metrics: Mapping[str, float], first_step: int) -> None:
        self.begin(first_step)
        with self.writing() as writer:
            if writer:
                writer.write(step, metrics)
        self._note_step(step)

    def add_scalars(self, scalars: Sequence[Scalar]) -> None:
        """Record TensorBoard's points. Each tag's first says from where that tag is redone."""
        if not scalars:
            return
        self.begin(MAX_STEP)
        with self.writing() as writer:
            if writer:
                for tag, step, value, when in scalars:
                    writer.write_point(step, tag, value, when)
        self._note_step(max(scalar.step for scalar in scalars))

    def logged_names(self) -> list[str]:
        """Return the step metrics that came in any other way than from TensorBoard's files."""
        with self._lock:
            return list(self._steps.names) if self._steps else []

    def logged_epochs(self) -> list[Epoch]:
        """Return the history, if the attempt has added epochs to it."""
        with self._lock:
            return list(map(dict, self._epochs.history)) if self._epochs else []

    @cached_property
    def _furthest_step(self) -> int:
        return steps.furthest_step(self.attempt.xp_folder, self.attempt.number - 1)

    def _note_step(self, step: int) -> None:
        if self._has_new_step or not self._notes_progress:
            return
        with self._lock, self.guarded("Progress"):
            self._result.begin()
            if step > self._furthest_step and not self.attempt.is_superseded():
                self._has_new_step = True
                retries.note_new_step(self.attempt)

    def _epoch_log(self, is_from_this_process: bool) -> EpochLog:
        if self._epochs is None:
            first_step = None if self._first_step == MAX_STEP else self._first_step
            has_started_over = self._end_resume_watch() and is_from_this_process
            self._epochs = EpochLog(self.attempt, first_step, has_started_over)
        return self._epochs

    def add_epoch(
        self, metrics: Epoch, number: int | None, is_from_this_process: bool = False
    ) -> None:
        """Add metrics to the history, which `flush` writes.

        Raises:
            UsageError: In a solver, whose history is part of its checkpoints.
        """
        if self._runs_solver:
            raise UsageError(
                "A solver's history holds what its stages return, so no epoch can be logged. "
                "Return the metric from a stage, or log it as a step."
            )
        with self._lock, self.guarded("Epochs"):
            if self._is_linked:
                raise UsageError("the code also writes its history through Dora's link")
            if metrics:
                log = self._epoch_log(is_from_this_process)
                if log.add(metrics, number) == log.length:
                    self._end_epoch(log.length)
                self._has_unwritten_epochs = True
                self._mark_dirty()

    def _end_epoch(self, epoch: int) -> None:
        if self.last_step is not None:
            with self.writing() as writer:
                if writer:
                    writer.end_epoch(epoch, self.last_step)

    @cached_property
    def _follows_completion(self) -> bool:
        return has_completed(self.attempt.folder.with_name(str(self.attempt.number - 1)))

    def linked_history(self, epochs: list[Epoch], follow_earlier: bool) -> list[Epoch]:
        """Return the history for Dora's link to write, and leave that file to the link from now on.

        Args:
            epochs: Those that the link holds.
            follow_earlier: Whether they are only this attempt's, and not the whole history.
        """
        if self._runs_solver or not self.takes_steps:
            return epochs
        with self._lock, self.guarded("Earlier attempts' epochs"):
            self._is_linked, self._has_unwritten_epochs = True, False
            # A completed XP that runs again gets a new history, as in Dora.
            if not follow_earlier or self._follows_completion:
                self._end_resume_watch()
                self._epochs = None
                return epochs
            log = self._epoch_log(is_from_this_process=True)
            log.replace_own(epochs)
            self._end_epoch(log.length)
            return log.history
        return epochs

    def note_epochs(self, length: int) -> None:
        """Count a history that was just written as progress, if it is longer than ever."""
        if self._notes_progress and self.takes_steps:
            with self._lock, self.guarded("Progress"):
                self._result.begin()
                retries.note_epoch(self.attempt, self._epochs.reached if self._epochs else length)

    def add_result(self, metrics: dict[str, Any]) -> bool:
        """Add metrics to the result, which `flush` writes. Returns whether any value changed."""
        with self._lock:
            return self._result.add(metrics)

    def write_returned(self, value: Any) -> None:
        """Record what the user's code has returned."""
        if value is not None and self.takes_steps:
            with self._lock, self.guarded("The result"):
                self._result.add_returned(value)
            self.flush()

    def flush(self) -> None:
        """Write the history and the result, if they have changed. A failure is tried again."""
        with self._lock:
            if self._epochs and self._has_unwritten_epochs:
                with self.guarded("Epochs"):
                    self._epochs.write()
                    self._has_unwritten_epochs = False
                    self.note_epochs(self._epochs.length)
            with self.guarded("The result"):
                self._result.write()

    def inherit(
        self, xp_folder: Path, last_attempt: float, last_step: int, progressed: Callable[[], None]
    ) -> None:
        """Copy another XP's steps, up to the checkpoint that this one starts from."""
        with self.guarded("The steps before resume_from's checkpoint"):
            for rows in steps.inherited(xp_folder, last_attempt, last_step):
                with self.writing() as writer:
                    if writer:
                        for row in rows:
                            writer.add(row)
                progressed()

    def write_media(
        self, kind: str, stage: str, key: str, content: bytes, epoch: int | None, step: int | None
    ) -> Path | None:
        """Store a text, an image or a sound. Returns its file, if it could be written."""
        with self._lock, self.guarded("Media"):
            if not self.attempt.is_superseded():
                self._media = self._media or MediaWriter(self.attempt.folder)
                self._mark_dirty()
                return self._media.write(kind, stage, key, content, epoch, step)
        return None

    def _writers(self) -> list[StepWriter | MediaWriter]:
        return [writer for writer in (self._steps, self._media) if writer]

    def sync(self) -> None:
        """Put all that was logged before the call on the disk."""
        with self._syncing:
            if self._closed.is_set():
                return
            for collect in self.collectors:
                with self.guarded():
                    collect()
            self.flush()
            if not (self._is_dirty or (self._steps and self._steps.waiting)):
                return
            with self._lock, self.guarded():
                self._is_dirty = False
                if self._steps:
                    self._steps.flush()
            # Outside the lock, so that a slow disk doesn't hold up a step.
            for writer in self._writers():
                with self.guarded():
                    writer.sync()

    def _keep_syncing(self) -> None:
        while not self._closed.wait(SYNC_SECONDS):
            self.sync()

    def close(self) -> None:
        if not self.is_open:
            return
        self.sync()
        with self._syncing, self._lock:
            self._closed.set()
            self._end_resume_watch()
            for writer in self._writers():
                with self.guarded():
                    writer.close()
            self._steps = self._media = None
            self.collectors = []
