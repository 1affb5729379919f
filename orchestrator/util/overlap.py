"""File-system work on many items in a few threads, so that their waits for the disk overlap."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

THREADS = 4
AHEAD = 16

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def overlapped(
    work: Callable[[T], R], items: Sequence[T]
) -> Iterator[Iterator[tuple[T, Callable[[], R]]]]:
    """Give an iterator over the items in order, each with a function that returns its result.

    The work runs a few items ahead. What has not begun when the block ends never does.
    """
    if len(items) <= AHEAD:
        yield ((item, partial(work, item)) for item in items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(THREADS)

    def submitted() -> Iterator[tuple[T, Callable[[], R]]]:
        window: deque[tuple[T, Callable[[], R]]] = deque()
        for item in items:
            window.append((item, pool.submit(work, item).result))
            if len(window) > AHEAD:
                yield window.popleft()
        yield from window

    try:
        yield submitted()
    finally:
        pool.shutdown(cancel_futures=True)
