"""Applying the plan to real XPs: which are submitted, with what code, and away from which nodes."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from ..backends.base import Backend
from ..backends.registry import capabilities_of
from ..config.overrides import excluded_by
from ..errors import RecordError
from ..experiment.attempt import TRAIN, AttemptSpec
from ..experiment.owners import is_callers
from ..experiment.reasons import Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..experiment.store import Store
from ..states.status import Status
from ..util import records
from .leftovers import takes_place_of_stranded
from .options import Rules
from .plan import Action, ObservedXP
from .resuming import CodeVersion, Resumption
from .wanted import WantedXP


@dataclass
class SubmitOrder:
    """An XP to submit, after the attempt that `status` shows."""

    wanted: WantedXP
    status: Status
    action: Action = Action.SUBMIT
    code: CodeVersion | None = None
    """None for the project's present code."""
    avoided: list[str] = field(default_factory=list)
    hold: Reason | None = None
    """Why it is only put on record for now, if its parent isn't ready."""

    @property
    def was_held_back(self) -> bool:
        return self.status.reason is Reason.SUBMIT_LIMIT


def _recent_failures(status: Status) -> int | None:
    if not (status.attempt and status.reason and status.reason.is_retryable):
        return None
    if not capabilities_of(status.attempt.spec).runs_worker:
        return None  # A job of Dora's may have failed years ago, and Dora would leave it too.
    with suppress(RecordError):
        return count_recent_failures(status.attempts_of_kind)
    return None


def _has_only_looked(wanted: WantedXP, status: Status) -> bool:
    """Whether the last job left no result, and this command drops or turns one of its switches."""
    if status.reason is not Reason.NO_RESULT or status.attempt is None:
        return False
    spec, now = status.attempt.spec, wanted.excluded_overrides
    return any(
        key not in now or (isinstance(value, bool) and now[key] != value)
        for key, value in excluded_by(spec.overrides, spec.excluded or {}).items()
    )


def _observed(wanted: WantedXP, status: Status) -> ObservedXP:
    is_accepted = wanted.resumption is not None and wanted.resumption.accepts_drift
    return ObservedXP(
        status.state,
        status.reason,
        recent_failures=_recent_failures(status),
        has_drifted=is_accepted or (bool(wanted.drift) and not wanted.keeps_drift),
        is_obstructed=bool(wanted.obstacles),
        has_only_looked=_has_only_looked(wanted, status),
        stays_pruned=wanted.stays_pruned,
    )


def _intrudes(action: Action, status: Status) -> bool:
    """Whether the action would retry another user's XP unasked, or replace their result."""
    needs_ownership = action is Action.RECOVER or status.state is State.COMPLETED
    return needs_ownership and status.kind == TRAIN and not is_callers(status.xp)


def _suspect_nodes(status: Status) -> list[str]:
    """Return the node that made the job fail, or all its nodes if none can be singled out."""
    if status.state is not State.FAILED or not status.policy.blames_node:
        return []
    if status.derived and status.derived.nodes:
        return status.derived.nodes
    with suppress(RecordError):
        if status.attempt and (heartbeat := status.attempt.heartbeat()):
            return heartbeat.hosts
    return []


@dataclass
class OrderMaker:
    """Makes the orders of one round of submissions."""

    store: Store
    backend: Backend
    rules: Rules
    _avoided: dict[str, list[str]] = field(default_factory=dict)
    """The back end's answers, so that a grid's XPs don't each ask the scheduler."""

    def make(
        self,
        xps: Iterable[tuple[WantedXP, Status]],
        decide: Callable[[ObservedXP, Rules], Action],
    ) -> list[SubmitOrder]:
        """Return an order for each XP that `decide` doesn't leave alone."""
        orders: dict[tuple[str, str], SubmitOrder] = {}
        for wanted, status in xps:
            if wanted.damage or wanted.key in orders:
                continue
            action = decide(_observed(wanted, status), self.rules)
            if action is Action.LEAVE or _intrudes(action, status):
                continue
            order = orders[wanted.key] = SubmitOrder(wanted, status, action)
            if status.attempt:
                earlier = status.attempt.spec
                if wanted.resumption is None and self._repeats_code(order, earlier):
                    wanted.resumption = Resumption(CodeVersion.of(earlier))
                order.avoided = self._nodes_to_avoid(order, earlier)
            order.code = wanted.code
        return list(orders.values())

    def _repeats_code(self, order: SubmitOrder, earlier: AttemptSpec) -> bool:
        """Whether the job only takes the place of the last one, and so runs that one's snapshot."""
        if self.rules.code == "today" or not earlier.snapshot:
            return False
        is_stand_in = not self.rules.replace and takes_place_of_stranded(order.wanted, order.status)
        is_repeat = order.action is Action.RECOVER or is_stand_in
        return is_repeat and records.exists(self.store.snapshot(earlier.snapshot))

    def _nodes_to_avoid(self, order: SubmitOrder, earlier: AttemptSpec) -> list[str]:
        carries_on = order.action is Action.RECOVER or order.status.is_waiting
        avoided_before = earlier.avoided if carries_on else []
        suspects = _suspect_nodes(order.status)
        if not (avoided_before or suspects):
            return []
        question = (order.wanted.resources, avoided_before, suspects)
        if repr(question) not in self._avoided:
            self._avoided[repr(question)] = self.backend.avoiding(*question)
        return self._avoided[repr(question)]
