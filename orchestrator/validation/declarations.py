"""The XPs that a command line `[RECIPE|GRID|FILE.yaml] [OVERRIDES]` declares."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import UsageError, problems_of, raise_all
from ..grid.files import grid_code, load_explorer
from ..grid.launcher import Launcher
from ..grid.pipeline import sign
from ..grid.recipes import ConfigName, expand_recipe, split_target, with_bare_config
from ..grid.signing import Signer
from ..grid.sweep_record import stored_sweep
from ..project.grid_names import find_grid, grid_files
from ..project.project import Project
from ..recipes.catalog import look_up, recipe_names
from ..scheduling.expand import Declared, expand
from ..scheduling.wanted import WantedXP
from ..text import say

_DEFINES_EXPLORER = rb"(?m)^(def +explorer\b|explorer *[:=]|from .* import .*\bexplorer\b)"


def _means_a_grid(project: Project, word: str, config: ConfigName) -> bool:
    """Whether a word on the command line names a grid, and not a recipe or a config."""
    has_recipes = project.entry.runs_solver
    if word.endswith(".py") and os.path.isfile(word):
        return not has_recipes or bool(re.search(_DEFINES_EXPLORER, Path(word).read_bytes()))
    if word.removesuffix(".py").replace("/", ".") in grid_files(project):
        if has_recipes and word in recipe_names(project):
            if config is not None:
                return False
            say(
                f"note: {word} is taken for the grid. "
                f"For the recipe of that name, write solver={word}."
            )
        return True
    if "/" in word or config is not None:
        return False
    return not (has_recipes and (word.endswith(".py") or look_up(project, word)))


def _grid_file(project: Project, name: str) -> Path:
    try:
        return find_grid(project, name)[1]
    except UsageError as error:
        if not project.entry.runs_solver:
            raise
        recipes = ", ".join(recipe_names(project))
        raise UsageError(f"{error} Nor is it a recipe: {recipes}.") from None


def _grid_word(project: Project, arguments: list[str], config: ConfigName) -> str | None:
    """The argument that names a grid, if one does."""
    candidates = arguments[:1] if project.takes_flags else arguments  # Flags have bare values.
    word = next((word for word in candidates if not re.search("=|^[~-]", word)), None)
    if not word or word.lower().endswith((".yaml", ".yml")):
        return None
    return word if _means_a_grid(project, word, config) else None


def _with_signatures(
    project: Project, launcher: Launcher, report: Callable[[list[str]], None]
) -> list[Declared]:
    """A grid's XPs, with signatures in place of the handles that depend on no decision."""
    signer = Signer(project, {})
    if any(xp.after for xp in launcher.declared):
        try:
            signer.keys = sign(project, launcher, {})[0].keys
        except UsageError as error:
            report(problems_of(error))
    return list(map(signer.filled_in, launcher.declared))


def declared_by(
    arguments: Sequence[str],
    config: ConfigName,
    project: Project,
    report: Callable[[list[str]], None],
) -> tuple[list[Declared], dict[str, str]]:
    """The XPs, and the file and line of each override that comes from `config`.

    A grid's XPs all get the overrides. `report` is called with the problems in recipes' files.
    """
    arguments, config = with_bare_config(arguments, config, project)
    if grid := _grid_word(project, arguments, config):
        sweep = stored_sweep(project, grid)
        file = None if sweep else _grid_file(project, grid)
        if config is not None:
            raise UsageError(
                f"--config doesn't go with the grid {grid}. "
                "In its file: launcher.recipe(config=...)."
            )
        arguments.remove(grid)
        launcher = Launcher(project=project, report=report)
        if sweep:
            sweep.declare(launcher.slurm(**sweep.slurm))
        elif file:
            explorer = load_explorer(project, file)
            with grid_code(file):
                explorer(launcher)
        declared = [
            dataclasses.replace(xp, overrides=[*xp.overrides, *arguments])
            for xp in _with_signatures(project, launcher, report)
        ]
        return declared, {}
    recipe = None
    if not project.for_xp(arguments).takes_flags:
        recipe, config, arguments = split_target(arguments, config)
    expansion = expand_recipe(project, recipe, config, arguments)
    report(expansion.problems)
    return [Declared(expansion.overrides)], expansion.places


def wanted_by(arguments: Sequence[str], config: ConfigName, project: Project) -> list[WantedXP]:
    """The XPs, composed. Raises if anything is wrong with them."""
    declared, _ = declared_by(arguments, config, project, raise_all)
    return expand(project, declared, {})
