"""What a grid wants, and what becomes of the XPs that it no longer does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import RecordError
from ..experiment.owners import other_owner_of_job
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Membership, Store
from ..project.grid_names import callers_record
from ..states.status import Status, observe
from ..text import some
from .stopping import can_cancel, cancel_jobs, others_jobs

Lane = tuple[str, str]
"""An XP's signature, and a kind of attempt."""


def _lanes(membership: Membership) -> set[Lane]:
    return set(zip(membership.sigs, membership.kinds, strict=False))


@dataclass
class Roster:
    store: Store
    grid: str
    confirm: Callable[[str], bool]
    tell: Callable[[str], None]

    def __post_init__(self) -> None:
        self.grid = callers_record(self.store, self.grid)

    def wants(self) -> set[Lane] | None:
        """As the grid was last run, by any command of the caller's. None if that isn't known."""
        try:
            membership = self.store.membership(self.grid)
        except RecordError:
            return None
        return _lanes(membership) if membership else None

    def _dropped(self, wants: Sequence[Lane]) -> set[Lane]:
        try:
            before = self.store.membership(self.grid) or Membership([], [])
        except RecordError as error:
            self.tell(
                f"{error}. XPs dropped from the grid since its last run are left as they are."
            )
            return set()
        return (_lanes(before) | {(lane[0], lane[-1]) for lane in before.dropped if lane}) - set(
            wants
        )

    def _unwanted(self, dropped: set[Lane]) -> set[Lane] | None:
        """Those that no other grid wants. None if one's record can't be read, since it may want any."""
        for other in self.store.grid_names() if dropped else []:
            try:
                if other != self.grid and (membership := self.store.membership(other)):
                    dropped = dropped - _lanes(membership)
            except RecordError as error:
                self.tell(
                    f"{error}. What this grid has dropped is left alone until `orch grid {other}` mends that."
                )
                return None
        return dropped

    def _own(self, statuses: Sequence[Status]) -> list[Status]:
        """Those that the caller may cancel. Says whose the others are."""
        if others := others_jobs(status.attempt for status in statuses):
            self.tell(f"The grid has dropped another user's jobs, which are left alone: {others}.")
        return [status for status in statuses if not other_owner_of_job(status.attempt)]

    def _cancel(self, statuses: Sequence[Status]) -> set[Lane]:
        if cancelled := cancel_jobs(self.store, statuses, Reason.DROPPED):
            self.tell(
                f"Cancelled what the grid has dropped: {some(status.sig for status in cancelled)}."
            )
        return {(status.sig, status.kind) for status in cancelled}

    def _cancel_if_confirmed(self, running: Sequence[Status]) -> set[Lane]:
        lines = [f"  {one.sig}  job {one.job_id or '-'}  {one.name}".rstrip() for one in running]
        question = "\n".join(["The grid has dropped these XPs, which are still running:", *lines])
        if not self.confirm(f"{question}\nThis cancels them."):
            self.tell(f"{question}\nThey were left alone: add --yes to cancel them.")
            return set()
        # The question may have been open for a long time.
        unwanted = (self._unwanted({(one.sig, one.kind) for one in running}) or set()) - (
            self.wants() or set()
        )
        statuses = observe(
            self.store, [(self.store.xp(sig), kind) for sig, kind in sorted(unwanted)]
        )
        return self._cancel(self._own(statuses))

    def record(self, wants: Sequence[Lane], dry_run: bool = False) -> None:
        """Remember what the grid wants, and cancel the XPs that it dropped and no other grid wants."""

        def write(dropped: set[Lane]) -> None:
            sigs, kinds = [sig for sig, _ in wants], [kind for _, kind in wants]
            self.store.record_membership(
                self.grid, Membership(sigs, kinds, [list(lane) for lane in sorted(dropped)])
            )

        dropped = self._dropped(wants)
        if not dry_run:
            write(
                dropped
            )  # First, so that a launcher that is killed leaves no job that no grid knows of.
        unwanted = self._unwanted(dropped)
        if unwanted is None or not dropped:
            return
        statuses = observe(
            self.store, [(self.store.xp(sig), kind) for sig, kind in sorted(unwanted)]
        )
        statuses = [
            status
            for status in statuses
            if status.live or status.is_waiting or status.state == State.UNKNOWN
        ]
        own = self._own(statuses)
        if dry_run:
            if going := [status.sig for status in own if can_cancel(status)]:
                self.tell(f"Would cancel what the grid has dropped: {some(going)}.")
            return
        gone = self._cancel([one for one in own if can_cancel(one) and one.state != State.RUNNING])
        if running := [status for status in own if status.state == State.RUNNING]:
            gone |= self._cancel_if_confirmed(running)
        if self.wants() == set(wants):
            write({(status.sig, status.kind) for status in statuses} - gone)
