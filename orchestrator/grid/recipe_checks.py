"""What a recipe asks of an XP before it starts: ranks and a layout that it can use, and its own checks."""

import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from ..config.compose import Composer
from ..config.composed import Composed
from ..config.layout import DECLARED_BY, DEGREES, Parallel
from ..config.overrides import key_of
from ..config.settings import Best, Fsdp
from ..errors import RecordError, UsageError, problems_of, raise_all
from ..experiment import schema
from ..experiment.attempt import TRAIN
from ..experiment.config import Config, resolved
from ..project.git import pattern_for
from ..project.project import Project
from ..recipes.recipe import Recipe
from ..recipes.sources import recipe_of
from ..scheduling.expand import overridden_in
from ..scheduling.wanted import WantedXP
from ..snapshot.code.sources import list_sources
from ..text import shorten

KEYS = ("solver", "model", "datasource", "dataset", "optim", "plugins", "parallel")


def _parts(problem: str) -> list[str]:
    """A check may hand on the text of an error that reports several."""
    head, *parts = problem.split("\n  - ")
    return parts if re.fullmatch(r"[0-9]+ problems:", head) else [problem]


def _layout_of(config: Config) -> Parallel:
    return schema.load_leniently(Parallel, config.get("parallel"))[0]


def _split_asked_for(config: Config) -> str:
    fsdp = schema.load_leniently(Fsdp, config.get("fsdp"))[0]
    return _layout_of(config).product(*DEGREES) or f"fsdp.stage={fsdp.stage}" * (
        fsdp.use and fsdp.stage < 3
    )


def _has_begun(wanted: WantedXP) -> bool:
    """Whether the XP exists already, and the command would go on with it and not start it afresh."""
    with suppress(RecordError):
        return not wanted.cleared and wanted.xp.latest() is not None
    return True


@dataclass
class RecipeChecks:
    """For one command. Each solver's source is read once."""

    project: Project
    _recipes: dict[str, Recipe | None] = field(default_factory=dict)
    _functions: dict[str, Callable[[Config, Project, bool], list[str]]] = field(
        default_factory=dict
    )

    def target(self, composed: Composed) -> str | None:
        solver = composed.config.get("solver")
        target = solver.get("_target_") if isinstance(solver, dict) else None
        if isinstance(target, str) and "${" in target:
            with suppress(UsageError):
                target = composed.resolved(["solver"])["solver"]["_target_"]
        return target if isinstance(target, str) else None

    def recipe(self, composed: Composed) -> Recipe | None:
        if not self.project.entry.runs_solver or (target := self.target(composed)) is None:
            return None
        if target not in self._recipes:
            self._recipes[target] = recipe_of(target, self.project.root)
        return self._recipes[target]

    def require_ranks(self, composed: Composed, ranks: int, asked_by: str | None = None) -> None:
        """`asked_by` is the option that asks for a distributed run, whatever its size."""
        recipe = self.recipe(composed)
        if recipe and not recipe.distributed and (ranks > 1 or asked_by):
            what = (
                f"with {asked_by}. Leave that out"
                if asked_by
                else f"on {ranks} ranks. Ask for one, as with --gpus 1"
            )
            raise UsageError(
                f"The recipe {recipe.solver} is not distributed, so it can't run {what}."
            )
        if (
            recipe
            and recipe.splits is False
            and ranks > 1
            and (asked := _split_asked_for(composed.config))
        ):
            raise UsageError(
                f"{asked} needs to know how the model splits, and {recipe.solver} doesn't say. Leave it out, or add "
                "declare_parallelism() to the solver, beside build_model()."
            )
        if recipe and recipe.undeclared and ranks > 1:
            layout = _layout_of(composed.config)
            for degree in recipe.undeclared:
                if asked := layout.product(degree):
                    field_name = DECLARED_BY[degree]
                    raise UsageError(
                        f"{asked} needs `{field_name}` in the solver's declare_parallelism(). Add it."
                    )

    def _function(self, name: str) -> Callable[[Config, Project, bool], list[str]]:
        if name not in self._functions:
            module, _, function = name.partition(":")
            wrote_none, sys.dont_write_bytecode = (
                sys.dont_write_bytecode,
                True,
            )  # A dry run writes nothing.
            try:
                self._functions[name] = getattr(importlib.import_module(module), function)
            except Exception as error:
                raise UsageError(
                    f"The recipe's check {shorten(name)!r} can't be imported: {error!r}. Name it as MODULE:FUNCTION."
                ) from None
            finally:
                sys.dont_write_bytecode = wrote_none
        return self._functions[name]

    def problems(self, recipe: Recipe | None, values: dict[str, Any], thorough: bool) -> list[str]:
        if not (recipe and recipe.check):
            return []
        try:
            found = self._function(recipe.check)(values, self.project, thorough) or []
            return [
                part
                for one in ([found] if isinstance(found, str) else found)
                for part in _parts(one)
            ]
        except UsageError as error:
            return problems_of(error)
        except Exception as error:
            return [
                f"The recipe's check {recipe.check} failed with {shorten(repr(error), 400)}. Check the config."
            ]

    @cached_property
    def _in_snapshot(self) -> set[str]:
        return {source.name for source in list_sources(self.project).sources}

    def require_in_snapshot(self, composed: Composed) -> None:
        """For a recipe that was given as a file. Listing the project is slow, so the config's own solver is spared."""
        recipe, project = self.recipe(composed), self.project
        if not (recipe and recipe.file and recipe.solver and project.snapshot.enabled):
            return
        if "solver._target_" not in map(key_of, composed.overrides) or (
            project.builtin and not recipe.is_declared
        ):
            return
        top = recipe.solver.partition(".")[0]
        homes = [
            root / name
            for root in (project.root, project.root / "src")
            for name in (top, f"{top}.py")
        ]
        if not any(map(recipe.file.is_relative_to, homes)):  # It is installed.
            return
        name = PurePosixPath(recipe.file.relative_to(project.root))
        if self._in_snapshot.isdisjoint(map(str, (name, *name.parents))):
            setting = f"put include = [{pattern_for(str(name))!r}] under [tool.orch.snapshot] in pyproject.toml"
            raise UsageError(
                f"The recipe {name} would be missing from the job's code snapshot, since it is ignored or excluded. "
                f"Stop ignoring it, or {'move it to ' + str(project.root) if project.builtin else setting}."
            )

    @cached_property
    def _composer(self) -> Composer:
        return self.project.composer()

    @cached_property
    def _default_best(self) -> Best:
        with suppress(UsageError):  # It may interpolate a key that each XP has to set.
            return schema.load_leniently(Best, resolved(self._composer.defaults, "best"))[0]
        return Best()

    def _states_best_mode(self, overrides: list[str]) -> bool:
        """Whether an override names `best.mode`, or chooses a config file that does."""
        if "mode" in overridden_in("best", overrides):
            return True
        return bool(
            self._composer.files_with("best.mode", overrides)
            - self._composer.files_with("best.mode", [])
        )

    def _inherits_best_mode(self, best: Best, overrides: list[str]) -> bool:
        """Whether an XP has another metric than the project's, and a mode that only the project's config gives."""
        default = self._default_best
        if best.name == default.name or best.mode is None or best.mode != default.mode:
            return False
        if best.name == "loss" and best.mode == "min":
            return False
        return not self._states_best_mode(overrides)

    def require_best_mode(self, wanted: WantedXP) -> None:
        """Refuse a new XP that doesn't say which way its `best.metric` is better."""
        if wanted.settings is None or wanted.kind != TRAIN:
            return
        best = wanted.settings.best
        try:
            best.require_direction()
            if self._inherits_best_mode(best, wanted.composed.overrides):
                raise UsageError(
                    f"best.metric is {best.name!r}, but the config's best.mode={best.mode} was written for "
                    f"{self._default_best.name!r}. Add best.mode=max if higher is better, or best.mode=min if lower is."
                )
        except UsageError:
            if not _has_begun(wanted):  # Asked last, since it reads the XP's folder.
                raise

    def require_submittable(self, wanted: WantedXP, ranks: int, snapshot: bool) -> None:
        """Raise unless a job of this XP can start on so many ranks."""
        if wanted.settings is None:
            return
        if wanted.settings.show:
            raise UsageError(
                "show=true prints the model and submits nothing. Use `orch run show=true`."
            )
        self.require_ranks(wanted.composed, ranks)
        wanted.settings.check_ranks(ranks)
        self.require_ready(wanted, snapshot)

    def require_ready(self, wanted: WantedXP, snapshot: bool) -> None:
        """For an XP that is about to start. A stage that runs alone needs none of the training data."""
        self.require_best_mode(wanted)
        recipe = self.recipe(wanted.composed)
        if snapshot:
            self.require_in_snapshot(wanted.composed)
        if recipe and recipe.check and wanted.kind == TRAIN:
            try:
                values = wanted.composed.resolved(KEYS)
            except UsageError:  # Only the job has some variable or resolver.
                return
            raise_all(self.problems(recipe, values, thorough=False))
