"""Callbacks that run before a stopped job ends: on rank 0, in the main thread, even mid-step."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ..errors import RecordError
from ..experiment.attempt import HEARTBEAT_SECONDS, Attempt
from ..util import records

logger = logging.getLogger(__name__)

ANSWER_SECONDS = 5.0
"""How long the main thread, or rank 0, may take to respond."""
_SIGNAL = signal.SIGURG  # Nothing else uses it, and without a handler it is ignored.
_BEGUN = "callbacks.begun"
_OVER = "callbacks.over"


class StopCallbacks:
    """Runs callbacks, such as Dora's for a preemption, for code that doesn't stop by itself."""

    def __init__(
        self, callbacks: Sequence[Callable[[], object]], attempt: Attempt, rank: int
    ) -> None:
        self._callbacks = callbacks
        self._attempt = attempt
        self._rank = rank
        self._once = threading.Lock()
        self._over = threading.Event()
        self._is_due = False
        self._is_listening = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Let the monitor's thread interrupt the main thread to run the callbacks."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier_handler = signal.signal(_SIGNAL, lambda *_: self._call_once())
        self._is_listening = True
        try:
            yield
        finally:
            self._is_listening = False
            signal.signal(_SIGNAL, earlier_handler or signal.SIG_DFL)

    def run(self, beat: Callable[[], None], seconds: float) -> None:
        """Return, on every rank, once the callbacks have run.

        Args:
            beat: Rank 0 calls it meanwhile.
            seconds: How long the callbacks may take.
        """
        if self._rank:
            self._await_rank_0(seconds)
            return
        if self._callbacks:
            self._run_on_rank_0(beat, seconds)
        self._tell_other_ranks(_OVER)

    def _call_once(self) -> None:
        if not (self._is_due and self._once.acquire(blocking=False)):
            return
        for callback in list(self._callbacks):
            try:
                callback()
            except SystemExit:
                break
            except Exception:
                logger.exception("The preemption callback %r failed.", callback)
        self._over.set()

    def _tell_other_ranks(self, file_name: str) -> None:
        with suppress(OSError):
            (self._attempt.folder / file_name).touch()

    def _run_on_rank_0(self, beat: Callable[[], None], seconds: float) -> None:
        self._tell_other_ranks(_BEGUN)
        deadline = time.monotonic() + seconds
        self._is_due = True
        main_thread = threading.main_thread().ident
        if self._is_listening and main_thread:
            signal.pthread_kill(main_thread, _SIGNAL)
            self._over.wait(ANSWER_SECONDS)
        # The main thread runs no handler while it waits in a collective. This one stands in then.
        threading.Thread(target=self._call_once, name="orch-callbacks", daemon=True).start()
        while not self._over.wait(min(HEARTBEAT_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                logger.error(
                    "The preemption callbacks took over %.0f s. Raise slurm.signal_delay_s.",
                    seconds,
                )
                return
            beat()

    def _await_rank_0(self, seconds: float) -> None:
        """Stay alive for rank 0's callbacks: once any rank has ended, the others are killed."""
        started = time.monotonic()
        allowed_seconds = ANSWER_SECONDS
        while time.monotonic() - started < allowed_seconds:
            time.sleep(0.05)
            with suppress(RecordError):
                names = records.names_in(self._attempt.folder)
                if _OVER in names:
                    return
                if _BEGUN in names:
                    allowed_seconds = ANSWER_SECONDS + seconds
