"""Sending XPs to a back end, in as few batches as their resources and the site's limits allow."""

import json
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..backends.base import GIVEN_UP, Backend, MaybeSubmitted, SubmitLimit
from ..backends.job_spec import JobSpec
from ..errors import BackendError, OrchError, RecordError, UsageError, problems_of, raise_all
from ..experiment.attempt import TRAIN, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..grid.expand import Wanted
from ..grid.recipe_checks import RecipeChecks
from ..project.paths import data_path
from ..project.project import Project
from ..snapshot.code.snapshots import check_snapshot
from ..states.status import Status
from ..util import records
from ..util.memory import collecting_seldom
from ..util.overlap import overlapped
from ..util.progress import progress_bar
from ..worker.data_log import paths_in
from .claims import WantedMode, claim, create_xp, new_token
from .parents import hold_for_parent
from .resuming import Code


@dataclass
class Order:
    """An XP to submit, after the attempt that `status` shows."""

    wanted: Wanted
    status: Status
    code: Code | None = None
    """None for the project's present code."""
    avoided: list[str] = field(default_factory=list)
    hold: Reason | None = None
    """Why it is only to be put on record for now, if its parent isn't ready."""

    @property
    def was_held_back(self) -> bool:
        return self.status.reason is Reason.SUBMIT_LIMIT


@dataclass
class Tally:
    submitted: int = 0
    held_back: int = 0
    waiting: int = 0
    """For a parent."""


def _groups(orders: Sequence[Order]) -> list[list[Order]]:
    groups = defaultdict(list)
    for order in orders:
        resources = json.dumps(vars(order.wanted.resources), sort_keys=True, default=str)
        groups[order.wanted.array, resources, *sorted(order.avoided)].append(order)
    return list(groups.values())


def _paths_named(project: Project, wanted: Wanted) -> list[Path]:
    """The data, parents, mirror and outputs that an attempt is known to use."""
    keys = ["datasource", *project.inputs, "continue_from", "resume_from", "checkpoint.remote"]
    texts = [
        *project.profile.paths,
        *(text for key in keys for text in paths_in(wanted.composed.config, key)),
    ]
    if isinstance(wanted, WantedMode):
        texts += filter(None, [wanted.task.source, wanted.task.output, *wanted.task.files])
    return [data_path(text, project.root, project.profile.paths) for text in texts]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the batch in hand is submitted and recorded."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    before = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed:
        raise KeyboardInterrupt


@dataclass
class Submitter:
    """Submits for one command. All that it submits, however much later, runs the code that it first saw."""

    project: Project
    backend: Backend
    name: str
    accept_drift: bool = False
    snapshot: bool = True
    _advance: Callable[[], None] = lambda: None

    @cached_property
    def _code(self) -> Code:
        return Code.today(self.project, self.snapshot)

    def _batch(self, orders: Sequence[Order]) -> JobSpec:
        token, resources = new_token(), orders[0].wanted.resources.without_nodes(orders[0].avoided)
        batch = JobSpec(
            token,
            self.name,
            self.project.store.submission(token),
            self.project.root,
            resources,
            len(orders),
        )
        if resources.container:
            batch.data = list(
                {path for order in orders for path in _paths_named(self.project, order.wanted)}
            )
            batch.scratch = self.project.profile.scratch
        return batch

    def _arrays(self, group: list[Order]) -> list[list[Order]]:
        can_share = len(group) > 1 and group[0].wanted.resources.may_be_in_array
        most = self.backend.max_batch_size() if can_share else 1
        return [group[start : start + most] for start in range(0, len(group), most)]

    def check(self, orders: Sequence[Order], coming: set[str]) -> list[str]:
        """Raise for whatever can be known to fail, before anything changes. Returns the requests that would be sent."""
        problems: dict[str, None] = {}
        requests, checks = [], RecipeChecks(self.project)
        planned = {order.wanted.xp.sig for order in orders if order.wanted.kind == TRAIN}
        for array in (array for group in _groups(orders) for array in self._arrays(group)):
            try:
                batch = self._batch(array)
                ranks = self.backend.ranks(batch.resources)
                requests.append(self.backend.render(batch))
                for order in array:
                    if (wanted := order.wanted).settings:
                        if wanted.settings.show:
                            raise UsageError(
                                "show=true prints the model and submits nothing. Use `orch run show=true`."
                            )
                        checks.require_ranks(wanted.composed, ranks)
                        wanted.settings.check_ranks(ranks)
                        checks.require_ready(wanted, self.snapshot and order.code is None)
                    order.hold = hold_for_parent(self.project, wanted, coming, planned)
            except UsageError as error:
                problems |= dict.fromkeys(problems_of(error))
        raise_all(list(problems))
        while stopped := planned & {
            order.wanted.xp.sig for order in orders if order.hold is Reason.PARENT_STOPPED
        }:
            planned -= stopped  # Their own children have nothing to wait for.
            for order in (order for order in orders if order.hold is Reason.WAITING_FOR_PARENT):
                order.hold = hold_for_parent(self.project, order.wanted, coming | stopped, planned)
        if self.snapshot and any(order.code is None for order in orders):
            check_snapshot(self.project)
        return requests

    def prepare(self, orders: Sequence[Order]) -> None:
        """Take the snapshot, so that a failure to do so comes before any job is cancelled."""
        for order in orders:
            order.code = order.code or self._code

    def submit(self, orders: Sequence[Order]) -> Tally:
        """An XP that another launcher claims first is left to it."""
        self.prepare(orders)
        tally = Tally()
        with collecting_seldom(), progress_bar("Submitting", len(orders)) as self._advance:
            for order in orders:
                if order.hold:
                    self._put_on_record(order, order.hold)
                    tally.waiting += order.hold is Reason.WAITING_FOR_PARENT
            for group in _groups([order for order in orders if not order.hold]):
                self._submit_group(group, tally)
        return tally

    def _submit_group(self, group: list[Order], tally: Tally) -> None:
        held_before = tally.held_back
        for array in self._arrays(group):
            room = 0 if tally.held_back > held_before else len(array)
            if room and any(order.was_held_back for order in array):
                room = self.backend.room(self._batch(array))
            with _uninterrupted():
                self._send(array[:room], tally)
                tally.held_back += sum(
                    self._put_on_record(order, Reason.SUBMIT_LIMIT) for order in array[room:]
                )

    def _claim(self, orders: Sequence[Order], batch: JobSpec, attempts: list[Attempt]) -> None:
        """The claims are made in turn, since each takes the array's next index."""
        with overlapped(lambda order: create_xp(self.project, order.wanted), orders) as creations:
            for order, created in creations:
                wanted, accepts = order.wanted, self.accept_drift and bool(order.wanted.drift)
                self._advance()
                with suppress(FileNotFoundError):
                    os.utime(batch.folder)
                try:
                    created()
                    arguments = (
                        self.backend,
                        batch.token,
                        len(attempts),
                        accepts,
                        None,
                        order.code,
                        order.avoided,
                    )
                    if attempt := claim(self.project, wanted, order.status.attempt, *arguments):
                        attempts.append(attempt)
                except RecordError as error:
                    wanted.damage = str(error)

    def _put_on_record(self, order: Order, reason: Reason) -> bool:
        """An attempt without a job keeps the wish on record, for `orch status`, `orch cancel` and the next launcher."""
        if order.status.reason == reason:
            return True
        attempts: list[Attempt] = []
        self._claim([order], self._batch([order]), attempts)
        for attempt in attempts:
            attempt.end(ExitRecord(State.UNSUBMITTED, reason))
        return bool(attempts)

    def _send_what_fits(self, batch: JobSpec) -> list[str]:
        while batch.size:
            try:
                return self.backend.submit(batch, self.backend.render(batch))
            except SubmitLimit:
                room = self.backend.room(batch)
                batch.size = (
                    room if room < batch.size else batch.size // 2
                )  # The limit may not show in a trial.
        return []

    def _require_code(self, attempts: Sequence[Attempt]) -> None:
        for snapshot in {attempt.spec.snapshot for attempt in attempts}:
            if snapshot and not records.exists(self.project.store.snapshot(snapshot)):
                raise OrchError(
                    f"The code snapshot {snapshot} has just been deleted. Run the command again."
                )

    def _send(self, orders: Sequence[Order], tally: Tally) -> None:
        if not orders:
            return
        batch, attempts = self._batch(orders), list[Attempt]()
        try:
            batch.folder.mkdir(parents=True)
            if privacy := orders[0].wanted.privacy:
                privacy.close_submission(batch.folder, batch.resources)
            self._claim(orders, batch, attempts)
            if not attempts:
                return batch.folder.rmdir()
            self._require_code(attempts)
            batch.size = len(attempts)
            batch.write_manifest(attempts)
            job_ids = self._send_what_fits(batch)
        except MaybeSubmitted:
            (batch.folder / GIVEN_UP).touch()
            raise
        except Exception as error:
            for attempt in attempts:
                with suppress(OSError):
                    attempt.end(ExitRecord(State.UNSUBMITTED, Reason.REFUSED, str(error)))
            if isinstance(error, OSError):
                raise BackendError(
                    f"The submission can't be written: {error}. Make room, then run again."
                ) from None
            raise
        for attempt in attempts[len(job_ids) :]:
            attempt.end(ExitRecord(State.UNSUBMITTED, Reason.SUBMIT_LIMIT))
        self._record(attempts[: len(job_ids)], job_ids)
        tally.submitted += len(job_ids)
        tally.held_back += len(attempts) - len(job_ids)

    def _record(self, attempts: Sequence[Attempt], job_ids: Sequence[str]) -> None:
        """Meanwhile an XP may have been cancelled or cleared, or taken over because this launcher was frozen."""
        jobs = list(zip(attempts, job_ids, strict=True))
        with overlapped(
            lambda job: job[0].record_job(job[1]) and not job[0].is_cancelled(), jobs
        ) as recordings:
            unwanted = [attempt for (attempt, _), is_wanted in recordings if not is_wanted()]
        if unwanted:
            self.backend.cancel(unwanted)
