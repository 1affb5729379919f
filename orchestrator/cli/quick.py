"""The plain forms of `orch status` and `orch info`, without typer.

typer and the pydantic that it loads to check arguments take longer to import than these commands take to run. Any
other form, and every mistake in usage, is left to it.
"""

import os
import sys
from collections.abc import Callable
from functools import partial

from ..text import say
from .output import INTERRUPTED, print_json, print_records


def show_status(grid: str | None, all_rows: bool, as_json: bool) -> None:
    from ..tracking import lookup
    from ..tracking.table import tabulate

    census = lookup.census(grid)
    if as_json:
        print_records(census)
    elif census:
        tabulate(census.glances, census.read, all_rows=all_rows).print()
    else:
        say(f"No XPs yet. `orch grid {grid or 'NAME'}` starts some.")


def _show_info(sig: str, as_json: bool) -> None:
    from ..experiment.project import find_project
    from ..tracking import lookup
    from ..tracking.report import full_record, report

    project = find_project()
    status = lookup.info(sig, project=project)
    print_json(full_record(status, project)) if as_json else print(report(status, project))


def _command(arguments: list[str]) -> Callable[[], None] | None:
    flags = {word for word in arguments[1:] if word.startswith("-")}
    match [word for word in arguments if word not in flags]:
        case ["status", *grid] if len(grid) < 2 and flags <= {"--all", "--json"}:
            return partial(show_status, grid[0] if grid else None, "--all" in flags, "--json" in flags)
        case ["info", sig] if sig.replace("_", "").isalnum() and flags <= {"--json"}:
            return partial(_show_info, sig, "--json" in flags)
    return None


def run(arguments: list[str]) -> bool:
    """False, with nothing done, if the command is not of a plain form."""
    if arguments[:1] not in (["status"], ["info"]) or (command := _command(arguments)) is None:
        return False
    try:
        command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # As after `| head`. Python would try the rest again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    return True
