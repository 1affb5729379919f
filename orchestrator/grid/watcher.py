"""A command's launch: beginning it, and carrying it on for as long as the command watches."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ..backends.environment import job_environment
from ..backends.registry import get_backend
from ..errors import BackendError, OrchError, RecordError, UsageError
from ..experiment.state import State
from ..experiment.store import Store
from ..project.project import Project
from ..scheduling.agenda import NEXT_IN_LINE, Agenda
from ..scheduling.carrier import Carrier
from ..scheduling.claims import new_token
from ..scheduling.launches import Launch, LaunchContext, label_of, problems_in
from ..scheduling.orders import SubmitOrder
from ..scheduling.reconciler import Reconciler
from ..scheduling.turns import Note, Turns
from ..states.status import Status
from . import alerts
from .advance import advance
from .pipeline import Pipeline
from .tail import BYSTANDER, run_advance

SWITCH = "ORCH_UNATTENDED"
"""With this variable at 0, jobs carry nothing on."""
_LASTING_OPTIONS = ("retry", "on_drift", "on_stale", "code", "snapshot")
_ONLY_WATCHED = "only while this command watches, or when you run it again"


def current_launch(store: Store, name: str) -> Launch | None:
    with suppress(RecordError):
        return Launch.read(store, name)
    return None


def stop_launch(project: Project, name: str) -> None:
    """Have nothing carry on the caller's launch of this name. Its jobs are left as they are."""
    if launch := current_launch(project.store, name):
        launch.remove()
        launch.clear_problem()
        _dismiss_keeper(project, launch)


def _dismiss_keeper(project: Project, launch: Launch) -> None:
    with suppress(OrchError):  # If it does run, it finds nothing to do.
        if keeper := get_backend(project, launch.backend).keeper(launch.folder):
            keeper.dismiss()


class Watcher:
    """Applies a `Reconciler`, and carries through what that has begun.

    Args:
        reconciler: The command's work.
        pipeline: The grid's declarations, if they leave anything to decide.
        is_undecided: Whether a decision is known to be still to come.
    """

    def __init__(
        self, reconciler: Reconciler, pipeline: Pipeline | None = None, is_undecided: bool = False
    ) -> None:
        self.reconciler = reconciler
        self.launch: Launch | None = None
        self.error: OrchError | None = None
        """What has kept XPs from being submitted, if waiting won't mend that."""
        self._pipeline, self._is_undecided = pipeline, is_undecided
        self._store, self._name = reconciler.project.store, reconciler.name
        self._turns = Turns(self._store.launches() / self._name)
        self._lease = ExitStack()
        self._has_lease = False
        self._reported: set[tuple[str, str]] = set()
        """The label and the token of each job whose end `advance` has been told of."""
        self._tokens: dict[str, str] = {}
        self._warnings: set[str] = set()

    # Beginning.

    def apply(self) -> list[str]:
        """Submit what is missing, and leave the rest to be carried on. Returns the requests."""
        reconciler = self.reconciler
        submitter = reconciler.submitter
        runs_tails = submitter.backend.capabilities.runs_tails
        submitter.has_tails = runs_tails and os.environ.get(SWITCH) != "0"
        for problem in problems_in(self._store, self._name):
            reconciler.tell(f"warning: {problem}")
        if reconciler.options.dry_run:
            return reconciler.apply()
        reconciler.on_planned = self._begin
        with self._lease:  # Meanwhile no job acts on a grid that is half recorded.
            if current_launch(self._store, self._name):
                self._take_lease()
            requests = reconciler.apply()
        carrier = submitter.carrier
        if carrier and (self._pipeline or carrier.launch.is_awaited() or self._turns.have_notes()):
            self._advance(Note(wants_all=True))
        if carrier:
            self._say_how_it_goes_on(carrier)
        return requests

    def _take_lease(self) -> None:
        if not self._has_lease:
            self._has_lease = True
            self._lease.enter_context(self._turns.lease())

    def _begin(self, orders: Sequence[SubmitOrder], statuses: Sequence[Status]) -> None:
        """Put the launch on record, unless there is nothing to do or to wait for."""
        reconciler, earlier = self.reconciler, current_launch(self._store, self._name)
        labels = [label_of(wanted.key) for wanted in reconciler.wanted]
        is_partial = len(labels) < len(reconciler.whole_grid or ()) or reconciler.kept_keys
        inherited = self._inherited(earlier) if earlier and is_partial else []
        has_work = (
            self._is_undecided
            or any(not order.status.is_blocked for order in orders)
            or any(status.live or status.is_waiting for status in statuses)
            or (earlier is not None and (inherited or earlier.is_awaited()))
        )
        try:
            if has_work:
                reconciler.submitter.take_snapshot(orders)
                self._record(list(dict.fromkeys([*labels, *inherited])), earlier, is_partial)
            elif earlier:
                stop_launch(reconciler.project, self._name)
        except OSError as error:
            raise BackendError(
                f"The submission can't be written: {error}. Make room, then run again."
            ) from None
        if self.launch and self.launch.code and (carrier := reconciler.submitter.carrier):
            carrier.expect_completions()
            if orders:
                carrier.expect_more(orders[0].resources)

    def _inherited(self, earlier: Launch) -> list[str]:
        """Return the XPs of an earlier launch that the grid still has, chosen now or not."""
        reconciler = self.reconciler
        keys = [*reconciler.kept_keys, *(wanted.key for wanted in reconciler.whole_grid or ())]
        in_grid = set(map(label_of, keys))
        return [label for label in earlier.labels() if label in in_grid]

    def _record(self, labels: list[str], earlier: Launch | None, is_partial: object) -> None:
        reconciler, project = self.reconciler, self.reconciler.project
        submitter = reconciler.submitter
        backend = submitter.backend
        # A command with patterns begins no decisions, and only takes over those under way.
        decides = not is_partial or (earlier is not None and earlier.code is not None)
        pipeline = self._pipeline if decides else None
        code = submitter.todays_code if pipeline else None
        launch = Launch(
            name=self._name,
            grid=reconciler.record_name,
            id=new_token(),
            run_id=new_token(),
            store=str(self._store.folder),
            project=str(project.root),
            backend=backend.name,
            place=backend.place(),
            xps=labels,
            code=dataclasses.asdict(code) if code else None,
            is_unattended=submitter.has_tails,
        )
        if earlier and earlier.is_awaited():  # Of any other, nobody has noted whether it has ended.
            launch.run_id, launch.created = earlier.run_id, earlier.created
        snapshot = self._store.snapshot(code.snapshot) if code and code.snapshot else None
        umask = os.umask(0o077)  # It can't be read without being set.
        os.umask(umask)
        context = LaunchContext(
            python=sys.executable,
            umask=umask,
            project=pickle.dumps(project.as_in(snapshot)),
            rules={name: getattr(reconciler.options, name) for name in _LASTING_OPTIONS},
            variable_names=list(job_environment()),
            variables=backend.locating_variables(),
        )
        project.claim_store()
        launch.make_folder()
        self._take_lease()
        launch.write(context, pipeline.dump() if pipeline else None)
        self.launch = launch
        submitter.carrier = Carrier(launch, context, backend)
        if earlier and (earlier.backend != backend.name or not launch.is_unattended):
            _dismiss_keeper(project, earlier)
        if launch.is_awaited() or alerts.are_on(project):
            submitter.carrier.expect_completions()

    def _say_how_it_goes_on(self, carrier: Carrier) -> None:
        """Say so if jobs can't be counted on to carry the launch on."""
        reconciler, launch = self.reconciler, carrier.launch
        if not launch.is_unattended:
            tally = reconciler.tally
            if tally.held_back or tally.waiting or self._is_undecided:
                reconciler.tell(f"The rest is submitted {_ONLY_WATCHED}.")
            return
        resources = {id(wanted.resources): wanted.resources for wanted in reconciler.wanted}
        obstacle = None
        with suppress(BackendError):
            obstacle = carrier.backend.why_jobs_cannot_submit(list(resources.values()))
        agenda = Agenda.of(launch) if launch.is_current() else Agenda(launch.id)
        if obstacle:
            reconciler.tell(
                f"warning: Jobs can't submit others here, since {obstacle}. "
                f"So what waits or is killed goes on {_ONLY_WATCHED}."
            )
        elif agenda.is_stranded:
            reconciler.tell(
                "warning: The site's submit limit leaves no room for any job. These XPs start once "
                f"another of your jobs in this XP folder has ended, or else {_ONLY_WATCHED}."
            )
        elif agenda.waiting and not (agenda.has_keeper or any(agenda.jobs.values())):
            reconciler.tell(
                "warning: No job of this back end will tell when the parents are ready. "
                f"So their children are submitted {_ONLY_WATCHED}."
            )
        elif carrier.refusal:
            reconciler.tell(
                f"warning: The site takes no job without GPUs to keep the grid going: "
                f"{carrier.refusal} If the last job is lost, the rest goes on {_ONLY_WATCHED}."
            )

    # Watching.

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

    def _advance(self, note: Note) -> bool:
        """Carry the launch on. Returns whether this process did so, and not some job."""
        launch = current_launch(self._store, self._name)
        if launch and launch.code and self.launch and launch.code != self.launch.code:
            run_advance(launch, BYSTANDER, note.ended)  # This process has imported other code.
            return False
        try:
            turn = advance(self._store, self._name, note, tell=self.reconciler.tell)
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
