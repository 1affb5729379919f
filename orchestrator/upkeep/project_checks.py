"""The checks of `orch doctor` on the project: that it composes, and its code and grids load."""

import ast
import importlib.util
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from ..config.compose import Composed, Composer
from ..config.resources import Resources
from ..errors import UsageError, did_you_mean
from ..experiment.config import resolved
from ..experiment.entries import Program
from ..grid.explorer import columns_of
from ..grid.files import grid_code, load_explorer
from ..grid.launcher import Launcher
from ..project.grid_names import grid_files
from ..project.project import Project, make_importable
from ..scheduling.expand import Declared, expand
from ..snapshot.snapshots import check_snapshot
from ..text import count
from ..util.findings import Section

XPS_COMPOSED = 10
"""Of each grid. Composing takes long, and most slips are in all of a grid's XPs."""


def _find_module(name: str) -> ModuleSpec | None:
    """Find a module without importing the packages on the way, which may import torch."""
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec


def _may_bind(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store) or name.id == "globals"


def _names_in(file: Path) -> set[str]:
    """Every name that the file binds, in any scope. One that is missing here is surely missing."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise UsageError(
            f"{file}, line {error.lineno}: {type(error).__name__}: {error.msg}"
        ) from None
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and _may_bind(node):
            names.add(node.id)
    return names


def _locate(target: str, named_by: str) -> str:
    """Say which file has `module.Name` or `module:name`. Raises UsageError if none does."""
    module, _, name = target.rpartition(":" if ":" in target else ".")
    setting = f"{named_by} is {target!r}"
    if not all(module.split(".")):
        raise UsageError(f"{setting}, but must name a module and what is in it: mypkg.train.Name.")
    spec = _find_module(module)
    if spec is None:
        raise UsageError(
            f"{setting}, but there is no module {module!r} in the project or installed."
        )
    if spec.origin and spec.origin.endswith(".py"):
        names = _names_in(Path(spec.origin))
        if not names & {name, "*", "__getattr__", "globals"}:  # The last three may give any name.
            hint = did_you_mean(name, names)
            raise UsageError(f"{setting}, but {spec.origin} has no {name!r}.{hint}")
    return f"{target} is in {spec.origin or module}"


def _check_entry(section: Section, project: Project, composed: Composed | None) -> None:
    make_importable(project.root)
    advice = "Correct the name or the file, or install the package that has it."
    with section.checking("entry point", advice):
        solver = None
        if composed and project.entry.runs_solver:
            solver = resolved(composed.cfg, "solver")
        if program := Program.of_main(project.main):
            if composed:  # Its composer has found it.
                section.ok("entry point", f"{program.text} {project.entry.description}")
        elif project.main:
            section.ok("entry point", _locate(project.main, "[tool.orch] main"))
        elif isinstance(solver, dict) and isinstance(solver.get("_target_"), str):
            section.ok("entry point", _locate(solver["_target_"], "solver._target_"))


def _check_grids(
    section: Section, project: Project, composer: Composer | None, composes: bool
) -> None:
    """Load each grid. With a `composer` it is also run, and if `composes` its first XPs too."""
    files = grid_files(project)
    if not files:
        section.ok("grids", f"none in {project.grids}")
    for name, file in files.items():
        with section.checking("grid", f"Mend {file}. `orch grid {name} --dry-run` tries it again."):
            explorer = load_explorer(project, file)
            if composer is None:
                section.ok("grid", f"{name} loads")
                continue
            launcher = Launcher(project=project)
            with grid_code(file):
                explorer(launcher)
                columns_of(explorer)
            if composes:
                for wanted in expand(project, launcher.declared[:XPS_COMPOSED], {}):
                    owner = project.for_xp(wanted.composed.overrides)
                    owner.require_runnable(wanted.composed, wanted.resources)
            section.ok("grid", f"{name} declares {count(len(launcher.declared), 'XP')}")


def check_project(
    section: Section, project: Project, has_store: bool, asked: Mapping[str, Any]
) -> Resources | None:
    """Check the project, and return the default XP's resources if they can be told.

    Args:
        asked: The `slurm.*` settings that the command's flags give.
    """
    composer, composed, resources = None, None, None
    with section.checking("config", f"Mend the config in {project.config.parent}."):
        composer = project.composer()
        composed = composer.compose([])
        section.ok("config", f"{project.config} composes")
    if composed and composed.missing_group:
        section.ok("settings", f"checked for each XP. {composed.missing_group}")
    elif composer and composed:
        with section.checking("settings", f"Correct these keys in {project.config.parent}."):
            if has_store:
                resources = expand(project, [Declared([])], asked)[0].resources
            else:
                composed.settings(project)
            section.ok("settings", "valid")
    _check_entry(section, project, composed)
    with section.checking("grids", f"Check that {project.grids} can be read."):
        # What is wrong with the defaults has been said once, and isn't repeated for each grid.
        _check_grids(section, project, composer, resources is not None)
    if has_store:
        advice = "Change the files, or [tool.orch.snapshot] in pyproject.toml."
        with section.checking("snapshot", advice):
            check_snapshot(project)
            is_enabled = project.snapshot.enabled
            section.ok("snapshot", "within its limits" if is_enabled else "turned off")
    return resources
