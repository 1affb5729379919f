"""`orch cp`: a named config or a recipe's source, to edit."""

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
)
from .sources import DECLARATION, Recipe, Source


def _declaration(recipe: Recipe, solver: str) -> str:
    check = json.dumps(recipe.check) if recipe.check else None
    lines = [
        "# orch reads this without running the file, so it must stay a plain dict.",
        f"{DECLARATION} = {{",
        f'    "solver": "{solver}",',
        *[
            f'    "defaults": {json.dumps(recipe.option)},  # It starts from this recipe\'s settings.'
        ]
        * bool(recipe.option),
        *[f'    "overrides": {json.dumps(recipe.overrides, ensure_ascii=False)},']
        * bool(recipe.overrides),
        f'    "distributed": {recipe.distributed},',
        *[f'    "check": {check},  # None, if you read other data or models.'] * bool(check),
        "}",
    ]
    return "".join(f"{line}\n" for line in lines)


def _source_of(recipe: Recipe, project: Project) -> bytes:
    """With absolute imports, and with a declaration of what the original is."""
    if recipe.file is None:
        raise UsageError(
            f"The source of {recipe.name} can't be found. Check its `_target_`, in its config file."
        )
    module, _, solver = (recipe.solver or "").rpartition(".")
    source = Source(module, recipe.file, project.root)
    lines = [
        f"{line}\n"
        for line in importlib.util.decode_source(recipe.file.read_bytes()).rstrip("\n").split("\n")
    ]
    for node in ast.walk(source.tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = f"from {'.' * node.level}{node.module or ''} "
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(
                relative, f"from {source.origin_of(node)} ", 1
            )
    if source.declaration() is None:
        imports = (
            node.end_lineno or 0
            for node in source.tree.body
            if isinstance(node, ast.Import | ast.ImportFrom)
        )
        lines.insert(max(imports, default=len(lines)), f"\n{_declaration(recipe, solver)}")
    return "".join(lines).encode()


def _write(path: Path, content: bytes, original: Path | None, force: bool) -> None:
    if original and path.exists() and path.samefile(original):
        raise UsageError(f"{path} is the original itself. Give the copy another name.")
    if os.path.lexists(path) and not force:
        raise UsageError(
            f"{path} exists, so nothing was written. Give another name, or add --force to replace it."
        )
    if blocker := next(
        (one for one in path.parents if os.path.lexists(one) and not one.is_dir()), None
    ):
        raise UsageError(f"{blocker} is a file, so it can't hold {path.name}. Give another place.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb" if force else "xb") as file:
        file.write(content)


def copy_recipe(
    name: str,
    to: str | os.PathLike[str] | None = None,
    *,
    force: bool = False,
    project: Project | str | os.PathLike[str] | None = None,
) -> Path:
    """Copy a recipe's source, or a config given as RECIPE/NAME. `to` is a file or a folder, by default this one."""
    project, config = find_project(project), None
    recipe = None if name.lower().endswith(CONFIG_SUFFIXES) else look_up(project, name)
    if recipe is None:
        known = named_configs(project)
        if not any(name in (one, one.partition("/")[2]) for one in known):
            hint = did_you_mean(
                name, [*recipe_names(project), *known, *(one.partition("/")[2] for one in known)]
            )
            raise UsageError(
                f"There is no recipe or config {shorten(name)!r}.{hint} `orch recipes` lists them."
            )
        config = find_config(project, name, None)[1]
    given = os.fspath(to or ".")
    path = Path(os.path.expanduser(given))
    if path.is_dir() or given.endswith("/"):
        stem = (
            Path(name).stem if name.endswith(".py") else name.partition(":")[0].rpartition(".")[2]
        )
        path /= config.name if config else f"my_{stem.replace('-', '_')}.py"
    if config:
        if path.suffix.lower() not in CONFIG_SUFFIXES:
            raise UsageError(
                f"{name} is a config, so its copy must end in .yaml, as in {path.stem}.yaml."
            )
        _write(path, config.read_bytes(), config, force)
        return path
    assert recipe
    if path.suffix != ".py":
        configs = (
            f" For settings, copy one of: {some(f'{recipe.name}/{one}' for one in recipe.configs)}."
        )
        raise UsageError(
            f"{name} is a recipe, so its copy must end in .py.{configs * bool(recipe.configs)}"
        )
    check_module_name(
        path, (path.stem,), is_top=path.resolve().parent in (project.root, project.root / "src")
    )
    _write(path, _source_of(recipe, project), recipe.file, force)
    return path
