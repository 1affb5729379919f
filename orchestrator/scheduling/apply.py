"""Making the XPs that exist match those that are wanted."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..backends.registry import capabilities_of, get_backend
from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.owners import is_callers
from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..grid.expand import Wanted
from ..project.project import Project
from ..states.staleness import Today
from ..states.status import Status, observe
from ..text import count, say, some
from ..util import records
from . import notes
from .claims import create_xp
from .identify import find_drift, remember_drift, start_afresh, weigh_changes
from .leftovers import takes_place_of_stranded, tidy_up
from .membership import Lane, Roster
from .parents import hold_for_parent
from .plan import Action, Rules, Seen, decide
from .redoing import keep_results, set_aside, stale_ancestors, starts_over
from .resuming import Code, Resumption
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


def _seen(wanted: Wanted, status: Status) -> Seen:
    failures = MAX_AUTOMATIC_RETRIES + 1
    # A job of Dora's may have failed years ago, and Dora would leave it too.
    if (
        status.reason
        and status.reason.is_retryable
        and status.attempt
        and capabilities_of(status.attempt.spec).runs_worker
    ):
        with suppress(RecordError):
            failures = count_recent_failures(
                [one for one in status.attempts if one.spec.kind == status.kind]
            )
    is_accepted = bool(wanted.resumption and wanted.resumption.accepts_drift)
    has_drifted = is_accepted or (bool(wanted.drift) and not wanted.keeps_drift)
    return Seen(
        status.state,
        status.reason,
        has_drifted,
        failures,
        status.is_waiting,
        bool(wanted.obstacles),
    )


def _decide(wanted: Wanted, status: Status, rules: Rules) -> Action:
    """Another user's XP is not retried unasked, and its result not replaced."""
    if wanted.damage:
        return Action.LEAVE
    action = decide(_seen(wanted, status), rules)
    intrudes = action == Action.RECOVER or (
        action != Action.LEAVE and status.state == State.COMPLETED
    )
    return (
        Action.LEAVE if intrudes and status.kind == TRAIN and not is_callers(status.xp) else action
    )


def _suspects(status: Status) -> list[str]:
    if (
        status.state != State.FAILED
        or not status.policy.blames_node
        or not (status.attempt and status.verdict)
    ):
        return []
    with suppress(RecordError):
        return (
            status.verdict.nodes
            or ((heartbeat := status.attempt.heartbeat()) and heartbeat.hosts)
            or []
        )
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
    _ancestors: list[Wanted] = field(default_factory=list)
    """Stale parents that are trained again although the command doesn't name them."""

    @cached_property
    def _submitter(self) -> Submitter:
        backend = get_backend(self.project, self.backend_name)
        return Submitter(
            self.project, backend, self.name, self.rules.on_drift == "accept", self.snapshot
        )

    @cached_property
    def _roster(self) -> Roster:
        return Roster(self.project.store, self.name, self.confirm, self.tell)

    def observe(self, wanted: Sequence[Wanted] | None = None, metrics: bool = True) -> list[Status]:
        chosen = self.wanted if wanted is None else wanted
        statuses = observe(self.project.store, [(one.xp, one.kind) for one in chosen], metrics)
        today = Today(self.project)
        for one, status in zip(chosen, statuses, strict=True):
            weigh_changes(self.project, today, one, status, self.rules)
            status.overrides = status.overrides or one.composed.own_overrides
            status.delta = one.composed.delta
            status.drift = one.shown_drift
            if one.damage and not status.live:
                status.state, status.reason = State.UNKNOWN, Reason.unreadable(one.damage)
            elif status.is_waiting and (
                one.obstacles or (status.drift and not self.rules.on_drift)
            ):
                status.reason = (
                    None  # This command won't submit it, so there is nothing to wait for.
                )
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
            cancelled = cancel_jobs(self.project.store, statuses, Reason.BY_REQUEST)
            wait_until_stopped(self.project.store, cancelled)
            self.tell(f"Cancelled {count(len(cancelled), 'job')}.")
        self._record_grid()

    def _record_grid(self) -> None:
        if self.everything is not None:
            if not self.dry_run:
                self.project.claim_store()
            self._roster.record([(one.xp.sig, one.kind) for one in self.everything], self.dry_run)
            if not self.dry_run:
                self.project.publish_grid(self.name, [one.xp.sig for one in self.everything])

    def _coming(self) -> set[str]:
        return {one.xp.sig for one in [*(self.everything or []), *self._ancestors]}

    def _clear(self) -> None:
        if self.dry_run:
            raise UsageError(
                "--clear can't be part of a dry run. Leave one out: --clear asks before it deletes."
            )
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

    def _settle_stale(self, statuses: list[Status]) -> list[Status]:
        """Carry out `--on-stale`, and set aside finished results whose drift is accepted. Gives the new statuses."""
        stale = [status for status in statuses if status.stale]
        if self.rules.on_stale == "keep" and stale:
            self.tell(
                f"{'Would keep' if self.dry_run else 'Keeping'} {count(len(stale), 'stale result')} as current."
            )
            if not self.dry_run:
                keep_results(stale)
                statuses = self.observe(metrics=False)
        afresh = [
            one
            for one, status in zip(self.wanted, statuses, strict=True)
            if starts_over(one, status, self.rules)
        ]
        if not afresh:
            return statuses
        if self.rules.on_stale == "redo":
            known = {one.xp.sig for one in self.wanted}
            self._ancestors = list(
                stale_ancestors(self.project, Today(self.project), afresh, known)
            )
            self.wanted += self._ancestors
            afresh += self._ancestors
        for one in afresh:
            start_afresh(one)
        orders = [Order(one, Status(one.xp)) for one in afresh]
        self._submitter.check(orders, self._coming())
        self.tell(notes.starting_over(afresh, self.dry_run))
        if not self.dry_run:
            self._submitter.prepare(orders)
            set_aside(self.project, afresh, statuses)
        statuses = self.observe(metrics=False)
        for row, one in enumerate(self.wanted):
            if self.dry_run and one.cleared:  # As it would be by now.
                statuses[row] = Status(one.xp, one.kind)
        return statuses

    def _observe_settled(self) -> list[Status]:
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.1
        while True:
            statuses = self.observe(metrics=False)
            unsettled = [
                status.sig for status in statuses if status.reason is Reason.BEING_SUBMITTED
            ]
            if not unsettled or self.dry_run or time.monotonic() > deadline:
                return statuses
            if pause > 1:
                self._tell_once(
                    f"Waiting for another launcher's submission of {some(unsettled)}..."
                )
            time.sleep(pause := min(pause * 1.5, 3))

    def _order(
        self, wanted: Wanted, status: Status, action: Action, nodes: dict[str, list[str]]
    ) -> Order:
        if status.attempt is None:
            return Order(wanted, status, wanted.code)
        earlier = status.attempt.spec
        has_snapshot = earlier.snapshot and records.exists(
            self.project.store.snapshot(earlier.snapshot)
        )
        is_repeat = action == Action.RECOVER or (
            takes_place_of_stranded(wanted, status) and not self.rules.replace
        )
        if wanted.resumption is None and is_repeat and has_snapshot and self.rules.code != "today":
            wanted.resumption = Resumption(Code.of(earlier))
        order = Order(wanted, status, wanted.code)
        avoided, suspects = (
            earlier.avoided * (action == Action.RECOVER or status.is_waiting),
            _suspects(status),
        )
        if avoided or suspects:
            if (key := repr((wanted.resources, avoided, suspects))) not in nodes:
                nodes[key] = self._submitter.backend.avoiding(wanted.resources, avoided, suspects)
            order.avoided = nodes[key]
        return order

    def _plan(
        self, wanted: Sequence[Wanted], statuses: list[Status], rules: Rules
    ) -> list[tuple[Action, Order]]:
        nodes: dict[str, list[str]] = {}
        planned = {}
        for one, status in zip(wanted, statuses, strict=True):
            action = _decide(one, status, rules)
            if action != Action.LEAVE and (status.sig, status.kind) not in planned:
                planned[status.sig, status.kind] = action, self._order(one, status, action, nodes)
        return list(planned.values())

    def _carry_out(self, plan: list[tuple[Action, Order]]) -> Tally:
        store, orders = self.project.store, [order for _, order in plan]
        self._submitter.prepare(orders)
        cancel_jobs(
            store,
            [order.status for action, order in plan if action == Action.REPLACE],
            Reason.REPLACED,
        )
        for order, status in zip(
            orders, stop_before_resubmitting(store, [o.status for o in orders]), strict=True
        ):
            order.status = status
        for order in (order for action, order in plan if action == Action.RECOVER):
            self.tell(notes.retrying(order))
        for note in notes.on_code([order.wanted for order in orders]):
            self.tell(note)
        return self._submitter.submit(orders)

    def apply(self, clear: bool = False) -> list[str]:
        """Submit what is missing. Returns the requests that were sent, or in a dry run would be."""
        backend = self._submitter.backend
        if clear:
            self._clear()
        statuses = self._observe_settled()
        require_known([s for s in statuses if s.attempt and backend.must_know_state_of(s.attempt)])
        if not self.dry_run:
            tidy_up(self.project.store, statuses)
        for one, status in zip(self.wanted, statuses, strict=True):
            # Another launcher has begun it since, perhaps with other defaults, or has turned out never to have.
            had_run = one.match and one.match.had_run
            is_in_doubt = (
                bool(one.drift) and status.state == State.NEW
                if had_run
                else status.attempt is not None
            )
            if is_in_doubt and not (one.own or one.cleared):
                find_drift(self.project, one)
                weigh_changes(self.project, Today(self.project), one, status, self.rules)
                status.drift = one.shown_drift
        statuses = self._settle_stale(statuses)
        remember_drift([] if self.dry_run else self.wanted)
        plan = self._plan(self.wanted, statuses, self.rules)
        requests = self._submitter.check([order for _, order in plan], self._coming())
        self._record_grid()
        if self.dry_run:
            self.tell(notes.would_submit([order for _, order in plan], backend.name))
        else:
            self.tell(notes.submitted(self._carry_out(plan), backend.name))
        planned = {id(order.wanted) for _, order in plan}
        left = [
            (one, status)
            for one, status in zip(self.wanted, statuses, strict=True)
            if id(one) not in planned
        ]
        for note in notes.left_alone(left):
            self.tell(note)
        return requests

    def _carry_on(self, wanted: Sequence[Wanted], statuses: list[Status]) -> bool:
        """Whether anything may have changed."""
        tidy_up(self.project.store, [status for status in statuses if not status.live])
        rules = Rules(on_drift=self.rules.on_drift and "keep", watching=True)
        plan = [step for step in self._plan(wanted, statuses, rules) if not step[1].status.live]
        if plan and self.everything is not None and (wants := self._roster.wants()) is not None:
            wants |= {(one.xp.sig, one.kind) for one in self._ancestors}
            self._let_go |= {(order.status.sig, order.status.kind) for _, order in plan} - wants
        plan = [
            step for step in plan if (step[1].status.sig, step[1].status.kind) not in self._let_go
        ]
        planned = {order.status.sig for action, order in plan if action == Action.RECOVER}
        coming = self._coming() if plan else set()
        for _, order in plan:
            order.hold = self._hold(order, coming, planned)
        plan = [
            step for step in plan if step[1].hold is None or step[1].hold != step[1].status.reason
        ]
        tally = self._carry_out(plan)
        if tally.submitted and any(order.was_held_back for _, order in plan):
            self.tell(
                f"Submitted {count(tally.submitted, 'more XP')}; {tally.held_back:,} still held back."
            )
        return any(not order.was_held_back for _, order in plan) or tally.held_back < len(plan)

    def _hold(self, order: Order, coming: set[str], planned: set[str]) -> Reason | None:
        try:
            return hold_for_parent(self.project, order.wanted, coming, planned)
        except UsageError as error:
            self._tell_once(f"XP {order.status.sig} is not submitted: {error}")
            return Reason.PARENT_STOPPED

    def tend(self, rows: Sequence[int]) -> list[Status]:
        """The fresh statuses of these XPs, after topping up the queue and retrying what lost its node or hung."""
        wanted = [self.wanted[row] for row in rows]
        statuses = self.observe(wanted)
        try:
            # Until nothing is left to do: a job that fails meanwhile must not drop out of the watch unretried.
            while not any(s.state == State.UNKNOWN and s.live for s in statuses) and self._carry_on(
                wanted, statuses
            ):
                statuses = self.observe(wanted)
        except OrchError as error:  # The other jobs are still worth watching.
            self._tell_once(f"warning: {error}")
            if not isinstance(error, BackendError):  # Waiting won't mend it.
                self._let_go |= {
                    (status.sig, status.kind) for status in statuses if status.is_waiting
                }
            statuses = self.observe(wanted)
        for status in statuses:
            if status.is_waiting and (status.sig, status.kind) in self._let_go:
                status.reason = None
        return statuses

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self.tell(message)
