"""The local queue as a worker sees it: through the variables that its runner has set."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ...config.resources import Resources
from ...errors import BackendError
from ...experiment.reasons import Reason
from .. import hardware
from ..running import Placement, RunningJob
from .queue import Queue, Ticket

QUEUE_FILE = "ORCH_JOB_ENTRY"
"""The job's file in the queue."""
TIME_LIMIT = "ORCH_JOB_TIME_LIMIT"
"""In seconds, or `inf`."""
HAS_TAIL = "ORCH_JOB_HAS_TAIL"
"""Set for a runner whose jobs have tails."""
DEADLINE = "ORCH_JOB_DEADLINE"
"""When that runs out, by `time.monotonic()`, which all processes share and which stops in sleep."""
BOOKINGS = "ORCH_JOB_BOOKINGS"


def own_bookings() -> list[str]:
    """The booking of the job that this process is part of, then those of the jobs above it."""
    return os.environ.get(BOOKINGS, "").split()


class LocalJob(RunningJob):
    """A job that a runner has started."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._file = Path(os.environ.get(QUEUE_FILE, ""))
        self._ticket = Ticket.parse(self._file.name)

    def placement(self) -> Placement:
        placement = super().placement()
        placement.restart += self._ticket.restart if self._ticket else 0
        placement.gpus = len(hardware.gpus())
        return placement

    def stop_time(self) -> float:
        if self._ticket is None:
            return math.inf
        seconds_left = float(os.environ[DEADLINE]) - time.monotonic()
        warning_seconds = self.resources.warning_seconds(float(os.environ[TIME_LIMIT]))
        return time.time() + seconds_left - warning_seconds

    def interruption(self) -> Reason | None:
        is_out_of_time = self.stop_time() - time.time() <= 1  # A worker stops up to 1 s early.
        return Reason.TIME_LIMIT if is_out_of_time else None

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        queue = Queue(self._file.parent.parent)
        job = queue.read("started", self._file.name) if self._ticket else None
        if self._ticket is None or job is None:
            raise BackendError("The local queue has no record of it.")
        waiting = dataclasses.replace(job, process=job.runner, parent=None, given_gpus=[])
        try:
            queue.add(waiting, self._ticket.restart + 1)
        except OSError as error:
            raise BackendError(
                f"The local queue in {queue.folder} can't be written: {error.strerror}."
            ) from None
