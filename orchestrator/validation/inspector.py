"""The checks that `orch validate` makes of each composed XP."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..config.composed import Composed
from ..config.resources import Resources
from ..config.settings import Settings, settings_from
from ..errors import UsageError, noting
from ..experiment import schema
from ..experiment.attempt import TRAIN
from ..experiment.config import Config, leaves, overlay
from ..experiment.edges import with_real_paths
from ..experiment.store import SIGNATURE_DIGITS
from ..grid.recipe_checks import KEYS, RecipeChecks
from ..project.project import Project
from ..scheduling.expand import resources_of
from ..scheduling.parents import hold_for_parent
from ..scheduling.wanted import WantedXP
from .own_keys import missing_data, mistyped

_SETTING_KEYS = frozenset(key for key, _ in leaves(dataclasses.asdict(Settings())))
_ABOUT_BATCHES = re.compile(r"\S*(batch_size|grad_accumulation) is ")


class Inspector:
    """Finds an XP's problems. It goes on past each, with the default in place of what is wrong.

    Args:
        project: The XPs' project.
        slurm_flags: Defaults for their `slurm.*` settings.
        sigs: The signatures of all XPs that are checked, which may be each other's parents.
    """

    def __init__(self, project: Project, slurm_flags: Mapping[str, Any], sigs: set[str]) -> None:
        self._project = project
        self._slurm_flags = slurm_flags
        self._sigs = sigs
        self._checks = RecipeChecks(project)
        self._resources: dict[str, Resources] = {}
        self._recipe_problems: dict[str, list[str]] = {}

    def inspect(self, composed: Composed, slurm: Mapping[str, Any], problems: list[str]) -> None:
        """Add the XP's problems to those known of it. `slurm` holds its grid's settings."""
        if composed.missing_group:
            if composed.missing_group not in problems:
                problems.append(composed.missing_group)
            return
        settings = self._settings(composed, problems)
        ranks = self._ranks(composed, slurm, problems)
        if settings is None:
            return
        if not any(map(_ABOUT_BATCHES.match, problems)):
            with noting(problems):
                settings.check_ranks(ranks)
        xp = self._project.store.xp(composed.digest[:SIGNATURE_DIGITS])
        wanted = WantedXP(xp, composed, settings, Resources())
        with noting(problems):
            hold_for_parent(self._project, wanted, self._sigs, self._sigs)
        with noting(problems):
            self._checks.require_best_mode(wanted)
        with noting(problems):
            self._checks.require_ranks(composed, ranks)
        with noting(problems):
            self._checks.require_in_snapshot(composed)
        with noting(problems):
            self._check_solvers_keys(composed, settings, wanted.kind == TRAIN, problems)

    def _settings(self, composed: Composed, problems: list[str]) -> Settings | None:
        """The solver's settings, or None if the project runs no solver."""
        project = self._project.for_xp(composed.overrides)
        with suppress(UsageError):
            return composed.settings(project)
        runs_solver = project.entry.runs_solver
        if not runs_solver or self._checks.target(composed) is None:
            with noting(problems):  # This error is about no setting that is checked below.
                composed.settings(project)
        if not runs_solver:
            return None
        values: Config = {}
        for key in Settings.__annotations__:
            with noting(problems):
                values |= composed.resolved([key])
        settings, wrong_types = schema.load_leniently(Settings, values)
        problems += wrong_types
        plain = dataclasses.asdict(settings)
        # These parts are checked apart, so that a problem in one hides none in another.
        for keys in (["logging"], ["plugins"], plain.keys() - {"logging", "plugins"}):
            with noting(problems):
                settings_from({key: plain[key] for key in keys})
        return settings

    def _ranks(self, composed: Composed, slurm: Mapping[str, Any], problems: list[str]) -> int:
        """How many ranks the config asks for, whatever this machine has."""
        project = self._project.for_xp(composed.overrides)
        with noting(problems):
            asked = resources_of(project, composed, self._slurm_flags, slurm, self._resources)
            project.require_runnable(composed, asked)
            if asked.one_task_per_node:
                return asked.nodes or 1
            return asked.gpus or asked.cpu_ranks
        return 1

    def _check_solvers_keys(
        self, composed: Composed, settings: Settings, trains: bool, problems: list[str]
    ) -> None:
        """Run the recipe's own check, or without one, the checks that suit any solver."""
        recipe = self._checks.recipe(composed)
        if not (recipe and recipe.check):
            problems += mistyped(self._project, composed, _SETTING_KEYS)
            if trains:
                sources = composed.resolved(["datasource"]).get("datasource")
                if not self._checks.awaits_files(sources):
                    sources = with_real_paths(sources, self._project.store.folder)
                    problems += missing_data(self._project, sources)
            return
        if not trains:
            return
        values = composed.resolved(KEYS)
        if problems:  # The check gets the defaults in place of wrong settings.
            for key in ("dataset", "optim"):
                given = values[key] if isinstance(values.get(key), dict) else {}
                values[key] = overlay(given, dataclasses.asdict(getattr(settings, key)))
        case = repr((recipe.check, values))
        if case not in self._recipe_problems:
            self._recipe_problems[case] = self._checks.problems(recipe, values, thorough=True)
        problems += self._recipe_problems[case]
