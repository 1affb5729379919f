"""From a recipe, a config file and typed arguments to the ordinary overrides that an XP stores."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config.compose import Composer
from ..config.files import ConfigFile
from ..config.overrides import chooses_option, key_of
from ..errors import UsageError, nearest, raise_all
from ..project.grid_names import grid_files
from ..project.project import Project
from ..recipes.catalog import CONFIG_SUFFIXES, find_config, find_recipe, look_up, named_configs
from ..recipes.recipe import BUILT_IN, Recipe
from ..text import shorten
from .torchrun_options import dashed_overrides, no_such_option

ConfigName = str | os.PathLike[str] | None
TARGET = "solver._target_"


@dataclass
class Expansion:
    overrides: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What is wrong with keys of the config file. `overrides` has the others."""
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of each override that comes from there."""


def _is_bare(argument: str) -> bool:
    return "=" not in argument and not argument.startswith(("~", "-"))


def as_words(arguments: Sequence[str] | os.PathLike[str]) -> list[str]:
    """From Python, one argument may come without a list around it, and a file as a Path."""
    given = [arguments] if isinstance(arguments, str | os.PathLike) else arguments
    return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in given]


def without_dashes(
    arguments: Sequence[str], project: Project, options: Sequence[str] = ()
) -> list[str]:
    """The arguments with KEY=VALUE for each dashed form. `options` are the command's own, of which one may be meant."""
    arguments = as_words(arguments)
    if (
        not any(one.startswith("-") for one in arguments)
        or project.takes_flags
        or project.write_overrides
    ):
        return arguments
    composer = project.composer()
    keys = {*map(str, composer.defaults), *composer.groups}
    done = dashed_overrides(arguments, options)
    for given in (one.partition("=")[0] for one in arguments if re.match(r"--[\w-]+(=|$)", one)):
        if given[2:] not in keys and nearest(given.replace("_", "-"), options, 0.75):
            raise no_such_option(given, options)
    return done


def _require_solvers(project: Project, name: str) -> None:
    if not project.entry.runs_solver:
        kind = project.entry.description
        raise UsageError(
            f"{shorten(name)!r} is not an override, and this project {kind}, so it runs no recipes. Write KEY=VALUE, "
            "or use recipes in a project from `orch init`, or outside any project."
        )


def _choice(composer: Composer, recipe: Recipe) -> list[str]:
    default = composer.default_choices
    if recipe.option is None or recipe.option == default.get("solver"):
        return []
    if recipe.option in BUILT_IN and not composer.offers(recipe.option):
        raise UsageError(
            f"The recipe {recipe.name} needs the config groups `solver` and `model`, and {composer.location.config} "
            "doesn't have both in its `defaults`. Add them, or use a project from `orch init`."
        )
    return [f"solver={recipe.option}"]


def _named_in(file: ConfigFile, project: Project, base: Path) -> Recipe | None:
    if (entry := file.recipe) is None:
        return None
    name = entry.override
    composer = project.composer()
    if (
        "solver" in composer.groups
        and not name.endswith(".py")
        and (not project.entry.runs_solver or "/" in name or name in composer.solvers)
    ):
        return Recipe(name, option=name, is_option=True)
    try:
        _require_solvers(project, name)
        return find_recipe(
            project, name, file.path.parent if (file.path.parent / name).is_file() else base
        )
    except UsageError as error:
        raise UsageError(f"{entry.where}: {error}") from None


def _refusal(composer: Composer, overrides: list[str]) -> str | None:
    try:
        composer.compose(overrides)
    except UsageError as error:
        return str(error)
    return None


def _choose(
    composer: Composer, file: ConfigFile, own: list[str], typed: list[str]
) -> tuple[list[str], list[str]]:
    """The file's choices of groups that count, and the typed ones that exist. The others are passed over for now."""
    earlier = [one for one in own if chooses_option(one, composer.groups)]
    typed, given = list(typed), {key_of(one) for one in typed}
    if _refusal(composer, [*earlier, *typed]):
        solver = [one for one in typed if key_of(one) == "solver"]
        composer.compose([*earlier, *solver])  # Without the recipe, no key can be judged.
        refused = [one for one in typed if _refusal(composer, [*earlier, *solver, one])]
        typed, file.unsure = (
            [one for one in typed if one not in refused],
            [key_of(one) for one in refused],
        )
    current = composer.compose([*earlier, *typed]).choices
    # Naming the option that is chosen anyway would give another signature.
    entries = [
        one for one in file.choices if one.override != f"{one.key}={current.get(one.key) or 'null'}"
    ]
    entries = [one for one in entries if one.key not in given]
    if not _refusal(composer, [*earlier, *(one.override for one in entries), *typed]):
        return [one.override for one in entries], typed
    chosen: list[str] = []
    for entry in entries:
        if refusal := _refusal(composer, [*earlier, *chosen, entry.override, *typed]):
            file.problems.append(f"{entry.where}: {refusal}")
            file.unsure.append(entry.key)
        else:
            chosen.append(entry.override)
    return chosen, typed


def _own_overrides(composer: Composer, recipe: Recipe, before: list[str]) -> list[str]:
    """What a recipe adds to the option that it starts from."""
    solver = composer.compose(
        [one for one in before if chooses_option(one, composer.groups)]
    ).config.get("solver")
    had = solver.get("_target_") if isinstance(solver, dict) else None
    return [
        *[f"{'' if had else '++'}{TARGET}={recipe.solver}"] * (recipe.solver != had),
        *recipe.overrides,
    ]


def expand_recipe(
    project: Project,
    name: str | None,
    config: ConfigName,
    typed: Sequence[str] = (),
    before: Sequence[str] = (),
    base: Path = Path(),
    is_complete: bool = True,
    flags: Collection[str] = (),
) -> Expansion:
    """`before`, then the recipe, the config file and `typed`, each of which wins over the earlier ones.

    Files are relative to `base`. Unless `is_complete`, more groups may be chosen later, so a value that is the default
    now is kept. `flags` are keys that the command sets in another way.
    """
    if name is None and config is None:
        return Expansion([*before, *typed])
    if name is not None:
        _require_solvers(project, name)
    elif project.takes_flags:
        raise UsageError(
            "This project's XPs are given as argparse's flags, so it takes no config. Put them after `--`."
        )
    found, composer = Expansion(), project.composer()
    chosen = [one for one in typed if chooses_option(one, composer.groups)]
    recipe = given = None if name is None else find_recipe(project, name, base)
    file = None
    with composer.steady():
        if config is not None:
            owner, path = find_config(project, os.fspath(config), recipe, base)
            if owner and not given:
                _require_solvers(project, os.fspath(config))
            project.value_files.add(path)
            file = ConfigFile(path, composer.groups, found.problems)
            if not given and "solver" in map(key_of, chosen):
                recipe = None
            elif (recipe := recipe or owner) is None:
                recipe = _named_in(file, project, base)
            elif recipe.option is None and (named := _named_in(file, project, base)):
                recipe = replace(recipe, option=named.option)
        own = list(before)
        if recipe:
            replaced = (TARGET, "solver") if recipe.option else (TARGET,)
            own = [one for one in own if key_of(one) not in replaced or "={" in one] + _choice(
                composer, recipe
            )
        if file:
            choices, chosen = _choose(composer, file, own, chosen)
            own += choices
        if recipe and not recipe.is_option:
            own += _own_overrides(
                composer, recipe, [*own, *(one for one in chosen if key_of(one) == "solver")]
            )
        entries = list(file.entries(composer.compose([*own, *chosen]).config)) if file else []
        defaults = {entry.key for entry in entries if entry.is_default}
        if (
            "best.metric" not in defaults
        ):  # Then the mode is stated for another metric, which has to stay on record.
            defaults.discard("best.mode")
        for entry in entries:
            is_idle = entry.key in defaults and (is_complete or composer.excludes(entry.key))
            if not (
                is_idle
                or entry.key in flags
                or (entry.key == TARGET and given and not given.is_option)
            ):
                own.append(entry.override)
                found.places[entry.override] = entry.where
    # Typed again, a key that the file adds takes its place, with or without the plus.
    new = {
        key_of(one)
        for one in own
        if one[:1] == "+" and one not in before and not chooses_option(one, composer.groups)
    }
    found.overrides = own + [
        f"++{one.lstrip('+')}" if key_of(one) in new and one[0] != "~" else one for one in typed
    ]
    return found


def split_target(
    arguments: Sequence[str], config: ConfigName
) -> tuple[str | None, ConfigName, list[str]]:
    """The recipe, the config and the overrides. A bare word is the recipe, unless it is a YAML file or RECIPE/NAME."""
    name, overrides = None, []
    for argument in arguments:
        is_config = argument.lower().endswith(CONFIG_SUFFIXES) or (
            "/" in argument and not argument.endswith(".py")
        )
        if _is_bare(argument) and is_config:
            if config is not None:
                raise UsageError(
                    f"Both {os.fspath(config)} and {argument} are given as the config. Keep one."
                )
            config = argument
        elif _is_bare(argument) and name is None:
            name = argument
        else:
            overrides.append(argument)
    return name, config, overrides


def with_bare_config(
    arguments: Sequence[str], config: ConfigName, project: Project
) -> tuple[list[str], ConfigName]:
    """Where nothing runs, a config's NAME needs no --config. Elsewhere it may be a slip for model=NAME."""
    arguments = without_dashes(arguments, project)
    word = next((one for one in reversed(arguments) if _is_bare(one)), None)
    if config is None and word and project.entry.runs_solver:
        is_named = any(name.partition("/")[2] == word for name in named_configs(project))
        if is_named and word not in grid_files(project) and not look_up(project, word):
            return [one for one in arguments if one != word], word
    return arguments, config


def resolve_arguments(
    arguments: Sequence[str],
    config: ConfigName,
    project: Project,
    *,
    recipe: str | os.PathLike[str] | None = None,
    inherited: Sequence[str] = (),
    flags: Collection[str] = (),
) -> list[str]:
    """The overrides for a command line `[RECIPE] [OVERRIDES]` with `--config`, after those that are `inherited`."""
    name, overrides = (
        None if recipe is None else os.fspath(recipe),
        without_dashes(arguments, project),
    )
    has_own_words = any(map(_is_bare, overrides)) and project.write_overrides
    if not has_own_words:
        name, config, overrides = split_target(
            [*([] if name is None else [name]), *overrides], config
        )
    found = expand_recipe(project, name, config, overrides, inherited, flags=flags)
    raise_all(found.problems)
    return found.overrides
