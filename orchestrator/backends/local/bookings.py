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
from .queue import Entry


@dataclass
class Booking:
    """What a job holds, or what the first in line of a queue waits for. It lapses when its process dies."""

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
    def of(cls, entry: Entry) -> "Booking":
        return cls(entry.process, [hardware.gpu_id(name) for name in entry.given_gpus], entry.cpus)


def book(name: str, booking: Booking) -> None:
    records.write(private_folder("bookings") / name, booking)


def release(name: str) -> None:
    (private_folder("bookings") / name).unlink(missing_ok=True)


def current_bookings() -> dict[str, Booking]:
    """The user's bookings on this machine, by name. Those that have lapsed are deleted."""
    folder, bookings = private_folder("bookings"), {}
    for name in records.names_in(folder):
        with suppress(RecordError):
            booking = records.read(folder / name, Booking)
            if booking and processes.is_alive(booking.process):
                bookings[name] = booking
            elif (
                booking and records.read(folder / name, Booking) == booking
            ):  # It may just have passed to its job.
                release(name)
    return bookings


def room_for(
    entry: Entry, queued_ns: int, lenders: list[str], bookings: Mapping[str, Booking]
) -> list[str] | None:
    """The GPUs to give a job, or None if it must wait.

    A job that another has submitted may use what that one holds, and skips the line: that one may be waiting for it.
    """
    lender = next((name for name in lenders if name in bookings), None)

    def is_in_the_way(name: str, booking: Booking) -> bool:
        if booking.waiting_since_ns is None:
            return name not in lenders
        return lender is None and booking.waiting_since_ns < queued_ns

    others = [booking for name, booking in bookings.items() if is_in_the_way(name, booking)]
    if entry.gpus:
        busy = {gpu for other in others for gpu in other.gpus}
        free = [name for name in entry.all_gpus if hardware.gpu_id(name) not in busy]
        return free[: entry.gpus] if len(free) >= entry.gpus else None
    if lender and not any(lender in other.lenders for other in others):
        return []  # Even if it asks for more than its lender has: the jobs that hold the rest may be waiting likewise.
    cores = set(hardware.cores())
    busy_cpus = sum(
        other.cpus for other in others if not other.cores or cores.intersection(other.cores)
    )
    return [] if busy_cpus + entry.cpus <= entry.all_cpus else None
