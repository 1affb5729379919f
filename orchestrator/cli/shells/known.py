"""What Tab offers as values: a project's grids, signatures and recipes, and orch's own names.

They are found without Hydra and without running any of the project's code. Each function here that
takes `typed` is a `Source`, and imports what it needs when it is asked.
"""

import os
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from typer import Context

from ...errors import OrchError

if TYPE_CHECKING:
    from ...experiment.store import Store
    from ...project.project import Project

Words = dict[str, str]
"""Candidates, each with its description, which may be empty."""
Source = Callable[[str], Words]
"""Gives the candidates for what has been typed. It need not leave out those that don't match."""

MAX_DESCRIBED = 200
"""More signatures than this come without their names, which take a file each to read."""
SLURM_SECONDS = 3


class _Unknowable(Exception):
    """Only Hydra or the project's code could tell, or Slurm hasn't answered."""


def _give_up(*_: Any) -> NoReturn:
    raise _Unknowable


def _ask(sources: Sequence[Source], typed: str) -> Words:
    """Merge the sources' candidates. One that fails, as in a broken project, just has none."""
    words: Words = {}
    for source in sources:
        with suppress(OrchError, OSError, _Unknowable):
            words |= source(typed)
    return words


def offer(*sources: Source) -> Callable[[str], list[tuple[str, str]]]:
    """Return the `autocompletion` of a parameter that takes what these sources give."""
    return lambda incomplete: list(_ask(sources, incomplete).items())


def offer_configs(ctx: Context, incomplete: str) -> list[tuple[str, str]]:
    """The `autocompletion` of --config, which depends on the recipe that is on the line."""
    return offer(partial(configs, arguments=ctx.args))(incomplete)


def offer_sweep_targets(ctx: Context, incomplete: str) -> list[tuple[str, str]]:
    """The `autocompletion` of a sweep's arguments, of which only the first names its code."""
    return [] if ctx.args else offer(recipes, python_files)(incomplete)


def _inert_project() -> "Project":
    """Return the project, changed so that it gives up where it would load Hydra or its own code."""
    from ...project.discovery import find_project

    project = find_project()
    refusals = {"composer": _give_up, "_imported": property(_give_up)}
    project.__class__ = type("Inert", (type(project),), refusals)
    return project


def _written_setting(project: "Project", key: str) -> str | None:
    """Return one of Dora's settings, if the entry module or a config near it spells it out."""
    from ...experiment.config import read_config_file, value_at

    in_python = rf"""\bdora\.{key} *= *(?:Path\()?["']([^"'\n]+)["']\)? *$"""
    for file in project.files_with_settings():
        with suppress(OSError, OrchError, ValueError):
            if file.suffix == ".py":
                text = file.read_text(encoding="utf-8", errors="replace")
                match = re.search(in_python, text, re.M)
                value = match and match[1]
            else:
                value = value_at(read_config_file(file)[1], f"dora.{key}")
            if isinstance(value, str):
                return _with_environment(value)
    return None


def _with_environment(text: str) -> str:
    """Fill in each `${oc.env:NAME,DEFAULT}`."""
    pattern = r"\$\{oc\.env:(\w+)(?:,([^}]*))?\}"
    return re.sub(pattern, lambda match: os.environ.get(match[1], match[2] or ""), text)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    handler = signal.signal(signal.SIGALRM, _give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _store() -> "Store":
    """Return the project's XP folder, or the likeliest one if only its code could tell."""
    from ...experiment.store import Store

    project = _inert_project()
    if not os.environ.get("ORCH_DIR"):
        # With profiles and no ORCH_CLUSTER, this asks Slurm for the cluster's name.
        with _time_limit(SLURM_SECONDS):
            _ = project.profile
    try:
        return project.store
    except _Unknowable:
        folder = Path(_written_setting(project, "dir") or "outputs")
        return Store(project.root / folder.expanduser())


def signatures(typed: str) -> Words:
    """The XPs' signatures, with their names."""
    from ...states.names import name_of

    store = _store()
    names = {sig: "" for sig in store.sigs() if sig.startswith(typed)}
    if len(names) > MAX_DESCRIBED:
        return names
    for sig in names:
        with suppress(OrchError):
            if identity := store.xp(sig).stored_identity():
                names[sig] = name_of(identity.delta) or "the defaults"
    return names


def grid_files(typed: str) -> Words:
    """The grids that have a file."""
    from ...project import grid_names

    project = _inert_project()
    project.grids = project.guess_grids(_written_setting(project, "grid_package"))
    return dict.fromkeys(grid_names.grid_files(project), "grid")


def recorded_grids(typed: str) -> Words:
    """The grids that have run, even if their file is gone."""
    return dict.fromkeys(_store().grid_names(), "grid")


def sweeps(typed: str) -> Words:
    """The grids that are sweeps."""
    return dict.fromkeys(_store().sweep_names(), "sweep")


def grids(typed: str) -> Words:
    return _ask([grid_files, recorded_grids], typed)


def recipes(typed: str) -> Words:
    from ...recipes.catalog import recipe_names

    project = _inert_project()
    return dict.fromkeys(recipe_names(project), "recipe") if project.entry.runs_solver else {}


def configs(typed: str, arguments: Sequence[str] = ()) -> Words:
    """The configs of the recipe that is among the arguments, or else all, as RECIPE/NAME."""
    from ...recipes.catalog import look_up, named_configs

    project = _inert_project()
    if not project.entry.runs_solver:
        return {}
    for word in arguments:
        with suppress(OrchError):
            if "=" not in word and (recipe := look_up(project, word)):
                return dict.fromkeys(recipe.configs, f"config of {recipe.name}")
    return dict.fromkeys(named_configs(project), "config")


def backends(typed: str) -> Words:
    from ...backends.registry import backend_names

    return dict.fromkeys(backend_names(), "")


def models(typed: str) -> Words:
    """The models that the planner knows."""
    from ...planner.catalog import built_in

    return dict.fromkeys(built_in(), "")


def gpus(typed: str) -> Words:
    """The kinds of GPU that the planner knows."""
    from ...planner.hardware import Hardware

    return dict.fromkeys(Hardware.known_in(Path()).gpus, "")


def interconnects(typed: str) -> Words:
    """The links between nodes that the planner knows."""
    from ...planner.hardware import Hardware

    return dict.fromkeys(Hardware.known_in(Path()).links, "")


def python_files(typed: str) -> Words:
    """The Python files in this folder."""
    return {file.name: "" for file in Path().glob("*.py")}


def packages(typed: str) -> Words:
    """The Python packages in this folder and in `src/`."""
    inits = [*Path().glob("*/__init__.py"), *Path("src").glob("*/__init__.py")]
    return {init.parent.name: "" for init in inits if init.parent.name.isidentifier()}
