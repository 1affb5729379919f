"""Finding the project: one that pyproject.toml declares, another tool's, or the built-in one."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from ..errors import UsageError
from ..experiment import schema
from ..secrets import envfile
from ..util.extensions import PROJECT_FINDERS
from .builtin import BuiltinProject
from .notify import hide_urls
from .project import Project, SnapshotSettings
from .pyproject import table_above


@dataclass
class ProjectTable:
    """The keys of [tool.orch]."""

    id: str | None = None
    config: str = "config/config.yaml"
    grids: str = "grids"
    main: str | None = None
    package: str | None = None
    imports: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    clusters: dict[str, Any] = field(default_factory=dict)
    gpus: dict[str, Any] = field(default_factory=dict)
    interconnects: dict[str, Any] = field(default_factory=dict)
    snapshot: SnapshotSettings = field(default_factory=SnapshotSettings)
    notify: Any = None
    """`project.notify` checks this, since an error must not show its URLs."""


class ProjectFinder(Protocol):
    """Finds the projects of another tool. `util.extensions.PROJECT_FINDERS` lists the finders."""

    def chosen(self, here: Path) -> Project | None:
        """The project that flags or environment variables choose. It comes before all others."""

    def declared(self, root: Path, table: ProjectTable, keys: set[str]) -> Project | None:
        """The project, if [tool.orch] declares one of this kind. `keys` are those written there."""

    def recognised(self, here: Path) -> Project | None:
        """The project that a folder without [tool.orch] turns out to hold."""


def _finders() -> list[ProjectFinder]:
    return [resolve_name(name)() for name in PROJECT_FINDERS]


def with_settings(project: Project, source: ProjectTable | Project) -> Project:
    """Give the project those keys of [tool.orch] that hold for every kind of project."""
    project.id, project.inputs = source.id, source.inputs
    project.clusters, project.snapshot = source.clusters, source.snapshot
    return project


def _declared(root: Path, given: Any) -> Project:
    """The project that a [tool.orch] table declares, checked."""
    file = root / "pyproject.toml"
    table = schema.load(ProjectTable, given, f"{file}: tool.orch.", closed=True)
    for finder in _finders():
        if project := finder.declared(root, table, set(given)):
            return with_settings(project, table)
    config = root / table.config
    if config.suffix != ".yaml" or not config.is_file():
        raise UsageError(
            f"{file} gives {table.config!r} as the config, but there is no such .yaml file. "
            "Create it, or set `config` under [tool.orch], or for a Dora project `package`."
        )
    if table.main is not None and not re.fullmatch(r"\w[\w.]*[.:]\w+", table.main):
        raise UsageError(
            f"{file} gives {table.main!r} as `main`. "
            'Write MODULE:FUNCTION, as in "mypkg.train:main".'
        )
    project = Project(root, config, root / table.grids, table.main, table.imports)
    return with_settings(project, table)


def declared_above(start: Path) -> Project | None:
    """The project of the nearest pyproject.toml with [tool.orch], at or above a folder."""
    root_and_table = table_above(start)
    return _declared(*root_and_table) if root_and_table else None


def discover(where: "str | os.PathLike[str] | None") -> Project:
    """The first of: a chosen project, a declared one, a recognised one, and the built-in one."""
    here = Path(where or ".").resolve()
    if not here.is_dir():
        raise UsageError(f"The project folder {here} doesn't exist.")
    for finder in _finders():
        if where is None and (project := finder.chosen(here)):
            return project
    if project := declared_above(here):
        return project
    for finder in _finders():
        if project := finder.recognised(here):
            return project
    return BuiltinProject(here)


def find_project(where: "Project | str | os.PathLike[str] | None" = None) -> Project:
    """The project at or above a folder, by default the current one, with its `.env` loaded."""
    project = where if isinstance(where, Project) else discover(where)
    envfile.load(project.root)
    hide_urls(project.root)
    return project
