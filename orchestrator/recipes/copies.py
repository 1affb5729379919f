"""`orch cp`: copying a named config or a recipe's source, to edit."""

import ast
import importlib.util
import json
import os
from pathlib import Path

from ..errors import UsageError, did_you_mean
from ..project.discovery import find_project
from ..project.project import Project
from ..text import shorten, some
from .catalog import (
    CONFIG_SUFFIXES,
    check_module_name,
    find_config,
    look_up,
    named_configs,
    recipe_names,
    short_names,
)
from .recipe import Recipe
from .sources import DECLARATION, RecipeFile


def _declaration_lines(recipe: Recipe, class_name: str) -> list[str]:
    """Return an ORCH_RECIPE that gives the copy the defaults and the checks of the original."""
    lines = [
        "# orch reads this without running the file, so it must stay a plain dict.",
        f"{DECLARATION} = {{",
        f'    "solver": "{class_name}",',
    ]
    if recipe.option:
        option = json.dumps(recipe.option)
        lines.append(f'    "defaults": {option},  # It starts from this recipe\'s settings.')
    if recipe.overrides:
        lines.append(f'    "overrides": {json.dumps(recipe.overrides, ensure_ascii=False)},')
    lines.append(f'    "distributed": {recipe.distributed},')
    if recipe.check:
        check = json.dumps(recipe.check)
        lines.append(f'    "check": {check},  # None, if you read other data or models.')
    return [*lines, "}"]


def _copied_source(recipe: Recipe) -> bytes:
    """Return the recipe's source, with absolute imports and with an ORCH_RECIPE."""
    if recipe.file is None:
        raise UsageError(
            f"The source of {recipe.name} can't be found. Check its `_target_`, in its config file."
        )
    module, _, class_name = (recipe.solver or "").rpartition(".")
    file = RecipeFile(module, recipe.file)
    lines = importlib.util.decode_source(recipe.file.read_bytes()).rstrip("\n").split("\n")
    for node in ast.walk(file.tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = f"from {'.' * node.level}{node.module or ''} "
            absolute = f"from {file.absolute_module(node)} "
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(relative, absolute, 1)
    if file.declaration is None:
        imports = [node for node in file.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        place = imports[-1].end_lineno if imports else len(lines)
        lines[place:place] = ["", *_declaration_lines(recipe, class_name)]
    return "".join(f"{line}\n" for line in lines).encode()


def _write(path: Path, content: bytes, original: Path | None, force: bool) -> None:
    if original and path.exists() and path.samefile(original):
        raise UsageError(f"{path} is the original itself. Give the copy another name.")
    if os.path.lexists(path) and not force:
        raise UsageError(
            f"{path} exists, so nothing was written. "
            "Give another name, or add --force to replace it."
        )
    for parent in path.parents:
        if os.path.lexists(parent) and not parent.is_dir():
            raise UsageError(
                f"{parent} is a file, so it can't hold {path.name}. Give another place."
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb" if force else "xb") as file:
        file.write(content)


def _destination(to: str, default_name: str) -> Path:
    path = Path(os.path.expanduser(to))
    return path / default_name if path.is_dir() or to.endswith("/") else path


def _copy_config(project: Project, name: str, to: str, force: bool) -> Path:
    configs = named_configs(project)
    config_names = [*configs, *short_names(configs)]
    if name not in config_names:
        hint = did_you_mean(name, [*recipe_names(project), *config_names])
        raise UsageError(
            f"There is no recipe or config {shorten(name)!r}.{hint} `orch recipes` lists them."
        )
    _, config = find_config(project, name, None)
    path = _destination(to, config.name)
    if path.suffix.lower() not in CONFIG_SUFFIXES:
        raise UsageError(
            f"{name} is a config, so its copy must end in .yaml, as in {path.stem}.yaml."
        )
    _write(path, config.read_bytes(), config, force)
    return path


def _copy_source(project: Project, recipe: Recipe, name: str, to: str, force: bool) -> Path:
    stem = Path(name).stem if name.endswith(".py") else name.partition(":")[0].rpartition(".")[2]
    path = _destination(to, f"my_{stem.replace('-', '_')}.py")
    if path.suffix != ".py":
        configs = some(f"{recipe.name}/{config}" for config in recipe.configs)
        hint = f" For settings, copy one of: {configs}." if configs else ""
        raise UsageError(f"{name} is a recipe, so its copy must end in .py.{hint}")
    is_top_level = path.resolve().parent in (project.root, project.root / "src")
    check_module_name(path, (path.stem,), is_top_level)
    _write(path, _copied_source(recipe), recipe.file, force)
    return path


def copy_recipe(
    name: str,
    to: str | os.PathLike[str] | None = None,
    *,
    force: bool = False,
    project: Project | str | os.PathLike[str] | None = None,
) -> Path:
    """Copy a recipe's source or one of its named configs, as `orch cp` does.

    Args:
        name: A recipe, or a config as RECIPE/NAME or NAME.
        to: The file to write, or its folder. By default, the current folder.
        force: Replace the file if it exists.
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        The path of the copy.
    """
    project = find_project(project)
    destination = os.fspath(to or ".")
    recipe = None if name.lower().endswith(CONFIG_SUFFIXES) else look_up(project, name)
    if recipe is None:
        return _copy_config(project, name, destination, force)
    return _copy_source(project, recipe, name, destination, force)
