"""`orch grid`."""

from functools import partial
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ...errors import UsageError
from ...experiment.state import State
from ...text import printable, say
from ...util.memory import skip_collections_at_exit
from .. import options
from ..app import command
from ..launching import LaunchFlags, print_requests
from ..shells import known
from ..streams import INTERRUPTED, print_json, print_log, print_records


def _row_option(*names: str, help: str) -> Any:
    return Option(*names, metavar="ROW", help=help)


@command()
def grid(
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME|FILE.py]",
            help="Without one, the grids are listed.",
            autocompletion=known.offer(known.grid_files),
        ),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        Argument(
            help="Handle only the XPs whose name has all of these. '!' negates; numbers pick rows."
        ),
    ] = None,
    *,
    flags: LaunchFlags,
    init: Annotated[
        bool,
        Option("--init", help="Make the XPs' folders even in a dry run, so signatures resolve."),
    ] = False,
    no_monitoring: Annotated[
        bool, Option("--no-monitoring", help="Print the table once and return.")
    ] = False,
    interval: Annotated[
        float | None, Option("--interval", "-i", min=0, max=1440, help="Minutes between updates.")
    ] = None,
    trim: Annotated[
        int | None, _row_option("--trim", "-T", help="Show all XPs at this one's epoch.")
    ] = None,
    trim_last: Annotated[
        bool, Option("--trim-last", "-L", help="Show all XPs at the slowest one's epoch.")
    ] = False,
    folder: Annotated[
        int | None, _row_option("--folder", "-f", help="Print this XP's folder.")
    ] = None,
    log: Annotated[int | None, _row_option("--log", "-l", help="Print this XP's log.")] = None,
    tail: Annotated[int | None, _row_option("--tail", "-t", help="Follow this XP's log.")] = None,
    all_rows: options.AllRows = False,
    as_json: options.AsJson = False,
) -> None:
    """Submit a grid's missing XPs and watch them until they end.

    Safe to run again. Ctrl-C detaches, and the jobs go on.

    \b
    orch grid my_grid
    orch grid my_grid lr=0.01 --retry
    orch grid my_grid --dry-run
    """
    if name is None:
        _list_grids(as_json)
        return
    from ...grid.api import Unanswered, run_grid
    from ...grid.patterns import pick

    skip_collections_at_exit()
    rows = [row for row in (folder, log, tail) if row is not None]
    if len(rows) + flags.script + as_json > 1:
        raise UsageError("Use only one of --folder, --log, --tail, --script and --json.")
    asks_for_change = any(
        (flags.retry, flags.replace, flags.replace_done, flags.cancel, flags.clear, flags.on_stale)
    )
    only_looks = bool(rows) and tail is None and not asks_for_change
    monitors = not (no_monitoring or rows)

    run = partial(run_grid, name, patterns=patterns or [])
    keywords = flags.keywords()
    keywords["dry_run"] |= only_looks
    if rows and not only_looks:
        # A row that doesn't exist is refused before anything is submitted.
        preview = run(
            backend=flags.backend, slurm=flags.slurm(), dry_run=True, snapshot=False, silent=True
        )
        pick(preview, rows[0])
    try:
        outcome = run(
            **keywords,
            init=init,
            monitor=monitors,
            interval=interval,
            trim=trim,
            trim_last=trim_last,
            all_rows=all_rows,
            table=not (as_json or rows or flags.script),
            silent=only_looks,
        )
    except Unanswered as error:
        if as_json:
            print_records(error.statuses)
        raise

    if as_json:
        print_records(outcome)
    elif folder is not None:
        print(pick(outcome, folder).folder)
    elif rows:
        print_log(pick(outcome, rows[0]), follow=tail is not None)
    print_requests(outcome.requests, flags)
    if only_looks:
        return
    if outcome.unresolved:
        raise outcome.unresolved
    if outcome.detached:
        raise Exit(INTERRUPTED)
    if monitors and flags.submits and any(status.state != State.COMPLETED for status in outcome):
        raise Exit(1)


def _list_grids(as_json: bool) -> None:
    from ...grid.files import list_grids

    names = list_grids()
    if as_json:
        print_json(names)
    elif names:
        print("\n".join(map(printable, names)))
    else:
        say("No grids yet. A grid is a file in grids/.")
