import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from ..text import printable, say
from . import options as o

if TYPE_CHECKING:
    from ..upkeep.listing import Garbage


def _ask(found: "Garbage") -> list[str]:
    from ..upkeep.listing import TITLES, amount

    confirmed = []
    for kind, title in TITLES.items():
        if items := found.of_kind(kind):
            say(f"{title}: {amount(items)}. Delete them? [y/N]")
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                confirmed.append(kind)
    return confirmed


def gc(
    targets: Annotated[
        list[str] | None,
        Argument(metavar="[SIG]...", help="XPs to delete, even if they have results."),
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
        Option(metavar="GRID", help="Let go of the XPs of a grid whose file no longer exists."),
    ] = None,
    dry_run: o.DryRun = False,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Delete all that is listed, without asking.")
    ] = False,
    as_json: o.AsJson = False,
) -> None:
    """List what takes space and isn't needed, and delete what you confirm.

    Lists all five kinds unless you choose some. An XP that has results goes only if you name it or it meets --where.
    Never deletes what is live, in a grid or another user's, or what another XP continues from.

    \b
    orch gc
    orch gc --checkpoints --snapshots --yes
    orch gc 3eb9 54bd
    orch gc --where 'state==failed' --older-than 30d --dry-run
    """
    from ..upkeep import cleanup, listing

    can_ask = bool(sys.stdin and sys.stdin.isatty())

    def confirm(found: "Garbage") -> list[str]:
        asks = can_ask and not (yes or dry_run)
        with suppress(
            *[OSError] if yes else []
        ):  # The output may go to the very disk that is to be freed.
            if asks or not as_json:
                print(
                    listing.listing_text(found),
                    file=sys.stderr if as_json else sys.stdout,
                    flush=True,
                )
            for note in found.notes:
                say(note)
        if found.items and not (yes or can_ask or dry_run):
            say("There is no terminal to ask on. To delete these, add --yes.")
        return _ask(found) if asks else list(listing.KINDS) if yes and not dry_run else []

    flags = (xps, replaced, checkpoints, snapshots, leftovers)
    kinds = [kind for kind, is_chosen in zip(listing.KINDS, flags, strict=True) if is_chosen]
    found = cleanup.gc(
        kinds,
        xps=targets or None,
        where=where,
        older_than=older_than,
        forget=forget or [],
        confirm=confirm,
    )
    if as_json:
        o.print_json(found.record())
    for item in found.items:
        if item.reason:
            say(
                printable(
                    f"{'error: Could not delete' if item.failed else 'Kept'} {item.path}: {item.reason}."
                )
            )
    if found.items:
        deleted = [item for item in found.items if item.deleted]
        say(f"Deleted {listing.amount(deleted)}." if deleted else "Nothing was deleted.")
    if any(item.failed for item in found.items):
        raise Exit(1)
