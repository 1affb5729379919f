"""Callbacks that run before a stopped job ends, as Dora's do: on rank 0, in the main thread, even mid-step."""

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
_BEGUN, _OVER = "callbacks.begun", "callbacks.over"


class LastCalls:
    def __init__(
        self, callbacks: Sequence[Callable[[], object]], attempt: Attempt, rank: int
    ) -> None:
        self._callbacks, self._attempt, self._rank = callbacks, attempt, rank
        # The rest of the time limit's warning is left for the requeue.
        self._seconds = 0.75 * attempt.spec.resources.get("signal_delay_s", 120)
        self._turn, self._over = threading.Lock(), threading.Event()
        self._is_due = self._is_listening = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(_SIGNAL, lambda *_: self._call())
        self._is_listening = True
        try:
            yield
        finally:
            self._is_listening = False
            signal.signal(_SIGNAL, before or signal.SIG_DFL)

    def _call(self) -> None:
        if not (self._is_due and self._turn.acquire(blocking=False)):
            return
        for callback in list(self._callbacks):
            try:
                callback()
            except SystemExit:
                break
            except Exception:
                logger.exception("The preemption callback %r failed.", callback)
        self._over.set()

    def _tell(self, name: str) -> None:
        with suppress(OSError):
            (self._attempt.folder / name).touch()

    def _lead(self, beat: Callable[[], None]) -> None:
        self._tell(_BEGUN)
        deadline = time.monotonic() + self._seconds
        self._is_due = True
        if self._is_listening and (main_thread := threading.main_thread().ident):
            signal.pthread_kill(main_thread, _SIGNAL)
            self._over.wait(ANSWER_SECONDS)
        # The main thread runs no handler while it waits in a collective. If it has begun, this does nothing.
        threading.Thread(target=self._call, name="orch-callbacks", daemon=True).start()
        while not self._over.wait(min(HEARTBEAT_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                logger.error(
                    "The preemption callbacks took over %.0f s. Raise slurm.signal_delay_s.",
                    self._seconds,
                )
                return
            beat()

    def _follow(self) -> None:
        """Once any rank has ended, the others are killed."""
        start, told = time.monotonic(), list[str]()
        while _OVER not in told and time.monotonic() - start < ANSWER_SECONDS + self._seconds * (
            _BEGUN in told
        ):
            time.sleep(0.05)
            with suppress(RecordError):
                told = records.names_in(self._attempt.folder)

    def make(self, beat: Callable[[], None]) -> None:
        """Return, on every rank, once the callbacks have run. `beat` is called now and then meanwhile."""
        if self._rank:
            return self._follow()
        if self._callbacks:
            self._lead(beat)
        self._tell(_OVER)
