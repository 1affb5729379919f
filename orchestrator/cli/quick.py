"""The plain forms of `orch status`, `orch info` and `orch grid`, without typer.

typer and the pydantic that it loads to check arguments take longer to import than the first two take to run. Any
other form, and every mistake in usage, is left to it.
"""

import sys
from collections.abc import Callable
from functools import partial

from ..text import say
from ..util.memory import collecting_seldom, skip_collections_at_exit
from .output import INTERRUPTED, exit_for, print_json, print_records, print_requests

_GRID_FLAGS = {"--dry-run", "--no-monitoring"}


def show_status(grid: str | None, all_rows: bool, as_json: bool) -> None:
    from ..reports.table import tabulate
    from ..states import lookup

    census = lookup.census(grid)
    if as_json:
        print_records(census)
    elif census:
        tabulate(census.glances, census.read, all_rows=all_rows).print()
    else:
        say(f"No XPs yet. `orch grid {grid or 'NAME'}` starts some.")


def _show_info(sig: str, as_json: bool) -> None:
    from ..project.discovery import find_project
    from ..reports.info import full_record, report
    from ..states import lookup

    project = find_project()
    status = lookup.info(sig, project=project)
    print_json(full_record(status, project)) if as_json else print(report(status, project))


def _run_grid(name: str, dry_run: bool, monitor: bool) -> None:
    skip_collections_at_exit()
    with collecting_seldom():
        from ..grid.api import run_grid

        outcome = run_grid(name, dry_run=dry_run, monitor=monitor)
    if dry_run:
        print_requests(outcome.requests, as_result=False)
    exit_for(outcome, waited=monitor and not dry_run)


def _command(arguments: list[str]) -> Callable[[], None] | None:
    flags = {word for word in arguments[1:] if word.startswith("-")}
    match [word for word in arguments if word not in flags]:
        case ["status", *grid] if len(grid) < 2 and flags <= {"--all", "--json"}:
            return partial(
                show_status, grid[0] if grid else None, "--all" in flags, "--json" in flags
            )
        case ["info", sig] if sig.replace("_", "").isalnum() and flags <= {"--json"}:
            return partial(_show_info, sig, "--json" in flags)
        case ["grid", name] if (
            dashed := {flag.replace("_", "-") for flag in flags}
        ) <= _GRID_FLAGS:
            return partial(_run_grid, name, "--dry-run" in dashed, "--no-monitoring" not in dashed)
    return None


def run(arguments: list[str]) -> bool:
    """False, with nothing done, if the command is not of a plain form."""
    if (
        arguments[:1] not in (["status"], ["info"], ["grid"])
        or (command := _command(arguments)) is None
    ):
        return False
    try:
        command()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    return True
