"""Grid files and their names: `grids/lm/sizes.py` is `lm.sizes`."""

import hashlib
import os
from pathlib import Path

from ..errors import UsageError, did_you_mean
from ..experiment.owners import other_owner_of_file, user_name
from ..experiment.store import Membership, Store
from ..text import shorten, some
from .project import Project


def grid_files(project: Project) -> dict[str, Path]:
    """Files and folders whose names start with `_` or `.` are helpers, not grids."""
    files = {
        path.relative_to(project.grids).with_suffix("").parts: path
        for path in project.grids.rglob("*.py")
    }
    return {
        ".".join(parts): files[parts]
        for parts in sorted(files)
        if not any(p[0] in "_." for p in parts)
    }


def _unknown(name: str, known: list[str], project: Project) -> UsageError:
    nested = [other for other in known if other.endswith(f".{name}")]
    hint = f" Did you mean {nested[0]!r}?" if nested else did_you_mean(name, known)
    if inside := [other for other in known if other.startswith(f"{name.rstrip('.')}.")]:
        hint = f" It is a folder of grids: {some(inside, 20)}."
    listing = f" The grids are: {some(known, 20)}." if known else " There are no grids there yet."
    return UsageError(f"There is no grid {shorten(name)!r} in {project.grids}.{hint or listing}")


def find_grid(project: Project, name_or_file: str) -> tuple[str, Path]:
    """The grid's name and file. A file outside the grids folder is named after its path."""
    files = grid_files(project)
    if name_or_file.endswith(".py") and os.path.isfile(name_or_file):
        path = Path(name_or_file).resolve()
        own = (name for name, file in files.items() if file.resolve() == path)
        return next(own, f"{path.stem}-{hashlib.sha1(bytes(path)).hexdigest()[:6]}"), path
    name = name_or_file.removesuffix(".py").replace("/", ".")
    if name not in files:
        if name_or_file.endswith(".py"):
            siblings = [str(file) for file in Path(name_or_file).parent.glob("*.py")]
            hint = did_you_mean(name_or_file, siblings) or did_you_mean(name, files)
            raise UsageError(f"There is no grid file {shorten(name_or_file, 200)!r}.{hint}")
        raise _unknown(name, list(files), project)
    return name, files[name]


def callers_record(store: Store, grid: str) -> str:
    """The name under which the caller's runs of a grid are recorded: GRID@USER if a colleague has run it first.

    Each checkout has its own version of the grid's file, and what one wants must not displace what another does.
    """
    own, records = f"{grid}@{user_name(os.getuid())}", store.folder / "grids"
    return (
        own
        if (records / f"{own}.json").exists() or other_owner_of_file(records / f"{grid}.json")
        else grid
    )


def recorded_grid(project: Project, name_or_file: str) -> Membership:
    """The XPs that a grid wanted when the caller, or else a colleague, last ran it. Its file need not exist."""
    store = project.store
    recorded = store.grid_names()
    by_stem = [name for name in recorded if name[:-6] == f"{name_or_file}-"]
    name = name_or_file.replace("/", ".")
    if name not in recorded:
        if len(by_stem) == 1:
            name = by_stem[0]
        elif name_or_file.endswith(".py") or name in grid_files(project):
            name = find_grid(project, name_or_file)[0]
        else:
            raise _unknown(name, sorted({*recorded, *grid_files(project)}), project)
    return (
        store.membership(callers_record(store, name))
        or store.membership(name)
        or Membership([], [])
    )
