"""Making the XPs that exist match those that are wanted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from ..backends import default_backend, get_backend
from ..backends.base import State
from ..errors import RecordError, UsageError
from ..experiment import drift
from ..experiment.project import Project
from ..experiment.store import Membership
from ..text import count, say, some
from ..tracking.status import Status, observe
from .claims import create_xp
from .expand import Wanted, find_drift
from .plan import DROPPED, Action, Rules, Seen, decide
from .stopping import cancel_jobs, clear_xps, require_known, wait_until_stopped
from .submit import check, submit


def _recent_failures(status: Status) -> int:
    failures = 0
    with suppress(RecordError):
        for attempt in reversed([attempt for attempt in status.attempts if attempt.request.kind == status.kind]):
            failures += 1
            if (pulse := attempt.pulse()) and (pulse.saved_step or 0) > (pulse.first_step or 0):
                break
    return failures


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

    def observe(self) -> list[Status]:
        statuses = observe(self.project.store, [(one.xp, one.kind) for one in self.wanted])
        for one, status in zip(self.wanted, statuses, strict=True):
            status.overrides = status.overrides or one.composed.own_overrides
            status.delta, status.drift = status.delta or one.composed.delta, one.drift
        return statuses

    def look_for_drift(self) -> None:
        for one in self.wanted:
            find_drift(one)
            if not self.dry_run and one.xp.folder.is_dir():
                drift.remember(one.xp, one.drift)

    def init(self) -> None:
        for one in self.wanted:
            create_xp(self.project, one)

    def cancel(self) -> None:
        statuses = self.observe()
        if self.dry_run:
            self.tell(f"Would cancel {count(sum(status.live for status in statuses), 'job')}.")
            return
        cancelled = cancel_jobs(self.project.store, statuses, "by request")
        wait_until_stopped(self.project.store, cancelled)
        self.tell(f"Cancelled {count(len(cancelled), 'job')}.")

    def _clear(self) -> None:
        xps = {one.xp.sig: one.xp for one in self.wanted if one.xp.folder.exists()}
        question = f"--clear deletes {count(len(xps), 'XP')}, with checkpoints and logs: {some(xps)}."
        if xps and not self.confirm(question):
            raise UsageError(f"{question} Nothing was changed. To go ahead without being asked, add --yes.")
        clear_xps(self.project.store, list(xps.values()))
        for one in self.wanted:
            one.drift, one.cleared = {}, True

    def apply(self, clear: bool = False, coming: Sequence[str] = ()) -> list[str]:
        """Submit what is missing. Returns the requests that were sent, or in a dry run would be."""
        project, store = self.project, self.project.store
        backend = get_backend(self.backend_name or default_backend(project), store)
        if clear and self.dry_run:
            raise UsageError("--clear can't be part of a dry run. Leave one out: --clear asks before it deletes.")
        if clear:
            check(project, backend, self.name, list(zip(self.wanted, self.observe(), strict=True)), set(coming))
            self._clear()
        statuses = self.observe()
        actions = [
            decide(Seen(s.state, s.reason, bool(s.drift), _recent_failures(s) if s.reason else 0), self.rules)
            for s in statuses
        ]
        chosen = [index for index, action in enumerate(actions) if action != Action.LEAVE]
        require_known([s for s in statuses if s.attempt and s.attempt.request.backend == backend.name])
        requests = check(project, backend, self.name, [(self.wanted[i], statuses[i]) for i in chosen], set(coming))
        if self.dry_run:
            self.tell(f"Would submit {count(len(chosen), 'XP')} to {backend.name}.")
            return requests
        cancel_jobs(store, [statuses[i] for i in chosen if actions[i] == Action.REPLACE], "replaced")
        # Another launcher may be replacing the same job. It then holds the claim, and there is no point in waiting.
        ending = [i for i in chosen if statuses[i].live]
        for index, stopped in zip(ending, wait_until_stopped(store, [statuses[i] for i in ending]), strict=True):
            before, after = statuses[index].attempt, stopped.attempt
            if before and after and before.request.token == after.request.token:
                statuses[index] = stopped
        pairs = [(self.wanted[index], statuses[index]) for index in chosen]
        submitted = submit(project, backend, self.name, pairs, self.rules.on_drift == "accept")
        self.tell(f"Submitted {count(submitted, 'XP')} to {backend.name}." if submitted else "Nothing to submit.")
        left = [s for s, action in zip(statuses, actions, strict=True) if action == Action.LEAVE and not s.drift]
        if stopped_for_good := [s.sig for s in left if s.state in (State.FAILED, State.CANCELLED)]:
            self.tell(f"Failed or cancelled before, and left alone: {some(stopped_for_good)}. Add --retry to run them.")
        return requests

    def record_grid(self, everything: Sequence[Wanted]) -> None:
        """Remember what the grid wants, and cancel the XPs that it dropped and no other grid wants."""
        store = self.project.store
        wants = [(one.xp.sig, one.kind) for one in everything]
        try:
            before = store.membership(self.name) or Membership([], [])
        except RecordError as error:
            self.tell(f"{error}. XPs dropped from the grid since its last run are left as they are.")
            before = Membership([], [])
        dropped = {*zip(before.sigs, before.kinds, strict=True), *map(tuple, before.dropped)} - set(wants)
        for other in store.grid_names() if dropped else []:
            if other != self.name and (membership := store.membership(other)):
                dropped -= set(zip(membership.sigs, membership.kinds, strict=True))
        live = [
            status for status in observe(store, [(store.xp(s), kind) for s, kind in sorted(dropped)]) if status.live
        ]
        going = [status for status in live if status.state == State.PENDING]
        if self.dry_run:
            if live:
                self.tell(f"Would cancel what the grid has dropped: {some(status.sig for status in live)}.")
            return
        if running := [status for status in live if status.state == State.RUNNING]:
            question = f"The grid has dropped {some(status.sig for status in running)}, still running."
            if self.confirm(f"{question} This cancels them."):
                going += running
            else:
                self.tell(f"{question} They were left alone: add --yes to cancel them.")
        if cancel_jobs(store, going, DROPPED):
            self.tell(f"Cancelled what the grid has dropped: {some(status.sig for status in going)}.")
        left = [[status.sig, status.kind] for status in live if status not in going]
        store.record_membership(self.name, Membership([sig for sig, _ in wants], [kind for _, kind in wants], left))
