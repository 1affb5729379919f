"""A sweep as data: what declares its XPs, is stored with its grid, and can become a grid file."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..project.grid_names import callers_record, grid_files
from ..project.project import Project
from ..util import records
from .launcher import Launcher

_LINE_WIDTH = 100
_HEADER = '''"""A sweep that `orch sweep --save` wrote. Edit it like any grid."""

import itertools

from orchestrator import Explorer, Launcher


@Explorer
def explorer(launcher: Launcher) -> None:
'''


@dataclass
class Sweep:
    """Some code, and the overrides to run it with. Paths are relative to the project's root."""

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
        for overrides in self.combinations():
            launcher(*overrides)

    def as_grid_file(self) -> str:
        """Return the text of a grid file that declares the same XPs."""
        lines = [
            f"launcher = launcher.{method}({', '.join(map(_literal, arguments))})"
            for method, arguments in self.code.items()
        ]
        if self.slurm:
            settings = (f"{key}={_literal(value)}" for key, value in self.slurm.items())
            lines.append(f"launcher.slurm_({', '.join(settings)})")
        lines.append("for overrides in itertools.product(")
        for axis in self.axes:
            lines += _list_lines(axis)
        lines += ["):", "    launcher(*overrides)"]
        return _HEADER + "".join(f"    {line}\n" for line in lines)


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
