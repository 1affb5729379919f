"""Finding the project: its config, grids, entry point and XP folder."""

import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..text import say
from . import schema
from .clusters import Profile, read_toml, select_profile
from .store import Store


@dataclass
class SnapshotSettings:
    """The keys of [tool.orch.snapshot]."""

    enabled: bool = True
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    max_mb: schema.Amount = 100
    max_files: schema.Positive = 20_000


@dataclass
class _Table:
    """The keys of [tool.orch]."""

    config: str = "config/config.yaml"
    grids: str = "grids"
    main: str | None = None
    imports: list[str] = field(default_factory=list)
    clusters: dict[str, Any] = field(default_factory=dict)
    snapshot: SnapshotSettings = field(default_factory=SnapshotSettings)


def make_importable(root: Path) -> None:
    """Let a project's own modules be imported without installing it."""
    for folder in (root / "src", root):
        if folder.is_dir() and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))


def import_modules(root: Path, modules: list[str]) -> None:
    """Import the modules that register a project's resolvers and structured configs."""
    make_importable(root)
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise UsageError(f"{module}, listed in [tool.orch] imports, can't be imported: {error!r}") from None


@dataclass
class Project:
    root: Path
    config: Path
    grids: Path
    main: str | None = None
    imports: list[str] = field(default_factory=list)
    clusters: dict[str, Any] = field(default_factory=dict)
    snapshot: SnapshotSettings = field(default_factory=SnapshotSettings)
    builtin: bool = False
    """No pyproject.toml declares it, so its root is just the folder that the user stands in."""

    @cached_property
    def profile(self) -> Profile:
        return select_profile(self.clusters)

    @cached_property
    def store(self) -> Store:
        if given := os.environ.get("ORCH_DIR"):
            return Store(Path(given).expanduser().resolve())
        folder = os.path.expandvars(self.profile.dir) if self.profile.dir else self._dora_dir() or "outputs"
        if self.profile.dir and "$" in folder:
            raise UsageError(f"The cluster profile's dir is {folder!r}, with a variable that is not set. Set it.")
        return Store((self.root / Path(folder).expanduser()).resolve())

    def import_modules(self) -> None:
        import_modules(self.root, self.imports)

    def _dora_dir(self) -> str | None:
        from .config import resolved

        if (plain := self._plain_dora_dir()) is not None:
            return plain
        from .compose import Composer

        folder = (resolved(Composer(self).defaults, "dora") or {}).get("dir")
        return None if folder is None else str(folder)

    def _may_set_dora_dir(self, path: Path) -> bool:
        from .config import MAX_FILE_BYTES

        if "dora" in path.relative_to(self.config.parent).with_suffix("").parts:
            return True
        with open(path, "rb") as file:
            text = file.read(MAX_FILE_BYTES)
        names_it = re.search(rb"""\bdora["']?\s*:|@(package +)?(_global_\.)?dora\b""", text)
        return bool(names_it and re.search(rb"\b(dir|defaults)\b", text))

    def _plain_dora_dir(self) -> str | None:
        """`dora.dir` without Hydra, which is slow to import, or "" if it isn't set. None if only Hydra can tell."""
        import yaml

        from .config import from_yaml, read_checked, resolved

        try:
            text = read_checked(self.config)
            config = from_yaml(text)
            others = (path for path in self.config.parent.rglob("*.yaml") if path != self.config)
            if "dora" in str(config.get("defaults")) or any(map(self._may_set_dora_dir, others)):
                return None
            folder = (config.get("dora") or {}).get("dir")
        except (OSError, ValueError, AttributeError, yaml.YAMLError):
            return None
        if folder is None:  # Structured configs and other search paths bring keys that no file here shows.
            return None if self.imports or "searchpath" in text else ""
        if not isinstance(folder, str) or re.search(r"\$\{(?!oc\.env:)", folder):
            return None
        if "${" not in folder:
            return folder
        from omegaconf import OmegaConf

        return resolved(OmegaConf.create({"dora": {"dir": folder}}), "dora")["dir"] or ""


def builtin_root() -> Path:
    """The folder with the built-in `config/` and `grids/`: the checkout, or their copy in the installed package."""
    package = Path(__file__).resolve().parent.parent
    return package / "builtin" if (package / "builtin").is_dir() else package.parent


def _declared_above(start: Path) -> Project | None:
    for root in (start, *start.parents):
        file = root / "pyproject.toml"
        if not os.path.isfile(file) or not os.access(file, os.R_OK):
            continue
        tools = read_toml(file).get("tool")
        if not isinstance(tools, dict) or "orch" not in tools:
            continue
        table = schema.load(_Table, tools["orch"], f"{file}: tool.orch.", closed=True)
        config = root / table.config
        if config.suffix != ".yaml" or not config.is_file():
            raise UsageError(
                f"{file} gives {table.config!r} as the config, but there is no such .yaml file. "
                "Create it, or set `config` under [tool.orch]."
            )
        if table.main is not None and not re.fullmatch(r"\w[\w.]*[.:]\w+", table.main):
            raise UsageError(f'{file} gives {table.main!r} as `main`. Write MODULE:FUNCTION, as in "mypkg.train:main".')
        return Project(root, config, root / table.grids, table.main, table.imports, table.clusters, table.snapshot)
    return None


def _undeclared(package: str) -> UsageError:
    return UsageError(
        f"The package {package!r} has no pyproject.toml with [tool.orch] above it, and orch doesn't run Dora's "
        "decorated entry points. Add [tool.orch] with `config`, `grids` and, for a plain function of cfg, `main`."
    )


def _of_package(package: str, here: Path) -> Project:
    make_importable(here)
    try:
        spec = importlib.util.find_spec(package.partition(".")[0])
    except ValueError:
        spec = None
    if spec is None or not spec.submodule_search_locations:
        raise UsageError(f"There is no package {package!r} here or installed. Check -P and DORA_PACKAGE.")
    project = _declared_above(Path(next(iter(spec.submodule_search_locations))).resolve())
    if project is None:
        raise _undeclared(package)
    return project


def _is_dora_package(train: Path) -> bool:
    text = train.read_bytes() if os.access(train, os.R_OK) else b""
    return b"hydra_main" in text or b"argparse_main" in text


_announced: set[Path] = set()


def find_project(where: "Project | str | os.PathLike[str] | None" = None) -> Project:
    """The project at or above a folder, by default the current one."""
    if isinstance(where, Project):
        return where
    here = Path(where or ".").resolve()
    if not here.is_dir():
        raise UsageError(f"The project folder {here} doesn't exist.")
    if where is None and (package := os.environ.get("DORA_PACKAGE")):
        return _of_package(package, here)
    if project := _declared_above(here):
        return project
    for train in sorted(here.glob("*/train.py")):
        if _is_dora_package(train):
            raise _undeclared(train.parent.name)
    if here not in _announced:
        _announced.add(here)
        say("No project here, so orch uses its built-in one. `orch init` starts your own.")
    return Project(here, builtin_root() / "config" / "config.yaml", builtin_root() / "grids", builtin=True)
