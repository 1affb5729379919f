"""`orch grid` and `orch launch`, as functions."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ..errors import BackendError, UsageError
from ..experiment.state import State
from ..experiment.store import Outlook
from ..project.discovery import find_project
from ..project.grid_names import callers_record, find_grid
from ..project.project import Project
from ..project.shared import overrides_of
from ..reports.display import Statuses
from ..reports.table import Table, build_table
from ..scheduling import notes
from ..scheduling.expand import Declared, expand
from ..scheduling.identify import identify
from ..scheduling.membership import XPKey
from ..scheduling.options import SubmitOptions
from ..scheduling.questions import ask, ask_or_tell
from ..scheduling.reconciler import Reconciler
from ..scheduling.wanted import WantedXP
from ..states.lookup import ProjectLike
from ..states.outlook import decision_notes, with_unsigned
from ..states.status import Status, read_progress
from ..text import count, say
from ..util.progress import no_bars
from .cancelling import wake_others
from .explorer import Explorer, Recollection, as_explorer, columns_of
from .files import grid_code, load_explorer
from .launcher import Launcher
from .launching import LaunchMaker, stop_launch
from .monitor import display, pause, watch
from .options import ConfigName, GridOptions, takes_keywords_of
from .patterns import pick, select
from .pipeline import Pipeline, sign
from .recipe_checks import RecipeChecks
from .sweep_record import stored_sweep
from .watcher import Watcher

if TYPE_CHECKING:
    from .progress import GridProgress

Grid = str | os.PathLike[str] | Explorer | Callable[[Launcher], None]


class Outcome(Statuses):
    """The list of statuses that `run_grid` and `launch` return.

    Attributes:
        grid: The name of the grid, if there is one.
        requests: What was sent to the back end, or in a dry run would be: sbatch scripts on Slurm.
        unresolved: The error for the XPs that were left alone because their config or inputs have
            drifted, or their parent stopped short. None if there are none.
        detached: Whether Ctrl-C ended the watching. The jobs go on.
        tend: Does for some rows what a monitor does, and returns their fresh statuses.
    """

    grid: str | None = None
    requests: Sequence[str] = ()
    unresolved: UsageError | None = None
    detached: bool = False
    tend: Callable[[list[int]], list[Status]]


@dataclass
class DeclaredGrid:
    """A grid whose explorer has run. `Reconciler` describes `kept_keys` and `on_record`."""

    name: str
    xps: list[WantedXP]
    """Those that depend on no decision."""
    explorer: Explorer
    file: Path | None = None
    kept_keys: Sequence[XPKey] = ()
    on_record: Callable[[], None] | None = None
    pipeline: Pipeline = field(default_factory=Pipeline)


class Unanswered(BackendError):
    """Nothing was done, since the scheduler can't be asked. `statuses` has what is known."""

    def __init__(self, message: str, statuses: Sequence[Status] = ()) -> None:
        super().__init__(message)
        self.statuses = list(statuses)


@takes_keywords_of(GridOptions)
def run_grid(
    grid: Grid, name: str | None = None, *, project: ProjectLike = None, **keywords: Any
) -> Outcome:
    """Submit the XPs of a grid that are missing, and watch them until they end.

    Args:
        grid: The name of a grid or a sweep, a grid's file, or an explorer function.
        name: The name to record the grid under. An explorer function needs one.
        project: The project, or a folder in it. By default, that of the current folder.

    Keyword Args:
        patterns: Handle only the XPs that match all of these.
        slurm: A dict of defaults for the grid's `slurm.*` settings.
        backend, snapshot, retry, replace, replace_done, on_drift, on_stale, code, cancel, clear,
            dry_run: As for `launch`.
        yes: Don't ask before deleting an XP or cancelling a running job.
        init: Make the XPs' folders even in a dry run.
        monitor: If false, return once the XPs are submitted.
        interval: Minutes between updates.
        trim: Show all XPs at the epoch of the one in this row.
        trim_last: Show all XPs at the epoch of the slowest.
        all_rows: Show every row of a large table.
        table: If false, print nothing on stdout.
        silent: Print nothing on stderr either.

    Returns:
        The statuses of the XPs. One that has failed or drifted raises nothing: look at each
        `state`, and at the list's `unresolved`.

    Raises:
        UsageError: If the grid or a config is wrong. Nothing has been submitted then.
        BackendError: If the back end refuses the jobs, or can't be asked.
    """
    options = GridOptions(**keywords)
    project = find_project(project)
    if isinstance(grid, str) and (sweep := stored_sweep(project, grid)):
        options.slurm = {**sweep.slurm, **(options.slurm or {})}
        explorer, name, file = Explorer(sweep.declare), name or grid, None
    else:
        explorer, name, file = _load_grid(project, grid, name)
    if not options.dry_run:
        project.prepare_grid(name)
    pipeline, xps = declare_pipeline(project, explorer, file, options)
    declared = DeclaredGrid(name, xps, explorer, file, pipeline=pipeline)
    return reconcile_grid(project, declared, options)


def declare_xps(
    project: Project, explorer: Explorer, file: Path | None, options: GridOptions
) -> list[WantedXP]:
    """Run an explorer, and return its XPs, composed and matched with the stored ones."""
    return declare_pipeline(project, explorer, file, options)[1]


def declare_pipeline(
    project: Project, explorer: Explorer, file: Path | None, options: GridOptions
) -> tuple[Pipeline, list[WantedXP]]:
    """Like `declare_xps`, but also return what is left to decide."""
    launcher = Launcher(project=project)
    with grid_code(file):
        explorer(launcher)
    with no_bars(options.silent):
        return sign(project, launcher, options.slurm or {}, options.redoes)


def reconcile_grid(project: Project, grid: DeclaredGrid, options: GridOptions) -> Outcome:
    """Do to a grid's XPs what the options ask for, watch them, and print their table."""
    tell = (lambda message: None) if options.silent else say
    explorer, file, whole_grid = grid.explorer, grid.file, grid.xps
    memory = explorer if isinstance(explorer, Recollection) else Recollection()
    with grid_code(file):
        columns = columns_of(explorer)
    if options.cancel and not (options.patterns or options.dry_run):
        stop_launch(project, grid.name)  # First, or it might add XPs that are not seen here.
    progress, outlook = None, Outlook()
    if grid.pipeline.has_decisions:
        from .progress import GridProgress  # A plain grid needn't import it.

        progress = GridProgress(project, grid.name, grid.pipeline, grid.xps, options)
        whole_grid, outlook = progress.wanted, progress.unfolded.outlook
    elif not options.dry_run:  # It may have pruned before it was edited.
        project.store.pruning_file(callers_record(project.store, grid.name)).unlink(missing_ok=True)
    explorer.note_xps(project, whole_grid)
    rows = select(with_unsigned(whole_grid, outlook), options.patterns)
    chosen = [row for row in rows if isinstance(row, WantedXP)]
    if options.trim is not None:
        pick(rows, options.trim)  # A wrong row is refused before anything is submitted.
    for note in notes.on_equal_configs(whole_grid):
        tell(note)

    def make_table(statuses: list[Status]) -> Table:
        epochs = _epochs_shown(statuses, options)
        memory.note_table(statuses)
        if progress:
            explorer.note_xps(project, progress.wanted)
        with grid_code(file):
            table = build_table(statuses, columns, explorer.process_xp, epochs, options.all_rows)
        if progress:
            table.notes += decision_notes(project.store, progress.unfolded.outlook)
        return table

    checks = RecipeChecks(project)
    if outlook.unsigned and not options.cancel:  # Not days later, once they are decided.
        for preview in grid.pipeline.previews:
            checks.require_ready(preview, options.snapshot)

    def check_xp(wanted: WantedXP, ranks: int, snapshot: bool) -> None:
        if not options.dry_run:
            memory.require_current()
        checks.require_submittable(wanted, ranks, snapshot)

    if options.init or options.on_stale:  # These store configs and changes without submitting.
        memory.require_current()
    reconciler = Reconciler(project, grid.name, chosen, options, whole_grid, check_xp, ask, tell)
    reconciler.kept_keys, reconciler.on_record = grid.kept_keys, grid.on_record
    reconciler.outlook = outlook
    maker = LaunchMaker(reconciler, has_patterns=bool(options.patterns))
    if progress:
        maker.pipeline, maker.is_undecided = grid.pipeline, progress.unfolded.is_open
    watcher = Watcher(maker)
    try:
        with no_bars(options.silent):
            outcome = _reconcile(watcher, options.init)
    except Unanswered as error:
        if options.table:
            make_table(error.statuses).print()
        raise
    outcome.grid = grid.name
    if progress:
        _follow_decisions(outcome, progress, watcher, rows, make_table, options)
    elif options.monitor:
        _monitor(outcome, make_table, options, memory)
    if not options.cancel:
        drift_error = notes.drift_error(reconciler.wanted, options)
        problem = progress.error if progress else None
        # A dry run has not retried what holds a decision up.
        known = [status for status in outcome if status.sig] if options.dry_run else outcome
        outcome.unresolved = drift_error or problem or watcher.refusal or notes.parent_error(known)
    if options.table:
        make_table(outcome).print()
    memory.keep()
    if outcome.detached:
        tell(
            "Detached; the jobs go on. Run the same command to watch again, "
            "or add --cancel to stop them."
        )
    elif options.monitor:
        watcher.send_last_alerts()
    return outcome


@takes_keywords_of(SubmitOptions)
def launch(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    project: ProjectLike = None,
    yes: bool = True,
    **keywords: Any,
) -> Outcome:
    """Submit one XP if it is missing, and return at once.

    Args:
        overrides: The XP's overrides, as in `["optim.lr=0.01"]`.
        recipe: A recipe's name, its Python file or its module.
        config: A config's name, or a YAML file.
        from_sig: An XP whose overrides come before these.
        project: The project, or a folder in it. By default, that of the current folder.
        yes: If false, `clear` asks first on a terminal.

    Keyword Args:
        backend: The back end's name.
        slurm: A dict of values for the `slurm.*` settings.
        snapshot: If false, the job runs the project's files as they then are.
        retry: Submit the XP again if it has failed or was cancelled.
        replace: Cancel its pending or running job, and submit a new one.
        replace_done: Submit it again although it has completed.
        on_drift: If its defaults have changed: "keep" the frozen config, or "accept" the new one.
        on_stale: If its result is stale: "redo" it, or "keep" it as current.
        code: Which code its saved work goes on with: its "own", or that of "today".
        cancel: Cancel its job, and submit nothing.
        clear: Delete the XP, and start it again.
        dry_run: Say what would be done, and change nothing.

    Returns:
        A list with the XP's status. With `on_stale="redo"`, those of its stale ancestors follow.

    Raises:
        UsageError: If the config is wrong. Nothing has been submitted then.
        BackendError: If the back end refuses the job, or can't be asked.
    """
    from .recipes import resolve_arguments  # It imports Hydra, which `cancel` does without.

    options = SubmitOptions(yes=yes, **keywords)
    project = find_project(project)
    slurm = dict(options.slurm or {})
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    flags = [f"slurm.{key}" for key in slurm]
    overrides = resolve_arguments(
        overrides, config, project, recipe=recipe, inherited=inherited, flags=flags
    )
    [wanted] = expand(project, [Declared(overrides, slurm)], {})
    identify(project, [wanted])
    check_xp = RecipeChecks(project).require_submittable
    reconciler = Reconciler(project, wanted.sig, [wanted], options, None, check_xp, ask_or_tell)
    return _reconcile(Watcher(LaunchMaker(reconciler)))


def _load_grid(project: Project, grid: Grid, name: str | None) -> tuple[Explorer, str, Path | None]:
    """Return a grid's explorer, its name, and its file if it has one."""
    if isinstance(grid, str | os.PathLike):
        default_name, file = find_grid(project, os.fspath(grid))
        load = resolve_name(project.grid_loader) if project.grid_loader else load_explorer
        return load(project, file), name or default_name, file
    if not name or not re.fullmatch(r"\w[\w.\- ]{0,100}", name):
        raise UsageError(
            f"The grid's name is {name!r}. Give it one of letters and digits: "
            "run_grid(explorer, 'sweep')."
        )
    return as_explorer(grid), name, None


def _reconcile(watcher: Watcher, create_folders: bool = False) -> Outcome:
    """Submit or cancel the XPs, and return their statuses afterwards."""
    reconciler = watcher.reconciler
    options, requests = reconciler.options, []
    if not options.clear:
        for note in notes.on_equivalent_xps(reconciler.wanted):
            reconciler.tell(note)
    try:
        if options.cancel:
            reconciler.cancel()
        else:
            requests = watcher.apply()
    except BackendError as error:
        if not any(status.state is State.UNKNOWN for status in reconciler.last_seen):
            raise
        for status in reconciler.last_seen:
            read_progress(status)
        raise Unanswered(str(error), reconciler.last_seen) from None
    if create_folders:
        reconciler.create_folders()
    outcome = Outcome(reconciler.observe(just_seen=reconciler.untouched))
    outcome.requests, outcome.tend = requests, watcher.tend
    if options.cancel and not options.dry_run:
        wake_others(reconciler.project, outcome)
    if not options.cancel:
        drift_error = notes.drift_error(reconciler.wanted, options)
        outcome.unresolved = drift_error or notes.parent_error(outcome)
    return outcome


def _follow_decisions(
    outcome: Outcome,
    progress: "GridProgress",
    watcher: Watcher,
    rows: Sequence[WantedXP | Status],
    make_table: Callable[[list[Status]], Table],
    options: GridOptions,
) -> None:
    """Bring the outcome up to date with the decisions, and with a monitor keep it so."""
    reconciler = watcher.reconciler
    if options.patterns:  # Such a command decides nothing, so its rows stay the same.
        if options.monitor:
            _monitor(outcome, make_table, options, Recollection())
        for number, row in enumerate(rows):
            if isinstance(row, Status):
                outcome.insert(number, row)
        return
    if options.dry_run and (unsigned := progress.unfolded.outlook.unsigned):
        reconciler.tell(f"{count(len(unsigned), 'more XP')} would wait for a decision.")
    progress.catch_up(watcher)
    outcome[:] = with_unsigned(reconciler.observe(), progress.unfolded.outlook)
    try:
        with display(make_table, options.table) if options.monitor else nullcontext() as show:
            started = time.monotonic()
            while show and (watcher.is_going_on() or any(status.live for status in outcome)):
                if not options.silent:
                    show(outcome)
                pause(started, len(outcome), options.interval)
                outcome[:] = progress.tend(watcher)
            if show:  # A job may have ended the launch since the last look.
                outcome[:] = progress.tend(watcher)
    except KeyboardInterrupt:
        outcome.detached = True


def _epochs_shown(statuses: list[Status], options: GridOptions) -> int | None:
    """Return the epoch at which the table cuts the histories, if it does."""
    if options.trim is not None:
        return statuses[options.trim].epoch
    return min((status.epoch for status in statuses), default=None) if options.trim_last else None


def _monitor(
    outcome: Outcome,
    make_table: Callable[[list[Status]], Table],
    options: GridOptions,
    memory: Recollection,
) -> None:
    """Keep the outcome's statuses fresh and on show, until all have ended or Ctrl-C is pressed."""
    has_work = any(status.live or status.is_waiting for status in outcome)
    if outcome.unresolved and has_work and not options.silent:
        say(str(outcome.unresolved))
    # A job that has failed since it was submitted would not be watched, and miss its retry.
    rows = [row for row, status in enumerate(outcome) if status.policy.is_retried]
    if not (rows or has_work):
        return

    def tend(rows: list[int]) -> list[Status]:
        if rows:
            memory.keep()
            memory.run_for_real()  # Now that the table is up, and before the user edits the files.
        return outcome.tend(rows)

    try:
        for row, status in zip(rows, tend(rows), strict=True):
            outcome[row] = status
        with display(make_table, options.table) as show:
            show = (lambda statuses: None) if options.silent else show
            watch(tend, outcome, show, options.interval)
    except KeyboardInterrupt:
        outcome.detached = True
