"""Leaving a stop to the user's code: `should_stop`, and the holds that keep the process alive.

This works in the worker's own process and in a command's, which has no `Run`.
"""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NoReturn

from ..config.resources import Resources, seconds_of
from ..errors import RecordError
from ..experiment.attempt import KILL_AFTER_SECONDS, Attempt
from ..util import records
from .context import Run, current_run
from .process_rank import process_rank
from .signals import StopFlag, Stopped

logger = logging.getLogger(__name__)

ATTEMPT = "ORCH_JOB_ATTEMPT"
"""In a command's processes, the attempt's folder."""
POLL_SECONDS = 0.5
VOTE_SECONDS = 10
"""How long a rank waits for the others' votes. One that has ended, or never asks, casts none."""
_VOTES = "votes"
_STOPPED = "stopped"


def seconds_to_stop(attempt: Attempt, flag: StopFlag) -> float:
    """How long code may take to save and end. After a signal, the scheduler may allow less."""
    if flag.signal or attempt.is_cancelled():
        return 0.9 * KILL_AFTER_SECONDS
    # The time limit is near, and the rest of its warning is left for the requeue.
    asked = attempt.spec.resources
    limit = seconds_of(asked.get("time") or 0) or math.inf
    delay = asked.get("signal_delay_s", Resources.signal_delay_s)
    return 0.75 * Resources(signal_delay_s=delay).warning_seconds(limit)


class _Vote:
    """Has all ranks stop at the same call, and costs nothing until one of them is told to stop.

    Each rank then votes for the first call that it hasn't answered yet, and the latest wins. A
    thread casts the vote, since the rank itself may be waiting for another in a collective.
    """

    def __init__(self, folder: Path, flag: StopFlag, run: Run | None) -> None:
        self._folder = folder
        self._flag = flag
        self._run = run
        self._rank, self._ranks = process_rank()
        self._lock = threading.Lock()
        self._calls = 0
        self._own_vote: int | None = None
        self._last_call: int | None = None
        self.is_unanimous = False
        if self._ranks > 1:
            threading.Thread(target=self._watch, name="orch-vote", daemon=True).start()

    def is_time(self) -> bool:
        """Count a call, and return whether all ranks stop at it."""
        if self._ranks == 1:
            return self._flag.requested
        if self._flag.requested:
            self._cast()
        with self._lock:
            self._calls += 1
            if self._own_vote is None:
                return False
        self._last_call = self._last_call or self._await_votes()
        return self._calls >= self._last_call

    def _votes(self) -> list[int]:
        with suppress(RecordError):
            return [int(name.partition("-")[2]) for name in records.names_in(self._folder)]
        return []

    def _cast(self) -> None:
        with self._lock, suppress(OSError):  # On a full disk, each rank stops by itself.
            if self._own_vote is None:
                self._own_vote = self._calls + 1
                self._folder.mkdir(exist_ok=True)
                (self._folder / f"{self._rank}-{self._own_vote}").touch()

    def _watch(self) -> None:
        while self._own_vote is None and current_run() is self._run:
            if self._flag.requested or self._votes():
                self._cast()
            time.sleep(POLL_SECONDS)

    def _await_votes(self) -> int:
        deadline = time.monotonic() + VOTE_SECONDS
        while len(votes := self._votes()) < self._ranks and time.monotonic() < deadline:
            time.sleep(0.05)
        self.is_unanimous = len(votes) >= self._ranks
        if not self.is_unanimous:
            logger.warning("Only %d of %d ranks call should_stop().", len(votes), self._ranks)
        return max([*votes, self._calls])


class Stopper:
    """How the code in this process learns of a stop, and says that it has acted on it."""

    def __init__(self, attempt_folder: Path, run: Run | None) -> None:
        self.attempt_folder = attempt_folder
        self.is_command = run is None
        self.flag = run.stop if run else StopFlag()
        self.has_stopped = False
        self._run = run
        self._holds = 0
        self._vote: _Vote | None = None
        self._handlers = ExitStack()

    @property
    def is_held(self) -> bool:
        """Whether the code is to be left the time to stop by itself."""
        return self.has_stopped or self._holds > 0

    @property
    def have_all_ranks_stopped(self) -> bool:
        """Whether `should_stop` tells several ranks to stop, so that each is saving."""
        return self._vote is not None and self._vote.is_unanimous

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Have a stop only set the flag during the block. Otherwise it ends the process."""
        self._holds += 1
        try:
            with self.flag.listening():
                yield
        finally:
            self._holds -= 1

    def is_time(self) -> bool:
        """Answer a call of `should_stop`."""
        if self._vote is None:
            self._holds += 1
            if self.is_command:  # The worker's process has its handlers already.
                self._handlers.enter_context(self.flag.listening())
            self._vote = _Vote(self.attempt_folder / _VOTES, self.flag, self._run)
        if not self.has_stopped and self._vote.is_time():
            self._note_stop()
        return self.has_stopped

    def _note_stop(self) -> None:
        self.has_stopped = self.flag.requested = True
        if self.is_command:
            with suppress(OSError):
                (self.attempt_folder / _STOPPED).touch()

    def stop(self) -> NoReturn:
        """Leave the user's code, so that what follows its training doesn't run."""
        self._note_stop()
        raise SystemExit(128 + signal.SIGTERM) if self.is_command else Stopped


@cache
def _command_stopper(attempt_folder: str, pid: int) -> Stopper:
    """The one stopper of a command's process. A fork has another pid, and so gets its own."""
    return Stopper(Path(attempt_folder), None)


def current_stopper() -> Stopper | None:
    """This process's stopper, or None outside a job."""
    run = current_run()
    if run is None:
        attempt_folder = os.environ.get(ATTEMPT)
        return _command_stopper(attempt_folder, os.getpid()) if attempt_folder else None
    if run.stopper is None and run.attempt:
        run.stopper = Stopper(run.attempt.folder, run)
    return run.stopper


def raise_if_stopped(run: Run) -> None:
    """Make it a stop, and no completion, if the code has ended after it was told to stop."""
    if run.stopper and run.stopper.has_stopped:
        raise Stopped
    if run.attempt and records.exists(run.attempt.folder / _STOPPED):
        raise Stopped


def should_stop() -> bool:
    """Return whether to save and return now, because of a preemption, a time limit or a cancel.

    Call it once in each step, on every rank: all ranks get their first True from the same call.
    From the first call on, a stop no longer ends the process at once. An XP whose code returns
    after True is requeued or cancelled, and never completed. Outside a job it is always False.
    """
    stopper = current_stopper()
    return stopper is not None and stopper.is_time()
