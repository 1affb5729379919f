"""`orch gc`, as a function."""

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
from .garbage import Choice, Lister
from .listing import KINDS, SECONDS_IN, Garbage
from .removal import remove_confirmed


def _seconds(age: str | None) -> float:
    if age is None:
        return 0.0
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([wdhms]?)", str(age))):
        raise UsageError(
            f"--older-than is {shorten(str(age))!r}, but must be an age such as 90m, 12h, 30d or 2w."
        )
    return float(match[1]) * SECONDS_IN[match[2] or "d"]


def _check_kinds(kinds: Sequence[str], forget: Sequence[str]) -> None:
    for kind in kinds:
        if kind not in KINDS:
            raise UsageError(
                f"gc has no kind {kind!r}.{did_you_mean(kind, KINDS)} Choose from: {', '.join(KINDS)}."
            )
    if forget and kinds and "xps" not in kinds:
        raise UsageError(
            "--forget lets a grid's XPs go, but XPs are not among the kinds chosen. Add --xps."
        )


def _check_forgotten(project: Project, forget: Sequence[str]) -> None:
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
    """The XPs that are named and meet the conditions. None if there are neither names nor conditions."""
    conditions = [where] if isinstance(where, str) else list(where or ())
    if not all(
        str(condition).strip() for condition in conditions
    ):  # As from a shell variable that isn't set.
        raise UsageError(
            "--where is empty, and would match every XP. Give a condition, such as 'state==failed'."
        )
    if xps is None and not conditions:
        return None
    targets = list(flattened([] if xps is None else [xps]))
    if xps is not None and not targets:
        return set()
    return {
        xp.sig
        for xp in matching(targets, conditions, (), project)
        if xp.folder.parent.parent == project.store.folder
    }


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

    `kinds` are some of xps, replaced, checkpoints, snapshots and leftovers; by default all. An XP that has results is
    listed only if `xps` names it (by signature, status or listing) or it meets `where`; the default kind is then xps.
    `yes` confirms everything that is listed. Otherwise `confirm` gets the listing and returns the kinds to delete.
    With neither, nothing is deleted.
    """
    project = find_project(project)
    kinds, forget = ([given] if isinstance(given, str) else given for given in (kinds, forget))
    _check_kinds(kinds, forget)
    _check_forgotten(project, forget)
    seconds, sigs = _seconds(older_than), _chosen_sigs(project, xps, where)
    kinds = kinds or (KINDS if sigs is None else ["xps"])
    listed = Lister(project, Choice(kinds, seconds, list(dict.fromkeys(forget)), sigs))
    if not dry_run:
        remove_confirmed(
            project, listed, KINDS if yes else confirm(listed.found) if confirm else ()
        )
    return listed.found
