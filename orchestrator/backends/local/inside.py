"""A process on this machine as a worker sees it: alone, or a rank started by torchrun."""

import dataclasses
import math
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ...config.resources import Resources
from ...errors import BackendError
from ...experiment.attempt import Attempt, ExitRecord
from ...experiment.reasons import Reason
from ...util import processes
from ..base import Placement
from . import hardware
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


class LocalJob:
    is_asked_by_all = True

    def __init__(self, resources: Resources, is_queued: bool) -> None:
        self.resources, self.is_queued = resources, is_queued
        self._entry = Path(os.environ.get(ENTRY, ""))
        self._ticket = Ticket.parse(self._entry.name) if is_queued else None

    def placement(self) -> Placement:
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        rank = int(os.environ.get("RANK", 0))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        requeues = self._ticket.restart if self._ticket else 0
        return Placement(
            rank=rank,
            ranks=ranks,
            local_rank=int(os.environ.get("LOCAL_RANK", rank)),
            local_ranks=local_ranks,
            cpus=max(
                1, int(os.environ.get("ORCH_JOB_CPUS") or processes.cpu_count()) // local_ranks
            ),
            hosts=[socket.gethostname()],
            restart=requeues + int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
            gpus=len(hardware.gpus()) if self.is_queued else None,
        )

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

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        return None

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        return False

    def has_lost_a_rank(self) -> bool:
        return (
            "ORCH_JOB_SUPERVISOR" in os.environ
        )  # The supervisor knows, and records the ending either way.

    def conclude(self) -> None:
        pass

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
