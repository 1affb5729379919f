"""One command's work on its wanted XPs: observe them, plan, and submit, cancel or clear."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..backends.registry import get_backend
from ..config.programs import program_in
from ..errors import RecordError
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Outlook
from ..project.project import Project
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status, observe
from ..states.waiting import show_waits
from ..text import count, say, some
from . import notes, stopping
from .claims import create_xp
from .identify import match_again, remember_drift, weigh_changes
from .leftovers import tidy_up
from .membership import GridRecord, XPKey
from .options import SubmitOptions
from .orders import OrderMaker, SubmitOrder
from .plan import Action
from .redoing import keep_results, set_aside, stale_ancestors, starts_over
from .submit import Submitter, Tally, XPCheck
from .wanted import WantedXP

PATIENCE_SECONDS = 30
"""How long to wait for another launcher's submission, to adopt its jobs or take over from it."""
_UNSUBMITTED = (State.NEW, State.WAITING)


@dataclass
class Reconciler:
    """Makes the stored XPs and their jobs match the wanted ones. `apply` is the place to start."""

    project: Project
    name: str
    """Names the jobs, and the grid if there is one."""
    wanted: list[WantedXP]
    options: SubmitOptions = field(default_factory=SubmitOptions)
    whole_grid: Sequence[WantedXP] | None = None
    """All of the grid's XPs, of which patterns may have chosen some. None if there is no grid."""
    check_xp: XPCheck | None = None
    ask: Callable[[str], bool] = lambda question: False
    tell: Callable[[str], None] = say
    kept_keys: Sequence[XPKey] = ()
    """XPs that stay in the grid's record, although this command doesn't declare them."""
    on_record: Callable[[], None] | None = None
    """Called once nothing can be refused any more, before the grid is recorded or previewed."""
    outlook: Outlook = field(default_factory=Outlook)
    """The grid's decisions, for its record."""

    on_planned: Callable[[Sequence[SubmitOrder], Sequence[Status]], None] | None = None
    """Gets the orders and the statuses just before that, except in a dry run."""

    tally: Tally = field(default_factory=Tally, init=False)
    last_seen: list[Status] = field(default_factory=list, init=False)
    untouched: list[Status] = field(default_factory=list, init=False)
    """The statuses that `apply` or `cancel` saw last, if it has done nothing to any job since."""
    ancestors: list[WantedXP] = field(default_factory=list, init=False)
    """Stale parents that are trained again although the command doesn't name them."""

    @cached_property
    def submitter(self) -> Submitter:
        backend = get_backend(self.project, self.options.backend)
        return Submitter(self.project, backend, self.name, self.options, self.check_xp)

    @cached_property
    def grid_record(self) -> GridRecord:
        return GridRecord(self.project.store, self.name, self._confirm, self.tell)

    @property
    def record_name(self) -> str | None:
        """The name of the grid's record, if there is a grid."""
        return None if self.whole_grid is None else self.grid_record.grid

    def apply(self) -> list[str]:
        """Submit what is missing. Returns the requests that were sent, or in a dry run would be."""
        backend, dry_run = self.submitter.backend, self.options.dry_run
        if self.options.clear:
            self._clear()

        statuses = self._observe_after_other_launchers()
        stopping.require_known(
            status
            for status in statuses
            if status.attempt and backend.must_know_state_of(status.attempt)
        )
        if not dry_run:
            tidy_up(self.project.store, statuses)
        self._match_changed_xps(statuses)
        statuses = self._keep_stale_results(statuses)
        statuses = self._start_over(statuses)
        if not dry_run:
            remember_drift(self.wanted)

        xps = list(zip(self.wanted, statuses, strict=True))
        orders = OrderMaker(self.project.store, backend, self.options).make(xps)
        requests = self.submitter.check(orders, self.coming_sigs())
        if self.on_planned:
            self.on_planned(orders, statuses)
        self._record_grid()
        if dry_run:
            self.tell(notes.would_submit(orders, backend.name))
        else:
            self.tally = self.carry_out(orders)
            if self.wanted or not self.outlook.decisions:  # A new search has yet to draw.
                self.tell(notes.submitted(self.tally, backend.name))

        self.untouched = statuses if dry_run or not orders else []
        ordered = {id(order.wanted) for order in orders}
        for note in notes.left_alone([pair for pair in xps if id(pair[0]) not in ordered]):
            self.tell(note)
        return requests

    def cancel(self) -> None:
        """Cancel the XPs' jobs, and wait until they have stopped."""
        store, statuses = self.project.store, self.observe()
        if self.options.dry_run:
            self.tell(f"Would cancel {count(sum(map(stopping.can_cancel, statuses)), 'job')}.")
        else:
            cancelled = stopping.cancel_jobs(store, statuses, Reason.BY_REQUEST)
            self.untouched = [*statuses, *stopping.wait_until_stopped(store, cancelled)]
            self.tell(f"Cancelled {count(len(cancelled), 'job')}.")
        self._record_grid()

    def create_folders(self) -> None:
        """Make the XPs' folders, so that their signatures resolve."""
        for wanted in self.wanted:
            with suppress(RecordError):
                create_xp(self.project, wanted)

    def observe(
        self,
        chosen: Sequence[WantedXP] | None = None,
        metrics: bool = True,
        just_seen: Sequence[Status] = (),
    ) -> list[Status]:
        """Return the statuses of all the wanted XPs, or of some, with their drift and staleness."""
        wanted_xps = self.wanted if chosen is None else chosen
        xps = [(wanted.xp, wanted.kind) for wanted in wanted_xps]
        statuses = observe(self.project.store, xps, metrics, just_seen)
        checker = StalenessChecker(self.project)
        for wanted, status in zip(wanted_xps, statuses, strict=True):
            weigh_changes(self.project, checker, wanted, status, self.options)
            status.overrides = status.overrides or wanted.composed.own_overrides
            status.delta = wanted.composed.delta
            is_left_alone = wanted.obstacles or (status.drift and not self.options.on_drift)
            if wanted.damage and not status.live:
                status.state, status.reason = State.UNKNOWN, Reason.unreadable(wanted.damage)
            elif status.is_waiting and is_left_alone:
                status.state, status.reason = State.NEW, None  # There is nothing to wait for.
            elif self.options.dry_run and wanted.waits and status.state in _UNSUBMITTED:
                show_waits(status, wanted.waits)
        if chosen is None:
            self.last_seen = statuses
        return statuses

    def coming_sigs(self) -> set[str]:
        """Return the signatures of the XPs that this command wants, as parents of the others."""
        return {wanted.sig for wanted in [*(self.whole_grid or []), *self.ancestors]}

    def carry_out(self, orders: list[SubmitOrder]) -> Tally:
        """Stop the jobs that are in the way, and submit the orders."""
        store = self.project.store
        self.submitter.take_snapshot(orders)
        replaced = [order.status for order in orders if order.action is Action.REPLACE]
        stopping.cancel_jobs(store, replaced, Reason.REPLACED)
        stopped = stopping.stop_before_resubmitting(store, [order.status for order in orders])
        for order, status in zip(orders, stopped, strict=True):
            order.status, order.grid = status, self.record_name
            if order.action is Action.RECOVER:
                self.tell(notes.retrying(order, order.has_own_code))
        for note in notes.on_code([order.wanted for order in orders]):
            self.tell(note)
        return self.submitter.submit(orders)

    def _confirm(self, question: str) -> bool:
        return self.options.yes or self.ask(question)

    def _clear(self) -> None:
        """Delete the XPs, once it is known that they can be submitted again."""
        for wanted in self.wanted:
            wanted.start_afresh()
        statuses = self.observe()
        stopping.require_known(statuses)
        orders = list(map(SubmitOrder, self.wanted, statuses))
        self.submitter.check(orders, self.coming_sigs())
        existing = {status.sig: status for status in statuses if status.folder.exists()}
        stopping.confirm_clearing(list(existing.values()), self._confirm)
        self.submitter.take_snapshot(orders)
        stopping.clear_xps(self.project.store, [status.xp for status in existing.values()])

    def _observe_after_other_launchers(self) -> list[Status]:
        """Observe the XPs, once none is being submitted or patience has run out."""
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.1
        has_told = False
        while True:
            statuses = self.observe(metrics=False)
            sigs = [status.sig for status in statuses if status.reason is Reason.BEING_SUBMITTED]
            if not sigs or self.options.dry_run or time.monotonic() > deadline:
                return statuses
            if pause > 1 and not has_told:
                self.tell(f"Waiting for another launcher's submission of {some(sigs)}...")
                has_told = True
            pause = min(pause * 1.5, 3)
            time.sleep(pause)

    def _match_changed_xps(self, statuses: list[Status]) -> None:
        """Find the drift anew of the XPs whose past is not what `identify` took it to be."""
        for wanted, status in zip(self.wanted, statuses, strict=True):
            if wanted.match and wanted.match.had_run:
                # The launcher that claimed it may turn out never to have submitted it.
                is_in_doubt = bool(wanted.drift) and status.state is State.NEW
            else:
                # Another launcher may have begun it since, with other defaults.
                is_in_doubt = status.attempt is not None
            if is_in_doubt and not (wanted.own or wanted.cleared):
                match_again(self.project, wanted)
                weigh_changes(
                    self.project, StalenessChecker(self.project), wanted, status, self.options
                )

    def _keep_stale_results(self, statuses: list[Status]) -> list[Status]:
        """Carry out `--on-stale keep`, and return the statuses as they then are."""
        stale = [status for status in statuses if status.stale]
        if self.options.on_stale != "keep" or not stale:
            return statuses
        verb = "Would keep" if self.options.dry_run else "Keeping"
        self.tell(f"{verb} {count(len(stale), 'stale result')} as current.")
        if self.options.dry_run:
            return statuses
        keep_results(stale)
        return self.observe(metrics=False)

    def _start_over(self, statuses: list[Status]) -> list[Status]:
        """Set aside the XPs that are trained again, and return the statuses as they then are."""
        afresh = [
            wanted
            for wanted, status in zip(self.wanted, statuses, strict=True)
            if starts_over(wanted, status, self.options)
        ]
        if not afresh:
            return statuses
        if self.options.on_stale == "redo":
            sigs = {wanted.sig for wanted in self.wanted}
            self.ancestors = list(stale_ancestors(self.project, afresh, sigs))
            self.wanted += self.ancestors
            afresh += self.ancestors
        for wanted in afresh:
            wanted.start_afresh()
        orders = [SubmitOrder(wanted, Status(wanted.xp)) for wanted in afresh]
        self.submitter.check(orders, self.coming_sigs())
        self.tell(notes.starting_over(afresh, self.options.dry_run))
        if self.options.dry_run:
            return [
                Status(wanted.xp, wanted.kind) if wanted.cleared else status
                for wanted, status in zip(self.wanted, self.observe(metrics=False), strict=True)
            ]
        self.submitter.take_snapshot(orders)
        set_aside(self.project, afresh, statuses)
        return self.observe(metrics=False)

    def _record_grid(self) -> None:
        """Store what the grid wants, and cancel what it has dropped."""
        if self.whole_grid is None:
            return
        if self.on_record:
            self.on_record()
        keys = [wanted.key for wanted in self.whole_grid]
        if self.kept_keys:
            keys = list(dict.fromkeys([*self.kept_keys, *keys]))
        if self.options.dry_run:
            self.grid_record.preview(keys)
            return
        self.project.claim_store()
        self.grid_record.update(keys, self.outlook)
        # Another tool couldn't compose the XP of a program.
        own = [wanted for wanted in self.whole_grid if not program_in(wanted.composed.overrides)]
        self.project.publish_grid(self.name, [wanted.sig for wanted in own])
