"""What a command does for its XPs while it watches them: topping up the queue, and retrying."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import BackendError, OrchError, UsageError
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..states.status import Status
from ..text import count
from .leftovers import tidy_up
from .orders import OrderMaker, SubmitOrder
from .parents import hold_for_parent
from .plan import Action, decide_while_watching
from .reconciler import Reconciler
from .wanted import WantedXP


@dataclass
class Watcher:
    """Carries through what a `Reconciler` has begun."""

    reconciler: Reconciler
    _given_up: set[tuple[str, str]] = field(default_factory=set)
    """The keys of the XPs that it will submit no more."""
    _warnings: set[str] = field(default_factory=set)

    def tend(self, rows: Sequence[int]) -> list[Status]:
        """Submit those of these XPs that wait or lost their node, and return the fresh statuses."""
        wanted_xps = [self.reconciler.wanted[row] for row in rows]
        statuses = self.reconciler.observe(wanted_xps)
        try:
            # Go on until nothing is left to do. A job that fails in the meantime would otherwise
            # drop out of the watch without its retry.
            while self._submit_more(wanted_xps, statuses):
                statuses = self.reconciler.observe(wanted_xps)
        except OrchError as error:  # The other jobs are still worth watching.
            self._tell_once(f"warning: {error}")
            if not isinstance(error, BackendError):  # Waiting won't mend it.
                self._given_up |= {status.key for status in statuses if status.is_waiting}
            statuses = self.reconciler.observe(wanted_xps)
        for status in statuses:
            if status.is_waiting and status.key in self._given_up:
                status.reason = None
        return statuses

    def _submit_more(self, wanted_xps: Sequence[WantedXP], statuses: list[Status]) -> bool:
        """Make one round of submissions. Returns whether anything may have changed."""
        if any(status.state is State.UNKNOWN and status.live for status in statuses):
            return False
        reconciler, store = self.reconciler, self.reconciler.project.store
        tidy_up(store, [status for status in statuses if not status.live])
        jobless = [pair for pair in zip(wanted_xps, statuses, strict=True) if not pair[1].live]
        maker = OrderMaker(store, reconciler.submitter.backend, reconciler.options)
        orders = maker.make(jobless, decide_while_watching)
        if not orders:
            return False
        orders = self._with_holds(self._still_wanted(orders))
        tally = reconciler.carry_out(orders)
        if tally.submitted and any(order.was_held_back for order in orders):
            reconciler.tell(
                f"Submitted {count(tally.submitted, 'more XP')}; "
                f"{tally.held_back:,} still held back."
            )
        were_all_held_back = all(order.was_held_back for order in orders)
        return not were_all_held_back or tally.held_back < len(orders)

    def _still_wanted(self, orders: list[SubmitOrder]) -> list[SubmitOrder]:
        """Leave out the XPs that a later run of the grid has dropped."""
        reconciler = self.reconciler
        in_grid = None if reconciler.whole_grid is None else reconciler.grid_record.keys()
        if in_grid is not None:
            in_grid |= {ancestor.key for ancestor in reconciler.ancestors}
            self._given_up |= {order.wanted.key for order in orders} - in_grid
        return [order for order in orders if order.wanted.key not in self._given_up]

    def _with_holds(self, orders: list[SubmitOrder]) -> list[SubmitOrder]:
        """Hold back the XPs whose parent isn't ready. Leave out those whose hold is on record."""
        project, coming = self.reconciler.project, self.reconciler.coming_sigs()
        retried = {order.wanted.sig for order in orders if order.action is Action.RECOVER}
        for order in orders:
            try:
                order.hold = hold_for_parent(project, order.wanted, coming, retried)
            except UsageError as error:
                self._tell_once(f"XP {order.wanted.sig} is not submitted: {error}")
                order.hold = Reason.WAITING_FOR_PARENT
        return [order for order in orders if not (order.hold and order.status.policy.is_hold)]

    def _tell_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.reconciler.tell(message)
