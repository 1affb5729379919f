import sys
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from ..text import printable, say
from . import options as o

if TYPE_CHECKING:
    from ..upkeep.garbage import Garbage


def _ask(found: "Garbage") -> list[str]:
    from ..upkeep.cleanup import TITLES, XP_WARNING, amount

    confirmed = []
    for kind, title in TITLES.items():
        if items := found.of_kind(kind):
            say(f"{title}: {amount(items)}.{f' {XP_WARNING}' * (kind == 'xps')} Delete them? [y/N]")
            if sys.stdin.readline().strip().lower() in ("y", "yes"):
                confirmed.append(kind)
    return confirmed


def gc(
    xps: Annotated[bool, Option("--xps", help="XPs in no grid, such as those of `orch run` and `launch`.")] = False,
    checkpoints: Annotated[bool, Option("--checkpoints", help="Old checkpoints of XPs without a job.")] = False,
    snapshots: Annotated[bool, Option("--snapshots", help="Code snapshots that no attempt names.")] = False,
    leftovers: Annotated[bool, Option("--leftovers", help="What killed commands and jobs left behind.")] = False,
    older_than: Annotated[
        str | None, Option(metavar="AGE", help="Only what hasn't changed for this long: 90m, 12h, 30d, 2w.")
    ] = None,
    forget: Annotated[
        list[str] | None, Option(metavar="GRID", help="Let go of the XPs of a grid whose file no longer exists.")
    ] = None,
    dry_run: o.DryRun = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete all that is listed, without asking.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """List what takes space and isn't needed, and delete what you confirm.

    Lists all four kinds unless you choose some. Never deletes what is live, or what another XP continues from.

    \b
    orch gc
    orch gc --checkpoints --snapshots --yes
    orch gc --xps --older-than 30d --dry-run
    """
    from ..upkeep import cleanup

    can_ask = bool(sys.stdin and sys.stdin.isatty())

    def confirm(found: "Garbage") -> list[str]:
        asks = can_ask and not (yes or dry_run)
        if asks or not as_json:
            print(cleanup.listing_text(found), file=sys.stderr if as_json else sys.stdout, flush=True)
        for note in found.notes:
            say(note)
        if found.items and not (yes or can_ask or dry_run):
            say("There is no terminal to ask on. To delete these, add --yes.")
        return _ask(found) if asks else list(cleanup.TITLES) if yes and not dry_run else []

    chosen = {"xps": xps, "checkpoints": checkpoints, "snapshots": snapshots, "leftovers": leftovers}
    kinds = [kind for kind, is_chosen in chosen.items() if is_chosen]
    found = cleanup.gc(kinds, older_than=older_than, forget=forget or [], confirm=confirm)
    if as_json:
        o.print_json(found.record())
    for item in found.items:
        if item.reason:
            say(printable(f"{'error: Could not delete' if item.failed else 'Kept'} {item.path}: {item.reason}."))
    if found.items:
        deleted = [item for item in found.items if item.deleted]
        say(f"Deleted {cleanup.amount(deleted)}." if deleted else "Nothing was deleted.")
    if any(item.failed for item in found.items):
        raise Exit(1)
