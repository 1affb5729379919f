"""Booking the GPUs of `orch run`, which starts at once and outside the queue."""

import os
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import OrchError
from ...text import say, some
from ...util import processes
from .. import hardware
from . import inside
from .bookings import Booking, book, current_bookings, release

_TRIES = 5


def _holders(own_name: str) -> Counter[str]:
    """How many of the user's other jobs hold each GPU that this process sees."""
    others = [booking for name, booking in current_bookings().items() if name != own_name]
    running = [booking for booking in others if booking.waiting_since_ns is None]
    held = Counter(gpu for booking in running for gpu in booking.gpus)
    return Counter({gpu: held[hardware.gpu_id(gpu)] for gpu in hardware.gpus()})


def _book_least_used(name: str, candidates: list[str], count: int) -> list[str]:
    """Book the `count` GPUs that the fewest other jobs hold, and return them."""
    # Reserve, then look again, as a runner does: of two that go for one GPU, one sees the other.
    for _ in range(_TRIES):
        holders = _holders(name)
        chosen = sorted(candidates, key=lambda gpu: holders[gpu])[:count]
        book(name, Booking(processes.identify(), [hardware.gpu_id(gpu) for gpu in chosen], cpus=0))
        if _holders(name) == holders:
            break
        time.sleep(random.SystemRandom().uniform(0, 0.2))
    return chosen


def _take_gpus(name: str, device: str, ranks: int, is_shared: bool) -> None:
    """Book GPUs for this process, and make them the first that CUDA sees."""
    visible = hardware.gpus()
    if named := re.fullmatch(r"cuda:(\d+)", device):
        candidates = visible[int(named[1]) :][:1]
    elif is_shared or "torch" in sys.modules:  # CUDA may have numbered the GPUs already.
        candidates = visible[:ranks]
    else:
        candidates = visible
    chosen = _book_least_used(name, candidates, ranks)
    if not named and set(chosen) != set(visible[:ranks]):
        # It stays so afterwards, since CUDA reads the variable only once. Rank N takes the Nth.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys([*chosen, *visible]))
    holders = _holders(name)
    busy = [gpu for gpu in chosen if holders[gpu]]
    if busy and not is_shared:
        say(
            f"note: This run shares GPU {some(busy)} with another job of yours. "
            "`orch launch` waits for a free one."
        )


@contextmanager
def holding_gpus(device: str, ranks: int, is_shared: bool) -> Iterator[None]:
    """Give a run free GPUs if there are any, and keep queued jobs off those that it uses.

    Args:
        device: The config's.
        is_shared: Other commands run ranks of it too, and count on the GPUs' present order.
    """
    is_within_a_job = bool(inside.own_bookings())  # It then uses what that one holds.
    if device == "cpu" or is_within_a_job or not hardware.gpus():
        yield
        return
    name = f"run@{os.getpid()}"
    with suppress(OSError, OrchError):  # The run doesn't need its booking.
        _take_gpus(name, device, ranks, is_shared)
    os.environ[inside.BOOKINGS] = name  # Jobs that it submits, and may wait for, can use its GPUs.
    try:
        yield
    finally:
        os.environ.pop(inside.BOOKINGS, None)
        with suppress(OSError, OrchError):
            release(name)
