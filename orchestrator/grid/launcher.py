"""What a grid file calls to declare its XPs."""

import copy
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..config.overrides import literal, to_overrides
from ..config.resources import check_resources
from ..errors import UsageError, raise_all
from ..scheduling.expand import Declared

if TYPE_CHECKING:
    from ..project.project import Project

MAX_XPS = 200_000


@dataclass
class _Collected:
    """What all the launchers of one grid share."""

    write: Callable[[Any], list[str]]
    project: "Project | None"
    report: Callable[[list[str]], None]
    declared: list[Declared] = field(default_factory=list)
    arrays: int = 0
    array_slurm: dict[str, Any] | None = None


class Launcher:
    """Each call declares an XP. `bind` and `slurm` return a launcher with more defaults; `bind_` and `slurm_`
    change this one.

        launcher.slurm_(gpus=2)
        small = launcher.bind(model="small")
        for lr in (1e-3, 3e-3):
            small({"optim.lr": lr})
    """

    def __init__(
        self,
        groups: Collection[str] = (),
        write: Callable[[Any], list[str]] | None = None,
        project: "Project | None" = None,
        report: Callable[[list[str]], None] = raise_all,
    ) -> None:
        self._collected = _Collected(
            write or (lambda value: to_overrides(value, groups)), project, report
        )
        self._overrides: list[str] = []
        self._slurm: dict[str, Any] = {}

    @property
    def declared(self) -> list[Declared]:
        return self._collected.declared

    @property
    def _argv(self) -> list[str]:
        """Dora's name, which grids use to ask `main.get_xp` for the XP that they are about to declare."""
        return list(self._overrides)

    def bind(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        """Each argument is an override as text, a dict of keys and values, or a list of those."""
        return copy.copy(self).bind_(*args, **kwargs)

    def bind_(self, /, *args: Any, **kwargs: Any) -> "Launcher":
        self._overrides = [*self._overrides, *self._collected.write([*args, kwargs])]
        return self

    def recipe(
        self,
        name: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> "Launcher":
        """Bind a recipe, a config, or both, as `orch run` takes them. Files are relative to the project."""
        return copy.copy(self).recipe_(name, config)

    def recipe_(
        self,
        name: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
    ) -> "Launcher":
        from ..project.discovery import find_project
        from .recipes import expand_recipe, split_target

        project = find_project(self._collected.project)
        name, config, _ = split_target([] if name is None else [os.fspath(name)], config)
        found = expand_recipe(
            project, name, config, (), self._overrides, project.root, is_complete=False
        )
        self._collected.report(found.problems)
        self._overrides = found.overrides
        return self

    @staticmethod
    def literal(value: Any) -> Any:
        """A value to bind whose text arrives as it is, even if it holds `${...}` or is `???`."""
        return literal(value)

    def slurm(self, **kwargs: Any) -> "Launcher":
        return copy.copy(self).slurm_(**kwargs)

    def slurm_(self, **kwargs: Any) -> "Launcher":
        check_resources(kwargs)
        self._slurm = self._slurm | copy.deepcopy(kwargs)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        collected = self._collected
        in_array = collected.array_slurm is not None
        if in_array and collected.array_slurm != self._slurm:
            raise UsageError(
                "The XPs of a job_array() share their slurm settings. Change them before the `with`."
            )
        if len(collected.declared) >= MAX_XPS:
            raise UsageError(
                f"The grid declares more than {MAX_XPS:,} XPs, the limit for one grid. Split it."
            )
        overrides = self.bind(*args, **kwargs)._overrides
        collected.declared.append(
            Declared(overrides, self._slurm, collected.arrays if in_array else None)
        )

    @contextmanager
    def job_array(self) -> Iterator[None]:
        """The XPs declared inside go into a job array of their own."""
        collected = self._collected
        if collected.array_slurm is not None:
            raise UsageError("A job_array() can't be opened inside another. Close the first one.")
        collected.arrays, collected.array_slurm = collected.arrays + 1, self._slurm
        try:
            yield
        finally:
            collected.array_slurm = None
