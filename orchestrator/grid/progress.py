"""One command's way through a grid that leaves something to decide."""

from ..errors import UsageError, raise_all
from ..experiment.store import Membership
from ..project.grid_names import callers_record
from ..project.project import Project
from ..scheduling.wanted import WantedXP
from ..states.outlook import with_unsigned
from ..states.status import Status
from .options import GridOptions
from .pipeline import Pipeline
from .unfolding import Unfolded, unfold
from .watcher import Watcher


class GridProgress:
    """Keeps the XPs that a grid wants up to date with its decisions.

    Args:
        project: The grid's project.
        name: The grid's name.
        pipeline: Its declarations.
        xps: Those of its XPs that depend on no decision.
        options: The command's options.
    """

    unfolded: Unfolded

    def __init__(
        self,
        project: Project,
        name: str,
        pipeline: Pipeline,
        xps: list[WantedXP],
        options: GridOptions,
    ) -> None:
        self._project, self._pipeline, self._options = project, pipeline, options
        self._record_name = callers_record(project.store, name)
        self._by_key = {wanted.key: wanted for wanted in xps}
        self._recorded: Membership | None = None
        # Nothing is decided yet, since this command may be about to run a candidate again.
        self._unfold(decides=False)
        if not (options.redoes or options.clear or options.replace_done or options.cancel):
            raise_all(self.unfolded.problems)

    @property
    def wanted(self) -> list[WantedXP]:
        return [self._by_key[key] for key in self.unfolded.keys]

    @property
    def error(self) -> UsageError | None:
        """The error for the decisions that a mistake keeps from being made, if any."""
        problems = self.unfolded.problems
        return UsageError("\n".join(problems)) if problems else None

    def _unfold(self, decides: bool) -> None:
        options = self._options
        self.unfolded = unfold(
            self._project,
            self._pipeline,
            self._record_name,
            decides,
            foresees=options.dry_run,
            accepts_drift=options.redoes,
        )
        self._by_key.update((wanted.key, wanted) for wanted in self.unfolded.new)
        for wanted in self.wanted:
            wanted.stays_pruned = wanted.sig in self.unfolded.stays_pruned
            if options.patterns:  # The user has picked them.
                wanted.places = None

    def catch_up(self, watcher: Watcher) -> bool:
        """Take in what has been decided since the last call. Returns whether there was anything."""
        launch, reconciler = watcher.launch, watcher.reconciler
        if launch is None or launch.code is None:
            return False
        if self._recorded is None:  # The project's files may be edited from here on.
            snapshot = launch.code["snapshot"]
            self._project = self._project.as_in(snapshot and self._project.store.snapshot(snapshot))
        recorded = self._project.store.membership(self._record_name)
        if recorded == self._recorded:
            return False
        self._recorded = recorded
        try:
            self._unfold(decides=False)
        except UsageError as error:
            watcher.error = error
        reconciler.whole_grid, reconciler.outlook = self.wanted, self.unfolded.outlook
        reconciler.wanted = [*self.wanted, *reconciler.ancestors]
        return True

    def tend(self, watcher: Watcher) -> list[Status]:
        """Do one round of a watch, and return all the rows of the table."""
        statuses = watcher.tend(range(len(watcher.reconciler.wanted)))
        while self.catch_up(watcher):
            statuses = watcher.tend(range(len(watcher.reconciler.wanted)))
        return with_unsigned(statuses, self.unfolded.outlook)
