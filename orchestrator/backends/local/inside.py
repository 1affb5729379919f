"""A process on this machine as a worker sees it: alone, or a rank started by torchrun."""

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

# What a runner tells its jobs.
ENTRY = "ORCH_JOB_ENTRY"
"""The job's file in the queue."""
TIME_LIMIT = "ORCH_JOB_TIME_LIMIT"
"""In seconds, or `inf`."""
DEADLINE = "ORCH_JOB_DEADLINE"
"""When that runs out, by `time.monotonic()`: a clock that all processes share, and that rests while a laptop sleeps."""
BOOKINGS = "ORCH_JOB_BOOKINGS"


def own_bookings() -> list[str]:
    """The booking of the job that this process is part of, if any, and then those of the jobs that submitted it."""
    return os.environ.get(BOOKINGS, "").split()


class LocalJob(RunningJob):
    def __init__(self, resources: Resources) -> None:
        super().__init__(resources)
        self._entry = Path(os.environ.get(ENTRY, ""))
        self._ticket = Ticket.parse(self._entry.name)

    def placement(self) -> Placement:
        placement = super().placement()
        placement.restart += self._ticket.restart if self._ticket else 0
        placement.gpus = len(hardware.gpus())
        return placement

    def stop_time(self) -> float:
        if self._ticket is None:
            return math.inf
        seconds_left = float(os.environ[DEADLINE]) - time.monotonic()
        return (
            time.time()
            + seconds_left
            - self.resources.warning_seconds(float(os.environ[TIME_LIMIT]))
        )

    def interruption(self) -> Reason | None:
        return (
            Reason.TIME_LIMIT if self.stop_time() - time.time() <= 1 else None
        )  # The worker stops up to a second early.

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        queue = Queue(self._entry.parent.parent)
        entry = queue.read("started", self._entry.name) if self._ticket else None
        if self._ticket is None or entry is None:
            raise BackendError("The local queue has no record of it.")
        waiting = dataclasses.replace(entry, process=entry.runner, parent=None, given_gpus=[])
        try:
            queue.add(waiting, self._ticket.restart + 1)
        except OSError as error:
            raise BackendError(
                f"The local queue in {queue.folder} can't be written: {error.strerror}."
            ) from None
