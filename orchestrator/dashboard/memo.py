"""Answers that are kept for a moment, so that more tabs don't mean more questions to Slurm."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from cachetools import TLRUCache

IDLE_SHARE = 5
"""A costly answer is kept this many times as long as it took to compute: a login node is shared."""

T = TypeVar("T")


class Memo:
    """Up to `most` answers, each kept for at least `seconds`. One thread computes at a time."""

    def __init__(self, seconds: float, most: int) -> None:
        def expiry(key: Hashable, entry: tuple[Any, float], now: float) -> float:
            return now + max(seconds, IDLE_SHARE * entry[1])

        self._entries = TLRUCache(most, expiry, time.monotonic)
        """Each answer, with the CPU seconds that it took."""
        self._lock = threading.RLock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                started = time.thread_time()
                answer = compute()
                entry = self._entries[key] = answer, time.thread_time() - started
            return entry[0]
