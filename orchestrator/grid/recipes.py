"""From a recipe, a config file and typed arguments to the plain overrides that an XP stores."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..config.compose import Composer
from ..config.files import ConfigFile, FileOverride
from ..config.overrides import chooses_option, key_of
from ..errors import UsageError, nearest, raise_all
from ..project.grid_names import grid_files
from ..project.project import Project
from ..recipes.catalog import CONFIG_SUFFIXES, find_config, find_recipe, look_up, named_configs
from ..recipes.recipe import BUILT_IN, Recipe
from ..text import shorten
from .handles import handles_in
from .options import ConfigName
from .torchrun_options import dashed_overrides, no_such_option

TARGET = "solver._target_"


@dataclass
class RecipeOverrides:
    """The overrides that a recipe, a config file and typed arguments come to."""

    overrides: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """What is wrong with keys of the config file. `overrides` has the other keys."""
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of each override that comes from the config file."""


def resolve_arguments(
    arguments: Sequence[str],
    config: ConfigName,
    project: Project,
    *,
    recipe: str | os.PathLike[str] | None = None,
    inherited: Sequence[str] = (),
    flags: Collection[str] = (),
) -> list[str]:
    """Return the overrides that a command line stands for.

    Args:
        arguments: The words `[RECIPE] [OVERRIDES]`.
        config: The value of `--config`.
        project: The project.
        recipe: The recipe, if it is not among the words.
        inherited: Overrides that come before all others, as from `--from-sig`.
        flags: Keys that the command sets in another way, which the config file leaves alone.
    """
    name = None if recipe is None else os.fspath(recipe)
    project = project.for_xp([*inherited, *as_words(arguments)])
    overrides = without_dashes(arguments, project)
    has_projects_own_words = project.write_overrides and any(map(is_bare, overrides))
    if not has_projects_own_words:
        words = overrides if name is None else [name, *overrides]
        name, config, overrides = split_target(words, config)
    expanded = expand_recipe(project, name, config, overrides, inherited, flags=flags)
    raise_all(expanded.problems)
    if handles_in(expanded.overrides):
        raise UsageError(
            "A handle means something only inside the grid that made it. Here, give the XP's "
            "signature, or /@xp/SIG/FILE for a file in its folder."
        )
    return expanded.overrides


def is_bare(argument: str) -> bool:
    """Whether the argument is a name, and neither an override nor an option."""
    return "=" not in argument and not argument.startswith(("~", "-"))


def as_words(arguments: Sequence[str] | os.PathLike[str]) -> list[str]:
    """Return a list of texts. From Python, one argument may come alone, and a file as a Path."""
    words = [arguments] if isinstance(arguments, str | os.PathLike) else arguments
    return [os.fspath(word) if isinstance(word, os.PathLike) else word for word in words]


def without_dashes(
    arguments: Sequence[str], project: Project, options: Sequence[str] = ()
) -> list[str]:
    """Turn `--KEY VALUE` into `KEY=VALUE`, and refuse what is a slip for one of `options`."""
    words = as_words(arguments)
    project = project.for_xp(words)
    has_dashes = any(word.startswith("-") for word in words)
    if not has_dashes or project.takes_flags or project.write_overrides:
        return words
    composer = project.composer()
    keys = {*map(str, composer.defaults), *composer.groups}
    overrides = dashed_overrides(words, options)
    for name in (word.partition("=")[0] for word in words):
        is_unknown_key = re.fullmatch(r"--[\w-]+", name) and name[2:] not in keys
        if is_unknown_key and nearest(name.replace("_", "-"), options, 0.75):
            raise no_such_option(name, options)
    return overrides


def split_target(
    arguments: Sequence[str], config: ConfigName
) -> tuple[str | None, ConfigName, list[str]]:
    """Return the recipe, the config and the overrides.

    A bare word is the config if it is a YAML file or RECIPE/NAME, and otherwise the recipe.
    """
    name, overrides = None, []
    for argument in arguments:
        is_yaml = argument.lower().endswith(CONFIG_SUFFIXES)
        is_named_config = "/" in argument and not argument.endswith(".py")
        if is_bare(argument) and (is_yaml or is_named_config):
            if config is not None:
                raise UsageError(
                    f"Both {os.fspath(config)} and {argument} are given as the config. Keep one."
                )
            config = argument
        elif is_bare(argument) and name is None:
            name = argument
        else:
            overrides.append(argument)
    return name, config, overrides


def with_bare_config(
    arguments: Sequence[str], config: ConfigName, project: Project
) -> tuple[list[str], ConfigName]:
    """Take a config's bare NAME out of the arguments, and return both.

    Only commands that run nothing allow that. Elsewhere it may be a slip for `model=NAME`.
    """
    words = without_dashes(arguments, project)
    name = next(filter(is_bare, reversed(words)), None)
    if config is None and name and project.for_xp(words).entry.runs_solver:
        is_config = any(named.partition("/")[2] == name for named in named_configs(project))
        if is_config and name not in grid_files(project) and not look_up(project, name):
            return [word for word in words if word != name], name
    return words, config


def expand_recipe(
    project: Project,
    name: str | None,
    config: ConfigName,
    typed: Sequence[str] = (),
    before: Sequence[str] = (),
    base: Path = Path(),
    is_complete: bool = True,
    flags: Collection[str] = (),
) -> RecipeOverrides:
    """Join `before`, the recipe, the config file and `typed`. Each wins over the earlier ones.

    Args:
        project: The project.
        name: The recipe's name, file or module.
        config: The config's name or file.
        typed: The overrides of the command line.
        before: Overrides that were inherited or bound.
        base: The folder that files are relative to.
        is_complete: If false, more groups may be chosen later, so a value of the config file is
            kept even if it is the default for now.
        flags: Keys that the command sets in another way.
    """
    if name is None and config is None:
        return RecipeOverrides([*before, *typed])
    project = project.for_xp([*before, *typed])
    if name is not None:
        _require_solvers(project, name)
    elif project.takes_flags:
        raise UsageError(
            "This project's XPs are given as argparse's flags, so it takes no config. "
            "Put them after `--`."
        )
    result, composer = RecipeOverrides(), project.composer()
    typed_choices = _choices_in(composer, typed)
    recipe = given = None if name is None else find_recipe(project, name, base)
    overrides, file = list(before), None
    with composer.steady():
        if config is not None:
            owner, path = find_config(project, os.fspath(config), given, base)
            if owner and not given:
                _require_solvers(project, os.fspath(config))
            project.value_files.add(path)
            file = ConfigFile(path, composer.groups, result.problems)
            if given or "solver" not in map(key_of, typed_choices):
                recipe = _recipe_with_file(project, given or owner, file, base)

        # The groups come first, since they decide which keys there are.
        if recipe:
            overrides = _with_solver_choice(composer, recipe, overrides)
        if file:
            file_choices, typed_choices = _choose(composer, file, overrides, typed_choices)
            overrides += file_choices
        if recipe and not recipe.is_option:
            typed_solver = [choice for choice in typed_choices if key_of(choice) == "solver"]
            overrides += _overrides_of_recipe(composer, recipe, [*overrides, *typed_solver])
        if file:
            entries = list(file.entries(composer.compose([*overrides, *typed_choices]).config))
            skipped = {*flags, *_idle_keys(composer, entries, is_complete)}
            if given and not given.is_option:
                skipped.add(TARGET)
            for entry in entries:
                if entry.key not in skipped:
                    overrides.append(entry.override)
                    result.places[entry.override] = entry.where

    # Typed again, a key that the file adds takes its place, with or without the plus.
    added = [text for text in overrides if text.startswith("+") and text not in before]
    added_keys = {key_of(text) for text in added if not chooses_option(text, composer.groups)}
    for text in typed:
        replaces_added = key_of(text) in added_keys and not text.startswith("~")
        overrides.append(f"++{text.lstrip('+')}" if replaces_added else text)
    result.overrides = overrides
    return result


def _require_solvers(project: Project, name: str) -> None:
    if project.program:
        raise UsageError(
            f"{shorten(name)!r} is not an override, and an XP that runs "
            f"{shorten(project.program.text)!r} takes no recipe. Write KEY=VALUE."
        )
    if not project.entry.runs_solver:
        raise UsageError(
            f"{shorten(name)!r} is not an override, and this project {project.entry.description}, "
            "so it runs no recipes. Write KEY=VALUE, "
            "or use recipes in a project from `orch init`, or outside any project."
        )


def _choices_in(composer: Composer, overrides: Sequence[str]) -> list[str]:
    """Return the overrides that choose an option of a config group."""
    return [text for text in overrides if chooses_option(text, composer.groups)]


def _recipe_with_file(
    project: Project, recipe: Recipe | None, file: ConfigFile, base: Path
) -> Recipe | None:
    """Let the config file name the recipe, or the `solver` option of a recipe that has none."""
    if recipe and recipe.option is not None:
        return recipe
    named = _recipe_named_in(project, file, base)
    if recipe and named:
        return replace(recipe, option=named.option)
    return recipe or named


def _recipe_named_in(project: Project, file: ConfigFile, base: Path) -> Recipe | None:
    if file.recipe is None:
        return None
    name, composer = file.recipe.override, project.composer()
    may_be_option = "solver" in composer.groups and not name.endswith(".py")
    if may_be_option and (not project.entry.runs_solver or "/" in name or name in composer.solvers):
        return Recipe(name, option=name, is_option=True)
    is_beside_file = (file.path.parent / name).is_file()
    try:
        _require_solvers(project, name)
        return find_recipe(project, name, file.path.parent if is_beside_file else base)
    except UsageError as error:
        raise UsageError(f"{file.recipe.where}: {error}") from None


def _with_solver_choice(composer: Composer, recipe: Recipe, overrides: list[str]) -> list[str]:
    """Put the recipe's option of the `solver` group in the place of any earlier solver."""
    replaced = (TARGET, "solver") if recipe.option else (TARGET,)
    kept = [text for text in overrides if key_of(text) not in replaced or "={" in text]
    if recipe.option is None or recipe.option == composer.default_choices.get("solver"):
        return kept
    if recipe.option in BUILT_IN and not composer.offers(recipe.option):
        raise UsageError(
            f"The recipe {recipe.name} needs the config groups `solver` and `model`, and "
            f"{composer.location.config} doesn't have both in its `defaults`. "
            "Add them, or use a project from `orch init`."
        )
    return [*kept, f"solver={recipe.option}"]


def _refusal(composer: Composer, overrides: list[str]) -> str | None:
    """Return why these overrides don't compose, or None if they do."""
    try:
        composer.compose(overrides)
    except UsageError as error:
        return str(error)
    return None


def _choose(
    composer: Composer, file: ConfigFile, overrides: list[str], typed: list[str]
) -> tuple[list[str], list[str]]:
    """Return the file's choices of options that count, and the typed ones that exist.

    A wrong choice is passed over, so that the file's other mistakes can be reported with it.
    """
    earlier, typed_groups = _choices_in(composer, overrides), set(map(key_of, typed))
    if _refusal(composer, [*earlier, *typed]):
        solver = [choice for choice in typed if key_of(choice) == "solver"]
        composer.compose([*earlier, *solver])  # Without the recipe, no key can be judged.
        refused = [choice for choice in typed if _refusal(composer, [*earlier, *solver, choice])]
        typed = [choice for choice in typed if choice not in refused]
        file.unsure = list(map(key_of, refused))
    current = composer.compose([*earlier, *typed]).choices
    entries = [
        entry
        for entry in file.choices
        # Naming the option that is chosen anyway would give another signature.
        if entry.override != f"{entry.key}={current.get(entry.key) or 'null'}"
        and entry.key not in typed_groups
    ]
    choices = [entry.override for entry in entries]
    if not _refusal(composer, [*earlier, *choices, *typed]):
        return choices, typed
    choices = []
    for entry in entries:
        if refusal := _refusal(composer, [*earlier, *choices, entry.override, *typed]):
            file.problems.append(f"{entry.where}: {refusal}")
            file.unsure.append(entry.key)
        else:
            choices.append(entry.override)
    return choices, typed


def _overrides_of_recipe(composer: Composer, recipe: Recipe, before: list[str]) -> list[str]:
    """Return what a recipe adds to the option that it starts from."""
    solver = composer.compose(_choices_in(composer, before)).config.get("solver")
    target = solver.get("_target_") if isinstance(solver, dict) else None
    if recipe.solver == target:
        return list(recipe.overrides)
    prefix = "" if target else "++"
    return [f"{prefix}{TARGET}={recipe.solver}", *recipe.overrides]


def _idle_keys(composer: Composer, entries: list[FileOverride], is_complete: bool) -> set[str]:
    """Return the keys to which the config file gives the default, and that need no override."""
    keys = {entry.key for entry in entries if entry.is_default}
    if "best.metric" not in keys:
        keys.discard("best.mode")  # It is stated for another metric, and has to stay on record.
    return {key for key in keys if is_complete or composer.excludes(key)}
