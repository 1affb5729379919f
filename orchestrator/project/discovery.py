"""Finding the project: one that pyproject.toml declares, a package written for Dora, or the built-in one."""

import importlib.machinery
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.builtin import builtin_root
from ..dora.project import DoraProject
from ..errors import UsageError
from ..experiment import schema
from ..secrets import envfile
from ..text import say
from .project import Project, SnapshotSettings, make_importable
from .pyproject import table_above


@dataclass
class _Table:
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


def _main_module() -> str:
    return os.environ.get("DORA_MAIN_MODULE") or "train"


def _folder_of(package: str, root: Path) -> Path:
    """Found without running any of its code."""
    make_importable(root)
    top, *inner = package.split(".")
    try:
        spec = importlib.machinery.PathFinder.find_spec(top, [str(root)]) if top else None
        spec = spec if spec and spec.origin else importlib.util.find_spec(top)
    except (ValueError, ImportError):
        spec = None
    folder = (
        Path(next(iter(spec.submodule_search_locations)), *inner)
        if spec and spec.submodule_search_locations
        else None
    )
    if folder is None:
        raise UsageError(
            f"There is no package {package!r} here or installed. Check -P and DORA_PACKAGE."
        )
    return folder.resolve()


def _dora_project(root: Path, package: str) -> DoraProject:
    module = _main_module()
    path = _folder_of(package, root).joinpath(*module.split("."))
    file = next(
        (one for one in (path.with_suffix(".py"), path / "__init__.py") if one.is_file()), None
    )
    if file is None:
        raise UsageError(
            f"The package {package!r} has no {module}.py, and no pyproject.toml with [tool.orch] above it. "
            "Name the module that has Dora's `main` with --main-module, or add [tool.orch]."
        )
    return DoraProject(root, f"{package}.{module}", file)


def _with_settings(project: Project, source: _Table | Project) -> Project:
    """Give the project those keys of [tool.orch] that hold for every kind of project."""
    project.id, project.inputs = source.id, source.inputs
    project.clusters, project.snapshot = source.clusters, source.snapshot
    return project


def _declared(root: Path, given: Any) -> Project:
    file = root / "pyproject.toml"
    table = schema.load(_Table, given, f"{file}: tool.orch.", closed=True)
    if table.package is not None:
        if others := sorted(given.keys() & {"config", "grids", "main", "imports"}):
            raise UsageError(
                f"{file} has both `package` and `{others[0]}`. A Dora package says that itself: keep one."
            )
        return _with_settings(_dora_project(root, table.package), table)
    config = root / table.config
    if config.suffix != ".yaml" or not config.is_file():
        raise UsageError(
            f"{file} gives {table.config!r} as the config, but there is no such .yaml file. "
            "Create it, or set `config` under [tool.orch], or for a Dora project `package`."
        )
    if table.main is not None and not re.fullmatch(r"\w[\w.]*[.:]\w+", table.main):
        raise UsageError(
            f'{file} gives {table.main!r} as `main`. Write MODULE:FUNCTION, as in "mypkg.train:main".'
        )
    return _with_settings(
        Project(root, config, root / table.grids, table.main, table.imports), table
    )


def _declared_above(start: Path) -> Project | None:
    return _declared(*found) if (found := table_above(start)) else None


def _of_package(package: str, here: Path) -> Project:
    declared = _declared_above(_folder_of(package.partition(".")[0], here))
    if not isinstance(declared, DoraProject):
        return declared or _dora_project(here, package)
    return _with_settings(
        _dora_project(declared.root, package), declared
    )  # A repository can hold several.


def _is_dora_module(file: Path) -> bool:
    text = file.read_bytes() if os.access(file, os.R_OK) and file.is_file() else b""
    is_hidden_in_a_helper = (file.parent / "__init__.py").exists() and re.search(
        rb"(from|import) dora\b", text
    )
    return b"hydra_main" in text or b"argparse_main" in text or bool(is_hidden_in_a_helper)


_announced: set[Path] = set()


def discover(where: "str | os.PathLike[str] | None") -> Project:
    here = Path(where or ".").resolve()
    if not here.is_dir():
        raise UsageError(f"The project folder {here} doesn't exist.")
    if where is None and (package := os.environ.get("DORA_PACKAGE")):
        return _of_package(package, here)
    if project := _declared_above(here):
        return project
    files = [
        here / name / f"{_main_module()}.py"
        for name in sorted(os.listdir(here))
        if name.isidentifier()
    ]
    folders = [file.parent for file in files if _is_dora_module(file)]
    packages = [
        folder.name
        for folder in [one for one in folders if (one / "__init__.py").exists()] or folders
    ]
    if len(packages) > 1:
        raise UsageError(
            f"There are several Dora packages here: {', '.join(packages)}. Choose one with -P."
        )
    if packages:
        return _dora_project(here, packages[0])
    if os.environ.get("DORA_MAIN_MODULE"):
        raise UsageError(
            f"No package here has a {_main_module()}.py with Dora's `main`. Check --main-module, or add -P."
        )
    if here not in _announced:
        _announced.add(here)
        say("No project here, so orch uses its built-in one. `orch init` starts your own.")
    return Project(
        here, builtin_root() / "config" / "config.yaml", builtin_root() / "grids", builtin=True
    )


def find_project(where: "Project | str | os.PathLike[str] | None" = None) -> Project:
    """The project at or above a folder, by default the current one, with its `.env` loaded."""
    project = where if isinstance(where, Project) else discover(where)
    envfile.load(project.root)
    return project
