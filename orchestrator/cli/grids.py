"""What `orch grid` and `orch sweep` share: their flags, and what they print and exit with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from ..errors import UsageError
from ..util.memory import skip_collections_at_exit
from . import options
from .launching import LaunchFlags, print_requests
from .streams import INTERRUPTED, print_log, print_records

if TYPE_CHECKING:
    from ..grid.api import Outcome
    from ..states.status import Status


def _row_option(*names: str, help: str) -> Any:
    return Option(*names, metavar="ROW", help=help)


@dataclass
class GridFlags(LaunchFlags):
    """How a grid is submitted, watched and shown."""

    init: Annotated[
        bool,
        Option("--init", help="Make the XPs' folders even in a dry run, so signatures resolve."),
    ] = False
    no_monitoring: Annotated[
        bool, Option("--no-monitoring", help="Print the table once and return.")
    ] = False
    interval: Annotated[
        float | None, Option("--interval", "-i", min=0, max=1440, help="Minutes between updates.")
    ] = None
    trim: Annotated[
        int | None, _row_option("--trim", "-T", help="Show all XPs at this one's epoch.")
    ] = None
    trim_last: Annotated[
        bool, Option("--trim-last", "-L", help="Show all XPs at the slowest one's epoch.")
    ] = False
    folder: Annotated[int | None, _row_option("--folder", "-f", help="Print this XP's folder.")] = (
        None
    )
    log: Annotated[int | None, _row_option("--log", "-l", help="Print this XP's log.")] = None
    tail: Annotated[int | None, _row_option("--tail", "-t", help="Follow this XP's log.")] = None
    all_rows: options.AllRows = False
    as_json: options.AsJson = False


def _has_ended_well(status: "Status") -> bool:
    """Whether the XP has completed, or it or its parent was pruned."""
    is_forgone = status.is_blocked and not status.policy.is_blocked_by_failure
    return status.state.is_settled or is_forgone


def run_and_show(run: Callable[..., "Outcome"], flags: GridFlags, **extra: Any) -> None:
    """Run a grid as the flags ask, print the result, and end with the exit status for it.

    Args:
        run: Takes the keywords of `run_grid`.
        flags: The command's flags.
        extra: More keywords, which the preview of a row does without.
    """
    from ..grid.api import Unanswered
    from ..grid.patterns import pick

    skip_collections_at_exit()
    rows = [row for row in (flags.folder, flags.log, flags.tail) if row is not None]
    if len(rows) + flags.script + flags.as_json > 1:
        raise UsageError("Use only one of --folder, --log, --tail, --script and --json.")
    asks_for_change = any(
        (flags.retry, flags.replace, flags.replace_done, flags.cancel, flags.clear, flags.on_stale)
    )
    only_looks = bool(rows) and flags.tail is None and not asks_for_change
    monitors = not (flags.no_monitoring or rows)

    keywords = flags.keywords() | extra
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
            init=flags.init,
            monitor=monitors,
            interval=flags.interval,
            trim=flags.trim,
            trim_last=flags.trim_last,
            all_rows=flags.all_rows,
            table=not (flags.as_json or rows or flags.script),
            silent=only_looks,
        )
    except Unanswered as error:
        if flags.as_json:
            print_records(error.statuses)
        raise

    if flags.as_json:
        print_records(outcome)
    elif rows and not pick(outcome, rows[0]).sig:
        reason = pick(outcome, rows[0]).reason
        raise UsageError(f"XP number {rows[0]} has no folder or log yet: it is waiting {reason}.")
    elif flags.folder is not None:
        print(pick(outcome, flags.folder).folder)
    elif rows:
        print_log(pick(outcome, rows[0]), follow=flags.tail is not None)
    print_requests(outcome.requests, flags)
    if only_looks:
        return
    if outcome.unresolved:
        raise outcome.unresolved
    if outcome.detached:
        raise Exit(INTERRUPTED)
    if monitors and flags.submits and not all(map(_has_ended_well, outcome)):
        raise Exit(1)
