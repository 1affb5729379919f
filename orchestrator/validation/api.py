"""`orch validate`: all that is wrong with a config or a grid, found without training and without writing."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.composed import Composed
from ..config.overrides import chooses_option, key_of
from ..config.resources import Resources
from ..config.settings import Settings, settings_from
from ..errors import UsageError, noting, problems_of, raise_all
from ..experiment import schema
from ..experiment.attempt import TRAIN
from ..experiment.config import Config, leaves, overlay
from ..experiment.store import SIGNATURE_DIGITS
from ..grid.files import grid_code, load_explorer
from ..grid.launcher import Launcher
from ..grid.recipe_checks import KEYS, RecipeChecks
from ..grid.recipes import ConfigName, as_words, expand_recipe, split_target, with_bare_config
from ..project.discovery import find_project
from ..project.grid_names import find_grid, grid_files
from ..project.project import Project
from ..recipes.catalog import look_up, recipe_names
from ..scheduling.expand import Declared, expand, resources_of, with_whole_signature
from ..scheduling.parents import hold_for_parent
from ..scheduling.wanted import WantedXP
from ..states.lookup import ProjectLike
from ..text import count, masked, say, shorten
from ..util.progress import tracked
from .own_keys import missing_data, mistyped
from .targets import Target, import_problems, targets_of

MAX_PROBLEMS = 100
MAX_NAMED_XPS = 3
_OF_SETTINGS = frozenset(key for key, _ in leaves(dataclasses.asdict(Settings())))


@dataclass
class Validation:
    xps: list[str] = field(default_factory=list)
    """Each XP, by the overrides that tell it from the others."""
    problems: dict[str, list[int]] = field(default_factory=dict)
    """Each problem, with the numbers of the XPs that have it. None are given for a problem in a file."""
    sigs: list[str] = field(default_factory=list)

    def _whose(self, rows: list[int]) -> str:
        if len(self.xps) < 2 or not rows:
            return ""
        if len(rows) == len(self.xps):
            return f"\n    In all {len(rows):,} XPs."
        named = "; ".join(shorten(self.xps[row], 100) for row in rows[:MAX_NAMED_XPS])
        more = f"; and {len(rows) - MAX_NAMED_XPS:,} more" * (len(rows) > MAX_NAMED_XPS)
        return f"\n    In {len(rows):,} of {count(len(self.xps), 'XP')}: {named}{more}"

    def check(self) -> None:
        """Raise a UsageError that tells every problem, if there is any."""
        raise_all([problem + self._whose(rows) for problem, rows in self.problems.items()])


def _grid_named(project: Project, name: str, config: ConfigName) -> Path | None:
    """The grid's file, if the word means a grid and not a recipe."""
    if name.endswith(".py") and os.path.isfile(name):
        is_grid = re.search(
            rb"(?m)^(def +explorer\b|explorer *[:=]|from .* import .*\bexplorer\b)",
            Path(name).read_bytes(),
        )
        return find_grid(project, name)[1] if is_grid or not project.entry.runs_solver else None
    if name.removesuffix(".py").replace("/", ".") in grid_files(project):
        if project.entry.runs_solver and name in recipe_names(project):
            if config is not None:
                return None
            say(
                f"note: {name} is taken for the grid. For the recipe of that name, write solver={name}."
            )
        return find_grid(project, name)[1]
    if (
        "/" in name
        or config is not None
        or (project.entry.runs_solver and (name.endswith(".py") or look_up(project, name)))
    ):
        return None
    try:
        return find_grid(project, name)[1]
    except UsageError as error:
        recipes = (
            f" Nor is it a recipe: {', '.join(recipe_names(project))}."
            if project.entry.runs_solver
            else ""
        )
        raise UsageError(f"{error}{recipes}") from None


def _declared(
    arguments: Sequence[str],
    config: ConfigName,
    project: Project,
    report: Callable[[list[str]], None],
) -> tuple[list[Declared], dict[str, str]]:
    """The XPs, and the file and line of the overrides that come from `config`."""
    arguments, config = with_bare_config(arguments, config, project)
    first = next(
        (
            one
            for one in arguments[: 1 if project.takes_flags else None]
            if not re.search("=|^[~-]", one)
        ),
        "",
    )
    is_word = first and not first.lower().endswith((".yaml", ".yml"))
    if is_word and (file := _grid_named(project, first, config)):
        if config is not None:
            raise UsageError(
                f"--config doesn't go with the grid {first}. In its file: launcher.recipe(config=...)."
            )
        arguments.remove(first)
        explorer, composer = load_explorer(project, file), project.composer()
        launcher = Launcher(composer.groups, project.write_overrides, project, report)
        with grid_code(file):
            explorer(launcher)
        return [
            dataclasses.replace(one, overrides=[*one.overrides, *arguments])
            for one in launcher.declared
        ], {}
    name, config, typed = (
        (None, config, arguments) if project.takes_flags else split_target(arguments, config)
    )
    found = expand_recipe(project, name, config, typed)
    report(found.problems)
    return [Declared(found.overrides)], found.places


def wanted_by(arguments: Sequence[str], config: ConfigName, project: Project) -> list[WantedXP]:
    """The XPs of a command line `[RECIPE|GRID|FILE.yaml] [OVERRIDES]`. A grid's XPs all get the overrides."""
    return expand(project, _declared(arguments, config, project, raise_all)[0], {})


class _Inspector:
    """Goes on past each problem, with the default in place of what is wrong."""

    def __init__(self, project: Project, flags: Mapping[str, Any]) -> None:
        self._project, self._flags = project, flags
        self._composer, self._checks = project.composer(), RecipeChecks(project)
        self._refused: dict[tuple[Any, ...], str] = {}
        self._resources: dict[str, Resources] = {}
        self._checked: dict[str, list[str]] = {}

    def _refusal_keys(self, overrides: list[str]) -> list[tuple[Any, ...]]:
        """What each override's refusal depends on, besides itself: the groups, and the keys added and removed."""
        groups = self._composer.groups
        shape = tuple(
            one if chooses_option(one, groups) else key_of(one)
            for one in overrides
            if self._shapes(one)
        )
        return [(shape, one) for one in overrides]

    def _shapes(self, override: str) -> bool:
        return override.startswith(("+", "~")) or chooses_option(override, self._composer.groups)

    def composed(self, given: list[str], problems: list[str]) -> Composed | None:
        """Without the overrides that can't be applied. Hydra is slow to refuse one, so each is tried only once."""
        overrides: list[str] = []
        for one in given:
            with noting(problems):
                overrides.append(with_whole_signature(self._project, one))
        keys = dict(zip(overrides, self._refusal_keys(overrides), strict=True))
        for one, (shape, _) in keys.items():
            if known := self._refused.get((shape, one)) or self._refused.get(
                (shape, one.partition("=")[0])
            ):
                problems.append(known)
                overrides = [other for other in overrides if other != one]
        try:
            return self._composer.compose(overrides)
        except UsageError as error:
            if self._project.write_overrides:  # Its arguments may take several words.
                problems += problems_of(error)
                return None
        groups, kept, refused = self._composer.groups, list[str](), dict[str, str]()
        untried = sorted(overrides, key=lambda one: (not chooses_option(one, groups), "${" in one))
        for one in untried:
            if any(
                key_of(one).startswith(f"{key_of(bad)}.")
                for bad in refused
                if chooses_option(bad, groups)
            ):
                continue  # The option that was meant may well have this key.
            try:
                self._composer.compose([*kept, one])
                kept.append(one)
            except UsageError as error:
                refused[one] = str(error).replace(
                    f" with {shorten(' '.join([*kept, one]), 200)}:", f" with {one}:"
                )
        for one, message in refused.items():
            if "${" not in one and not self._shapes(one):
                is_about_the_key = message.startswith(f"The config has no key {key_of(one)!r}")
                self._refused[keys[one][0], one.partition("=")[0] if is_about_the_key else one] = (
                    message
                )
        problems += refused.values()
        return self._composer.compose(kept)

    def settings(self, composed: Composed, problems: list[str]) -> Settings | None:
        with suppress(UsageError):
            return composed.settings(self._project)
        values: Config = {}
        if not self._project.entry.runs_solver or self._checks.target(composed) is None:
            with noting(problems):
                composed.settings(self._project)
            if not self._project.entry.runs_solver:
                return None
        for key in Settings.__annotations__:
            with noting(problems):
                values |= composed.resolved([key])
        settings, wrong = schema.load_leniently(Settings, values)
        problems += wrong
        plain = dataclasses.asdict(settings)
        for keys in (("logging",), ("plugins",), plain.keys() - {"logging", "plugins"}):
            with noting(problems):
                settings_from({key: plain[key] for key in keys})
        return settings

    def _ranks(self, composed: Composed, slurm: Mapping[str, Any], problems: list[str]) -> int:
        """As many as the config asks for, whatever this machine has."""
        with noting(problems):
            asked = resources_of(self._project, composed, self._flags, slurm, self._resources)
            return (asked.nodes or 1) if asked.one_task_per_node else asked.gpus or asked.cpu_ranks
        return 1

    def inspect(
        self, composed: Composed, slurm: Mapping[str, Any], coming: set[str], problems: list[str]
    ) -> None:
        settings, ranks = self.settings(composed, problems), self._ranks(composed, slurm, problems)
        if settings is None:
            return
        if not any(re.match(r"\S*(batch_size|grad_accumulation) is ", one) for one in problems):
            with noting(problems):
                settings.check_ranks(ranks)
        xp = self._project.store.xp(composed.digest[:SIGNATURE_DIGITS])
        with noting(problems):
            hold_for_parent(
                self._project,
                wanted := WantedXP(xp, composed, settings, Resources()),
                coming,
                coming,
            )
        with noting(problems):
            self._checks.require_best_mode(wanted)
        with noting(problems):
            self._checks.require_ranks(composed, ranks)
        with noting(problems):
            self._checks.require_in_snapshot(composed)
        with noting(problems):
            if not ((recipe := self._checks.recipe(composed)) and recipe.check):
                problems += mistyped(self._project, composed, _OF_SETTINGS)
                if wanted.kind == TRAIN:
                    problems += missing_data(
                        self._project, composed.resolved(["datasource"]).get("datasource")
                    )
            elif wanted.kind == TRAIN:
                values = composed.resolved(KEYS)
                for key in ("dataset", "optim") if problems else ():
                    given = values[key] if isinstance(values.get(key), dict) else {}
                    values[key] = overlay(given, dataclasses.asdict(getattr(settings, key)))
                if (known := repr((recipe.check, values))) not in self._checked:
                    self._checked[known] = self._checks.problems(recipe, values, thorough=True)
                problems += self._checked[known]


def _labels(declared: Sequence[Declared]) -> list[str]:
    common = set.intersection(*(set(one.overrides) for one in declared)) if declared else set()
    own = ([override for override in one.overrides if override not in common] for one in declared)
    return [
        masked(" ".join(overrides)) or "the one with no overrides of its own" for overrides in own
    ]


def _placed(problem: str, places: Mapping[str, str]) -> str:
    """With the file and line of the key that the problem starts with."""
    key = re.match(r"[\w.]*\w", problem)
    return masked(f"{places[key[0]]}: {problem}" if key and key[0] in places else problem)


def validate(
    arguments: Sequence[str] | os.PathLike[str] = (),
    *,
    config: ConfigName = None,
    slurm: Mapping[str, Any] | None = None,
    imports: bool = True,
    project: ProjectLike = None,
) -> Validation:
    """Check `[RECIPE|GRID|FILE.yaml] [OVERRIDES]`. It raises only if no XP can be made out at all.

    `slurm` holds defaults for the `slurm.*` settings. With `imports=False` no class is imported, which is quicker.
    """
    project, result = find_project(project), Validation()

    def note(problems: Sequence[str], row: int | None = None) -> None:
        for problem in dict.fromkeys(problems):
            result.problems.setdefault(_placed(problem, places), []).extend(
                [] if row is None else [row]
            )

    places: dict[str, str] = {}
    declared, where = _declared(as_words(arguments), config, project, note)
    final = {key_of(one): one for xp in declared[:1] for one in xp.overrides}
    places = {key: where[one] for key, one in final.items() if one in where}
    result.xps, inspector = _labels(declared), _Inspector(project, slurm or {})
    composed: dict[int, Composed] = {}
    problems: list[list[str]] = [[] for _ in declared]
    targets: dict[Target, list[int]] = {}
    with project.composer().steady():
        with tracked("Composing", declared) as each:
            for row, one in enumerate(each):
                if found := inspector.composed(one.overrides, problems[row]):
                    composed[row] = found
        result.sigs = list(
            dict.fromkeys(one.digest[:SIGNATURE_DIGITS] for one in composed.values())
        )
        coming = set(result.sigs)
        with tracked("Checking", declared) as each:
            for row, one in enumerate(each):
                if len(result.problems) >= MAX_PROBLEMS:
                    note(
                        [
                            f"Checking stopped at {MAX_PROBLEMS} problems, after {count(row, 'XP')}. Mend those first."
                        ]
                    )
                    break
                if row in composed:
                    inspector.inspect(composed[row], one.slurm, coming, problems[row])
                    for target in targets_of(project, composed[row]) if imports else ():
                        targets.setdefault(target, []).append(row)
                note(problems[row], row)
    for target, problem in import_problems(project, list(targets)).items():
        rows = result.problems.setdefault(_placed(problem, places), [])
        rows[:] = sorted({*rows, *targets[target]})
    return result
