"""Submitting an XP from the spec of its last attempt, as a requeue does, so nothing is composed."""

import dataclasses
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..backends.base import Backend
from ..backends.job_spec import JobSpec
from ..backends.log_causes import cause_in_log
from ..config.resources import Resources
from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.owners import other_owner_of_job
from ..experiment.state import State
from ..experiment.task import Task
from ..project.project import Project
from ..secrets.audience import own_audience
from ..states.status import Status
from ..util import processes
from .orders import NodeAvoider, Order, intrudes, paths_used, recent_failures
from .plan import Action, ObservedXP, decide_later


@dataclass
class RepeatOrder(Order):
    """An order for an XP that was put on record, has failed, or was pruned."""

    status: Status
    earlier: Attempt
    action: Action
    grid: str | None
    avoided: list[str] = field(default_factory=list)
    is_tried: bool = False
    """Whether its claim was attempted."""
    is_claimed: bool = False

    @cached_property
    def resources(self) -> Resources:
        return Resources(**self.earlier.spec.resources)

    @property
    def array(self) -> int | None:
        return self.earlier.spec.array

    def paths_used(self, project: Project) -> list[Path]:
        task = self.earlier.spec.task
        return paths_used(project, self.earlier.config(), Task(**task) if task else None)

    def close_submission(self, spec: JobSpec) -> None:
        own_audience(self.status.folder).limit_for_good(spec.folder)

    def create_xp(self, project: Project) -> None:
        pass

    def claim(self, project: Project, backend: Backend, token: str, index: int) -> Attempt | None:
        earlier = self.earlier
        spec = dataclasses.replace(
            earlier.spec,
            token=token,
            index=index,
            job_id=None,
            restart=0,
            avoided=self.avoided,
            launcher=processes.identify(),
            created=time.time(),
        )
        if earlier.has_heartbeat():  # What was meant for its first start is done.
            spec.cleared, spec.accepted_drift, spec.changed_defaults = False, {}, []
        if self.status.state is State.PRUNED:  # Another grid may have pruned it.
            spec.grid = self.grid
        attempt = self.status.xp.claim(spec, after=earlier)
        self.is_tried, self.is_claimed = True, attempt is not None
        cancellation = None if self.status.state is State.PRUNED else earlier.cancellation()
        if attempt and cancellation:  # It came after the XP was observed.
            attempt.request_cancel(cancellation.reason)
        return attempt

    def note_damage(self, error: RecordError) -> None:
        pass  # Its status will show it.

    def is_on_record(self, backend: Backend) -> bool:
        return True


def _may_have_been_cancelled(status: Status, attempt: Attempt) -> bool:
    """Whether a job that counts as killed may have been ended by the scheduler's own command.

    One that is cancelled while it is pending leaves no trace, once the scheduler has forgotten it.
    """
    if status.derived and status.derived.is_from_scheduler:
        return False
    if status.exit_record and status.exit_record.state is State.REQUEUED:
        return True
    if cause := cause_in_log(attempt):
        return cause.state is State.CANCELLED
    return not (status.exit_record or attempt.start() or attempt.has_heartbeat())


def is_repeatable(status: Status, backend: Backend) -> bool:
    """Whether the XP's last attempt is the caller's, and was meant for this very back end."""
    attempt = status.attempt
    return attempt is not None and backend.was_sent(attempt) and not other_owner_of_job(attempt)


def _action_for(status: Status, attempt: Attempt, keeps_drift: bool) -> Action:
    has_failed = status.state is State.FAILED and status.policy.is_retried
    xp = ObservedXP(
        status.state,
        status.reason,
        recent_failures=recent_failures(status),
        has_drifted=not keeps_drift and status.xp.has_drift(),
        may_be_cancelled=has_failed and _may_have_been_cancelled(status, attempt),
    )
    action = decide_later(xp)
    return Action.LEAVE if intrudes(action, status) else action


def repeat_orders(
    statuses: Iterable[Status], backend: Backend, grid: str | None, keeps_drift: bool
) -> list[RepeatOrder]:
    """Return an order for each of these XPs without a job that is due for one.

    Args:
        statuses: The XPs. One that is pruned is among them only if it is to go on.
        backend: That of their launch.
        grid: The name of the record of their grid.
        keeps_drift: Whether the launch was told what to do about drift.
    """
    orders, avoider = [], NodeAvoider(backend)
    for status in statuses:
        attempt = status.attempt
        if not attempt or status.state is State.COMPLETED or not is_repeatable(status, backend):
            continue
        with suppress(RecordError):
            action = _action_for(status, attempt, keeps_drift)
            if action is not Action.LEAVE:
                orders.append(RepeatOrder(status, attempt, action, grid))
                orders[-1].avoided = avoider.nodes_for(orders[-1], attempt.spec)
    return orders
