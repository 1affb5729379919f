"""Cancelling jobs, and clearing XPs once their jobs are gone. Another user's are never touched."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ..backends.registry import get_source
from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.owners import other_owner_of_job, other_owner_of_xp
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..states.damaged import jobs_of_damaged
from ..states.status import Status, observe
from ..text import count, say, shorten, some
from ..util.os_errors import explain

STOP_SECONDS = 600


def require_known(statuses: Sequence[Status]) -> None:
    for status in statuses:
        if status.state == State.UNKNOWN and status.live:
            raise BackendError(
                f"Nothing was changed, since the state of {status.sig} is unknown: {status.reason}"
            )


def cancel_attempts(store: Store, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Have the back ends stop those of these jobs that are the caller's. Returns those that could be reached."""
    by_source, reached = defaultdict(list), []
    for attempt in attempts:
        if not other_owner_of_job(attempt):
            by_source[attempt.spec.backend, attempt.spec.place].append(attempt)
    for (backend, place), group in by_source.items():
        source = get_source(backend, store, place)
        if source.place() == place:
            source.cancel(group)
            reached += group
    return reached


def _by_owner(owners: Iterable[tuple[str, str | None]]) -> str | None:
    """Those signatures that have another owner, as in "3eb9a1c2, 54bdcb04 (user alice)"."""
    sigs = defaultdict(list)
    for sig, owner in owners:
        if owner:
            sigs[owner].append(sig)
    return "; ".join(f"{some(dict.fromkeys(own))} ({owner})" for owner, own in sigs.items()) or None


def others_jobs(attempts: Iterable[Attempt | None]) -> str | None:
    """The XPs and owners of those attempts that are not the caller's, for a message."""
    return _by_owner(
        (attempt.xp_folder.name, other_owner_of_job(attempt)) for attempt in attempts if attempt
    )


def can_cancel(status: Status) -> bool:
    """A job that is out of reach finds the request in its XP's folder, should it ever start."""
    is_elsewhere = status.verdict is not None and status.verdict.is_elsewhere
    return status.state in (State.PENDING, State.RUNNING) or status.is_waiting or is_elsewhere


def _request_cancel(attempt: Attempt, reason: Reason) -> OSError | None:
    """Note the cancellation in the attempt's folder. Returns the error if that can't be done in any way.

    The note keeps the job from being retried as killed. It also reaches a worker on another host, or one just starting.
    """
    try:
        attempt.request_cancel(reason)
    except FileNotFoundError:
        pass  # It has just been cleared.
    except OSError as error:
        if reason.policy.is_resubmitted:
            raise  # Only the record would have the XP submitted again, so its job is better left running.
        try:
            attempt.mark_cancelled()
        except OSError:
            return error
    return None


def _stop(store: Store, statuses: Sequence[Status], reason: Reason) -> None:
    """Stop the jobs even if nothing can be written."""
    attempts = [status.attempt for status in statuses if status.attempt]
    errors = {
        attempt.folder: error for attempt in attempts if (error := _request_cancel(attempt, reason))
    }
    reached = cancel_attempts(
        store, [status.attempt for status in statuses if status.attempt and status.live]
    )
    if not errors:
        return
    cause = explain(next(iter(errors.values())))
    if missed := errors.keys() - {attempt.folder for attempt in reached}:
        sigs = some(attempt.xp_folder.name for attempt in attempts if attempt.folder in missed)
        raise OrchError(f"{sigs} can't be cancelled from here: {cause}")
    say(f"warning: The jobs were told to stop, but only they can record why: {cause}")


def cancel_jobs(store: Store, statuses: Sequence[Status], reason: Reason) -> list[Status]:
    """Cancel those that have a job or wait for one, and return them.

    Another user's job is left alone, with an error that says whose it is. A plain cancellation stops the caller's own
    jobs first. One that was to make way for something else changes nothing.
    """
    going = [status for status in statuses if can_cancel(status)]
    require_known([status for status in statuses if not can_cancel(status)])
    lost = jobs_of_damaged(
        store, [status.xp for status in statuses if status.state == State.UNKNOWN]
    )
    others = others_jobs([*(status.attempt for status in going), *lost])
    if others and reason in (Reason.REPLACED, Reason.CLEARED):
        raise UsageError(
            f"Nothing was changed, since this would stop another user's jobs: {others}. "
            "Leave those XPs out, or wait until the jobs have ended."
        )
    going = [status for status in going if not other_owner_of_job(status.attempt)]
    _stop(store, going, reason)
    damaged = {attempt.xp_folder for attempt in cancel_attempts(store, lost)}
    cancelled = going + [status for status in statuses if status.folder in damaged]
    if others:
        wait_until_stopped(store, cancelled)
        done = f"Cancelled {some(status.sig for status in cancelled)}. " if cancelled else ""
        raise OrchError(
            f"{done}Another user's jobs were left alone: {others}. Ask them to cancel those."
        )
    return cancelled


def _same_job(before: Status, after: Status) -> bool:
    return bool(
        before.attempt and after.attempt and before.attempt.spec.token == after.attempt.spec.token
    )


def wait_until_stopped(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """The same XPs, once these jobs of theirs have ended. Another launcher may have given them new ones by then."""
    started, told, pause = time.monotonic(), False, 0.1
    while True:
        now = observe(store, [(status.xp, status.kind) for status in statuses])
        live = [
            after
            for before, after in zip(statuses, now, strict=True)
            if after.live and _same_job(before, after)
        ]
        if not live:
            return now
        waited, sigs = time.monotonic() - started, some(status.sig for status in live)
        if waited > STOP_SECONDS:
            raise BackendError(
                f"The jobs of {sigs} haven't ended after {STOP_SECONDS} s. Run this again later."
            )
        if waited > 3 and not told:
            say(f"Waiting for {sigs} to save and stop...")
            told = True
        if waited > 1:  # A job that was still on its way to the queue wasn't there to be cancelled.
            queued = [
                status.attempt
                for status in live
                if status.attempt and status.state == State.PENDING
            ]
            running = [
                status.attempt
                for status in live
                if status.attempt and status.state != State.PENDING
            ]
            again = [one for one in queued if one.is_cancelled()] + [
                one for one in running if one.is_overdue()
            ]
            cancel_attempts(store, again)
        time.sleep(pause := min(pause * 1.5, 5))


def stop_before_resubmitting(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """The status to claim after, for each. Where another launcher was quicker it is the old one, so the claim fails."""
    live = [status for status in statuses if status.live]
    stopped = {
        id(before): after
        for before, after in zip(live, wait_until_stopped(store, live), strict=True)
    }
    return [
        after if (after := stopped.get(id(one))) and _same_job(one, after) else one
        for one in statuses
    ]


def _require_own(xps: Iterable[XP]) -> None:
    if others := _by_owner((xp.sig, other_owner_of_xp(xp)) for xp in xps):
        raise UsageError(
            f"Nothing was changed, since these XPs are not yours to train afresh: {others}. "
            "Leave them out, or set ORCH_DIR to a folder of your own."
        )


def confirm_clearing(going: Sequence[Status], confirm: Callable[[str], bool]) -> None:
    _require_own(status.xp for status in going)
    lines = [f"  {status.sig}  {status.state}  {shorten(status.name)}".rstrip() for status in going]
    question = "\n".join(
        [f"--clear deletes {count(len(going), 'XP')}, with checkpoints and logs:", *lines]
    )
    if going and not confirm(question):
        raise UsageError(
            f"{question}\nNothing was changed. To go ahead without being asked, add --yes."
        )


def clear_xps(store: Store, xps: Sequence[XP], remove: Callable[[XP], None] = XP.clear) -> None:
    """Stop every job of these XPs, wait for them to end, and then `remove` each."""
    while True:
        _require_own(xps)
        lanes = []
        for xp in xps:
            try:
                lanes += [(xp, kind) for kind in {attempt.spec.kind for attempt in xp.attempts()}]
            except RecordError:
                lanes.append((xp, TRAIN))
        statuses = observe(store, lanes)
        cancel_jobs(store, statuses, Reason.CLEARED)
        if not any(
            status.live
            for status in wait_until_stopped(store, [one for one in statuses if one.live])
        ):
            break
    for xp in xps:
        remove(xp)
