"""Signals, which only set a flag. The work stops between two steps, on all ranks together."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP)
_FIRST_CTRL_C = b"\nStopping once the state is saved. Press Ctrl-C again to stop at once.\n"


class Stopped(BaseException):
    """The run has saved its state, and ends because it was asked to."""


@contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """Block signals. A process started meanwhile stays deaf to what Slurm sends the whole job."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)


class StopFlag:
    """Whether this process has been asked to stop, and by which signal."""

    def __init__(self) -> None:
        self.requested = False
        self.signal: signal.Signals | None = None
        self.warned = False
        """USR2 arrived. Whether that means "stop now" depends on how far off the time limit is."""
        self._interrupts = 0
        self._pid = os.getpid()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child inherits the handler. Only its parent ends it, with SIGTERM.
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == signal.SIGUSR2:
            self.warned = True
            return
        self.signal = signal.Signals(number)
        self.requested = True
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            os.write(2, _FIRST_CTRL_C)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the stop signals during the block, if this is the main thread."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
                for number in STOP_SIGNALS:
                    if not (number == signal.SIGHUP and is_under_nohup):
                        earlier_handler = signal.signal(number, self._handle)
                        stack.callback(signal.signal, number, earlier_handler)
            yield
