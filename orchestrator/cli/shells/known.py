"""A project's grids and signatures, found without Hydra and without running any of its code.

Each source is given what has been typed, and gives words with their descriptions. It need not leave out the others.
"""

import os
import re
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import OrchError

if TYPE_CHECKING:
    from ...experiment.store import Store
    from ...project.project import Project

MAX_DESCRIBED = 200
"""More signatures than this come without their names, which take a file each to read."""
SLURM_SECONDS = 3


class _Unknowable(Exception):
    """Only Hydra or the project's code could tell, or Slurm hasn't answered."""


def _refuse(*_: Any) -> NoReturn:
    raise _Unknowable


def _inert_project() -> "Project":
    """The project, with the two doors to Hydra and to its own code shut."""
    from ...project.discovery import find_project

    project = find_project()
    project.__class__ = type(
        "Inert", (type(project),), {"composer": _refuse, "_imported": property(_refuse)}
    )
    return project


def _written(project: "Project", key: str) -> str | None:
    """One of Dora's settings, where the entry module or a config near it spells it out."""
    in_code = rf"""\bdora\.{key} *= *(?:Path\()?["']([^"'\n]+)["']\)? *$"""
    in_yaml = rf"""^dora:.*\n(?:[ #].*\n|\n)*? +{key}: *["']?([^"'\s]+)"""
    for file in project.files_with_settings():
        with suppress(OSError):
            pattern = in_code if file.suffix == ".py" else in_yaml
            if found := re.search(
                pattern, file.read_text(encoding="utf-8", errors="replace"), re.MULTILINE
            ):
                return re.sub(
                    r"\$\{oc\.env:(\w+)(?:,([^}]*))?\}",
                    lambda m: os.environ.get(m[1], m[2] or ""),
                    found[1],
                )
    return None


def _store() -> "Store":
    from ...experiment.store import Store

    project = _inert_project()
    if not os.environ.get("ORCH_DIR"):
        handler = signal.signal(signal.SIGALRM, _refuse)
        timer = signal.setitimer(signal.ITIMER_REAL, SLURM_SECONDS)
        try:
            _ = (
                project.profile
            )  # With profiles and no ORCH_CLUSTER, this asks Slurm for the cluster's name.
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
    try:
        return project.store
    except _Unknowable:
        return Store(project.root / Path(_written(project, "dir") or "outputs").expanduser())


def safely(source: Callable[[str], dict[str, str]], typed: str) -> dict[str, str]:
    """A broken project has no grids, but its files and flags are still completed."""
    try:
        return source(typed)
    except (OrchError, OSError, _Unknowable):
        return {}


def signatures(typed: str) -> dict[str, str]:
    from ...states.names import name_of

    store = _store()
    names = {sig: "" for sig in store.sigs() if sig.startswith(typed)}
    for sig in names if len(names) <= MAX_DESCRIBED else ():
        with suppress(OrchError):
            if identity := store.xp(sig).stored_identity():
                names[sig] = name_of(identity.delta) or "the defaults"
    return names


def grid_files(typed: str) -> dict[str, str]:
    from ...project import grid_names

    project = _inert_project()
    project.grids = project.guess_grids(_written(project, "grid_package"))
    return dict.fromkeys(grid_names.grid_files(project), "grid")


def recorded_grids(typed: str) -> dict[str, str]:
    return dict.fromkeys(_store().grid_names(), "grid")


def grids(typed: str) -> dict[str, str]:
    return safely(grid_files, typed) | safely(recorded_grids, typed)


def recipes(typed: str) -> dict[str, str]:
    from ...recipes.catalog import recipe_names

    project = _inert_project()
    return dict.fromkeys(recipe_names(project), "recipe") if project.entry.runs_solver else {}


def configs(typed: str, given: Sequence[str] = ()) -> dict[str, str]:
    """The configs of the recipe that is on the line, or else all of them, as RECIPE/NAME."""
    from ...recipes.catalog import look_up, named_configs

    project = _inert_project()
    if not project.entry.runs_solver:
        return {}
    for word in (word for word in given if "=" not in word):
        with suppress(OrchError):
            if recipe := look_up(project, word):
                return dict.fromkeys(recipe.configs, f"config of {recipe.name}")
    return dict.fromkeys(named_configs(project), "config")


def backends(typed: str) -> dict[str, str]:
    from ...backends.registry import backend_names

    return dict.fromkeys(backend_names(), "")


def models(typed: str) -> dict[str, str]:
    from ...planner.catalog import built_in

    return dict.fromkeys(built_in(), "")


def gpus(typed: str) -> dict[str, str]:
    from ...planner.hardware import Hardware

    return dict.fromkeys(Hardware.known_in(Path()).gpus, "")


def interconnects(typed: str) -> dict[str, str]:
    from ...planner.hardware import Hardware

    return dict.fromkeys(Hardware.known_in(Path()).links, "")


def packages(typed: str) -> dict[str, str]:
    inits = [*Path().glob("*/__init__.py"), *Path("src").glob("*/__init__.py")]
    return {init.parent.name: "" for init in inits if init.parent.name.isidentifier()}
