"""What a grid file calls to declare its XPs."""

import copy
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..config.overrides import literal, to_overrides
from ..config.resources import check_resources
from ..errors import UsageError, raise_all
from ..project.discovery import find_project
from ..project.project import Project
from ..scheduling.expand import Declared
from .recipes import ConfigName, expand_recipe, split_target

MAX_XPS = 200_000


@dataclass
class _SharedState:
    """What all the launchers of one grid share."""

    to_overrides: Callable[[Any], list[str]]
    project: Project | None
    report: Callable[[list[str]], None]
    declared: list[Declared] = field(default_factory=list)
    arrays: int = 0
    array_slurm: dict[str, Any] | None = None
    """The settings of the `job_array()` block that is open, if one is."""


class Launcher:
    """What a grid's explorer function gets. Each call of it declares an XP.

    `bind`, `slurm` and `recipe` return a launcher with more defaults. Their forms with an
    underscore change this one.

        launcher.slurm_(gpus=2)
        small = launcher.bind(model="small")
        for lr in (1e-3, 3e-3):
            small({"optim.lr": lr})

    Args:
        groups: The names of the config's groups.
        write: Turns bound values into overrides, for a project that has its own way.
        project: Where recipes are looked up. By default, the project of the current folder.
        report: Gets the problems of each config file that `recipe` reads.
    """

    def __init__(
        self,
        groups: Collection[str] = (),
        write: Callable[[Any], list[str]] | None = None,
        project: Project | None = None,
        report: Callable[[list[str]], None] = raise_all,
    ) -> None:
        write = write or (lambda value: to_overrides(value, groups))
        self._shared = _SharedState(write, project, report)
        self._overrides: list[str] = []
        self._slurm: dict[str, Any] = {}

    @property
    def declared(self) -> list[Declared]:
        """The XPs that the grid has declared so far, through any of its launchers."""
        return self._shared.declared

    @property
    def _argv(self) -> list[str]:
        """The bound overrides, under the name that Dora's grids use to call `main.get_xp`."""
        return list(self._overrides)

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        """Declare an XP with the bound overrides and these, which are as for `bind`."""
        shared = self._shared
        in_array = shared.array_slurm is not None
        if in_array and shared.array_slurm != self._slurm:
            raise UsageError(
                "The XPs of a job_array() share their slurm settings. "
                "Change them before the `with`."
            )
        if len(shared.declared) >= MAX_XPS:
            raise UsageError(
                f"The grid declares more than {MAX_XPS:,} XPs, the limit for one grid. Split it."
            )
        overrides = self.bind(*args, **kwargs)._overrides
        shared.declared.append(
            Declared(overrides, self._slurm, shared.arrays if in_array else None)
        )

    def bind(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        """Return a launcher whose XPs also have these overrides.

        Args:
            args: Overrides as text, dicts of keys and values, or lists of those.
            kwargs: More keys and values.
        """
        return copy.copy(self).bind_(*args, **kwargs)

    def bind_(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        """Like `bind`, but change and return this launcher."""
        self._overrides = [*self._overrides, *self._shared.to_overrides([*args, kwargs])]
        return self

    def slurm(self, **kwargs: Any) -> "Launcher":
        """Return a launcher whose XPs have these resources.

        Args:
            kwargs: Keys of the config's `slurm` section, as in `gpus=8`.

        Raises:
            UsageError: If a key or a value is wrong.
        """
        return copy.copy(self).slurm_(**kwargs)

    def slurm_(self, **kwargs: Any) -> "Launcher":
        """Like `slurm`, but change and return this launcher."""
        check_resources(kwargs)
        self._slurm = self._slurm | copy.deepcopy(kwargs)
        return self

    def recipe(self, name: ConfigName = None, config: ConfigName = None) -> "Launcher":
        """Return a launcher whose XPs have a recipe, a config, or both, as `orch run` takes them.

        Args:
            name: A recipe's name, its module, or its file relative to the project.
            config: A config's name, or a YAML file relative to the project.
        """
        return copy.copy(self).recipe_(name, config)

    def recipe_(self, name: ConfigName = None, config: ConfigName = None) -> "Launcher":
        """Like `recipe`, but change and return this launcher."""
        project = find_project(self._shared.project)
        name, config, _ = split_target([] if name is None else [os.fspath(name)], config)
        expanded = expand_recipe(
            project, name, config, before=self._overrides, base=project.root, is_complete=False
        )
        self._shared.report(expanded.problems)
        self._overrides = expanded.overrides
        return self

    @staticmethod
    def literal(value: Any) -> Any:
        """Wrap a value to bind, so that its text arrives as it is, even `${...}` or `???`."""
        return literal(value)

    @contextmanager
    def job_array(self) -> Iterator[None]:
        """Put the XPs that are declared inside the `with` block into a job array of their own."""
        shared = self._shared
        if shared.array_slurm is not None:
            raise UsageError("A job_array() can't be opened inside another. Close the first one.")
        shared.arrays += 1
        shared.array_slurm = self._slurm
        try:
            yield
        finally:
            shared.array_slurm = None
