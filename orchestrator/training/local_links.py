"""Sockets between the ranks of one machine, for the few numbers that they sum in every step.

A message of gloo's passes through two more threads on each rank. Where training keeps all cores
busy, those wait for their turn, and each message costs the step about a millisecond.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Listener
from tempfile import TemporaryDirectory
from typing import Any

MAX_RANKS = 16
"""Each rank writes to every other, which is no gain for many."""


class LocalLinks:
    """One rank's connections to all the others.

    Sending and waiting raise `OSError` or `EOFError` if another rank has ended.
    """

    def __init__(self, rank: int, connections: list[Connection]) -> None:
        self._rank = rank
        self._connections = connections
        self._wait: Callable[[], list[float]] = list

    def start_sum(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        """Send numbers to the other ranks. Returns a function that waits for the sums."""
        self._wait()  # If nobody has asked for the last sums, their messages are still ahead.
        own = array("d", [self._rank, *numbers])
        for connection in self._connections:
            connection.send_bytes(own)

        @functools.cache
        def wait() -> list[float]:
            rows = [own, *(array("d", other.recv_bytes()) for other in self._connections)]
            rows.sort()  # By rank, so that all round alike.
            return [sum(column) for column in zip(*rows, strict=True)][1:]

        self._wait = wait
        return wait


def link_ranks(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> LocalLinks | None:
    """Connect each rank with every other. All call this together.

    Args:
        rank: This process's.
        size: The number of ranks.
        gather: Returns every rank's value.

    Returns:
        None on all ranks if any can't reach another, as from a second machine or container.
    """
    if size > MAX_RANKS:
        return None
    with ExitStack() as stack:
        listener = to_earlier = None
        with suppress(OSError):
            # Other users can't get into such a folder, and so can't pose as a rank.
            folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            listener = stack.enter_context(Listener(f"{folder}/votes", backlog=size))
        addresses = gather(listener.address if listener else None)
        if not all(addresses):
            return None
        with suppress(OSError):
            to_earlier = [Client(address) for address in addresses[:rank]]
        if not all(gather(to_earlier is not None)):
            return None
        assert listener and to_earlier is not None
        from_later = [listener.accept() for _ in addresses[rank + 1 :]]
    return LocalLinks(rank, to_earlier + from_later)
