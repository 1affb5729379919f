"""Whether the project composes, and whether its code and grids can be found."""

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
from ..grid.explorer import columns_of
from ..grid.files import grid_code, load_explorer
from ..grid.launcher import Launcher
from ..project.grid_names import grid_files
from ..project.project import Project, make_importable
from ..scheduling.expand import Declared, expand
from ..snapshot.code.snapshots import check_snapshot
from ..text import count
from ..util.findings import Section

XPS_COMPOSED = 10
"""Of each grid. Composing takes long, and most slips are in all of a grid's XPs."""


def _find_module(name: str) -> ModuleSpec | None:
    """Unlike importlib's `find_spec`, this doesn't import the packages on the way, which may import torch."""
    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return spec


def _names_in(file: Path) -> set[str]:
    """Every name that the file binds, in any scope, so that one which is missing here is surely missing."""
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
        elif isinstance(node, ast.Name) and (
            isinstance(node.ctx, ast.Store) or node.id == "globals"
        ):
            names.add(node.id)
    return names


def _locate(target: str, named_by: str) -> str:
    module, _, name = target.rpartition(":" if ":" in target else ".")
    if not all(module.split(".")):
        raise UsageError(
            f"{named_by} is {target!r}, but must name a module and what is in it: mypkg.train.Name."
        )
    if (spec := _find_module(module)) is None:
        raise UsageError(
            f"{named_by} is {target!r}, but there is no module {module!r} in the project or installed."
        )
    if spec.origin and spec.origin.endswith(".py"):
        names = _names_in(Path(spec.origin))
        if not names & {name, "*", "__getattr__", "globals"}:
            raise UsageError(
                f"{named_by} is {target!r}, but {spec.origin} has no {name!r}.{did_you_mean(name, names)}"
            )
    return f"{target} is in {spec.origin or module}"


def _check_entry(section: Section, project: Project, composed: Composed | None) -> None:
    make_importable(project.root)
    with section.checking(
        "entry point", "Correct the name or the file, or install the package that has it."
    ):
        solver = (
            resolved(composed.cfg, "solver") if composed and project.entry.runs_solver else None
        )
        if project.main:
            section.ok("entry point", _locate(project.main, "[tool.orch] main"))
        elif isinstance(solver, dict) and isinstance(solver.get("_target_"), str):
            section.ok("entry point", _locate(solver["_target_"], "solver._target_"))


def _check_grids(
    section: Section, project: Project, composer: Composer | None, composes: bool
) -> None:
    files = grid_files(project)
    if not files:
        section.ok("grids", f"none in {project.grids}")
    for name, file in files.items():
        with section.checking("grid", f"Mend {file}. `orch grid {name} --dry-run` tries it again."):
            explorer = load_explorer(project, file)
            if composer is None:
                section.ok("grid", f"{name} loads")
                continue
            launcher = Launcher(composer.groups, project.write_overrides)
            with grid_code(file):
                explorer(launcher)
                columns_of(explorer)
            if composes:
                expand(project, launcher.declared[:XPS_COMPOSED], {})
            section.ok("grid", f"{name} declares {count(len(launcher.declared), 'XP')}")


def check_project(
    section: Section, project: Project, has_store: bool, asked: Mapping[str, Any]
) -> Resources | None:
    """Returns what the default XP asks for, with the command's flags, if that can be told."""
    composer, composed, resources = None, None, None
    with section.checking("config", f"Mend the config in {project.config.parent}."):
        composer = project.composer()
        composed = composer.compose([])
        section.ok("config", f"{project.config} composes")
    if composer and composed:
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
        with section.checking(
            "snapshot", "Change the files, or [tool.orch.snapshot] in pyproject.toml."
        ):
            check_snapshot(project)
            section.ok(
                "snapshot", "within its limits" if project.snapshot.enabled else "turned off"
            )
    return resources
