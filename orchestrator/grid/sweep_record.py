"""A sweep as data: what declares its XPs, is stored with its grid, and can become a grid file."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ..config.overrides import key_of
from ..project.grid_names import callers_record, grid_files
from ..project.project import Project
from ..util import records
from .launcher import Launcher

_LINE_WIDTH = 100
_HEADER = '''"""A sweep that `orch sweep --save` wrote. Edit it like any grid."""

{imports}from orchestrator import Explorer, Launcher


@Explorer
def explorer(launcher: Launcher) -> None:
'''


_SETS_A_NUMBER = re.compile(r"[^=]*=-?[\d.]+(e-?\d+)?")


class Interval(TypedDict):
    """The values of a word such as `lr=tag(log,interval(1e-5,0.1))`. Whole ends give whole ones."""

    key: str
    low: float
    high: float
    log: bool


def _suggestion(interval: Interval) -> str:
    """Return the method of an Optuna trial that draws from an interval."""
    return "suggest_int" if isinstance(interval["low"], int) else "suggest_float"


def _is_ordered(axis: list[str]) -> bool:
    """Whether a sampler may take an axis's neighbours for alike, as those of a range."""
    return len(axis) > 2 and all(map(_SETS_A_NUMBER.fullmatch, axis))


@dataclass
class Sweep:
    """Some code, and the overrides to run it with. Paths are relative to the project's root."""

    FORMAT = 2

    script: str | None = None
    command: str | None = None
    recipe: str | None = None
    config: str | None = None
    axes: list[list[str]] = field(default_factory=list)
    """There is an XP for each way to take one override from every axis."""
    jobs: list[list[str]] = field(default_factory=list)
    """In place of `axes`, the overrides of each job that one of Hydra's sweepers has asked for."""
    slurm: dict[str, Any] = field(default_factory=dict)
    """The resources that its command gave."""
    search: dict[str, Any] = field(default_factory=dict)
    """If it draws some of its XPs and doesn't run all, the keywords of `Launcher.search`."""
    intervals: list[Interval] = field(default_factory=list)
    """What a search draws from besides the axes."""

    @property
    def size(self) -> int:
        """How many XPs it declares, of which some may be the same."""
        return len(self.jobs) or math.prod(map(len, self.axes))

    @property
    def code(self) -> dict[str, list[str | None]]:
        """The methods of a launcher that choose what the sweep runs, with their arguments."""
        calls = {
            "script": [self.script],
            "command": [self.command],
            "recipe": [self.recipe, self.config] if self.config else [self.recipe],
        }
        return {method: arguments for method, arguments in calls.items() if any(arguments)}

    @property
    def varied(self) -> list[list[str]]:
        return [axis for axis in self.axes if len(axis) > 1]

    @property
    def fixed(self) -> list[str]:
        return [axis[0] for axis in self.axes if len(axis) == 1]

    @property
    def question(self) -> list[str]:
        """What a search looks for. It stays the same search with more trials, or more at once."""
        goal = self.search.get("metric"), self.search.get("mode")
        return list(map(repr, [self.code, goal, *self.intervals, *self.axes]))

    def declare_example(self, launcher: Launcher) -> None:
        """Declare one XP that this search might draw."""
        lowest = {interval["key"]: interval["low"] for interval in self.intervals}
        self.bind_code(launcher)(*(axis[0] for axis in self.axes), lowest)

    def space(self, trial: Any) -> list[Any]:
        """Return the values of an Optuna trial."""
        values: list[Any] = []
        for axis in self.varied:
            if _is_ordered(axis):
                values.append(axis[trial.suggest_int(key_of(axis[0]), 0, len(axis) - 1)])
            else:
                values.append(trial.suggest_categorical(key_of(axis[0]), axis))
        for interval in self.intervals:
            key, suggest = interval["key"], getattr(trial, _suggestion(interval))
            values.append(
                {key: suggest(key, interval["low"], interval["high"], log=interval["log"])}
            )
        return values

    def _space_lines(self) -> Iterator[str]:
        """Yield what `space` does as the items of a list."""
        for axis in self.varied:
            name, choices = _literal(key_of(axis[0])), f"[{', '.join(map(_literal, axis))}]"
            if _is_ordered(axis):
                yield f"{choices}[trial.suggest_int({name}, 0, {len(axis) - 1})]"
            else:
                yield f"trial.suggest_categorical({name}, {choices})"
        for interval in self.intervals:
            key, scale = _literal(interval["key"]), ", log=True" if interval["log"] else ""
            arguments = f"{key}, {interval['low']!r}, {interval['high']!r}{scale}"
            yield f"{{{key}: trial.{_suggestion(interval)}({arguments})}}"

    def combinations(self) -> Iterable[Sequence[str]]:
        """Return the overrides of each XP."""
        return self.jobs or itertools.product(*self.axes)

    def bind_code(self, launcher: Launcher) -> Launcher:
        """Return a launcher whose XPs run the sweep's code."""
        for method, arguments in self.code.items():
            launcher = getattr(launcher, method)(*arguments)
        return launcher

    def declare(self, launcher: Launcher) -> None:
        """Declare the XPs. This is the sweep's explorer function."""
        launcher = self.bind_code(launcher)
        if self.search:
            launcher.bind(*self.fixed).search(self.space, **self.search)
            return
        for overrides in self.combinations():
            launcher(*overrides)

    def as_grid_file(self) -> str:
        """Return the text of a grid file that declares the same XPs."""
        lines = [
            f"launcher = launcher.{method}({', '.join(map(_literal, arguments))})"
            for method, arguments in self.code.items()
        ]
        if self.slurm:
            lines.append(f"launcher.slurm_({_keywords(self.slurm)})")
        lines += self._search_lines() if self.search else self._product_lines()
        header = _HEADER.format(imports="" if self.search else "import itertools\n\n")
        return header + "".join(f"    {line}\n" if line else "\n" for line in lines)

    def _product_lines(self) -> list[str]:
        axes = [line for axis in self.axes for line in _list_lines(axis)]
        return ["for overrides in itertools.product(", *axes, "):", "    launcher(*overrides)"]

    def _search_lines(self) -> list[str]:
        lines = [f"launcher.bind_({', '.join(map(_literal, self.fixed))})"] if self.fixed else []
        lines += ["", "def space(trial):", "    return ["]
        lines += [f"        {item}," for item in self._space_lines()]
        return [*lines, "    ]", "", f"launcher.search(space, {_keywords(self.search)})"]


def _keywords(values: dict[str, Any]) -> str:
    return ", ".join(f"{key}={_literal(value)}" for key, value in values.items())


def _literal(value: Any) -> str:
    """Return a value as Python, with text in double quotes unless it holds some."""
    is_plain_text = isinstance(value, str) and '"' not in value
    return json.dumps(value, ensure_ascii=False) if is_plain_text else repr(value)


def _list_lines(axis: list[str]) -> list[str]:
    """Return an axis as an argument of `product`: on one line if it fits."""
    items = list(map(_literal, axis))
    line = f"    [{', '.join(items)}],"
    if len(f"    {line}") <= _LINE_WIDTH:
        return [line]
    return ["    [", *(f"        {item}," for item in items), "    ],"]


def record_path(project: Project, name: str) -> Path:
    """Return where the caller's sweep of this name is stored."""
    return project.store.sweep_file(callers_record(project.store, name))


def stored_sweep(project: Project, name: str) -> Sweep | None:
    """Return the caller's sweep of this name, or else a colleague's. A grid file comes first."""
    if name in grid_files(project) or name not in project.store.sweep_names():
        return None
    own = records.read(record_path(project, name), Sweep)
    return own or records.read(project.store.sweep_file(name), Sweep)
