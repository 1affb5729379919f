"""One command's way through a grid that leaves something to decide."""

from dataclasses import replace

from ..errors import UsageError, raise_all
from ..project.grid_names import callers_record
from ..project.project import Project
from ..scheduling.reconciler import Reconciler
from ..scheduling.wanted import WantedXP
from ..scheduling.watcher import Watcher
from ..states.outlook import with_unsigned
from ..states.status import Status
from .options import GridOptions
from .pipeline import Pipeline
from .unfolding import Unfolded, unfold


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

    def go_on(self, reconciler: Reconciler) -> None:
        """Make the decisions that are due, submit what they give, and record the grid."""
        before, decides = self.unfolded, not self._options.patterns
        self._unfold(decides)
        reconciler.whole_grid, reconciler.outlook = self.wanted, self.unfolded.outlook
        if decides:
            reconciler.wanted = [*self.wanted, *reconciler.ancestors]
        if decides and self.unfolded.new:
            options = replace(self._options, clear=False, replace=False, replace_done=False)
            follower = replace(reconciler, wanted=self.unfolded.new, options=options)
            follower.submitter, follower.on_record = reconciler.submitter, None
            follower.apply()
        elif (before.keys, before.outlook) != (self.unfolded.keys, self.unfolded.outlook):
            reconciler.grid_record.update(self.unfolded.keys, self.unfolded.outlook)

    def tend(self, reconciler: Reconciler, watcher: Watcher) -> list[Status]:
        """Do one round of a watch, and return all the rows of the table."""
        watcher.tend(range(len(reconciler.wanted)))
        self.go_on(reconciler)
        return with_unsigned(watcher.tend(range(len(reconciler.wanted))), self.unfolded.outlook)
