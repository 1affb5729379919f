"""Finding recipes and named configs: built in, in the project, installed, or by file or module."""

import os
import re
import sys
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import UsageError, did_you_mean, nearest
from ..project.discovery import find_project
from ..project.project import Project
from ..text import say, shorten, some
from .recipe import BUILT_IN, Recipe, built_in_at
from .sources import RecipeFile, locate, recipe_of

ENTRY_POINT_GROUP = "orch.recipes"
CONFIG_SUFFIXES = (".yaml", ".yml")
_TARGET_LINE = re.compile(r"""(?m)^[^#\n]*_target_: *["']?([\w.:]+)""")
_RESERVED_MODULES = frozenset(
    {"orchestrator", "torch", "numpy", "transformers", "peft", "hydra", *sys.stdlib_module_names}
)


def _project_options(project: Project) -> dict[str, str | None]:
    """Return the options of the project's `solver` group, each with its `_target_`."""
    if not project.entry.runs_solver:
        return {}
    options = {}
    for path in sorted((project.config.parent / "solver").glob("*.yaml")):
        with suppress(OSError):
            target = _TARGET_LINE.search(path.read_text("utf-8", "replace"))
            options[path.stem] = target[1] if target else None
    return options


def _registered() -> dict[str, list[tuple[str, str]]]:
    """Return the module or class, and the package, of each entry point, by recipe name."""
    from importlib.metadata import entry_points

    registered: dict[str, list[tuple[str, str]]] = {}
    points = entry_points(group=ENTRY_POINT_GROUP)
    for point in sorted(points, key=lambda point: (point.name, point.value)):
        path = f"{point.module}:{point.attr}" if point.attr else point.module
        package = point.dist.name if point.dist else "installed"
        registered.setdefault(point.name, []).append((path, package))
    return registered


def _from_option(project: Project, name: str, target: str | None) -> Recipe:
    recipe = (recipe_of(target, project.root) if target else None) or Recipe(name)
    if recipe is BUILT_IN.get(name):
        return recipe
    return replace(recipe, name=name, option=name, overrides=(), source="project", is_option=True)


def _from_module(project: Project, given: str) -> Recipe | None:
    """Return the recipe of `package.module`, which may have a class after a dot or a colon."""
    if recipe := built_in_at(given):
        return recipe
    module, _, class_name = given.partition(":")
    path = locate(module, project.root)
    if path is None and not class_name and not given.rpartition(".")[2].islower():
        module, _, class_name = given.rpartition(".")
        path = locate(module, project.root)
    if path is None:
        return None
    options = reversed(_project_options(project).items())
    option_by_class = {target: option for option, target in options if target}
    recipe = RecipeFile(module, path, option_by_class).recipe_to_run(class_name)
    option = option_by_class.get(str(recipe.solver), recipe.option)
    return replace(recipe, name=given, option=option, source="project")


def _from_entry_points(project: Project, name: str, points: list[tuple[str, str]]) -> Recipe:
    if len(points) > 1:
        raise UsageError(
            f"Several packages register the recipe {name!r}: {some(path for path, _ in points)}. "
            "Give one of those as the recipe."
        )
    [(path, package)] = points
    recipe = _from_module(project, path)
    if recipe is None:
        raise UsageError(
            f"{package} registers the recipe {name!r} as {path}, which has no source. Reinstall it."
        )
    return replace(recipe, name=name, source=package)


def check_module_name(file: Path, parts: tuple[str, ...], is_top_level: bool = True) -> None:
    """Refuse a file whose dotted name, given as `parts`, can't be imported or hides a library."""
    for part in parts:
        if not part.isidentifier():
            better = re.sub(r"\W|^(?=\d)", "_", part)
            raise UsageError(
                f"{file} can't be imported, since {part!r} is no Python name. "
                f"Use one such as {better!r}."
            )
    if is_top_level and parts[0] in _RESERVED_MODULES:
        raise UsageError(
            f"{file} would hide the module {parts[0]!r} from everything that runs. "
            "Use another name."
        )


def _module_parts(project: Project, file: Path) -> tuple[str, ...]:
    """Return the parts of the dotted name under which a job imports a file of the project."""
    for path in (file, file.resolve()):
        for root in (project.root / "src", project.root):
            if path.is_relative_to(root):
                parts = path.relative_to(root).with_suffix("").parts
                return parts[:-1] if parts[-1] == "__init__" and len(parts) > 1 else parts
    raise UsageError(
        f"{file} is outside the project, {project.root}, so a job's snapshot wouldn't have it. "
        "Move it inside, or install its package and give the module's name."
    )


def _from_file(project: Project, given: str, base: Path) -> Recipe:
    file = Path(os.path.abspath(base / os.path.expanduser(given)))
    if not file.is_file():
        hint = did_you_mean(file.name, [sibling.name for sibling in file.parent.glob("*.py")])
        raise UsageError(
            f"There is no recipe file {shorten(given, 200)!r}.{hint} "
            "`orch cp sft FILE.py` makes one."
        )
    for built_in in BUILT_IN.values():
        if built_in.file == file.resolve():
            return built_in
    parts = _module_parts(project, file)
    check_module_name(file, parts)
    module = ".".join(parts)
    imported = locate(module, project.root)
    if imported is None or not imported.samefile(file):
        raise UsageError(
            f"{file} can't be imported as {module}, since another module has that name. Rename it."
        )
    recipe = _from_module(project, module)
    assert recipe
    return replace(recipe, name=given)


def recipe_names(project: Project) -> list[str]:
    """Return the names that `orch recipes` lists, in its order."""
    project_names = [name for name in _project_options(project) if name not in BUILT_IN]
    return list(dict.fromkeys([*project_names, *BUILT_IN, *_registered()]))


def look_up(project: Project, given: str, base: Path = Path()) -> Recipe | None:
    """Return the recipe with this name or module, or that of this file, relative to `base`.

    The project's own option comes first, then a built-in recipe, a registered one and a module.
    """
    if given.endswith(".py"):
        return _from_file(project, given, base)
    options = _project_options(project)
    if given in options:
        return _from_option(project, given, options[given])
    if given in BUILT_IN:
        return BUILT_IN[given]
    if points := _registered().get(given):
        return _from_entry_points(project, given, points)
    if "." not in given and ":" not in given:
        # A stray word such as `random` is more likely a slip than the library of that name.
        file = locate(given, project.root)
        if file is None or file.parent not in (project.root, project.root / "src"):
            return None
    return _from_module(project, given)


def find_recipe(project: Project, given: str, base: Path = Path()) -> Recipe:
    """Return the recipe as `look_up` does, or raise an error that lists the choices."""
    if recipe := look_up(project, given, base):
        return recipe
    names = recipe_names(project)
    hint = did_you_mean(unicodedata.normalize("NFKC", given).lower(), names)
    if any(given in built_in.configs for built_in in BUILT_IN.values()):
        hint = f" For the config, write --config {given}."
    raise UsageError(
        f"There is no recipe {shorten(given)!r}.{hint} Give one of {some(names, 20)}, "
        "a Python file or a module. An override is written KEY=VALUE."
    )


def list_recipes(project: Project | str | os.PathLike[str] | None = None) -> list[Recipe]:
    """List the project's own solvers, the built-in recipes, and those of installed packages.

    Args:
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        The recipes, as `orch recipes` shows them. One that can't be read gives a warning instead.
    """
    project = find_project(project)
    recipes = []
    for name in recipe_names(project):
        try:
            recipes.append(find_recipe(project, name))
        except UsageError as error:
            say(f"warning: {error}")
    return recipes


def named_configs(project: Project) -> dict[str, tuple[Recipe, Path]]:
    """Return each named config's recipe and file, by RECIPE/NAME."""
    configs = {}
    for name in recipe_names(project):
        with suppress(UsageError):
            recipe = find_recipe(project, name)
            for config, path in recipe.configs.items():
                configs[f"{name}/{config}"] = recipe, path
    return configs


def short_names(configs: dict[str, tuple[Recipe, Path]]) -> list[str]:
    """Return the NAME of each RECIPE/NAME."""
    return [name.partition("/")[2] for name in configs]


def _no_config_file(project: Project, given: str, path: Path) -> UsageError:
    siblings = [str(Path(given).with_name(file.name)) for file in path.parent.glob("*.y*ml")]
    hint = did_you_mean(given, siblings)
    hint = hint or did_you_mean(path.stem, short_names(named_configs(project)), 0.9)
    return UsageError(
        f"There is no config file {shorten(str(path), 200)!r}.{hint} `orch cp` makes one."
    )


def _no_named_config(
    given: str, path: Path, recipe: Recipe | None, suggestion: str | None
) -> UsageError:
    hint = f" Did you mean {suggestion!r}?" if suggestion else ""
    if os.path.isfile(path) or os.path.isfile(f"{path}.yaml"):
        hint = " A file's name must be given whole, and end in .yaml."
    if recipe is None:
        return UsageError(
            f"There is no config {shorten(given)!r}.{hint} `orch recipes` lists them."
        )
    listing = (
        f"Its configs: {some(recipe.configs, 20)}." if recipe.configs else "Give a .yaml file."
    )
    return UsageError(f"The recipe {recipe.name} has no config {shorten(given)!r}.{hint} {listing}")


def find_config(
    project: Project, given: str, recipe: Recipe | None, base: Path = Path()
) -> tuple[Recipe | None, Path]:
    """Find the config that `given` means: a file relative to `base`, NAME or RECIPE/NAME.

    Returns:
        The recipe that has it, if it is a named config, and its file.
    """
    path = base / os.path.expanduser(given)
    if given.lower().endswith(CONFIG_SUFFIXES):
        if not os.path.isfile(path):
            raise _no_config_file(project, given, path)
        return None, path
    if recipe and given in recipe.configs:
        return recipe, recipe.configs[given]
    configs = named_configs(project)
    if given in configs:
        return configs[given]
    matches = [name for name in configs if name.partition("/")[2] == given]
    if matches and not recipe:
        # A recipe also has its base's configs, so several names may lead to one file.
        if len({configs[name][1] for name in matches}) > 1:
            raise UsageError(
                f"Several recipes have a config {given!r}. Give one of: {some(matches)}."
            )
        built_in = [name for name in matches if name.partition("/")[0] in BUILT_IN]
        return configs[(built_in or matches)[0]]
    candidates = list(recipe.configs) if recipe else [*configs, *short_names(configs)]
    suggestion = matches[0] if matches else nearest(given, candidates)
    raise _no_named_config(given, path, recipe, suggestion)
