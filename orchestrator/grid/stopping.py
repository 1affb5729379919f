"""Cancelling jobs, and clearing XPs once their jobs are gone."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ..backends import get_source
from ..backends.base import State
from ..errors import BackendError, RecordError
from ..experiment.store import Store
from ..experiment.xp import XP
from ..text import say, some
from ..tracking.status import Status, observe

STOP_SECONDS = 600


def require_known(statuses: Sequence[Status]) -> None:
    for status in statuses:
        if status.state == State.UNKNOWN and status.live:
            raise BackendError(f"Nothing was changed, since the state of {status.sig} is unknown: {status.reason}")


def cancel_jobs(store: Store, statuses: Sequence[Status], reason: str) -> list[Status]:
    """Cancel those that have a job, and return them."""
    require_known(statuses)
    live = [status for status in statuses if status.state in (State.PENDING, State.RUNNING)]
    by_source = defaultdict(list)
    for attempt in (status.attempt for status in live if status.attempt):
        attempt.request_cancel(reason)  # Also reaches a worker on another host, and one that is just starting.
        by_source[attempt.request.backend, attempt.request.place].append(attempt)
    for (backend, place), attempts in by_source.items():
        source = get_source(backend, store)
        if source.place() == place:
            source.cancel(attempts)
    return live


def wait_until_stopped(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """The same XPs, once none has a job."""
    started, told, pause = time.monotonic(), False, 0.1
    while True:
        statuses = observe(store, [(status.xp, status.kind) for status in statuses])
        live = [status.sig for status in statuses if status.live]
        if not live:
            return statuses
        waited = time.monotonic() - started
        if waited > STOP_SECONDS:
            raise BackendError(f"The jobs of {some(live)} haven't ended after {STOP_SECONDS} s. Run this again later.")
        if waited > 3 and not told:
            say(f"Waiting for {some(live)} to save and stop...")
            told = True
        time.sleep(pause := min(pause * 1.5, 5))


def clear_xps(store: Store, xps: Sequence[XP]) -> None:
    lanes = []
    for xp in xps:
        with suppress(RecordError):  # A damaged XP can be cleared too. Its worker, if any, stops when it sees that.
            lanes += [(xp, kind) for kind in {attempt.request.kind for attempt in xp.attempts()}]
    statuses = observe(store, lanes)
    cancel_jobs(store, statuses, "cleared")
    wait_until_stopped(store, [status for status in statuses if status.live])
    for xp in xps:
        xp.clear()
