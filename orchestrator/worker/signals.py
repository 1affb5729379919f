"""Signals only set a flag. The work stops where its state is whole: at a step boundary, on all ranks together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP)


class Stopped(BaseException):
    """The run has saved its state, and ends because it was asked to."""


class StopFlag:
    def __init__(self) -> None:
        self.requested = False
        self.signal: signal.Signals | None = None
        self.warned = False
        """USR2 arrived. Whether that means "stop now" depends on how far off the time limit is."""
        self._interrupts = 0
        self._pid = os.getpid()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child inherits the handler. Its parent decides when it ends, and does so with SIGTERM.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == signal.SIGUSR2:
            self.warned = True
        else:
            self.signal, self.requested = signal.Signals(number), True
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            os.write(
                2, b"\nStopping once the state is saved. Press Ctrl-C again to stop at once.\n"
            )

    @contextmanager
    def listening(self) -> Iterator[None]:
        before: dict[signal.Signals, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if (
                    number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
                ):  # Respect nohup.
                    before[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
