"""Sending XPs to a back end, in as few batches as their resources and the site's limits allow."""

import json
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from ..backends.base import GIVEN_UP, Backend, MaybeSubmitted, SubmitLimit
from ..backends.job_spec import JobSpec
from ..config.resources import Resources
from ..errors import BackendError, OrchError, RecordError, UsageError, noting, raise_all
from ..experiment.attempt import TRAIN, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.project import Project
from ..snapshot.snapshots import check_snapshot
from ..text import say
from ..util import records
from ..util.memory import collecting_seldom
from ..util.overlap import overlapped
from ..util.progress import progress_bar
from .carrier import Carrier
from .claims import new_token
from .options import SubmitOptions
from .orders import Order, SubmitOrder, hold_for_places
from .parents import holds_for_parents
from .resuming import CodeVersion
from .wanted import WantedXP

AnyOrder = TypeVar("AnyOrder", bound=Order)
XPCheck = Callable[[WantedXP, int, bool], None]
"""Raises UsageError if an XP can't start. It gets the XP, its number of ranks, and whether it is
going to run a new snapshot."""


@dataclass
class Tally:
    """How many XPs were submitted, held back by a limit, or left to wait for a parent."""

    submitted: int = 0
    held_back: int = 0
    waiting: int = 0


def group_by_resources(orders: Sequence[AnyOrder]) -> list[list[AnyOrder]]:
    """Group the orders that can share a job array."""
    groups = defaultdict(list)
    for order in orders:
        resources = json.dumps(vars(order.resources), sort_keys=True, default=str)
        # A pack imports once only for the XPs that have the same code.
        snapshot = order.snapshot if order.resources.pack_size > 1 else None
        groups[order.array, resources, snapshot, *sorted(order.avoided)].append(order)
    return list(groups.values())


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    presses = []
    handler = signal.signal(signal.SIGINT, lambda *_: presses.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if presses:
        raise KeyboardInterrupt


@dataclass
class Submitter:
    """Submits for one command. All its jobs, however late, run the code that it first saw."""

    project: Project
    backend: Backend
    name: str
    options: SubmitOptions
    check_xp: XPCheck | None = None
    has_tails: bool = False
    carrier: Carrier | None = None
    """What carries on the XPs that can't be submitted yet."""
    code: CodeVersion | None = None
    """The code of a launch that is being carried on, in the place of today's."""
    _advance_bar: Callable[[], None] = field(default=lambda: None, repr=False)

    def check(self, orders: Sequence[SubmitOrder], coming: set[str]) -> list[str]:
        """Raise for whatever is known to fail, and set each order's `hold`. Changes no file.

        Args:
            orders: What is to be submitted.
            coming: The signatures that the command wants, as for `holds_for_parents`.

        Returns:
            The requests that would be sent.
        """
        problems: list[str] = []
        refusals: dict[str, None] = {}
        requests = []
        wanted_xps = [order.wanted for order in orders]
        planned = {wanted.sig for wanted in wanted_xps if wanted.kind == TRAIN}
        groups = group_by_resources(orders)
        for batch in [batch for group in groups for batch in self._batches(group)]:
            with noting(problems):
                spec = self._job_spec(batch)
                try:
                    ranks = self.backend.ranks(spec.resources)
                    requests.append(self.backend.render(spec))
                except (UsageError, BackendError) as error:
                    if not self.options.only_creates:
                        raise
                    refusals[str(error)] = None
                    continue
                for order in batch:
                    if self.check_xp:
                        self.check_xp(order.wanted, ranks, self._takes_snapshot(order))
        with noting(problems):
            holds = holds_for_parents(self.project, wanted_xps, coming, planned)
            for order, hold in zip(orders, holds, strict=True):
                order.hold = hold
        hold_for_places(orders)
        raise_all(list(dict.fromkeys(problems)))
        for refusal in refusals:
            say(f"warning: The folders are made, but a real run would be refused: {refusal}")
        if any(map(self._takes_snapshot, orders)):
            check_snapshot(self.project)
        return requests

    def take_snapshot(self, orders: Sequence[SubmitOrder]) -> None:
        """Give each order its code. Call it before cancelling any job, since it may fail."""
        for order in orders:
            order.code = order.code or self.todays_code

    def submit(self, orders: Sequence[Order]) -> Tally:
        """Submit the orders. An XP that another launcher claims first is left to it."""
        tally = Tally(waiting=sum(order.hold is Reason.WAITING_FOR_PARENT for order in orders))
        if orders and self.carrier and self.carrier.uses_keeper:
            self.carrier.expect_more(orders[0].resources)  # It may have been lost.
        with collecting_seldom(), progress_bar("Submitting", len(orders)) as self._advance_bar:
            for order in orders:
                if order.hold:
                    self._expect_more(order.resources)
                    self._put_on_record(order, order.hold)
            for group in group_by_resources([order for order in orders if not order.hold]):
                self._submit_group(group, tally)
        return tally

    @cached_property
    def todays_code(self) -> CodeVersion:
        return self.code or CodeVersion.today(self.project, self.options.snapshot)

    def _takes_snapshot(self, order: SubmitOrder) -> bool:
        return self.options.snapshot and order.code is None and self.code is None

    def _batches(self, group: list[AnyOrder]) -> list[list[AnyOrder]]:
        """Split a group into arrays of the size that the back end takes."""
        size = 1
        if len(group) > 1:
            with suppress(BackendError) if self.options.only_creates else nullcontext():
                size = self.backend.batch_size(group[0].resources)
        return [group[start : start + size] for start in range(0, len(group), size)]

    def _job_spec(self, batch: Sequence[Order]) -> JobSpec:
        project, token = self.project, new_token()
        resources = batch[0].resources.without_nodes(batch[0].avoided)
        folder = project.store.submission(token)
        spec = JobSpec(token, self.name, folder, project.root, resources, len(batch))
        spec.has_tail = self.has_tails
        if resources.container:
            paths = {path for order in batch for path in order.paths_used(project)}
            spec.data, spec.scratch = list(paths), project.profile.scratch
        return spec

    def _submit_group(self, group: list[Order], tally: Tally) -> None:
        """Submit batch after batch. Once the site's limit is met, put the rest on record."""
        held_back_before = tally.held_back
        for batch in self._batches(group):
            if tally.held_back > held_back_before:
                room = 0
            elif any(order.was_held_back for order in batch):
                self._expect_more(batch[0].resources)
                room = self.backend.room(self._job_spec(batch))
            else:
                room = len(batch)
            with _uninterrupted():
                if room:
                    self._submit_batch(batch[:room], tally)
                for order in batch[room:]:
                    tally.held_back += self._put_on_record(order, Reason.SUBMIT_LIMIT)

    def _submit_batch(self, batch: Sequence[Order], tally: Tally) -> None:
        """Claim an attempt for each order, send them as one submission, and record their jobs."""
        spec = self._job_spec(batch)
        attempts: list[Attempt] = []
        try:
            spec.folder.mkdir(parents=True)
            batch[0].close_submission(spec)
            self._claim(batch, spec, attempts)
            if not attempts:
                spec.folder.rmdir()
                return
            self._require_snapshots(attempts)
            spec.size = len(attempts)
            spec.write_manifest(attempts)
            job_ids = self._send_what_fits(spec)
        except MaybeSubmitted:
            (spec.folder / GIVEN_UP).touch()
            raise
        except Exception as error:
            # Where a job is refused, a command of the user's or a later job may well not be.
            is_in_job = self.carrier is not None and self.carrier.is_in_job
            reason = Reason.REFUSED_IN_JOB if is_in_job else Reason.REFUSED
            for attempt in attempts:
                with suppress(OSError):
                    attempt.end(ExitRecord(State.UNSUBMITTED, reason, str(error)))
            if isinstance(error, OSError):
                raise BackendError(
                    f"The submission can't be written: {error}. Make room, then run again."
                ) from None
            raise
        submitted, held_back = attempts[: len(job_ids)], attempts[len(job_ids) :]
        for attempt in held_back:
            attempt.end(ExitRecord(State.UNSUBMITTED, Reason.SUBMIT_LIMIT))
        self._record_jobs(submitted, job_ids)
        tally.submitted += len(submitted)
        tally.held_back += len(held_back)

    def _claim(self, batch: Sequence[Order], spec: JobSpec, attempts: list[Attempt]) -> None:
        """Create the XPs and claim their attempts, each with the array's next index.

        The attempts are appended to `attempts`, so that the caller can end them after an error.
        """
        with overlapped(lambda order: order.create_xp(self.project), batch) as creations:
            for order, await_creation in creations:
                self._advance_bar()
                with suppress(FileNotFoundError):
                    os.utime(spec.folder)  # Shows other hosts that this launcher is alive.
                try:
                    await_creation()
                    attempt = order.claim(self.project, self.backend, spec.token, len(attempts))
                except RecordError as error:
                    order.note_damage(error)
                    continue
                if attempt:
                    attempts.append(attempt)
        # After the claims: `orch cancel` either finds those, or has ended the launch by now.
        if attempts and self.carrier and self.carrier.launch.is_cancelled():
            for attempt in attempts:
                attempt.request_cancel(Reason.BY_REQUEST)
                attempt.end(ExitRecord(State.CANCELLED, Reason.BY_REQUEST))
            attempts.clear()

    def _expect_more(self, resources: Resources) -> None:
        if self.carrier:
            self.carrier.expect_more(resources)

    def _put_on_record(self, order: Order, hold: Reason) -> bool:
        """Claim an attempt that has no job, for `orch status`, `orch cancel` and later launchers.

        Returns False if another launcher has claimed the XP.
        """
        recorded = order.status.exit_record
        is_held = order.status.state is not State.CANCELLED and recorded and recorded.reason is hold
        if is_held and order.is_on_record(self.backend):
            return True
        attempts: list[Attempt] = []
        self._claim([order], self._job_spec([order]), attempts)
        for attempt in attempts:
            attempt.end(ExitRecord(State.UNSUBMITTED, hold))
        return bool(attempts)

    def _require_snapshots(self, attempts: Sequence[Attempt]) -> None:
        for snapshot in {attempt.spec.snapshot for attempt in attempts}:
            if snapshot and not records.exists(self.project.store.snapshot(snapshot)):
                raise OrchError(
                    f"The code snapshot {snapshot} has just been deleted. Run the command again."
                )

    def _send_what_fits(self, spec: JobSpec) -> list[str]:
        """Submit as many of the jobs as the site takes, and return their ids."""
        while spec.size:
            try:
                return self.backend.submit(spec, self.backend.render(spec))
            except SubmitLimit:
                self._expect_more(spec.resources)
                room = self.backend.room(spec)
                # The limit may not show in a trial, and then only halving finds it.
                spec.size = room if room < spec.size else spec.size // 2
        return []

    def _record_jobs(self, attempts: Sequence[Attempt], job_ids: Sequence[str]) -> None:
        """Record each attempt's job, and cancel the jobs that are not wanted any more.

        An XP may have been cancelled or cleared, or taken over because this launcher was frozen.
        """

        def record(job: tuple[Attempt, str]) -> bool:
            attempt, job_id = job
            return attempt.record_job(job_id) and not attempt.is_cancelled()

        with overlapped(record, list(zip(attempts, job_ids, strict=True))) as recordings:
            unwanted = [attempt for (attempt, _), is_wanted in recordings if not is_wanted()]
        if unwanted:
            self.backend.cancel(unwanted)
