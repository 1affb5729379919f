"""Making the XPs that exist match those that are wanted."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..backends import default_backend, get_backend
from ..backends.base import BEING_SUBMITTED, State
from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.from_dora.records import DORA
from ..experiment.project import Project
from ..experiment.setbacks import BAD_LUCK, BAD_NODE, MAX_AUTOMATIC_RETRIES, count_setbacks
from ..text import count, say, some
from ..tracking.status import Status, observe
from . import notes
from .claims import Code, create_xp
from .expand import Wanted
from .identify import find_drift, remember_drift, start_afresh
from .leftovers import tidy_up
from .membership import Lane, Roster
from .plan import REPLACED, Action, Rules, Seen, decide
from .stopping import (
    can_cancel,
    cancel_jobs,
    clear_xps,
    confirm_clearing,
    require_known,
    stop_before_resubmitting,
    wait_until_stopped,
)
from .submit import Order, Submitter, Tally

PATIENCE_SECONDS = 30
"""How long to wait for another launcher's submission, so as to adopt its jobs or take over if it has died."""


def _seen(status: Status) -> Seen:
    setbacks = MAX_AUTOMATIC_RETRIES + 1
    # A job of Dora's may have failed years ago, and Dora would leave it too.
    if status.reason in BAD_LUCK and status.attempt and status.attempt.request.backend != DORA:
        with suppress(RecordError):
            setbacks = count_setbacks([one for one in status.attempts if one.request.kind == status.kind])
    return Seen(status.state, status.reason, bool(status.drift), setbacks, status.is_waiting)


def _suspects(status: Status) -> list[str]:
    if status.state != State.FAILED or status.reason not in BAD_NODE or not (status.attempt and status.verdict):
        return []
    with suppress(RecordError):
        return status.verdict.nodes or ((pulse := status.attempt.pulse()) and pulse.hosts) or []
    return []


@dataclass
class Reconciler:
    """One command's work on some wanted XPs."""

    project: Project
    name: str
    wanted: list[Wanted]
    rules: Rules = field(default_factory=Rules)
    backend_name: str | None = None
    dry_run: bool = False
    confirm: Callable[[str], bool] = lambda question: False
    tell: Callable[[str], None] = say
    everything: Sequence[Wanted] | None = None
    """All of the grid's XPs, of which patterns may have chosen some. None if there is no grid."""
    snapshot: bool = True
    last_seen: list[Status] = field(default_factory=list)
    _told: set[str] = field(default_factory=set)
    _let_go: set[Lane] = field(default_factory=set)
    """What the monitor will submit no more."""

    @cached_property
    def _submitter(self) -> Submitter:
        backend = get_backend(self.backend_name or default_backend(self.project), self.project.store, self.project)
        return Submitter(self.project, backend, self.name, self.rules.on_drift == "accept", self.snapshot)

    @cached_property
    def _roster(self) -> Roster:
        return Roster(self.project.store, self.name, self.confirm, self.tell)

    def observe(self, wanted: Sequence[Wanted] | None = None, metrics: bool = True) -> list[Status]:
        chosen = self.wanted if wanted is None else wanted
        statuses = observe(self.project.store, [(one.xp, one.kind) for one in chosen], metrics)
        for one, status in zip(chosen, statuses, strict=True):
            status.overrides = status.overrides or one.composed.own_overrides
            status.delta = one.composed.delta
            status.drift = one.drift
            if one.damage and not status.live:
                status.state, status.reason = State.UNKNOWN, one.damage
            elif status.is_waiting and one.drift and not self.rules.on_drift:
                status.reason = None  # This command won't submit it, so there is nothing to wait for.
        if wanted is None:
            self.last_seen = statuses
        return statuses

    def init(self) -> None:
        for one in self.wanted:
            with suppress(RecordError):
                create_xp(self.project, one)

    def cancel(self) -> None:
        statuses = self.observe()
        if self.dry_run:
            self.tell(f"Would cancel {count(sum(map(can_cancel, statuses)), 'job')}.")
        else:
            cancelled = cancel_jobs(self.project.store, statuses, "by request")
            wait_until_stopped(self.project.store, cancelled)
            self.tell(f"Cancelled {count(len(cancelled), 'job')}.")
        self._record_grid()

    def _record_grid(self) -> None:
        if self.everything is not None:
            self._roster.record([(one.xp.sig, one.kind) for one in self.everything], self.dry_run)
            if self.project.is_dora and not self.dry_run:
                self.project.store.link_grid(self.name, [one.xp.sig for one in self.everything])

    def _coming(self) -> set[str]:
        return {one.xp.sig for one in self.everything or []}

    def _clear(self) -> None:
        if self.dry_run:
            raise UsageError("--clear can't be part of a dry run. Leave one out: --clear asks before it deletes.")
        for one in self.wanted:
            start_afresh(one)
        statuses = self.observe()
        orders = [Order(one, status) for one, status in zip(self.wanted, statuses, strict=True)]
        require_known(statuses)
        self._submitter.check(orders, self._coming())
        going = {status.sig: status for status in statuses if status.folder.exists()}
        confirm_clearing(list(going.values()), self.confirm)
        self._submitter.prepare(orders)
        clear_xps(self.project.store, [status.xp for status in going.values()])

    def _observe_settled(self) -> list[Status]:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.1
        while True:
            statuses = self.observe(metrics=False)
            unsettled = [status.sig for status in statuses if status.reason == BEING_SUBMITTED]
            if not unsettled or self.dry_run or time.monotonic() > deadline:
                return statuses
            if pause > 1:
                self._tell_once(f"Waiting for another launcher's submission of {some(unsettled)}...")
            time.sleep(pause := min(pause * 1.5, 3))

    def _order(self, wanted: Wanted, status: Status, action: Action, nodes: dict[str, list[str]]) -> Order:
        order, earlier = Order(wanted, status), status.attempt.request if status.attempt else None
        if earlier is None:
            return order
        if action == Action.RECOVER and earlier.snapshot and self.project.store.snapshot(earlier.snapshot).is_dir():
            order.code = Code.of(earlier)
        avoided, suspects = earlier.avoided * (action == Action.RECOVER or status.is_waiting), _suspects(status)
        if avoided or suspects:
            if (key := repr((wanted.resources, avoided, suspects))) not in nodes:
                nodes[key] = self._submitter.backend.avoiding(wanted.resources, avoided, suspects)
            order.avoided = nodes[key]
        return order

    def _plan(self, wanted: Sequence[Wanted], statuses: list[Status], rules: Rules) -> list[tuple[Action, Order]]:
        nodes: dict[str, list[str]] = {}
        planned = {}
        for one, status in zip(wanted, statuses, strict=True):
            action = Action.LEAVE if one.damage else decide(_seen(status), rules)
            if action != Action.LEAVE and (status.sig, status.kind) not in planned:
                planned[status.sig, status.kind] = action, self._order(one, status, action, nodes)
        return list(planned.values())

    def _carry_out(self, plan: list[tuple[Action, Order]]) -> Tally:
        store, orders = self.project.store, [order for _, order in plan]
        self._submitter.prepare(orders)
        cancel_jobs(store, [order.status for action, order in plan if action == Action.REPLACE], REPLACED)
        for order, status in zip(orders, stop_before_resubmitting(store, [o.status for o in orders]), strict=True):
            order.status = status
        for order in (order for action, order in plan if action == Action.RECOVER):
            self.tell(notes.retrying(order))
        return self._submitter.submit(orders)

    def apply(self, clear: bool = False) -> list[str]:
        """Submit what is missing. Returns the requests that were sent, or in a dry run would be."""
        backend = self._submitter.backend
        if clear:
            self._clear()
        statuses = self._observe_settled()
        require_known([s for s in statuses if s.attempt and s.attempt.request.backend in (backend.name, DORA)])
        if not self.dry_run:
            tidy_up(self.project.store, statuses)
        for one, status in zip(self.wanted, statuses, strict=True):
            # Another launcher has begun it since, perhaps with other defaults, or has turned out never to have.
            had_run = one.match and one.match.had_run
            is_in_doubt = bool(one.drift) and status.state == State.NEW if had_run else status.attempt is not None
            if is_in_doubt and not (one.own or one.cleared):
                find_drift(self.project.composer(), one)
                status.drift = one.drift
                remember_drift([] if self.dry_run else [one])
        plan = self._plan(self.wanted, statuses, self.rules)
        requests = self._submitter.check([order for _, order in plan], self._coming())
        self._record_grid()
        if self.dry_run:
            self.tell(f"Would submit {count(len(plan), 'XP')} to {backend.name}.")
        else:
            self.tell(notes.submitted(self._carry_out(plan), backend.name))
        planned = {id(order.wanted) for _, order in plan}
        left = [(one, status) for one, status in zip(self.wanted, statuses, strict=True) if id(one) not in planned]
        for note in notes.left_alone(left):
            self.tell(note)
        return requests

    def _carry_on(self, wanted: Sequence[Wanted], statuses: list[Status]) -> bool:
        """Whether anything may have changed."""
        tidy_up(self.project.store, [status for status in statuses if not status.live])
        rules = Rules(on_drift=self.rules.on_drift and "keep", watching=True)
        plan = [step for step in self._plan(wanted, statuses, rules) if not step[1].status.live]
        if plan and self.everything is not None and (wants := self._roster.wants()) is not None:
            self._let_go |= {(order.status.sig, order.status.kind) for _, order in plan} - wants
        plan = [step for step in plan if (step[1].status.sig, step[1].status.kind) not in self._let_go]
        tally = self._carry_out(plan)
        if tally.submitted and any(order.was_held_back for _, order in plan):
            self.tell(f"Submitted {count(tally.submitted, 'more XP')}; {tally.held_back:,} still held back.")
        return any(not order.was_held_back for _, order in plan) or tally.held_back < len(plan)

    def tend(self, rows: Sequence[int]) -> list[Status]:
        """The fresh statuses of these XPs, after topping up the queue and retrying what lost its node or hung."""
        wanted = [self.wanted[row] for row in rows]
        statuses = self.observe(wanted)
        try:
            # Until nothing is left to do: a job that fails meanwhile must not drop out of the watch unretried.
            while not any(s.state == State.UNKNOWN and s.live for s in statuses) and self._carry_on(wanted, statuses):
                statuses = self.observe(wanted)
        except OrchError as error:  # The other jobs are still worth watching.
            self._tell_once(f"warning: {error}")
            if not isinstance(error, BackendError):  # Waiting won't mend it.
                self._let_go |= {(status.sig, status.kind) for status in statuses if status.is_waiting}
            statuses = self.observe(wanted)
        for status in statuses:
            if status.is_waiting and (status.sig, status.kind) in self._let_go:
                status.reason = None
        return statuses

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self.tell(message)
