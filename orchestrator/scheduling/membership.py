"""The record of which XPs a grid wants, and what becomes of those that it has dropped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import RecordError
from ..experiment.owners import other_owner_of_job
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Membership, Outlook, Store
from ..project.grid_names import callers_record
from ..states.status import Status, observe
from ..text import some
from .stopping import can_cancel, cancel_jobs, others_jobs

XPKey = tuple[str, str]
"""An XP's signature, and a kind of attempt."""


def _keys_of(membership: Membership) -> set[XPKey]:
    return set(zip(membership.sigs, membership.kinds, strict=False))


@dataclass
class GridRecord:
    """The caller's record of one grid."""

    store: Store
    grid: str
    confirm: Callable[[str], bool]
    tell: Callable[[str], None]

    def __post_init__(self) -> None:
        self.grid = callers_record(self.store, self.grid)

    def keys(self) -> set[XPKey] | None:
        """Return what the grid wanted when it was last run. None if that isn't known."""
        try:
            membership = self.store.membership(self.grid)
        except RecordError:
            return None
        return _keys_of(membership) if membership else None

    def update(self, keys: Sequence[XPKey], outlook: Outlook) -> None:
        """Store what the grid wants, and cancel what it has dropped and no other grid wants."""
        dropped = self._dropped(keys)
        self._write(keys, dropped, outlook)  # First, or a kill would leave jobs of no grid.
        unwanted = self._not_in_other_grids(dropped)
        if unwanted is None or not dropped:
            return
        active = self._active(unwanted)
        cancellable = [status for status in self._callers(active) if can_cancel(status)]
        running = [status for status in cancellable if status.state is State.RUNNING]
        queued = [status for status in cancellable if status.state is not State.RUNNING]
        cancelled = self._cancel(queued)
        if running:
            cancelled |= self._cancel_if_confirmed(running)
        if self.keys() == set(keys):  # Otherwise another command has run the grid since.
            self._write(keys, {status.key for status in active} - cancelled, outlook)

    def preview(self, keys: Sequence[XPKey]) -> None:
        """Say what `update` would cancel."""
        active = self.abandoned(keys)
        if sigs := [status.sig for status in self._callers(active) if can_cancel(status)]:
            self.tell(f"Would cancel what the grid has dropped: {some(sigs)}.")

    def abandoned(self, keys: Sequence[XPKey]) -> list[Status]:
        """Return the unfinished XPs that no grid would want any more after `update`."""
        return self._active(self._not_in_other_grids(self._dropped(keys)) or set())

    def _write(self, keys: Sequence[XPKey], dropped: set[XPKey], outlook: Outlook) -> None:
        sigs, kinds = [sig for sig, _ in keys], [kind for _, kind in keys]
        membership = Membership(sigs, kinds, [list(key) for key in sorted(dropped)])
        membership.outlook = outlook
        self.store.record_membership(self.grid, membership)

    def _dropped(self, keys: Sequence[XPKey]) -> set[XPKey]:
        """Return what the grid had, or had dropped and not yet cancelled, and doesn't want."""
        try:
            before = self.store.membership(self.grid) or Membership([], [])
        except RecordError as error:
            self.tell(
                f"{error}. XPs dropped from the grid since its last run are left as they are."
            )
            return set()
        dropped_before = {(key[0], key[-1]) for key in before.dropped if key}
        return (_keys_of(before) | dropped_before) - set(keys)

    def _not_in_other_grids(self, keys: set[XPKey]) -> set[XPKey] | None:
        """Return those that no other grid wants. None if a damaged record hides that."""
        for other in self.store.grid_names() if keys else []:
            try:
                if other != self.grid and (membership := self.store.membership(other)):
                    keys = keys - _keys_of(membership)
            except RecordError as error:
                self.tell(
                    f"{error}. What this grid has dropped is left alone "
                    f"until `orch grid {other}` mends that."
                )
                return None
        return keys

    def _observe(self, keys: set[XPKey]) -> list[Status]:
        return observe(self.store, [(self.store.xp(sig), kind) for sig, kind in sorted(keys)])

    def _active(self, keys: set[XPKey]) -> list[Status]:
        """Return the statuses of those that have a job, may have one, or wait for one."""
        return [
            status
            for status in self._observe(keys)
            if status.live or status.is_waiting or status.state in (State.WAITING, State.UNKNOWN)
        ]

    def _callers(self, statuses: Sequence[Status]) -> list[Status]:
        """Return those that the caller may cancel, and say whose the others are."""
        if others := others_jobs(status.attempt for status in statuses):
            self.tell(f"The grid has dropped another user's jobs, which are left alone: {others}.")
        return [status for status in statuses if not other_owner_of_job(status.attempt)]

    def _cancel(self, statuses: Sequence[Status]) -> set[XPKey]:
        cancelled = cancel_jobs(self.store, statuses, Reason.DROPPED)
        if cancelled:
            sigs = some(status.sig for status in cancelled)
            self.tell(f"Cancelled what the grid has dropped: {sigs}.")
        return {status.key for status in cancelled}

    def _cancel_if_confirmed(self, running: Sequence[Status]) -> set[XPKey]:
        lines = [
            f"  {status.sig}  job {status.job_id or '-'}  {status.name}".rstrip()
            for status in running
        ]
        question = "\n".join(["The grid has dropped these XPs, which are still running:", *lines])
        if not self.confirm(f"{question}\nThis cancels them."):
            self.tell(f"{question}\nThey were left alone: add --yes to cancel them.")
            return set()
        # The question may have been open for so long that some grid wants them again.
        unwanted = self._not_in_other_grids({status.key for status in running}) or set()
        unwanted -= self.keys() or set()
        return self._cancel(self._callers(self._observe(unwanted)))
