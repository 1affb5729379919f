from functools import partial
from typing import Annotated

from typer import Argument, Option

from ..errors import UsageError
from ..text import printable, say
from ..util.memory import skip_collections_at_exit
from . import options as o
from .output import exit_for


def grid(
    name: Annotated[
        str | None, Argument(metavar="[NAME|FILE.py]", help="Without one, the grids are listed.")
    ] = None,
    patterns: Annotated[
        list[str] | None,
        Argument(
            help="Handle only the XPs whose name has all of these. '!' negates; numbers pick rows."
        ),
    ] = None,
    backend: o.Backend = None,
    retry: o.Retry = False,
    replace: o.Replace = False,
    replace_done: o.ReplaceDone = False,
    cancel: o.Cancel = False,
    clear: o.Clear = False,
    on_drift: o.OnDrift = None,
    on_stale: o.OnStale = None,
    code: o.Code = None,
    init: Annotated[
        bool,
        Option("--init", help="Make the XPs' folders even in a dry run, so signatures resolve."),
    ] = False,
    dry_run: o.DryRun = False,
    script: o.Script = False,
    yes: o.Yes = False,
    no_monitoring: Annotated[
        bool, Option("--no-monitoring", help="Print the table once and return.")
    ] = False,
    interval: Annotated[
        float | None, Option("--interval", "-i", min=0, max=1440, help="Minutes between updates.")
    ] = None,
    trim: Annotated[
        int | None, Option("--trim", "-T", metavar="ROW", help="Show all XPs at this one's epoch.")
    ] = None,
    trim_last: Annotated[
        bool, Option("--trim-last", "-L", help="Show all XPs at the slowest one's epoch.")
    ] = False,
    folder: Annotated[
        int | None, Option("--folder", "-f", metavar="ROW", help="Print this XP's folder.")
    ] = None,
    log: Annotated[
        int | None, Option("--log", "-l", metavar="ROW", help="Print this XP's log.")
    ] = None,
    tail: Annotated[
        int | None, Option("--tail", "-t", metavar="ROW", help="Follow this XP's log.")
    ] = None,
    gpus: o.Gpus = None,
    partition: o.Partition = None,
    dev: Annotated[bool, Option("--dev", hidden=True)] = False,
    no_git_save: Annotated[
        bool, Option("--no-git-save", help="Take no snapshot: jobs run the live code.")
    ] = False,
    comment: o.Comment = None,
    constraint: o.Constraint = None,
    all_rows: o.AllRows = False,
    as_json: o.AsJson = False,
) -> None:
    """Submit a grid's missing XPs and watch them until they end.

    Safe to run again. Ctrl-C detaches, and the jobs go on.

    \b
    orch grid my_grid
    orch grid my_grid lr=0.01 --retry
    orch grid my_grid --dry-run
    """
    if name is None:
        from ..grid.files import list_grids

        names = list_grids()
        if as_json:
            return o.print_json(names)
        return (
            print("\n".join(map(printable, names)))
            if names
            else say("No grids yet. A grid is a file in grids/.")
        )
    from ..grid.api import Unanswered, run_grid
    from ..grid.expand import pick

    skip_collections_at_exit()
    rows = [row for row in (folder, log, tail) if row is not None]
    if len(rows) + script + as_json > 1:
        raise UsageError("Use only one of --folder, --log, --tail, --script and --json.")
    only_looks = bool(rows) and not (
        retry or replace or replace_done or cancel or clear or on_stale or tail is not None
    )
    slurm = o.slurm_flags(
        gpus=gpus, partition="devlab" if dev else partition, comment=comment, constraint=constraint
    )
    run = partial(run_grid, name, patterns=patterns or [], backend=backend, slurm=slurm)
    if (
        rows and not only_looks
    ):  # A row that doesn't exist must be refused before anything is submitted.
        pick(run(dry_run=True, snapshot=False, silent=True), rows[0])
    try:
        outcome = run(
            retry=retry,
            replace=replace,
            replace_done=replace_done,
            on_drift=on_drift,
            on_stale=on_stale,
            code=code,
            snapshot=not no_git_save,
            cancel=cancel,
            clear=clear,
            init=init,
            dry_run=dry_run or script or only_looks,
            yes=yes,
            monitor=not (no_monitoring or rows),
            interval=interval,
            trim=trim,
            all_rows=all_rows,
            trim_last=trim_last,
            table=not (as_json or rows or script),
            silent=only_looks,
        )
    except Unanswered as error:
        if as_json:
            o.print_records(error.statuses)
        raise
    if as_json:
        o.print_records(outcome)
    elif folder is not None:
        print(pick(outcome, folder).folder)
    elif rows:
        o.print_log(pick(outcome, rows[0]), follow=tail is not None)
    if script or dry_run:
        o.print_requests(outcome.requests, script)
    if not only_looks:
        exit_for(outcome, waited=not (no_monitoring or rows or dry_run or script or cancel))
