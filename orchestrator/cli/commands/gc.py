"""`orch gc`."""

import sys
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ...text import printable, say
from .. import options
from ..app import command
from ..shells import known
from ..streams import print_json

if TYPE_CHECKING:
    from ...upkeep.listing import Garbage


@command()
def gc(
    targets: Annotated[
        list[str] | None,
        Argument(
            metavar="[SIG]...",
            help="XPs to delete, even if they have results.",
            autocompletion=options.GRIDS_AND_SIGNATURES,
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        Option(
            "--where",
            "-w",
            metavar="CONDITION",
            help="XPs to delete, even if they have results, as in `orch ls`.",
        ),
    ] = None,
    xps: Annotated[
        bool, Option("--xps", help="XPs that are in no grid and have no results.")
    ] = False,
    replaced: Annotated[
        bool, Option("--replaced", help="Old results that --on-stale redo set aside.")
    ] = False,
    checkpoints: Annotated[
        bool, Option("--checkpoints", help="Old checkpoints of XPs without a job.")
    ] = False,
    snapshots: Annotated[
        bool, Option("--snapshots", help="Code snapshots that no attempt names.")
    ] = False,
    leftovers: Annotated[
        bool, Option("--leftovers", help="What killed commands and jobs left behind.")
    ] = False,
    older_than: Annotated[
        str | None,
        Option(metavar="AGE", help="Only what hasn't changed for this long: 90m, 12h, 30d, 2w."),
    ] = None,
    forget: Annotated[
        list[str] | None,
        Option(
            metavar="GRID",
            help="Let go of the XPs of a grid whose file no longer exists.",
            autocompletion=known.offer(known.recorded_grids),
        ),
    ] = None,
    dry_run: options.DryRun = False,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Delete all that is listed, without asking.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """List what takes space and isn't needed, and delete what you confirm.

    Lists all five kinds unless you choose some. An XP that has results goes only if you name it or
    it meets --where. Never deletes what is live, in a grid or another user's, or what another XP
    continues from.

    \b
    orch gc
    orch gc --checkpoints --snapshots --yes
    orch gc 3eb9 54bd
    orch gc --where 'state==failed' --older-than 30d --dry-run
    """
    from ...upkeep import cleanup, listing

    flags = (xps, replaced, checkpoints, snapshots, leftovers)
    garbage = cleanup.gc(
        [kind for kind, is_chosen in zip(listing.KINDS, flags, strict=True) if is_chosen],
        xps=targets or None,
        where=where,
        older_than=older_than,
        forget=forget or [],
        confirm=partial(_list_and_confirm, yes=yes, dry_run=dry_run, as_json=as_json),
    )
    if as_json:
        print_json(garbage.record())
    for item in garbage.items:
        if item.reason:
            outcome = "error: Could not delete" if item.failed else "Kept"
            say(printable(f"{outcome} {item.path}: {item.reason}."))
    if garbage.items:
        deleted = [item for item in garbage.items if item.deleted]
        say(f"Deleted {listing.amount(deleted)}." if deleted else "Nothing was deleted.")
    if any(item.failed for item in garbage.items):
        raise Exit(1)


def _list_and_confirm(garbage: "Garbage", yes: bool, dry_run: bool, as_json: bool) -> list[str]:
    """Print what was found, and return the kinds of it that are to be deleted."""
    from ...upkeep.listing import KINDS, listing_text

    has_terminal = bool(sys.stdin and sys.stdin.isatty())
    will_ask = has_terminal and not (yes or dry_run)
    # The output may go to the very disk that is to be freed.
    with suppress(OSError) if yes else nullcontext():
        if will_ask or not as_json:
            print(listing_text(garbage), file=sys.stderr if as_json else sys.stdout, flush=True)
        for note in garbage.notes:
            say(note)
    if dry_run:
        return []
    if yes:
        return list(KINDS)
    if will_ask:
        return _ask(garbage)
    if garbage.items:
        say("There is no terminal to ask on. To delete these, add --yes.")
    return []


def _ask(garbage: "Garbage") -> list[str]:
    """Ask about each kind that has items, and return those that the user confirms."""
    from ...upkeep.listing import TITLES, amount

    confirmed = []
    for kind, title in TITLES.items():
        if items := garbage.of_kind(kind):
            say(f"{title}: {amount(items)}. Delete them? [y/N]")
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                confirmed.append(kind)
    return confirmed
