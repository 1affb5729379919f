"""What a recipe asks of an XP before it starts: ranks that it can use, and its own checks."""

import importlib
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from ..config.composed import Composed
from ..config.layout import DECLARED_BY, DEGREES, Parallel
from ..config.overrides import key_of
from ..config.settings import Best, Fsdp
from ..errors import RecordError, UsageError, problems_of, raise_all
from ..experiment import schema
from ..experiment.attempt import TRAIN, has_completed
from ..experiment.config import Config, resolved
from ..experiment.edges import XP_PATH, XP_PREFIX, with_real_paths
from ..project.git import pattern_for
from ..project.project import Project
from ..recipes.recipe import Recipe
from ..recipes.sources import recipe_of
from ..scheduling.expand import overridden_in
from ..scheduling.wanted import WantedXP
from ..snapshot.sources import list_sources
from ..text import shorten
from .files import without_bytecode
from .handles import handles_in

if TYPE_CHECKING:
    from ..config.compose import Composer

KEYS = ("solver", "model", "datasource", "dataset", "optim", "plugins", "parallel")
"""The sections of the config that a recipe's own check gets."""

CheckFunction = Callable[[Config, Project, bool], list[str] | str | None]


def _split_problems(text: str) -> list[str]:
    """Split the text of an error that reports several problems, which a check may hand on."""
    head, *problems = text.split("\n  - ")
    return problems if re.fullmatch(r"[0-9]+ problems:", head) else [text]


def _import_check(name: str) -> CheckFunction:
    module, _, function = name.partition(":")
    try:
        with without_bytecode():
            return getattr(importlib.import_module(module), function)
    except Exception as error:
        raise UsageError(
            f"The recipe's check {shorten(name)!r} can't be imported: {error!r}. "
            "Name it as MODULE:FUNCTION."
        ) from None


def _require_declared_splits(recipe: Recipe, config: Config) -> None:
    """Refuse the kinds of parallelism for which the solver doesn't say how its model splits."""
    if recipe.splits is not False and not recipe.undeclared:
        return
    layout = schema.load_leniently(Parallel, config.get("parallel"))[0]
    if recipe.splits is False:
        fsdp = schema.load_leniently(Fsdp, config.get("fsdp"))[0]
        asked = layout.product(*DEGREES)
        if not asked and fsdp.use and fsdp.stage < 3:
            asked = f"fsdp.stage={fsdp.stage}"
        if asked:
            raise UsageError(
                f"{asked} needs to know how the model splits, and {recipe.solver} doesn't say. "
                "Leave it out, or add declare_parallelism() to the solver, beside build_model()."
            )
    for degree in recipe.undeclared:
        if asked := layout.product(degree):
            raise UsageError(
                f"{asked} needs `{DECLARED_BY[degree]}` in the solver's declare_parallelism(). "
                "Add it."
            )


def _has_begun(wanted: WantedXP) -> bool:
    """Whether the XP exists already, and the command would go on with it."""
    with suppress(RecordError):
        return not wanted.cleared and wanted.xp.latest() is not None
    return True


@dataclass
class RecipeChecks:
    """The checks of one command. Each solver's source is read once."""

    project: Project
    _recipes: dict[str, Recipe | None] = field(default_factory=dict)

    def target(self, composed: Composed) -> str | None:
        """Return the dotted path of the config's solver, if it has one."""
        solver = composed.config.get("solver")
        target = solver.get("_target_") if isinstance(solver, dict) else None
        if isinstance(target, str) and "${" in target:
            with suppress(UsageError):
                target = composed.resolved(["solver"])["solver"]["_target_"]
        return target if isinstance(target, str) else None

    def recipe(self, composed: Composed) -> Recipe | None:
        """Return the recipe of the config's solver, if its source can be read."""
        runs_solver = self.project.for_xp(composed.overrides).entry.runs_solver
        target = self.target(composed) if runs_solver else None
        if target is None:
            return None
        if target not in self._recipes:
            self._recipes[target] = recipe_of(target, self.project.root)
        return self._recipes[target]

    def require_submittable(self, wanted: WantedXP, ranks: int, snapshot: bool) -> None:
        """Raise unless a job of this XP can start on so many ranks."""
        if wanted.settings is None:
            owner = self.project.for_xp(wanted.composed.overrides)
            owner.require_runnable(wanted.composed, wanted.resources)
            return
        if wanted.settings.show:
            raise UsageError(
                "show=true prints the model and submits nothing. Use `orch run show=true`."
            )
        self.require_ranks(wanted.composed, ranks)
        wanted.settings.check_ranks(ranks)
        self.require_ready(wanted, snapshot)

    def require_ready(self, wanted: WantedXP, snapshot: bool) -> None:
        """Run the checks that don't depend on the ranks, for an XP that is about to start."""
        self.project.for_xp(wanted.composed.overrides).require_runnable(wanted.composed, None)
        self.require_best_mode(wanted)
        recipe = self.recipe(wanted.composed)
        if snapshot:
            self.require_in_snapshot(wanted.composed)
        # A stage that runs alone needs none of the training data.
        if recipe and recipe.check and wanted.kind == TRAIN:
            try:
                values = wanted.composed.resolved(KEYS)
            except UsageError:  # Only the job has some variable or resolver.
                return
            raise_all(self.problems(recipe, values, thorough=False))

    def require_ranks(self, composed: Composed, ranks: int, asked_by: str | None = None) -> None:
        """Raise unless the recipe can run on so many ranks.

        Args:
            composed: The XP's config.
            ranks: The number of ranks.
            asked_by: The option that asks for a distributed run, whatever its size.
        """
        recipe = self.recipe(composed)
        if recipe is None:
            return
        refusal = f"The recipe {recipe.solver} is not distributed, so it can't run"
        if asked_by and not recipe.distributed:
            raise UsageError(f"{refusal} with {asked_by}. Leave that out.")
        if ranks > 1 and not recipe.distributed:
            raise UsageError(f"{refusal} on {ranks} ranks. Ask for one, as with --gpus 1.")
        if ranks > 1:
            _require_declared_splits(recipe, composed.config)

    def problems(self, recipe: Recipe | None, values: Config, thorough: bool) -> list[str]:
        """Return what the recipe's own check finds wrong with the resolved sections `KEYS`."""
        if not (recipe and recipe.check) or self.awaits_files(values):
            return []
        values = with_real_paths(values, self.project.store.folder)
        try:
            result = _import_check(recipe.check)(values, self.project, thorough) or []
            texts = [result] if isinstance(result, str) else result
            return [problem for text in texts for problem in _split_problems(text)]
        except UsageError as error:
            return problems_of(error)
        except Exception as error:
            cause = shorten(repr(error), 400)
            return [f"The recipe's check {recipe.check} failed with {cause}. Check the config."]

    def awaits_files(self, values: Any) -> bool:
        """Whether settings name files of a parent that has yet to complete."""
        text = str(values)
        if XP_PREFIX not in text:
            return False
        with suppress(RecordError):
            attempts = [self.project.store.xp(sig).latest() for sig in XP_PATH.findall(text)]
            is_complete = all(attempt and has_completed(attempt.folder) for attempt in attempts)
            return not is_complete or bool(handles_in([text]))
        return True

    def require_in_snapshot(self, composed: Composed) -> None:
        """Refuse a recipe that was given as a file of the project, which the snapshot leaves out.

        Listing the project is slow, so the config's own solver is not checked.
        """
        recipe, project = self.recipe(composed), self.project
        if not (recipe and recipe.file and recipe.solver and project.snapshot.enabled):
            return
        is_given = "solver._target_" in map(key_of, composed.overrides)
        if not is_given or (project.builtin and not recipe.is_declared):
            return
        package = recipe.solver.partition(".")[0]
        project_paths = [
            root / name
            for root in (project.root, project.root / "src")
            for name in (package, f"{package}.py")
        ]
        if not any(map(recipe.file.is_relative_to, project_paths)):  # It is installed.
            return
        path = PurePosixPath(recipe.file.relative_to(project.root))
        if any(str(part) in self._snapshot_paths for part in (path, *path.parents)):
            return
        if project.builtin:
            advice = f"move it to {project.root}"
        else:
            pattern = pattern_for(str(path))
            advice = f"put include = [{pattern!r}] under [tool.orch.snapshot] in pyproject.toml"
        raise UsageError(
            f"The recipe {path} would be missing from the job's code snapshot, since it is "
            f"ignored or excluded. Stop ignoring it, or {advice}."
        )

    def require_best_mode(self, wanted: WantedXP) -> None:
        """Refuse a new XP that doesn't say which way its `best.metric` is better."""
        if wanted.settings is None or wanted.kind != TRAIN:
            return
        best = wanted.settings.best
        try:
            best.require_direction()
            if self._inherits_best_mode(best, wanted.composed.overrides):
                raise UsageError(
                    f"best.metric is {best.name!r}, but the config's best.mode={best.mode} was "
                    f"written for {self._default_best.name!r}. "
                    "Add best.mode=max if higher is better, or best.mode=min if lower is."
                )
        except UsageError:
            if not _has_begun(wanted):  # Asked last, since it reads the XP's folder.
                raise

    def _inherits_best_mode(self, best: Best, overrides: list[str]) -> bool:
        """Whether an XP has its own metric, and a mode that only the project's config gives."""
        default = self._default_best
        if best.name == default.name or best.mode is None or best.mode != default.mode:
            return False
        if (best.name, best.mode) == ("loss", "min") or "mode" in overridden_in("best", overrides):
            return False
        chosen_files = self._composer.files_with("best.mode", overrides)
        return not chosen_files - self._composer.files_with("best.mode", [])

    @cached_property
    def _snapshot_paths(self) -> set[str]:
        return {source.name for source in list_sources(self.project).sources}

    @cached_property
    def _composer(self) -> "Composer":
        return self.project.composer()

    @cached_property
    def _default_best(self) -> Best:
        with suppress(UsageError):  # It may interpolate a key that each XP has to set.
            return schema.load_leniently(Best, resolved(self._composer.defaults, "best"))[0]
        return Best()
