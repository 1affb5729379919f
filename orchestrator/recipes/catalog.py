"""Finding recipes and their named configs: built in, in the project, installed, or given as a file or module."""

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
from .sources import BUILT_IN, Recipe, Source, built_in_at, locate, recipe_of

GROUP = "orch.recipes"
CONFIG_SUFFIXES = (".yaml", ".yml")
_TAKEN = frozenset(
    {"orchestrator", "torch", "numpy", "transformers", "peft", "hydra", *sys.stdlib_module_names}
)


def own_options(project: Project) -> dict[str, str | None]:
    """The options of the project's `solver` group, each with the class that its file names."""
    options = {}
    for path in [] if project.main else sorted((project.config.parent / "solver").glob("*.yaml")):
        with suppress(OSError):
            named = re.search(
                r"""(?m)^[^#\n]*_target_: *["']?([\w.:]+)""", path.read_text("utf-8", "replace")
            )
            options[path.stem] = named and named[1]
    return options


def registered() -> dict[str, list[tuple[str, str]]]:
    """What packages register under each name: the module or class, and the package."""
    from importlib.metadata import entry_points

    found: dict[str, list[tuple[str, str]]] = {}
    for point in sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value)):
        path = f"{point.module}:{point.attr}" if point.attr else point.module
        found.setdefault(point.name, []).append(
            (path, point.dist.name if point.dist else "installed")
        )
    return found


def _of_option(project: Project, name: str, target: str | None) -> Recipe:
    found = recipe_of(target, project.root) if target else None
    if found is BUILT_IN.get(name) and found:
        return found
    if target and not (found and found.is_option):
        with suppress(UsageError, OSError):
            found = _of_module(project, target)
    return replace(
        found or Recipe(name),
        name=name,
        option=name,
        overrides=(),
        source="project",
        is_option=True,
    )


def _of_module(project: Project, given: str) -> Recipe | None:
    """`package.module`, or with a class after a dot or colon."""
    if found := built_in_at(given):
        return found
    module, _, name = given.partition(":")
    if (
        (file := locate(module, project.root)) is None
        and not name
        and not given.rpartition(".")[2].islower()
    ):
        module, _, name = given.rpartition(".")
        file = locate(module, project.root)
    if file is None:
        return None
    found = Source(module, file, project.root).main_recipe(name or None)
    own = (option for option, target in own_options(project).items() if target == found.solver)
    return replace(found, name=given, option=next(own, found.option), source="project")


def _of_package(project: Project, name: str, points: list[tuple[str, str]]) -> Recipe:
    if len(points) > 1:
        paths = some(path for path, _ in points)
        raise UsageError(
            f"Several packages register the recipe {name!r}: {paths}. Give one of those as the recipe."
        )
    [(path, package)] = points
    if (found := _of_module(project, path)) is None:
        raise UsageError(
            f"{package} registers the recipe {name!r} as {path}, which has no source. Reinstall it."
        )
    return replace(found, name=name, source=package)


def check_module_name(file: Path, parts: tuple[str, ...], is_top: bool = True) -> None:
    if odd := next((part for part in parts if not part.isidentifier()), None):
        better = re.sub(r"\W|^(?=\d)", "_", odd)
        raise UsageError(
            f"{file} can't be imported, since {odd!r} is no Python name. Use one such as {better!r}."
        )
    if is_top and parts[0] in _TAKEN:
        raise UsageError(
            f"{file} would hide the module {parts[0]!r} from everything that runs. Use another name."
        )


def _of_file(project: Project, given: str, base: Path) -> Recipe:
    file = Path(os.path.abspath(base / os.path.expanduser(given)))
    if not file.is_file():
        hint = did_you_mean(file.name, [one.name for one in file.parent.glob("*.py")])
        raise UsageError(
            f"There is no recipe file {shorten(given, 200)!r}.{hint} `orch cp sft FILE.py` makes one."
        )
    if found := next((one for one in BUILT_IN.values() if one.file == file.resolve()), None):
        return found
    places = [
        (path, root)
        for path in (file, file.resolve())
        for root in (project.root / "src", project.root)
    ]
    inside = next(
        (path.relative_to(root) for path, root in places if path.is_relative_to(root)), None
    )
    if inside is None:
        raise UsageError(
            f"{file} is outside the project, {project.root}, so a job's snapshot wouldn't have it. "
            "Move it inside, or install its package and give the module's name."
        )
    parts = (
        inside.parent.parts
        if inside.name == "__init__.py" and inside.parent.parts
        else inside.with_suffix("").parts
    )
    check_module_name(file, parts)
    module = ".".join(parts)
    if (imported := locate(module, project.root)) is None or not imported.samefile(file):
        raise UsageError(
            f"{file} can't be imported as {module}, since another module has that name. Rename it."
        )
    recipe = _of_module(project, module)
    assert recipe
    return replace(recipe, name=given)


def recipe_names(project: Project) -> list[str]:
    return list(
        dict.fromkeys(
            [
                *(name for name in own_options(project) if name not in BUILT_IN),
                *BUILT_IN,
                *registered(),
            ]
        )
    )


def look_up(project: Project, given: str, base: Path = Path()) -> Recipe | None:
    """A name comes before a module that is spelled alike. A file is relative to `base`."""
    if given.endswith(".py"):
        return _of_file(project, given, base)
    if given in (own := own_options(project)):
        return _of_option(project, given, own[given])
    if given in BUILT_IN:
        return BUILT_IN[given]
    if points := registered().get(given):
        return _of_package(project, given, points)
    # A stray word such as `random` is more likely a slip than the library of that name.
    file = None if "." in given or ":" in given else locate(given, project.root)
    is_meant = (
        "." in given
        or ":" in given
        or (file and file.parent in (project.root, project.root / "src"))
    )
    return _of_module(project, given) if is_meant else None


def find_recipe(project: Project, given: str, base: Path = Path()) -> Recipe:
    if found := look_up(project, given, base):
        return found
    names = recipe_names(project)
    hint = did_you_mean(unicodedata.normalize("NFKC", given).lower(), names)
    if any(given in recipe.configs for recipe in BUILT_IN.values()):
        hint = f" For the config, write --config {given}."
    raise UsageError(
        f"There is no recipe {shorten(given)!r}.{hint} "
        f"Give one of {some(names, 20)}, a Python file or a module. An override is written KEY=VALUE."
    )


def list_recipes(project: Project | str | os.PathLike[str] | None = None) -> list[Recipe]:
    """The project's own solvers, the built-in recipes, and those that installed packages register."""
    project, recipes = find_project(project), []
    for name in recipe_names(project):
        try:
            recipes.append(find_recipe(project, name))
        except UsageError as error:
            say(f"warning: {error}")
    return recipes


def named_configs(project: Project) -> dict[str, tuple[Recipe, Path]]:
    """By RECIPE/NAME."""
    found: dict[str, tuple[Recipe, Path]] = {}
    for name in recipe_names(project):
        with suppress(UsageError):
            recipe = find_recipe(project, name)
            found |= {f"{name}/{config}": (recipe, path) for config, path in recipe.configs.items()}
    return found


def find_config(
    project: Project, given: str, recipe: Recipe | None, base: Path = Path()
) -> tuple[Recipe | None, Path]:
    """A file, NAME or RECIPE/NAME. With the file comes the recipe that has it, if it is a named config."""
    path = base / os.path.expanduser(given)
    if given.lower().endswith(CONFIG_SUFFIXES):
        if os.path.isfile(path):
            return None, path
        siblings = [str(Path(given).with_name(one.name)) for one in path.parent.glob("*.y*ml")]
        hint = did_you_mean(given, siblings) or did_you_mean(
            path.stem, _short_names(named_configs(project)), 0.9
        )
        raise UsageError(
            f"There is no config file {shorten(str(path), 200)!r}.{hint} `orch cp` makes one."
        )
    if recipe and given in recipe.configs:
        return recipe, recipe.configs[given]
    known = named_configs(project)
    if given in known:
        return known[given]
    matches = [name for name in known if name.partition("/")[2] == given]
    owners = {
        known[name][1]: name for name in reversed(matches)
    }  # A recipe also has the configs of its base.
    built_in = [name for name in matches if name.partition("/")[0] in BUILT_IN]
    if len(owners) == 1 and not recipe:
        return known[(built_in or matches)[0]]
    if matches and not recipe:
        raise UsageError(f"Several recipes have a config {given!r}. Give one of: {some(matches)}.")
    if os.path.isfile(path) or os.path.isfile(f"{path}.yaml"):
        hint = " A file's name must be given whole, and end in .yaml."
    else:
        near = nearest(given, recipe.configs if recipe else [*known, *_short_names(known)])
        hint = f" Did you mean {(matches[0] if matches else near)!r}?" if matches or near else ""
    if recipe:
        listing = (
            f"Its configs: {some(recipe.configs, 20)}." if recipe.configs else "Give a .yaml file."
        )
        raise UsageError(
            f"The recipe {recipe.name} has no config {shorten(given)!r}.{hint} {listing}"
        )
    raise UsageError(f"There is no config {shorten(given)!r}.{hint} `orch recipes` lists them.")


def _short_names(known: dict[str, tuple[Recipe, Path]]) -> list[str]:
    return [name.partition("/")[2] for name in known]
