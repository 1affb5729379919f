"""`orch gc`: checking its arguments, listing, and deleting what is confirmed."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import UsageError, did_you_mean
from ..experiment.owners import other_owner_of_file
from ..project.discovery import find_project
from ..project.grid_names import grid_files
from ..project.project import Project
from ..reports.query.catalog import matching
from ..reports.query.query import Conditions
from ..reports.targets import Target, flattened
from ..text import shorten, some
from .garbage import GcSelection, Lister
from .listing import KINDS, SECONDS_IN, Garbage
from .removal import remove_confirmed


def gc(
    kinds: Sequence[str] = (),
    *,
    xps: Target | None = None,
    where: Conditions = None,
    older_than: str | None = None,
    forget: Sequence[str] = (),
    dry_run: bool = False,
    yes: bool = False,
    confirm: Callable[[Garbage], Sequence[str]] | None = None,
    project: Project | str | Path | None = None,
) -> Garbage:
    """List what the caller has in the XP folder that nothing needs, and delete what is confirmed.

    Without `yes` or `confirm`, nothing is deleted. An XP that has results is listed only if `xps`
    names it or it meets `where`.

    Args:
        kinds: Some of "xps", "replaced", "checkpoints", "snapshots" and "leftovers". By default
            all, or only "xps" if `xps` or `where` is given.
        xps: The XPs to look at, by signature, status or listing.
        where: Conditions that they must meet, as in `orch ls`.
        older_than: List only what hasn't changed for this long, such as "12h" or "30d".
        forget: Grids whose file is gone, and whose record is no longer to keep their XPs.
        dry_run: Only list, whatever else is given.
        yes: Delete everything that is listed.
        confirm: Gets the listing, and returns the kinds to delete.
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        What was listed and what became of it, and what was kept and why.

    Raises:
        UsageError: If one of these arguments is wrong.
    """
    project = find_project(project)
    kinds, forget = _as_list(kinds), _as_list(forget)
    _check_kinds(kinds, forget)
    _check_forgotten(project, forget)
    seconds = _seconds(older_than)
    sigs = _chosen_sigs(project, xps, where)
    if not kinds:
        kinds = KINDS if sigs is None else ["xps"]
    listed = Lister(project, GcSelection(kinds, seconds, forget, sigs))
    if yes and not dry_run:
        remove_confirmed(project, listed, KINDS)
    elif confirm and not dry_run:
        remove_confirmed(project, listed, confirm(listed.garbage))
    return listed.garbage


def _as_list(given: str | Sequence[str] | None) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))


def _seconds(age: str | None) -> float:
    if age is None:
        return 0.0
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([wdhms]?)", str(age))
    if not match:
        raise UsageError(
            f"--older-than is {shorten(str(age))!r}, "
            "but must be an age such as 90m, 12h, 30d or 2w."
        )
    return float(match[1]) * SECONDS_IN[match[2] or "d"]


def _check_kinds(kinds: Sequence[str], forget: Sequence[str]) -> None:
    for kind in kinds:
        if kind not in KINDS:
            raise UsageError(
                f"gc has no kind {kind!r}.{did_you_mean(kind, KINDS)} "
                f"Choose from: {', '.join(KINDS)}."
            )
    if forget and kinds and "xps" not in kinds:
        raise UsageError(
            "--forget lets a grid's XPs go, but XPs are not among the kinds chosen. Add --xps."
        )


def _check_forgotten(project: Project, forget: Sequence[str]) -> None:
    """Only a grid of the caller's that has a record and no file can be forgotten."""
    recorded, files = project.store.grid_names(), grid_files(project)
    for grid in forget:
        if grid in files:
            raise UsageError(
                f"The grid {grid!r} still has its file, {files[grid]}. Remove that, then forget it."
            )
        if grid not in recorded:
            raise UsageError(
                f"There is no record of a grid {shorten(grid)!r}.{did_you_mean(grid, recorded)} "
                f"The recorded grids are: {some(recorded, 20) or 'none'}."
            )
        for name in (f"{grid}.json", grid):
            if owner := other_owner_of_file(project.store.folder / "grids" / name):
                raise UsageError(
                    f"The grid {grid!r} was last run by {owner}. Ask them to forget it."
                )


def _chosen_sigs(project: Project, xps: Target | None, where: Conditions) -> set[str] | None:
    """The XPs that are named and meet the conditions. None if neither are given."""
    conditions = _as_list(where)
    if not all(str(condition).strip() for condition in conditions):  # As from an unset variable.
        raise UsageError(
            "--where is empty, and would match every XP. Give a condition, such as 'state==failed'."
        )
    if xps is None and not conditions:
        return None
    targets = [] if xps is None else list(flattened([xps]))
    if xps is not None and not targets:
        return set()
    matches = matching(targets, conditions, (), project)
    return {xp.sig for xp in matches if xp.folder.parent.parent == project.store.folder}
