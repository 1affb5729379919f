"""Carrying a launch on: one short call that submits what has become due, and returns.

A command that watches, each job's tail and the keeper all make this call. It may be killed at any
moment, or run twice at once: each step is claimed on record, and is worked out anew from the XP
folders the next time.
"""

import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..backends.registry import get_backend
from ..config.resources import Resources
from ..errors import BackendError, OrchError
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..project.clusters import resolve_resources
from ..project.notify import hide_urls
from ..project.project import Project
from ..scheduling import notes
from ..scheduling.agenda import Agenda
from ..scheduling.carrier import Carrier
from ..scheduling.launches import Launch, key_of, label_of
from ..scheduling.leftovers import tidy_up
from ..scheduling.options import SubmitOptions
from ..scheduling.plan import Action
from ..scheduling.repeats import RepeatOrder, is_repeatable, repeat_orders
from ..scheduling.stopping import has_job
from ..scheduling.submit import Submitter, group_by_resources
from ..scheduling.turns import Note, Turns
from ..secrets import envfile
from ..states.status import Status, observe, read_progress
from ..text import count, masked, say
from ..util import records
from . import alerts
from .tail import KEEPER, TAIL

if TYPE_CHECKING:
    from .later_xps import LaterXPs

LAUNCHER, WATCHER = "launcher", "watcher"
"""Callers besides those of `tail`: a command of the user's as it submits, and as it watches."""
MAX_FAILURES = 20
"""After so many failures in a row, which take about two hours, the keeper is dismissed."""
MAX_DELAY_SECONDS = 600
ROOM_SECONDS = 20
_ROOM_PAUSE_SECONDS = 1
_NO_ROOM = (
    "The site's submit limit left no room for any of its jobs. It goes on when another of your "
    "jobs in this XP folder ends, or when you run the command again."
)


class Advance:
    """One turn at a launch, by whoever holds its lease."""

    def __init__(self, launch: Launch, caller: str, tell: Callable[[str], None]) -> None:
        self.launch, self.caller, self.tell = launch, caller, tell
        context = launch.context()
        self.project: Project = context.load_project()
        backend = self.backend = get_backend(self.project, launch.backend)
        is_in_job = caller not in (LAUNCHER, WATCHER)
        self.carrier = Carrier(launch, context, backend, is_in_job)
        self.carrier.expects_more = caller == KEEPER  # It queues the next one last.
        options = SubmitOptions(backend=launch.backend, **context.rules)
        self.submitter = Submitter(self.project, backend, launch.name, options)
        self.submitter.carrier, self.submitter.has_tails = self.carrier, launch.is_unattended
        self.later: LaterXPs | None = None
        if launch.code:
            from . import later_xps  # It imports Hydra, which other launches do without.

            self.later = later_xps.LaterXPs(self.submitter, launch, tell)
        self.agenda = Agenda.of(launch)
        self.seen: dict[str, Status] = {}
        self.errors: list[OrchError] = []
        self.has_submitted = False
        self._own = dict.fromkeys(launch.labels())
        self._unplanned: dict[str, None] = {}
        """The XPs that have been seen since the last step."""
        self._has_seen_all = False
        self._began = time.time()

    @property
    def has_ended(self) -> bool:
        is_undecided = self.later is not None and self.later.is_open
        return self._has_seen_all and self.agenda.is_empty and not (self.errors or is_undecided)

    def run(self, note: Note) -> None:
        """Submit what is due, given this news, and see to it that the rest will follow."""
        if self.backend.place() != self.launch.place:
            raise BackendError(f"It was launched on {self.launch.place}, which is not this place.")
        self._submit_all_due(note)
        if self.has_ended:
            return
        is_standing_in = self.caller == WATCHER and self.carrier.has_keeper
        if self._lacks_room() and (self.caller == KEEPER or is_standing_in):
            self.carrier.dismiss_keeper()  # The pending one may have the only place that there is.
            self._wait_for_room()
        self._keep(note)
        if self.caller == TAIL and self._lacks_room() and not self.carrier.has_keeper:
            self._wait_for_room()
            self._keep(Note())
        self.agenda.store(self.launch)

    def _lacks_room(self) -> bool:
        """Whether the submit limit has left the launch without any job."""
        return bool(self.agenda.ready) and not (self.agenda.jobs or self.errors)

    def _wait_for_room(self) -> None:
        """Try again for a moment, during which jobs that have just ended may still count."""
        deadline = time.monotonic() + ROOM_SECONDS
        while self._lacks_room() and time.monotonic() < deadline and self.launch.is_current():
            time.sleep(_ROOM_PAUSE_SECONDS)
            self._submit_all_due(Note())

    def _submit_all_due(self, note: Note) -> None:
        if note.wants_all or self.agenda.is_outdated:
            self._look_at_all()
        else:
            self._look_at(self.agenda.due(note.ended))
        while True:
            while self._take_step() and not self.errors:
                self._look_at(self.agenda.due([]))
            if self._has_seen_all or self.agenda.jobs or self.agenda.ready:
                return
            self._look_at_all()  # It seems to have ended.

    def _take_step(self) -> bool:
        """Act on what has just been seen. Returns whether more may be due now."""
        labels, self._unplanned = self._unplanned, {}
        if self.later is None:
            return self._submit(labels)
        has_changed = self._submit([label for label in labels if label not in self.agenda.pruned])
        try:
            new = self.later.unfold()
        except OrchError as error:
            self.errors.append(error)
            new = []
        self._own |= dict.fromkeys(self.launch.labels())
        promoted = [label for label in self.agenda.pruned if self.later.is_promoted(label)]
        self._look_at([*map(label_of, new), *promoted])
        self.has_submitted |= bool(new)
        return self._submit(promoted) or has_changed or bool(new)

    # Looking.

    def _look_at_all(self) -> None:
        self.agenda = Agenda(self.launch.id, idle_turns=self.agenda.idle_turns)
        self.agenda.looked_at_all, self._has_seen_all = time.time(), True
        self._look_at(self._own)

    def _look_at(self, labels: Iterable[str]) -> None:
        """Observe these XPs, and the parents that they wait for in other launches."""
        statuses = self._observe(labels)
        awaited = {sig for status in statuses if status.is_waiting for sig in status.waits_for}
        if outside := awaited - self._own_sigs():
            xps = map(self.project.store.xp, outside)
            self._observe(label_of((xp.sig, xp.main_kind())) for xp in xps)

    def _own_sigs(self) -> set[str]:
        return {key_of(label)[0] for label in self._own}

    def _observe(self, labels: Iterable[str]) -> list[Status]:
        store, keys = self.project.store, map(key_of, dict.fromkeys(labels))
        statuses = observe(store, [(store.xp(sig), kind) for sig, kind in keys], metrics=False)
        for status in statuses:
            self._file(label_of(status.key), status)
        return statuses

    def _file(self, label: str, status: Status) -> None:
        """Put an XP in its place on the agenda, or take it off."""
        agenda, is_own = self.agenda, label in self._own
        if is_own:
            self.seen[label], self._unplanned[label] = status, None
        is_waiting = status.is_waiting and not self._needs_a_choice(status)
        is_ours = is_own and is_repeatable(status, self.backend)
        if is_waiting and is_ours and status.reason is Reason.WAITING_FOR_PLACE:
            agenda.forget(label)
            agenda.pruned[label] = None  # Its search says when, as for a promotion.
            return
        if is_waiting and is_ours and status.state is State.NEW:
            if label not in agenda.ready:  # Or else it keeps its place in the line.
                agenda.forget(label)
                agenda.ready[label] = None
            return
        agenda.forget(label)
        if has_job(status):
            is_here = status.attempt and self.backend.was_sent(status.attempt)
            agenda.jobs[label] = status.job_id if is_here else None
        elif is_waiting and is_ours:
            agenda.waiting[label] = status.waits_for
        elif is_waiting and is_own:
            agenda.jobs[label] = None  # Another user's launch is to submit it.
        elif is_ours and status.is_blocked:
            agenda.blocked[label] = status.waits_for
        elif is_own and status.state is State.PRUNED:
            agenda.pruned[label] = None

    def _needs_a_choice(self, status: Status) -> bool:
        return self.submitter.options.on_drift is None and status.xp.has_drift()

    # Submitting.

    def _orders(self, labels: Iterable[str]) -> list[RepeatOrder]:
        statuses = {label: self.seen[label] for label in labels}
        if any(map(self._is_unanswered, statuses.values())):
            return []
        jobless = [status for label, status in statuses.items() if label not in self.agenda.jobs]
        tidy_up(self.project.store, jobless)
        keeps_drift = self.submitter.options.on_drift is not None
        return repeat_orders(jobless, self.backend, self.launch.grid, keeps_drift)

    def _is_unanswered(self, status: Status) -> bool:
        """Whether the scheduler doesn't say what has become of one of the launch's own jobs."""
        return status.state is State.UNKNOWN and status.live and is_repeatable(status, self.backend)

    def _submit(self, labels: Iterable[str]) -> bool:
        """Submit those of these XPs that are due, and return whether any job was queued."""
        orders, submitted = self._orders(labels), 0
        for group in group_by_resources(orders):
            try:
                submitted += self.submitter.submit(group).submitted
            except OrchError as error:  # The back end may well take the other groups.
                self.errors.append(error)
        for order in orders:
            if order.action is Action.RECOVER and order.is_claimed:
                self.tell(notes.retrying(order, has_own_code=bool(order.earlier.spec.snapshot)))
        tried = [label_of(order.status.key) for order in orders if order.is_tried]
        # Whatever a retried parent had blocked is waiting again.
        is_retried = any(order.action is Action.RECOVER for order in orders)
        self._look_at([*tried, *(self.agenda.blocked if is_retried else [])])
        if submitted and any(order.action is Action.SUBMIT for order in orders):
            rest = f"; {len(self.agenda.ready):,} still held back" if self.agenda.ready else ""
            self.tell(f"Submitted {count(submitted, 'more XP')}{rest}.")
        self.has_submitted |= submitted > 0
        return submitted > 0

    # The keeper.

    def _keep(self, note: Note) -> None:
        """Have the keeper wait for the jobs as they are now, if the launch needs one."""
        agenda, carrier = self.agenda, self.carrier
        is_unsettled = any(
            status.reason is Reason.BEING_SUBMITTED or self._is_unanswered(status)
            for status in self.seen.values()
        )
        is_undecided = self.later is not None and self.later.is_open
        is_to_come = agenda.ready or agenda.waiting or is_undecided or self.errors
        is_in_doubt = carrier.is_in_job and (is_unsettled or self._outlasts_its_tail(note))
        if not (is_to_come or is_in_doubt or self.caller == KEEPER or carrier.uses_keeper):
            return
        if self.has_submitted or self.caller == TAIL:
            agenda.idle_turns = 0
        elif self.caller == KEEPER:
            agenda.idle_turns += 1
        # No job's end will tell what has become of a submission whose launcher was killed.
        job_ids = [] if is_unsettled else list(dict.fromkeys(filter(None, agenda.jobs.values())))
        delay = min(MAX_DELAY_SECONDS, 2 * 2 ** min(agenda.idle_turns, 10))
        if job_ids and agenda.idle_turns < 2:
            delay = 0
        agenda.store(self.launch)  # A keeper that has to requeue itself gets no further.
        carrier.keep(self._keepers_resources, job_ids, delay)
        agenda.has_keeper, agenda.keeper_refusal = carrier.has_keeper, carrier.refusal

    def _outlasts_its_tail(self, note: Note) -> bool:
        """Whether a job that has called its tail still seems to hold an XP."""
        statuses = [self.seen.get(label) for label in note.ended if label in self.agenda.jobs]
        attempts = [status.attempt for status in statuses if status and status.attempt]
        return any(attempt.spec.created < self._began for attempt in attempts)

    @cached_property
    def _keepers_resources(self) -> Resources:
        """Those of an XP of the launch, which tell the account and the partition."""
        for status in self.seen.values():
            if status.attempt and self.backend.was_sent(status.attempt):
                return Resources(**status.attempt.spec.resources)
        return resolve_resources({}, self.project.profile, {}, self.project.root)

    # Afterwards.

    def problems(self) -> list[str]:
        """Say what keeps the launch from going on."""
        problems = [*map(str, self.errors), *(self.later.problems if self.later else [])]
        if self.agenda.is_stranded and self.carrier.is_in_job and not problems:
            problems.append(self.carrier.refusal or _NO_ROOM)
        return list(dict.fromkeys(problems))

    def send_alerts(self) -> None:
        statuses = list(self.seen.values())
        try:
            if self.has_ended and alerts.are_on(self.project):
                for status in statuses:
                    read_progress(status)
            alerts.send_due(self.project, self.launch, statuses, self.has_ended)
        except Exception as error:  # Whatever goes wrong with alerts, the grid goes on.
            cause = str(error) if isinstance(error, OrchError) else f"An alert failed: {error!r}"
            self.tell(f"warning: {cause}")
            if self.has_ended:  # Until then, a later turn tries again.
                self.launch.note_problem(cause)


def _take_turn(launch: Launch, note: Note, caller: str, tell: Callable[[str], None]) -> Advance:
    turn = Advance(launch, caller, tell)
    try:
        turn.run(note)
    except (OrchError, OSError) as error:
        turn.errors.append(error if isinstance(error, OrchError) else BackendError(str(error)))
    if problems := turn.problems():
        times = launch.note_problem("\n".join(problems)).times
        if turn.errors and times >= MAX_FAILURES and caller == KEEPER:
            turn.carrier.dismiss_keeper()
    else:
        launch.clear_problem()
    if turn.has_ended and launch.is_current():
        turn.send_alerts()  # Before the launch is gone, since this process may be killed.
        launch.remove()
    if launch.is_cancelled():  # If that came meanwhile, undo what this turn has put in place since.
        launch.remove()
        with suppress(BackendError):
            turn.carrier.dismiss_keeper()
    return turn


def advance(
    store: Store, name: str, note: Note, caller: str, tell: Callable[[str], None] = say
) -> Advance | None:
    """Carry on the caller's launch of this name, or leave the news to whoever is doing so.

    Args:
        store: The XP folder.
        name: The launch's name.
        note: What is new.
        caller: LAUNCHER, WATCHER, TAIL, BYSTANDER or KEEPER.
        tell: Gets a line for each thing that is done.

    Returns:
        The last turn that this call took, if any.
    """
    turns, turn = Turns(store.launches() / name), None
    left = turns.leave(note)

    def is_needless() -> bool:
        if turn:
            return not turns.have_notes()
        # A keeper takes a turn of its own: the holder may have found no room because of its job.
        return not records.exists(left.parent if caller == KEEPER else left)

    while True:
        with turns.lease(is_needless) as is_held:
            if not is_held:
                break
            with turns.reading() as news:
                launch = Launch.read(store, name)
                if launch is None:
                    break
                turn = _take_turn(launch, news, caller, tell)
        if not (turn.has_ended or launch.is_cancelled()):
            turn.send_alerts()
    return turn


def main(folder: str, name: str, caller: str, *ended: str) -> None:
    """Carry a launch on from inside a job. `tail.run_advance` starts this."""
    store = Store(Path(folder))
    launch = Launch.read(store, name)
    if launch is None:
        return
    envfile.load_for_job(Path(launch.project))
    hide_urls(Path(launch.project))
    if launch.code and launch.code["snapshot"]:
        from ..worker.redirect import Redirect
        from ..worker.switch import use_snapshot

        use_snapshot(Redirect(launch.project, str(store.snapshot(launch.code["snapshot"]))))

    def tell(message: str) -> None:
        say(f"{time.strftime('%F %T')} {caller}: {message}")

    advance(store, name, Note(list(ended), wants_all=caller == KEEPER), caller, tell)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception:
        sys.exit(masked(traceback.format_exc()))
