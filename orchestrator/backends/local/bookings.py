"""Sharing this machine's GPUs and cores among the jobs of all of a user's projects."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ...errors import RecordError
from ...util import processes, records
from ...util.processes import Process
from .. import hardware
from .private import private_folder
from .queue import QueuedJob


@dataclass
class Booking:
    """What a job holds, or what the first in a queue waits for. It lapses with its process."""

    process: Process
    gpus: list[str]
    """As `hardware.gpu_id` names them."""
    cpus: int
    cores: list[int] = field(default_factory=list)
    """Those that the job may run on. Empty for all."""
    lenders: list[str] = field(default_factory=list)
    """The bookings of the job that submitted this one, and of the jobs that submitted that."""
    waiting_since_ns: int | None = None
    """Set while the job waits, so that later jobs of other projects don't keep overtaking it."""
    deadline: float = math.inf
    """Its time limit, by `time.monotonic()`."""

    @classmethod
    def of(cls, job: QueuedJob) -> "Booking":
        return cls(job.process, [hardware.gpu_id(name) for name in job.given_gpus], job.cpus)


def book(name: str, booking: Booking) -> None:
    """Record a booking, in place of any earlier one of this name."""
    records.write(private_folder("bookings") / name, booking)


def release(name: str) -> None:
    (private_folder("bookings") / name).unlink(missing_ok=True)


def current_bookings() -> dict[str, Booking]:
    """The user's bookings on this machine, by name. Those that have lapsed are deleted."""
    folder = private_folder("bookings")
    bookings = {}
    for name in records.names_in(folder):
        with suppress(RecordError):
            booking = records.read(folder / name, Booking)
            if booking is None:
                continue
            if processes.is_alive(booking.process):
                bookings[name] = booking
            elif records.read(folder / name, Booking) == booking:  # Else it has passed to its job.
                release(name)
    return bookings


def room_for(
    job: QueuedJob, queued_ns: int, lenders: list[str], bookings: Mapping[str, Booking]
) -> list[str] | None:
    """The GPUs to give a job, or None if it must wait.

    A job that another has submitted may use what that one holds, and skips the line, since that
    one may be waiting for it.

    Args:
        lenders: The bookings of the job that submitted this one, and of those above it.
    """
    lender = next((name for name in lenders if name in bookings), None)

    def is_in_the_way(name: str, booking: Booking) -> bool:
        if booking.waiting_since_ns is None:
            return name not in lenders
        return lender is None and booking.waiting_since_ns < queued_ns

    others = [booking for name, booking in bookings.items() if is_in_the_way(name, booking)]
    if job.gpus:
        busy = {gpu for other in others for gpu in other.gpus}
        free = [name for name in job.all_gpus if hardware.gpu_id(name) not in busy]
        return free[: job.gpus] if len(free) >= job.gpus else None
    if lender and not any(lender in other.lenders for other in others):
        # Even if it asks for more than its lender has: those that hold the rest may wait likewise.
        return []
    cores = set(hardware.cores())
    on_same_cores = [other for other in others if not other.cores or cores & set(other.cores)]
    busy_cpus = sum(other.cpus for other in on_same_cores)
    return [] if busy_cpus + job.cpus <= job.all_cpus else None
