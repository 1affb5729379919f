"""`orch ls`."""

import shutil
import sys
from typing import Annotated

from typer import Option

from ...errors import UsageError
from ...text import say
from .. import options
from ..app import command
from ..streams import print_json_list


@command()
def ls(
    targets: options.Targets = None,
    where: options.Where = None,
    sort: Annotated[
        list[str] | None,
        Option("--sort", "-s", metavar="NAME,...", help="Smallest first; -NAME for largest first."),
    ] = None,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=0, help="Show only the first so many rows.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option("--columns", "-c", metavar="NAME,...", help="Show these; +NAME adds to the usual."),
    ] = None,
    best: Annotated[
        bool, Option("--best/--last", help="The metrics of each XP's best epoch, or its last.")
    ] = False,
    mean_over: Annotated[
        list[str] | None,
        Option(metavar="KEY,...", help="Average the XPs that differ only in these settings."),
    ] = None,
    as_json: options.AsJson = False,
    as_csv: options.AsCsv = False,
    as_markdown: Annotated[
        bool, Option("--markdown", "--md", help="Print a Markdown table.")
    ] = False,
) -> None:
    """Find and rank XPs by their settings and metrics.

    A NAME is a setting (optim.lr), a metric (valid.loss, min.valid.loss, step.loss), or one of sig,
    name, state, reason, job_id, epoch, best_epoch, step, created, drift, stale, mixed, grid, tags,
    notes and folder.

    \b
    orch ls my_grid --sort valid.loss --limit 5 --best
    orch ls --where 'optim.lr<1e-3 and state==completed'
    orch ls --mean-over seed --sort -valid.accuracy --csv
    """
    from ...reports.query import catalog
    from ...util.tables import takes_colour

    formats = as_json + as_csv + as_markdown
    if formats > 1:
        raise UsageError(
            "--json, --csv and --markdown each print the whole answer. Use one of them."
        )
    listing = catalog.ls(
        *(targets or ()),
        where=where,
        sort=sort,
        limit=limit,
        columns=columns,
        best=best,
        mean_over=mean_over,
    )
    if as_json:
        print_json_list(listing.records(), len(listing))
    elif as_csv:
        print(listing.to_csv(), end="")
    elif as_markdown:
        print(listing.to_markdown())
    elif listing:
        width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        print(listing.to_text(width, takes_colour(sys.stdout)))
    sys.stdout.flush()
    for note in listing.notes:
        say(note)
    if not listing.total:
        say("No XP meets the condition." if where else "No XPs yet. `orch grid NAME` starts some.")
    elif not formats:
        say(listing.summary)
