"""File-system work on many XPs, a few at a time, so that one's wait for the disk or the server is another's turn."""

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
    """Each item in order, with the function that gives its result. Work not begun when the block ends never is."""
    if len(items) <= AHEAD:
        yield ((item, partial(work, item)) for item in items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(THREADS)

    def begun() -> Iterator[tuple[T, Callable[[], R]]]:
        window: deque[tuple[T, Callable[[], R]]] = deque()
        for item in items:
            window.append((item, pool.submit(work, item).result))
            if len(window) > AHEAD:
                yield window.popleft()
        yield from window

    try:
        yield begun()
    finally:
        pool.shutdown(cancel_futures=True)
