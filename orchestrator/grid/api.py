"""`orch grid`, `orch launch` and `orch cancel`, as functions."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BackendError, UsageError
from ..experiment.reasons import Reason, Retry
from ..experiment.state import State
from ..project.discovery import find_project
from ..project.grid_names import find_grid
from ..project.shared import overrides_of
from ..reports.display import Statuses
from ..reports.table import Table, build_table
from ..scheduling.apply import Reconciler
from ..scheduling.identify import drift_error, identify, report_equal_configs, report_equivalent_xps
from ..scheduling.plan import Rules
from ..scheduling.questions import ask, ask_or_tell
from ..scheduling.stopping import cancel_jobs, wait_until_stopped
from ..states.lookup import ProjectLike, members
from ..states.staleness import Today
from ..states.status import Status, observe, read_progress
from ..text import say, some
from ..util.progress import no_bars
from .expand import expand, pick, select
from .explorer import Explorer, as_explorer, columns_of
from .files import grid_code, load_explorer
from .launcher import Declared, Launcher
from .monitor import display, watch
from .recipes import ConfigName, resolve_arguments


class Outcome(Statuses):
    """The statuses of the XPs that a command handled."""

    requests: Sequence[str] = ()
    """What was sent to the back end, or in a dry run would be: sbatch scripts on Slurm."""
    unresolved: UsageError | None = None
    """Set if some XPs were left alone because their config or inputs have drifted, or their parent stopped short."""
    detached: bool = False
    """Ctrl-C ended the watching. The jobs go on."""
    tend: Callable[[list[int]], list[Status]]
    """Gives the fresh statuses of some rows, after doing for them what a monitor does."""


class Unanswered(BackendError):
    """Nothing was done, since the scheduler can't be asked. `statuses` has what is known without it."""

    def __init__(self, message: str, statuses: Sequence[Status] = ()) -> None:
        super().__init__(message)
        self.statuses = list(statuses)


def _parent_error(statuses: Sequence[Status]) -> UsageError | None:
    stopped = [status.sig for status in statuses if status.reason is Reason.PARENT_STOPPED]
    return (
        UsageError(f"Not submitted: {some(stopped)}. For each, {Reason.PARENT_STOPPED}.")
        if stopped
        else None
    )


def _reconcile(reconciler: Reconciler, cancel: bool, clear: bool, init: bool) -> Outcome:
    if cancel and clear:
        raise UsageError(
            "--cancel stops the XPs and --clear starts them again. Use one of the two."
        )
    if not clear:
        report_equivalent_xps(reconciler.wanted, reconciler.tell)
    requests = []
    try:
        if cancel:
            reconciler.cancel()
        else:
            requests = reconciler.apply(clear)
    except BackendError as error:
        if any(found.state == State.UNKNOWN for found in reconciler.last_seen):
            for found in reconciler.last_seen:
                read_progress(found)
            raise Unanswered(str(error), reconciler.last_seen) from None
        raise
    if init:
        reconciler.init()
    outcome = Outcome(reconciler.observe())
    outcome.requests, outcome.tend = requests, reconciler.tend
    if not cancel:
        outcome.unresolved = drift_error(reconciler.wanted, reconciler.rules) or _parent_error(
            outcome
        )
    return outcome


def run_grid(
    grid: str | os.PathLike[str] | Explorer | Callable[[Launcher], None],
    name: str | None = None,
    *,
    patterns: Sequence[str] = (),
    backend: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    retry: bool = False,
    replace: bool = False,
    replace_done: bool = False,
    on_drift: str | None = None,
    on_stale: str | None = None,
    code: str | None = None,
    cancel: bool = False,
    clear: bool = False,
    init: bool = False,
    dry_run: bool = False,
    yes: bool = False,
    monitor: bool = True,
    interval: float | None = None,
    trim: int | None = None,
    trim_last: bool = False,
    table: bool = True,
    all_rows: bool = False,
    silent: bool = False,
    snapshot: bool = True,
    project: ProjectLike = None,
) -> Outcome:
    """Submit the XPs of a grid that are missing, watch them until they end, and return their statuses.

    `grid` is a grid's name, its file, or an explorer function, which `name` then names. The other arguments are the
    flags of `orch grid`; `slurm` holds defaults for the grid's `slurm.*` settings. `table=False` keeps stdout clean,
    and `silent` stderr too. With `snapshot=False` the jobs run the project's files as they then are.
    """
    project = find_project(project)
    rules = Rules(
        retry, replace, replace_done, on_drift, on_stale, code or (None if snapshot else "today")
    )
    file: Path | None = None
    if isinstance(grid, str | os.PathLike):
        found, file = find_grid(project, os.fspath(grid))
        explorer, name = load_explorer(project, file), name or found
    else:
        explorer = as_explorer(grid)
        if not name or not re.fullmatch(r"\w[\w.\- ]{0,100}", name):
            raise UsageError(
                f"The grid's name is {name!r}. Give it one of letters and digits: run_grid(explorer, 'sweep')."
            )
    if not dry_run:
        project.prepare_grid(name)
    composer = project.composer()
    launcher = Launcher(composer.groups, project.write_overrides, project)
    with grid_code(file):
        explorer(launcher)
        columns = columns_of(explorer)
    with no_bars(silent):
        everything = expand(project, launcher.declared, slurm or {})
        identify(project, everything, on_drift == "accept" or on_stale == "redo")
    explorer.note_xps(project, everything)
    chosen = select(everything, [patterns] if isinstance(patterns, str) else patterns)
    if trim is not None:
        pick(chosen, trim)
    tell = (lambda message: None) if silent else say
    report_equal_configs(everything, tell)
    reconciler = Reconciler(
        project,
        name,
        list(chosen),
        rules,
        backend,
        dry_run,
        lambda q: yes or ask(q),
        tell,
        everything,
        snapshot,
    )

    def make_table(statuses: list[Status]) -> Table:
        epochs = min((found.epoch for found in statuses), default=None) if trim_last else None
        with grid_code(file):
            return build_table(
                statuses,
                columns,
                explorer.process_xp,
                epochs if trim is None else statuses[trim].epoch,
                all_rows=all_rows,
            )

    try:
        with no_bars(silent):
            outcome = _reconcile(reconciler, cancel, clear, init)
    except Unanswered as error:
        if table and not silent:
            make_table(error.statuses).print()
        raise
    if monitor and not (dry_run or cancel):
        if outcome.unresolved and any(found.live or found.is_waiting for found in outcome):
            tell(str(outcome.unresolved))
        try:
            if failed := [
                row for row, found in enumerate(outcome) if found.policy.retry is Retry.AT_ONCE
            ]:  # Some just now.
                for row, retried in zip(failed, outcome.tend(failed), strict=True):
                    outcome[row] = retried
            with display(make_table, table and not silent) as show:
                watch(outcome.tend, outcome, (lambda statuses: None) if silent else show, interval)
        except KeyboardInterrupt:
            outcome.detached = True
    if table and not silent:
        make_table(outcome).print()
    if outcome.detached:
        tell(
            "Detached; the jobs go on. Run the same command to watch again, or add --cancel to stop them."
        )
    return outcome


def launch(
    overrides: Sequence[str] = (),
    *,
    recipe: str | os.PathLike[str] | None = None,
    config: ConfigName = None,
    from_sig: str | None = None,
    backend: str | None = None,
    slurm: Mapping[str, Any] | None = None,
    retry: bool = False,
    replace: bool = False,
    replace_done: bool = False,
    on_drift: str | None = None,
    on_stale: str | None = None,
    code: str | None = None,
    cancel: bool = False,
    clear: bool = False,
    dry_run: bool = False,
    snapshot: bool = True,
    yes: bool = True,
    project: ProjectLike = None,
) -> Outcome:
    """Submit one XP if it is missing, and return at once. `recipe` and `config` are as for `run`.

    Its status comes first. With `on_stale="redo"`, those of its stale ancestors follow.
    """
    project = find_project(project)
    inherited = overrides_of(project, from_sig) if from_sig is not None else []
    flags = [f"slurm.{key}" for key in slurm or {}]
    overrides = resolve_arguments(
        overrides, config, project, recipe=recipe, inherited=inherited, flags=flags
    )
    [wanted] = expand(project, [Declared(overrides, dict(slurm or {}))], {})
    identify(project, [wanted])
    rules = Rules(
        retry, replace, replace_done, on_drift, on_stale, code or (None if snapshot else "today")
    )
    reconciler = Reconciler(
        project,
        wanted.xp.sig,
        [wanted],
        rules,
        backend,
        dry_run,
        lambda q: yes or ask_or_tell(q),
        snapshot=snapshot,
    )
    return _reconcile(reconciler, cancel, clear, False)


def cancel(*targets: str, project: ProjectLike = None) -> list[Status]:
    """Cancel the jobs of XPs, given by signature, job id or grid, and wait until they have saved and stopped."""
    project = find_project(project)
    store = project.store
    found = observe(store, [(store.xp(sig), kind) for sig, kind in members(targets, project)])
    return Today(project).mark(
        wait_until_stopped(store, cancel_jobs(store, found, Reason.BY_REQUEST))
    )
