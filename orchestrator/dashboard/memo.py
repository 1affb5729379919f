"""Answers that are kept for a moment, so that more tabs don't mean more questions to the scheduler."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

IDLE_SHARE = 5
"""A costly answer is kept this many times as long as it took to compute: a login node is shared."""

T = TypeVar("T")


class Memo:
    def __init__(self, seconds: float, most: int) -> None:
        self._seconds, self._most = seconds, most
        self._kept: dict[Hashable, tuple[float, Any]] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._kept or time.monotonic() > self._kept[key][0]:
                self._kept.pop(key, None)
                started, value = time.thread_time(), make()
                rest = max(self._seconds, IDLE_SHARE * (time.thread_time() - started))
                self._kept[key] = time.monotonic() + rest, value
                if len(self._kept) > self._most:
                    del self._kept[next(iter(self._kept))]
            return self._kept[key][1]
