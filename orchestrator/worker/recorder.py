"""Writing an attempt's step metrics and media, on rank 0."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..experiment import steps
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.media import MediaWriter
from ..experiment.steps import StepWriter

logger = logging.getLogger(__name__)

SYNC_SECONDS = 1.0


class Recorder:
    """Writes to the attempt's folder, and syncs to the disk from a thread of its own.

    No fault in here stops the run: the first of each kind is logged, and no more.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.last_step: int | None = None
        self.collectors: list[Callable[[], None]] = []
        """Each writes the steps that a solver has queued. The syncing thread calls them."""
        self._first_step: int | None = None
        self._steps: StepWriter | None = None
        self._media: MediaWriter | None = None
        self._lock = threading.RLock()  # A preemption callback may log in the middle of a call.
        self._syncing = threading.Lock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._warned: set[str] = set()
        self._is_dirty = False
        self._has_thread = False

    @property
    def is_open(self) -> bool:
        """Whether it can be written to. Not so in a forked child, where the lock may be stuck."""
        return not self._closed.is_set() and os.getpid() == self._pid

    @property
    def takes_steps(self) -> bool:
        """Whether step metrics are recorded, which they are only in training."""
        return self.attempt.spec.kind == TRAIN and self.is_open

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
                    self.attempt.folder,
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
            self._steps = StepWriter(self.attempt.folder, self._first_step)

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
        self.last_step = step
        self.begin(step - 1)
        with self.writing() as writer:
            if writer:
                writer.write(step, metrics)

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
            for writer in self._writers():
                with self.guarded():
                    writer.close()
            self._steps = self._media = None
            self.collectors = []
