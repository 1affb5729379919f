"""Carrying a command's launch on for as long as the command watches."""

from collections.abc import Sequence
from contextlib import suppress

from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.state import State
from ..scheduling.agenda import NEXT_IN_LINE
from ..scheduling.launches import Launch, label_of
from ..scheduling.turns import Note, Turns
from ..states.status import Status
from . import alerts
from .advance import LAUNCHER, WATCHER, advance
from .launching import LaunchMaker, current_launch
from .tail import BYSTANDER, run_advance


class Watcher:
    """Has a launch made, and calls `advance` for it whenever it sees that something is due."""

    def __init__(self, maker: LaunchMaker) -> None:
        self.reconciler = maker.reconciler
        self.launch: Launch | None = None
        self.error: OrchError | None = None
        """What has kept XPs from being submitted, if waiting won't mend that."""
        self._maker = maker
        self._store, self._name = self.reconciler.project.store, self.reconciler.name
        self._reported: set[tuple[str, str]] = set()
        """The label and the token of each job whose end `advance` has been told of."""
        self._tokens: dict[str, str] = {}
        self._warnings: set[str] = set()

    def apply(self) -> list[str]:
        """Submit what is missing, and leave the rest to be carried on. Returns the requests."""
        maker = self._maker
        requests = maker.apply()
        self.launch = maker.carrier.launch if maker.carrier else None
        if maker.needs_advance():
            self._advance(Note(wants_all=True), LAUNCHER)
            self.reconciler.untouched = []
        if warning := maker.warning():
            self.reconciler.tell(warning)
        return requests

    def tend(self, rows: Sequence[int]) -> list[Status]:
        """Submit what has become due, and return the fresh statuses of these rows."""
        wanted_xps = [self.reconciler.wanted[row] for row in rows]
        statuses = self.reconciler.observe(wanted_xps)
        self._tell_of_retries(statuses)
        ready = [status for status in statuses if status.is_waiting and status.state is State.NEW]
        news = [label_of(status.key) for status in ready[:NEXT_IN_LINE]]
        launch = current_launch(self._store, self._name)
        is_behind = bool(launch and launch.problem())
        # Go on until nothing is new. A job that fails in the meantime would otherwise drop out of
        # the watch without its retry.
        while launch and ((news := news + self._newly_ended(statuses, launch)) or is_behind):
            has_taken_turn = self._advance(Note(news))
            statuses = self.reconciler.observe(wanted_xps)
            self._tell_of_retries(statuses, is_known=has_taken_turn)
            launch, news, is_behind = current_launch(self._store, self._name), [], False
        in_launch = set(launch.labels()) if launch and not self.error else set()
        for status in statuses:
            if status.is_waiting and label_of(status.key) not in in_launch:
                status.state, status.reason = State.NEW, None  # Nothing is going to submit it.
        return statuses

    def send_last_alerts(self) -> None:
        """Send what the jobs couldn't, as where compute nodes don't reach the internet."""
        if self.launch is None or not alerts.are_on(self.reconciler.project):
            return
        try:
            # The last job holds the lease until it has tried to tell the end.
            with Turns(self.launch.folder).lease():
                alerts.send_stored(self.reconciler.project, self.launch)
        except OrchError as error:
            self._tell_once(f"warning: {error}")

    @property
    def refusal(self) -> UsageError | None:
        """The error for the XPs that can't be submitted, if there are any."""
        return UsageError(str(self.error)) if self.error else None

    def is_going_on(self) -> bool:
        """Whether the launch, or one that has taken its place, is still being carried on."""
        return not self.error and current_launch(self._store, self._name) is not None

    def _newly_ended(self, statuses: Sequence[Status], launch: Launch) -> list[str]:
        """Return the XPs whose jobs have ended since the last look, if anything may follow."""
        all_matter = launch.code or launch.is_awaited() or alerts.are_on(self.reconciler.project)
        ended = {
            (label_of(status.key), status.attempt.spec.token)
            for status in statuses
            if status.attempt and not (status.live or status.is_waiting)
            if all_matter or status.policy.is_retried
        }
        new = ended - self._reported
        self._reported |= new
        return [label for label, _ in new]

    def _advance(self, note: Note, caller: str = WATCHER) -> bool:
        """Carry the launch on. Returns whether this process did so, and not some job."""
        launch = current_launch(self._store, self._name)
        if launch and launch.code and self.launch and launch.code != self.launch.code:
            run_advance(launch, BYSTANDER, note.ended)  # This process has imported other code.
            return False
        try:
            turn = advance(self._store, self._name, note, caller, self.reconciler.tell)
        except (OSError, RecordError) as error:
            self._tell_once(f"warning: {error}")
            return False
        for problem in turn.errors if turn else []:
            self._tell_once(f"warning: {problem}")  # The other jobs are still worth watching.
            if not isinstance(problem, BackendError):
                self.error = problem
        return turn is not None

    def _tell_of_retries(self, statuses: Sequence[Status], is_known: bool = False) -> None:
        """Say which XPs a job has retried since the last look."""
        for status in statuses:
            attempts, label = status.attempts_of_kind, label_of(status.key)
            last_seen = self._tokens.get(label)
            if attempts:
                self._tokens[label] = attempts[-1].spec.token
            earlier = [attempt for attempt in attempts if attempt.spec.token == last_seen]
            if earlier and not is_known and last_seen != self._tokens[label]:
                with suppress(RecordError):
                    exit_record = earlier[-1].exit_record()
                    if exit_record and exit_record.policy.is_retried:
                        self.reconciler.tell(f"Retrying {status.sig} ({exit_record.reason}).")

    def _tell_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.reconciler.tell(message)
