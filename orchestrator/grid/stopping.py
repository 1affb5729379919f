"""Cancelling jobs, and clearing XPs once their jobs are gone."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..backends import get_source
from ..backends.base import State
from ..errors import BackendError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.store import Store
from ..experiment.xp import XP
from ..text import count, say, shorten, some
from ..tracking.damaged import jobs_of_damaged
from ..tracking.status import Status, observe

STOP_SECONDS = 600


def require_known(statuses: Sequence[Status]) -> None:
    for status in statuses:
        if status.state == State.UNKNOWN and status.live:
            raise BackendError(f"Nothing was changed, since the state of {status.sig} is unknown: {status.reason}")


def cancel_attempts(store: Store, attempts: Sequence[Attempt]) -> None:
    by_source = defaultdict(list)
    for attempt in attempts:
        by_source[attempt.request.backend, attempt.request.place].append(attempt)
    for (backend, place), group in by_source.items():
        source = get_source(backend, store, place)
        if source.place() == place:
            source.cancel(group)


def can_cancel(status: Status) -> bool:
    """A job that is out of reach finds the request in its XP's folder, should it ever start."""
    is_elsewhere = status.verdict is not None and status.verdict.is_elsewhere
    return status.state in (State.PENDING, State.RUNNING) or status.is_waiting or is_elsewhere


def cancel_jobs(store: Store, statuses: Sequence[Status], reason: str) -> list[Status]:
    """Cancel those that have a job or wait for one, and return them."""
    going = [status for status in statuses if can_cancel(status)]
    require_known([status for status in statuses if not can_cancel(status)])
    for status in going:
        if status.attempt:
            with suppress(FileNotFoundError):  # It has just been cleared.
                status.attempt.request_cancel(reason)  # Also reaches a worker on another host, or one just starting.
    cancel_attempts(store, [status.attempt for status in going if status.attempt and status.live])
    lost = jobs_of_damaged(store, [status.xp for status in statuses if status.state == State.UNKNOWN])
    cancel_attempts(store, lost)
    return going + [status for status in statuses if status.folder in {attempt.xp_folder for attempt in lost}]


def _same_job(before: Status, after: Status) -> bool:
    return bool(before.attempt and after.attempt and before.attempt.request.token == after.attempt.request.token)


def wait_until_stopped(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """The same XPs, once these jobs of theirs have ended. Another launcher may have given them new ones by then."""
    started, told, pause = time.monotonic(), False, 0.1
    while True:
        now = observe(store, [(status.xp, status.kind) for status in statuses])
        live = [after for before, after in zip(statuses, now, strict=True) if after.live and _same_job(before, after)]
        if not live:
            return now
        waited, sigs = time.monotonic() - started, some(status.sig for status in live)
        if waited > STOP_SECONDS:
            raise BackendError(f"The jobs of {sigs} haven't ended after {STOP_SECONDS} s. Run this again later.")
        if waited > 3 and not told:
            say(f"Waiting for {sigs} to save and stop...")
            told = True
        if waited > 1:  # A job that was still on its way to the queue wasn't there to be cancelled.
            queued = [status.attempt for status in live if status.attempt and status.state == State.PENDING]
            running = [status.attempt for status in live if status.attempt and status.state != State.PENDING]
            again = [one for one in queued if one.is_cancelled()] + [one for one in running if one.is_overdue()]
            cancel_attempts(store, again)
        time.sleep(pause := min(pause * 1.5, 5))


def stop_before_resubmitting(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """The status to claim after, for each. Where another launcher was quicker it is the old one, so the claim fails."""
    live = [status for status in statuses if status.live]
    stopped = {id(before): after for before, after in zip(live, wait_until_stopped(store, live), strict=True)}
    return [after if (after := stopped.get(id(one))) and _same_job(one, after) else one for one in statuses]


def confirm_clearing(going: Sequence[Status], confirm: Callable[[str], bool]) -> None:
    lines = [f"  {status.sig}  {status.state}  {shorten(status.name)}".rstrip() for status in going]
    question = "\n".join([f"--clear deletes {count(len(going), 'XP')}, with checkpoints and logs:", *lines])
    if going and not confirm(question):
        raise UsageError(f"{question}\nNothing was changed. To go ahead without being asked, add --yes.")


def clear_xps(store: Store, xps: Sequence[XP]) -> None:
    while True:
        lanes = []
        for xp in xps:
            try:
                lanes += [(xp, kind) for kind in {attempt.request.kind for attempt in xp.attempts()}]
            except RecordError:
                lanes.append((xp, TRAIN))
        statuses = observe(store, lanes)
        cancel_jobs(store, statuses, "cleared")
        if not any(status.live for status in wait_until_stopped(store, [one for one in statuses if one.live])):
            break
    for xp in xps:
        xp.clear()
