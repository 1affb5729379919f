"""The watchdog, which tells when a rank has made no progress for too long."""

import math
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import TextIO

from ..experiment.attempt import Attempt
from .context import Run
from .sentinel import Sentinel


class Watchdog:
    """Holds a run to its `hang_seconds`. The monitor's thread calls it."""

    def __init__(self, run: Run, attempt: Attempt, rank: int) -> None:
        self._run = run
        self._attempt = attempt
        self._rank = rank
        self._sentinel: Sentinel | None = None
        self._stacks: TextIO | None = None

    def renew_sentinel(self, grace_seconds: float) -> None:
        """Tell the sentinel that this thread still runs. It is started once there is a limit."""
        limit = self._run.hang_seconds
        if limit and not self._sentinel:
            self._sentinel = Sentinel(self._stacks_file())
        if self._sentinel:
            self._sentinel.allow(limit + grace_seconds if limit else math.inf)

    def is_overdue(self) -> bool:
        """Whether the limit has passed without progress. A suspension doesn't count towards it."""
        run = self._run
        if self._sentinel and (paused_seconds := self._sentinel.new_pauses()):
            run.last_progress = min(time.monotonic(), run.last_progress + paused_seconds)
        limit = run.hang_seconds
        return bool(limit and time.monotonic() - run.last_progress >= limit)

    def dump_stacks(self) -> None:
        """Add the stack of every other thread to the attempt's `stacks.txt`."""
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"Rank {self._rank}, {names.get(ident)}:\n{''.join(traceback.format_stack(frame))}\n"
            for ident, frame in sys._current_frames().items()
            if ident != threading.get_ident()
        ]
        with suppress(OSError):
            print("".join(stacks), end="", file=self._stacks_file(), flush=True)

    def close(self) -> None:
        if self._sentinel:
            self._sentinel.close()
        if self._stacks:
            self._stacks.close()

    def _stacks_file(self) -> TextIO:
        self._stacks = self._stacks or self._attempt.stacks.open("a")
        return self._stacks
