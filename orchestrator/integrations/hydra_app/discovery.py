"""Finding a project's Hydra app: by [tool.orch] `main`, or in its files for `orch init`."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...errors import UsageError
from ...project.discovery import ProjectTable
from ...project.project import Project
from ...text import some
from .project import AppProject
from .source import Script, module_file

_SEARCH_DEPTH = 3
_NOT_THE_PROJECT = {"outputs", "multirun", "examples", "tests", "docs", "node_modules", "wandb"}
_MARKS_OF_OTHERS = {"pyproject.toml", ".git", "pyvenv.cfg", "conda-meta"}
_USUAL_NAMES = ("train.py", "main.py", "run.py")


def _script_of(root: Path, main: str) -> Script | None:
    """The script that [tool.orch] `main` names, if that is a path or a module with a Hydra app."""
    script = Script.named(root, main)
    if script.file.suffix == ".py":
        return script
    module, _, function = main.rpartition(":" if ":" in main else ".")
    file = module_file([root, root / "src"], module) if module else None
    if file is None:
        return None
    script = Script(file, root, function)
    return script if script.is_app() else None


def _python_files(root: Path) -> Iterator[Path]:
    """The project's own Python files near its root."""
    for top, folders, names in os.walk(root):
        folder = Path(top)
        if folder != root and _MARKS_OF_OTHERS & {*folders, *names}:
            folders.clear()
            continue
        is_deepest = len(folder.relative_to(root).parts) >= _SEARCH_DEPTH
        inner = (name for name in folders if name[0] != "." and name not in _NOT_THE_PROJECT)
        folders[:] = [] if is_deepest else sorted(inner)
        yield from (folder / name for name in sorted(names) if name.endswith(".py"))


def app_to_adopt(root: Path, main: str | None) -> str | None:
    """For `orch init`: the `main` of the Hydra app in a folder, if it has one.

    Args:
        root: The folder.
        main: The script that the user has chosen, relative to it.
    """
    if main is not None:
        script = _script_of(root, main) or Script.named(root, main)
        script.require_app()
        return script.name
    scripts = [Script(file, root) for file in _python_files(root)]
    apps = [script for script in scripts if script.is_app()]
    for name in _USUAL_NAMES:
        if usual := [script for script in apps if script.file.name == name]:
            apps = usual
            break
    if len(apps) > 1:
        raise UsageError(
            f"There are several Hydra apps here: {some(list(map(str, apps)))}. Nothing was "
            f"written. Choose the one that runs by default: orch init --main {apps[0]}"
        )
    return apps[0].name if apps else None


class AppFinder:
    """The `ProjectFinder` of a [tool.orch] table whose `main` is a Hydra app."""

    def chosen(self, here: Path) -> Project | None:
        return None

    def declared(self, root: Path, table: ProjectTable, keys: set[str]) -> Project | None:
        if table.main is None:
            return None
        if "config" not in keys:
            script = _script_of(root, table.main)
            return AppProject(script, table) if script else None
        if Script.named(root, table.main).file.suffix == ".py":
            raise UsageError(
                f"{root / 'pyproject.toml'} has `config` beside the script {table.main}, whose "
                "@hydra.main says where its config is. Remove `config`."
            )
        return None

    def recognised(self, here: Path) -> Project | None:
        return None
