"""`orch gc`, as a function, and its listing as text."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import UsageError, did_you_mean
from ..experiment.grid_names import grid_files
from ..experiment.project import Project, find_project
from ..text import count, printable, shorten, some
from .disk import size_text
from .garbage import KINDS, Choice, Garbage, Item, Lister, total_bytes
from .removal import remove_confirmed

TITLES = {
    "xps": "XPs in no grid",
    "checkpoints": "Old checkpoints",
    "snapshots": "Unused snapshots",
    "leftovers": "Leftovers",
}
XP_WARNING = "These include every XP from `orch run` and `orch launch`, and go with their checkpoints and logs."
_UNITS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}


def _seconds(age: str | None) -> float:
    if age is None:
        return 0.0
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([wdhms]?)", str(age))):
        raise UsageError(f"--older-than is {shorten(str(age))!r}, but must be an age such as 90m, 12h, 30d or 2w.")
    return float(match[1]) * _UNITS[match[2] or "d"]


def _choose(project: Project, kinds: Sequence[str], older_than: str | None, forget: Sequence[str]) -> Choice:
    for kind in kinds:
        if kind not in KINDS:
            raise UsageError(f"gc has no kind {kind!r}.{did_you_mean(kind, KINDS)} Choose from: {', '.join(KINDS)}.")
    if forget and kinds and "xps" not in kinds:
        raise UsageError("--forget lets a grid's XPs go, but XPs are not among the kinds chosen. Add --xps.")
    recorded, files = project.store.grid_names(), grid_files(project)
    for grid in forget:
        if grid in files:
            raise UsageError(f"The grid {grid!r} still has its file, {files[grid]}. Remove that, then forget it.")
        if grid not in recorded:
            raise UsageError(
                f"There is no record of a grid {shorten(grid)!r}.{did_you_mean(grid, recorded)} "
                f"The recorded grids are: {some(recorded, 20) or 'none'}."
            )
    return Choice(kinds or KINDS, _seconds(older_than), list(dict.fromkeys(forget)))


def gc(
    kinds: Sequence[str] = (),
    *,
    older_than: str | None = None,
    forget: Sequence[str] = (),
    dry_run: bool = False,
    yes: bool = False,
    confirm: Callable[[Garbage], Sequence[str]] | None = None,
    project: Project | str | Path | None = None,
) -> Garbage:
    """List what the XP folder holds that nothing needs, and delete what is confirmed.

    `kinds` are some of xps, checkpoints, snapshots and leftovers; by default all. `yes` confirms everything that is
    listed. Otherwise `confirm` gets the listing and returns the kinds to delete. With neither, nothing is deleted.
    """
    project = find_project(project)
    kinds, forget = ([given] if isinstance(given, str) else given for given in (kinds, forget))
    listed = Lister(project, _choose(project, kinds, older_than, forget))
    if not dry_run:
        remove_confirmed(project, listed, KINDS if yes else confirm(listed.found) if confirm else ())
    return listed.found


def _age_text(changed: float) -> str:
    age = max(0.0, time.time() - changed)
    unit = next((unit for unit in "dhm" if age >= _UNITS[unit]), "s")
    return f"{age // _UNITS[unit]:.0f}{unit}"


def amount(items: Sequence[Item]) -> str:
    return f"{count(len(items), 'item')}, {size_text(total_bytes(items))}"


def listing_text(garbage: Garbage) -> str:
    lines = []
    for kind in KINDS:
        if not (items := garbage.of_kind(kind)):
            continue
        lines.append(f"{TITLES[kind]}: {amount(items)}")
        if kind == "xps":
            lines.append(f"  {XP_WARNING}")
        for item in items:
            where = item.path.relative_to(garbage.folder)
            size, age = size_text(item.bytes), _age_text(item.changed)
            lines.append(f"  {size:>10}  {age:>4}  {where}  {shorten(item.note, 100)}".rstrip())
    if garbage.kept:
        lines.append("Kept:")
        lines += [f"  {one.path.relative_to(garbage.folder)}: {shorten(one.reason, 300)}" for one in garbage.kept]
    total = f"Total: {amount(garbage.items)}" if garbage.items else "Nothing to delete"
    return "\n".join(map(printable, [*lines, f"{total} in {garbage.folder}"]))
