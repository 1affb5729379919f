"""A command's launch: putting it on record as the command submits, and stopping it."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ..backends.environment import job_environment
from ..backends.registry import get_backend
from ..errors import BackendError, OrchError, RecordError
from ..experiment.store import Store
from ..project.project import Project
from ..scheduling.agenda import Agenda
from ..scheduling.carrier import Carrier
from ..scheduling.claims import new_token
from ..scheduling.launches import Launch, LaunchContext, forget_problem, label_of, problems_in
from ..scheduling.orders import SubmitOrder
from ..scheduling.reconciler import Reconciler
from ..scheduling.turns import Turns
from ..states.status import Status
from . import alerts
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
        _dismiss_keeper(project, launch)
    forget_problem(project.store, name)


def _dismiss_keeper(project: Project, launch: Launch) -> None:
    with suppress(OrchError):  # If it does run, it finds nothing to do.
        if keeper := get_backend(project, launch.backend).keeper(launch.folder):
            keeper.dismiss()


@dataclasses.dataclass
class LaunchMaker:
    """Applies a `Reconciler`, and records what that leaves to be carried on."""

    reconciler: Reconciler
    pipeline: Pipeline | None = None
    """The grid's declarations, if they leave anything to decide."""
    is_undecided: bool = False
    """Whether a decision is known to be still to come."""
    has_patterns: bool = False
    """Such a command begins no decisions, and only takes over those that are under way."""

    def __post_init__(self) -> None:
        self._store, self._name = self.reconciler.project.store, self.reconciler.name
        self._turns = Turns(self._store.launches() / self._name)
        self._lease = ExitStack()
        self._has_lease = False

    @property
    def carrier(self) -> Carrier | None:
        """That of the launch, once one has been made."""
        return self.reconciler.submitter.carrier

    def apply(self) -> list[str]:
        """Submit what is missing, and return the requests."""
        reconciler = self.reconciler
        submitter = reconciler.submitter
        runs_tails = submitter.backend.capabilities.runs_tails
        submitter.has_tails = runs_tails and os.environ.get(SWITCH) != "0"
        for problem in problems_in(self._store, self._name):
            reconciler.tell(f"warning: {problem}")
        if reconciler.options.dry_run:
            alerts.check_settings(reconciler.project)
            return reconciler.apply()
        reconciler.on_planned = self._begin
        try:
            with self._lease:  # Meanwhile no job acts on a grid that is half recorded.
                if current_launch(self._store, self._name):
                    self._take_lease()
                return reconciler.apply()
        except (OrchError, KeyboardInterrupt):
            # Jobs that have ended meanwhile, as during a question, have left their news to it.
            launch = current_launch(self._store, self._name)
            if launch and self._turns.have_notes():
                run_advance(launch, BYSTANDER)
            raise

    def needs_advance(self) -> bool:
        """Whether anything may have become due since the XPs were observed."""
        if self.carrier is None:
            return False
        launch = self.carrier.launch
        return bool(launch.code) or launch.is_awaited() or self._turns.have_notes()

    def _take_lease(self) -> None:
        if not self._has_lease:
            self._has_lease = True
            self._lease.enter_context(self._turns.lease())

    def _begin(self, orders: Sequence[SubmitOrder], statuses: Sequence[Status]) -> None:
        """Put the launch on record, unless there is nothing to do or to wait for."""
        reconciler, earlier = self.reconciler, current_launch(self._store, self._name)
        if self.has_patterns and not (earlier and earlier.code):
            self.pipeline, self.is_undecided = None, False
        labels = [label_of(wanted.key) for wanted in reconciler.wanted]
        inherited = self._inherited(earlier, set(labels)) if earlier else []
        has_work = (
            self.is_undecided
            or any(not order.status.is_blocked for order in orders)
            or any(status.live or status.is_waiting for status in statuses)
            or (earlier is not None and (inherited or earlier.is_awaited()))
        )
        try:
            if has_work:
                alerts.check_settings(reconciler.project)
                reconciler.submitter.take_snapshot(orders)
                self._record([*labels, *inherited], earlier)
            elif earlier or problems_in(self._store, self._name):
                stop_launch(reconciler.project, self._name)
        except OSError as error:
            raise BackendError(
                f"The submission can't be written: {error}. Make room, then run again."
            ) from None
        if self.carrier and self.pipeline and orders:
            self.carrier.expect_more(orders[0].resources)

    def _inherited(self, earlier: Launch, own: set[str]) -> list[str]:
        """Return the XPs of an earlier launch that this command neither handles nor drops."""
        reconciler = self.reconciler
        others = [label for label in earlier.labels() if label not in own]
        if reconciler.whole_grid is None:  # They are other stages or modes of the same XP.
            return others
        keys = [*reconciler.kept_keys, *(wanted.key for wanted in reconciler.whole_grid)]
        in_grid = set(map(label_of, keys))
        return [label for label in others if label in in_grid]

    def _record(self, labels: list[str], earlier: Launch | None) -> None:
        project, submitter = self.reconciler.project, self.reconciler.submitter
        backend, pipeline = submitter.backend, self.pipeline
        code = submitter.todays_code if pipeline else None
        launch = Launch(
            name=self._name,
            grid=self.reconciler.record_name,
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
        # Whether a plain grid has ended, nobody has noted, unless a watcher was there to see it.
        if earlier and (earlier.is_awaited() or not earlier.is_unattended):
            launch.run_id, launch.created = earlier.run_id, earlier.created
        context = self._context(code.snapshot if code else None)
        project.claim_store()
        launch.make_folder()
        self._take_lease()
        launch.write(context, pipeline.dump() if pipeline else None)
        submitter.carrier = Carrier(launch, context, backend)
        if earlier and not (launch.is_unattended and backend.is_at(earlier.backend, earlier.place)):
            _dismiss_keeper(project, earlier)
        if pipeline or launch.is_awaited() or alerts.are_on(project):
            submitter.carrier.expect_completions()

    def _context(self, snapshot: str | None) -> LaunchContext:
        reconciler = self.reconciler
        project = reconciler.project.as_in(self._store.snapshot(snapshot) if snapshot else None)
        umask = os.umask(0o077)  # It can't be read without being set.
        os.umask(umask)
        return LaunchContext(
            python=sys.executable,
            umask=umask,
            project=pickle.dumps(project),
            rules={name: getattr(reconciler.options, name) for name in _LASTING_OPTIONS},
            variable_names=list(job_environment()),
            variables=reconciler.submitter.backend.locating_variables(),
        )

    def warning(self) -> str | None:
        """Say why jobs can't be counted on to carry the launch on, if they can't."""
        carrier, reconciler = self.carrier, self.reconciler
        if carrier is None:
            return None
        launch, tally = carrier.launch, reconciler.tally
        if not launch.is_unattended:
            is_to_come = tally.held_back or tally.waiting or self.is_undecided
            return f"The rest is submitted {_ONLY_WATCHED}." if is_to_come else None
        resources = {id(wanted.resources): wanted.resources for wanted in reconciler.wanted}
        has_news = not reconciler.untouched
        with suppress(BackendError):
            asked = list(resources.values())
            # A command that only finds its jobs there need not ask the scheduler again.
            if has_news and (obstacle := carrier.backend.why_jobs_cannot_submit(asked)):
                return (
                    f"warning: Jobs can't submit others here, since {obstacle}. "
                    f"So what waits or is killed goes on {_ONLY_WATCHED}."
                )
        agenda = Agenda.of(launch) if launch.is_current() else Agenda(launch.id)
        if agenda.is_stranded:
            return (
                "warning: The site's submit limit leaves no room for any job. These XPs start once "
                f"another of your jobs in this XP folder has ended, or else {_ONLY_WATCHED}."
            )
        if agenda.ready and not agenda.jobs:
            return (
                "warning: The site's submit limit has room only for the grid's keeper, which "
                "starts these XPs once another place is free. If the limit is a single job, they "
                "start only while this command watches."
            )
        if agenda.waiting and not (agenda.has_keeper or any(agenda.jobs.values())):
            return (
                "warning: No job of this back end will tell when the parents are ready. "
                f"So their children are submitted {_ONLY_WATCHED}."
            )
        if agenda.keeper_refusal:
            return (
                "warning: The site takes no job without GPUs as the grid's keeper: "
                f"{agenda.keeper_refusal} If a job is lost, the rest may go on {_ONLY_WATCHED}."
            )
        return None
