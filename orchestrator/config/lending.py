"""Lending the built-in recipes' configs to a project that has the groups `solver` and `model`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.default_element import ConfigDefault, GroupDefault

from .builtin import BUILT_IN_SOLVERS, builtin_root
from .overrides import is_mapping

_NEUTRAL_DEFAULTS = "orch_defaults"
"""The file of settings that `orch init` writes."""
_RECIPE_DEFAULTS = "recipe_defaults"
"""The built-in file of the settings that the recipes were tuned with."""


@dataclass
class Loan:
    """What one composition may take from the built-in configs.

    It is no entry of Hydra's search path, which would come before the project's structured configs.
    """

    GROUPS: ClassVar[tuple[str, ...]] = ("model", "solver")

    folder: Path
    """Where the built-in configs are."""
    primary: str
    """The name of the project's primary config."""
    recipes: Collection[str]
    """The options of `solver` that are lent."""
    solver: str | None
    """The option that an override chooses. Without one, `arranged` fills in the default."""

    @classmethod
    def to(cls, config: Path, own_solvers: Collection[str], overrides: Sequence[str]) -> "Loan":
        """The loan for these overrides, to a project with this primary config and these solvers."""
        folder = builtin_root() / "config"
        # The built-in project has all the recipes, and its primary config is written for `lm`.
        recipes = BUILT_IN_SOLVERS.difference({"lm"} if config.parent == folder else own_solvers)
        solver = None
        for override in overrides:
            if override.startswith("solver=") and not is_mapping(override):
                solver = override.removeprefix("solver=").strip("\"'")
        return cls(folder, config.name, recipes, solver)

    def covers(self, config_path: str, project_has_it: bool) -> bool:
        """Whether to take a config from the built-in ones. `lm` brings its own models."""
        if config_path.startswith("model/") and self.solver == "lm" and "lm" in self.recipes:
            return True
        is_recipes = config_path.startswith(("solver/", "model/", _RECIPE_DEFAULTS))
        return is_recipes and not project_has_it

    def arranged(self, defaults: list[Any]) -> list[Any]:
        """The primary config's defaults list, so that a lent recipe's settings take effect.

        A recipe that an override chooses wins over the primary config, wherever that has `_self_`.
        The project's default recipe doesn't, since the primary config was written for it.
        """
        groups = {entry.group: entry for entry in defaults if isinstance(entry, GroupDefault)}
        if not groups.keys() >= set(self.GROUPS):
            return defaults
        default = str(groups["solver"].value)
        self.solver = self.solver or default
        if self.solver not in self.recipes:
            return defaults
        is_default = self.solver == default
        if self.solver == "lm" and not is_default:
            groups["model"].value = "tiny"
        defaults = _with_recipe_last(defaults, after_self=not is_default)
        names = [_name_of(entry) for entry in defaults]
        if _NEUTRAL_DEFAULTS in names:
            place = names.index(_NEUTRAL_DEFAULTS) + 1 if is_default else names.index("model")
            defaults.insert(place, ConfigDefault(path=_RECIPE_DEFAULTS))
        return defaults


def _name_of(entry: Any) -> str | None:
    return entry.group if isinstance(entry, GroupDefault) else entry.path


def _with_recipe_last(defaults: list[Any], after_self: bool) -> list[Any]:
    """The list with `solver` after `model`, since an entry can override only groups before it."""
    overriding = [entry for entry in defaults if entry.is_override()]
    plain = [entry for entry in defaults if not entry.is_override()]
    if not any(entry.is_self() for entry in plain):
        plain.append(ConfigDefault(path="_self_"))
    recipe = [
        entry
        for group in Loan.GROUPS
        for entry in plain
        if isinstance(entry, GroupDefault) and entry.group == group and entry.package is None
    ]
    end = 1 + max(
        index
        for index, entry in enumerate(plain)
        if entry in recipe or (after_self and entry.is_self())
    )
    before = [entry for entry in plain[:end] if entry not in recipe]
    return [*before, *recipe, *plain[end:], *overriding]
