"""Cancelling jobs, and clearing XPs once their jobs are gone. Another user's are never touched."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ..backends.registry import get_source
from ..backends.tails import over_mark
from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.owners import other_owner_of_job, other_owner_of_xp
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..states.damaged import jobs_of_damaged
from ..states.observation import by_source
from ..states.status import Status, observe
from ..text import count, say, shorten, some
from ..util import records
from ..util.os_errors import explain

STOP_SECONDS = 600
"""How long a command waits for cancelled jobs to save and end."""


def require_known(statuses: Iterable[Status], outcome: str = "Nothing was changed") -> None:
    """Raise if an XP may have a job that can't be asked about."""
    for status in statuses:
        if status.state is State.UNKNOWN and status.live:
            raise BackendError(
                f"{outcome}, since the state of {status.sig} is unknown: {status.reason}"
            )


def has_job(status: Status) -> bool:
    """Whether a job holds the XP. One that only runs on for its tail doesn't."""
    if not status.live or status.state is State.COMPLETED:
        return False
    has_ended = status.state in (State.FAILED, State.CANCELLED, State.PRUNED)
    return not (has_ended and status.attempt and records.exists(over_mark(status.attempt)))


def can_cancel(status: Status) -> bool:
    """Whether the XP has a job, or waits for one.

    A job that is out of reach counts too: it finds the request in its folder if it ever starts.
    """
    is_elsewhere = status.derived is not None and status.derived.is_elsewhere
    is_under_way = status.state in (State.WAITING, State.PENDING, State.RUNNING)
    return is_under_way or status.is_waiting or is_elsewhere


def _describe_owners(owners: Iterable[tuple[str, str | None]]) -> str:
    """List the signatures that have another owner, as in "3eb9a1c2, 54bdcb04 (user alice)"."""
    sigs_by_owner: dict[str, dict[str, None]] = defaultdict(dict)
    for sig, owner in owners:
        if owner:
            sigs_by_owner[owner][sig] = None
    return "; ".join(f"{some(sigs)} ({owner})" for owner, sigs in sigs_by_owner.items())


def others_jobs(attempts: Iterable[Attempt | None]) -> str:
    """List the XPs and owners of the attempts that are not the caller's. Empty if there is none."""
    return _describe_owners(
        (attempt.xp_folder.name, other_owner_of_job(attempt)) for attempt in attempts if attempt
    )


def cancel_attempts(store: Store, attempts: Iterable[Attempt]) -> list[Attempt]:
    """Have the back ends stop the caller's jobs among these, and return those that were reached."""
    reached = []
    callers = [attempt for attempt in attempts if not other_owner_of_job(attempt)]
    for (backend, place), group in by_source(callers).items():
        source = get_source(backend, store, place)
        if source.place() == place:
            source.cancel(group)
            reached += group
    return reached


def _record_cancellation(attempt: Attempt, reason: Reason) -> None:
    """Note the cancellation in the attempt's folder, even on a full disk.

    The note keeps the job from being retried as killed. It also reaches a worker on another host,
    or one that is just starting.
    """
    try:
        attempt.request_cancel(reason)
    except FileNotFoundError:
        pass  # It has just been cleared.
    except OSError as error:
        if reason.policy.is_resubmitted:  # The mark has no room for the reason.
            raise
        try:
            attempt.mark_cancelled()
        except OSError:
            raise error from None


def _stop(store: Store, statuses: Sequence[Status], reason: Reason) -> None:
    """Record the cancellations and stop the jobs, even if nothing can be written."""
    unrecorded, cause = [], ""
    for attempt in filter(None, (status.attempt for status in statuses)):
        try:
            _record_cancellation(attempt, reason)
        except OSError as error:
            if reason.policy.is_resubmitted:
                raise  # Only the record would have the XP submitted again, so leave it running.
            unrecorded.append(attempt)
            cause = cause or explain(error)
    live = [status.attempt for status in statuses if status.attempt and status.live]
    reached = {attempt.folder for attempt in cancel_attempts(store, live)}
    if missed := [attempt for attempt in unrecorded if attempt.folder not in reached]:
        sigs = some(attempt.xp_folder.name for attempt in missed)
        raise OrchError(f"{sigs} can't be cancelled from here: {cause}")
    if unrecorded:
        say(f"warning: The jobs were told to stop, but only they can record why: {cause}")


def _cancel_successors(store: Store, cancelled: Sequence[Status], reason: Reason) -> list[Status]:
    """Cancel the attempts that have followed these since they were observed, as a tail's may."""
    overtaken = [
        status for status in cancelled if status.attempt and status.attempt.is_superseded()
    ]
    if not overtaken:
        return list(cancelled)
    successors = observe(store, [(status.xp, status.kind) for status in overtaken])
    by_key = {status.key: status for status in cancel_jobs(store, successors, reason)}
    return [by_key.get(status.key, status) for status in cancelled]


def cancel_jobs(store: Store, statuses: Sequence[Status], reason: Reason) -> list[Status]:
    """Cancel the XPs that have a job or wait for one, and return them.

    Another user's job is left alone, with an error that says whose it is. A plain cancellation
    stops the caller's own jobs first. One that was to make way for a new job changes nothing.
    """
    require_known([status for status in statuses if not can_cancel(status)], "No job was cancelled")
    cancellable = [status for status in statuses if can_cancel(status)]
    unknown = [status.xp for status in statuses if status.state is State.UNKNOWN]
    of_damaged = jobs_of_damaged(store, unknown)
    others = others_jobs([*(status.attempt for status in cancellable), *of_damaged])
    if others and reason in (Reason.REPLACED, Reason.CLEARED):
        raise UsageError(
            f"Nothing was changed, since this would stop another user's jobs: {others}. "
            "Leave those XPs out, or wait until the jobs have ended."
        )
    cancelled = [status for status in cancellable if not other_owner_of_job(status.attempt)]
    _stop(store, cancelled, reason)
    if reason in (Reason.BY_REQUEST, Reason.DROPPED):
        cancelled = _cancel_successors(store, cancelled, reason)
    damaged_folders = {attempt.xp_folder for attempt in cancel_attempts(store, of_damaged)}
    cancelled += [status for status in statuses if status.folder in damaged_folders]
    if others:
        wait_until_stopped(store, cancelled)
        done = f"Cancelled {some(status.sig for status in cancelled)}. " if cancelled else ""
        raise OrchError(
            f"{done}Another user's jobs were left alone: {others}. Ask them to cancel those."
        )
    return cancelled


def _is_same_job(before: Status, after: Status) -> bool:
    if before.attempt is None or after.attempt is None:
        return False
    return before.attempt.spec.token == after.attempt.spec.token


def _needs_cancelling_again(attempt: Attempt, state: State) -> bool:
    """Whether the job was still on its way to the queue when it was cancelled, or doesn't stop."""
    return attempt.is_cancelled() if state is State.PENDING else attempt.is_overdue()


def wait_until_stopped(
    store: Store,
    statuses: Sequence[Status],
    is_live: Callable[[Status], bool] = lambda status: status.live,
) -> list[Status]:
    """Wait until these jobs have ended, and return their XPs' new statuses.

    Another launcher may have given the XPs new jobs by then.
    """
    started, has_told, pause = time.monotonic(), False, 0.1
    while True:
        current = observe(store, [(status.xp, status.kind) for status in statuses])
        live = [
            after
            for before, after in zip(statuses, current, strict=True)
            if is_live(after) and _is_same_job(before, after)
        ]
        if not live:
            return current
        waited, sigs = time.monotonic() - started, some(status.sig for status in live)
        if waited > STOP_SECONDS:
            raise BackendError(
                f"The jobs of {sigs} haven't ended after {STOP_SECONDS} s. Run this again later."
            )
        if waited > 3 and not has_told:
            say(f"Waiting for {sigs} to save and stop...")
            has_told = True
        if waited > 1:
            lingering = [
                status.attempt
                for status in live
                if status.attempt and _needs_cancelling_again(status.attempt, status.state)
            ]
            cancel_attempts(store, lingering)
        pause = min(pause * 1.5, 5)
        time.sleep(pause)


def stop_before_resubmitting(store: Store, statuses: Sequence[Status]) -> list[Status]:
    """Wait for the live jobs to end, and return the status that each XP's claim is to follow.

    Where another launcher was quicker, that is the old status, so that the claim fails. A job's
    tail is not waited for, since that waits for this command.
    """
    live = [status for status in statuses if status.live]
    stopped = {
        before.key: after
        for before, after in zip(live, wait_until_stopped(store, live, has_job), strict=True)
        if _is_same_job(before, after)
    }
    return [stopped.get(status.key, status) for status in statuses]


def _require_callers(xps: Iterable[XP]) -> None:
    if others := _describe_owners((xp.sig, other_owner_of_xp(xp)) for xp in xps):
        raise UsageError(
            f"Nothing was changed, since these XPs are not yours to train afresh: {others}. "
            "Leave them out, or set ORCH_DIR to a folder of your own."
        )


def confirm_clearing(statuses: Sequence[Status], confirm: Callable[[str], bool]) -> None:
    """Raise unless the XPs are the caller's, and the caller agrees to delete them."""
    _require_callers(status.xp for status in statuses)
    lines = [f"--clear deletes {count(len(statuses), 'XP')}, with checkpoints and logs:"]
    for status in statuses:
        lines.append(f"  {status.sig}  {status.state}  {shorten(status.name)}".rstrip())
    question = "\n".join(lines)
    if statuses and not confirm(question):
        raise UsageError(
            f"{question}\nNothing was changed. To go ahead without being asked, add --yes."
        )


def _kinds_of(xp: XP) -> set[str]:
    try:
        return {attempt.spec.kind for attempt in xp.attempts()}
    except RecordError:
        return {TRAIN}


def _queued_children(store: Store, parents: Sequence[XP]) -> list[Status]:
    """Return the other XPs that have a job which needs one of these to stay as it is."""
    sigs = {xp.sig for xp in parents}
    children = []
    for xp in map(store.xp, set(store.sigs()) - sigs):
        with suppress(RecordError):
            attempts = xp.list_attempts()
            kind = attempts.main_kind()
            outline = attempts.outline(kind)
            if outline is None or (outline.exit_record and outline.exit_record.is_final):
                continue
            latest = attempts.latest(kind)
            if latest and not sigs.isdisjoint(latest.spec.needed_sigs):
                children.append((xp, kind))
    return [status for status in observe(store, children, metrics=False) if status.live]


def _withdraw_children(store: Store, parents: Sequence[XP]) -> None:
    """Take the children's jobs out of the queue, until a grid submits them again.

    Raises:
        UsageError: If one is running, and so may be reading its parent's files.
    """
    children = _queued_children(store, parents)
    if running := [child.sig for child in children if child.state is State.RUNNING]:
        raise UsageError(
            f"Nothing was changed, since that would take a parent away from {some(running)}, "
            "which is running. Cancel that first, or wait until it has ended."
        )
    if withdrawn := cancel_jobs(store, children, Reason.REPLACED):
        say(f"Withdrew the jobs of {some(child.sig for child in withdrawn)}, whose parent goes.")
        wait_until_stopped(store, withdrawn)


def clear_xps(store: Store, xps: Sequence[XP], remove: Callable[[XP], None] = XP.clear) -> None:
    """Stop every job of these XPs, wait for them to end, and then `remove` each."""
    has_jobs = True
    while has_jobs:  # Another launcher may submit one in the meantime.
        _require_callers(xps)
        statuses = observe(store, [(xp, kind) for xp in xps for kind in _kinds_of(xp)])
        if any(status.state is State.COMPLETED for status in statuses):
            _withdraw_children(store, xps)
        cancel_jobs(store, statuses, Reason.CLEARED)
        stopped = wait_until_stopped(store, [status for status in statuses if status.live])
        has_jobs = any(status.live for status in stopped)
    for xp in xps:
        remove(xp)
