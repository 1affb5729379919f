"""Finding a project that was written for Dora: by `-P`, by [tool.orch], or by its `train.py`."""

import importlib.machinery
import importlib.util
import os
import re
from pathlib import Path

from ..errors import UsageError
from ..project.discovery import ProjectTable, declared_above, with_settings
from ..project.project import Project, make_importable
from .project import DoraProject


def _main_module() -> str:
    return os.environ.get("DORA_MAIN_MODULE") or "train"


def _folder_of(package: str, root: Path) -> Path:
    """The folder of a package, found without running any of its code."""
    make_importable(root)
    top, *inner = package.split(".")
    try:
        spec = importlib.machinery.PathFinder.find_spec(top, [str(root)]) if top else None
        if not (spec and spec.origin):
            spec = importlib.util.find_spec(top)
    except (ValueError, ImportError):
        spec = None
    if not (spec and spec.submodule_search_locations):
        raise UsageError(
            f"There is no package {package!r} here or installed. Check -P and DORA_PACKAGE."
        )
    return Path(next(iter(spec.submodule_search_locations)), *inner).resolve()


def _project_of(package: str, root: Path) -> DoraProject:
    module = _main_module()
    path = _folder_of(package, root).joinpath(*module.split("."))
    for file in (path.with_suffix(".py"), path / "__init__.py"):
        if file.is_file():
            return DoraProject(root, f"{package}.{module}", file)
    raise UsageError(
        f"The package {package!r} has no {module}.py, and no pyproject.toml with [tool.orch] above "
        "it. Name the module that has Dora's `main` with --main-module, or add [tool.orch]."
    )


def _has_dora_main(file: Path) -> bool:
    """Whether a module names one of Dora's decorators, or imports Dora inside a package."""
    if not (os.access(file, os.R_OK) and file.is_file()):
        return False
    text = file.read_bytes()
    if b"hydra_main" in text or b"argparse_main" in text:
        return True
    is_in_a_package = (file.parent / "__init__.py").exists()
    return is_in_a_package and re.search(rb"(from|import) dora\b", text) is not None


class DoraFinder:
    """The `ProjectFinder` of Dora's packages."""

    def chosen(self, here: Path) -> Project | None:
        package = os.environ.get("DORA_PACKAGE")
        if not package:
            return None
        declared = declared_above(_folder_of(package.partition(".")[0], here))
        if isinstance(declared, DoraProject):  # A repository can hold several packages.
            return with_settings(_project_of(package, declared.root), declared)
        return declared or _project_of(package, here)

    def declared(self, root: Path, table: ProjectTable, keys: set[str]) -> Project | None:
        if table.package is None:
            return None
        if others := sorted(keys & {"config", "grids", "main", "imports"}):
            raise UsageError(
                f"{root / 'pyproject.toml'} has both `package` and `{others[0]}`. "
                "A Dora package says that itself: keep one."
            )
        return _project_of(table.package, root)

    def recognised(self, here: Path) -> Project | None:
        file_name = f"{_main_module()}.py"
        names = [
            name
            for name in sorted(os.listdir(here))
            if name.isidentifier() and _has_dora_main(here / name / file_name)
        ]
        packages = [name for name in names if (here / name / "__init__.py").exists()] or names
        if len(packages) > 1:
            raise UsageError(
                f"There are several Dora packages here: {', '.join(packages)}. Choose one with -P."
            )
        if packages:
            return _project_of(packages[0], here)
        if os.environ.get("DORA_MAIN_MODULE"):
            raise UsageError(
                f"No package here has a {file_name} with Dora's `main`. "
                "Check --main-module, or add -P."
            )
        return None
