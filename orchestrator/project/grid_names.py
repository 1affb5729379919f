"""Grid files and their names: `grids/lm/sizes.py` is `lm.sizes`."""

import hashlib
import os
from pathlib import Path

from ..config.builtin import builtin_root
from ..errors import UsageError, did_you_mean
from ..experiment.owners import other_owner_of_file, user_name
from ..experiment.store import Membership, Store
from ..text import shorten, some
from .project import Project

GRID_PACKAGE = "_orch_grids"
"""What a folder of grid files is loaded as."""


def grid_files(project: Project) -> dict[str, Path]:
    """Each grid's file by its name. Files and folders that start with `_` or `.` are no grids."""
    folders = [builtin_root() / "grids", project.grids] if project.builtin else [project.grids]
    files = {
        path.relative_to(folder).with_suffix("").parts: path
        for folder in folders
        for path in folder.rglob("*.py")
    }
    return {
        ".".join(parts): files[parts]
        for parts in sorted(files)
        if not any(part.startswith(("_", ".")) for part in parts)
    }


def _unknown_grid(name: str, known: list[str], project: Project) -> UsageError:
    """The error for a name that is no grid, with the best hint there is."""
    inside = [other for other in known if other.startswith(f"{name.rstrip('.')}.")]
    nested = [other for other in known if other.endswith(f".{name}")]
    if inside:
        hint = f" It is a folder of grids: {some(inside, 20)}."
    elif nested:
        hint = f" Did you mean {nested[0]!r}?"
    elif known:
        hint = did_you_mean(name, known) or f" The grids are: {some(known, 20)}."
    else:
        hint = " There are no grids there yet."
    return UsageError(f"There is no grid {shorten(name)!r} in {project.grids}.{hint}")


def find_grid(project: Project, name_or_file: str) -> tuple[str, Path]:
    """The grid's name and file. A file outside the grids folder is named after its path."""
    files, is_file_name = grid_files(project), name_or_file.endswith(".py")
    if is_file_name and os.path.isfile(name_or_file):
        path = Path(name_or_file).resolve()
        names = (name for name, file in files.items() if file.resolve() == path)
        return next(names, f"{path.stem}-{hashlib.sha1(bytes(path)).hexdigest()[:6]}"), path
    name = name_or_file.removesuffix(".py").replace("/", ".")
    if name in files:
        return name, files[name]
    if not is_file_name:
        raise _unknown_grid(name, [*files, *project.store.sweep_names()], project)
    siblings = [str(file) for file in Path(name_or_file).parent.glob("*.py")]
    hint = did_you_mean(name_or_file, siblings) or did_you_mean(name, files)
    raise UsageError(f"There is no grid file {shorten(name_or_file, 200)!r}.{hint}")


def callers_record(store: Store, grid: str) -> str:
    """The name of the caller's record of a grid: GRID@USER if a colleague has run it first.

    Each checkout has its own version of the grid's file, and none may displace another's XPs.
    """
    with_user, records = f"{grid}@{user_name(os.getuid())}", store.folder / "grids"
    if (records / f"{with_user}.json").exists() or other_owner_of_file(records / f"{grid}.json"):
        return with_user
    return grid


def recorded_name(project: Project, name_or_file: str) -> str:
    """The name that a grid is recorded under. Its file need not exist any more."""
    store, name = project.store, name_or_file.replace("/", ".")
    recorded = store.grid_names()
    if name not in recorded:
        by_stem = [other for other in recorded if other[:-6] == f"{name_or_file}-"]
        if len(by_stem) == 1:
            name = by_stem[0]
        elif name_or_file.endswith(".py") or name in grid_files(project):
            name, _ = find_grid(project, name_or_file)
        else:
            raise _unknown_grid(name, sorted({*recorded, *grid_files(project)}), project)
    return name


def recorded_grid(project: Project, name_or_file: str) -> Membership:
    """The XPs that a grid wanted when the caller, or else a colleague, last ran it."""
    store, name = project.store, recorded_name(project, name_or_file)
    membership = store.membership(callers_record(store, name)) or store.membership(name)
    return membership or Membership([], [])
