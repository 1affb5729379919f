"""`orch init`: a small working project, or the declaration of a Hydra app that is there."""

import json
import os
import tomllib
from pathlib import Path
from pkgutil import resolve_name

from ..errors import UsageError
from ..experiment.project_record import new_id
from ..text import some
from ..util.extensions import APP_ADOPTER
from .pyproject import table_in

_TEMPLATE = Path(__file__).with_name("template")
_TABLE = """\
[tool.orch]
id = "{id}"  # Tells this project's XPs from another's. A copy that is to be a new project \
needs a new one.
{code}
grids = "grids"
"""
_IGNORED = ("/outputs/", "__pycache__/", ".env")


def init_project(folder: str | os.PathLike[str] = ".", main: str | None = None) -> list[Path]:
    """Write a small project that trains a model: a config, a solver and a grid.

    In a folder that has a Hydra app, it only declares that app as the project's `main`.
    It adds to a pyproject.toml or .gitignore that exists, and overwrites nothing.

    Args:
        folder: The project's root, which need not exist.
        main: The script with `@hydra.main`, relative to the folder, if that has several.

    Returns:
        The files that were written or added to.

    Raises:
        UsageError: There is a project already, or a file is in the way. Nothing was written.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder for the project.")
    pyproject, gitignore = folder / "pyproject.toml", folder / ".gitignore"
    _require_no_project(pyproject)
    if app := resolve_name(APP_ADOPTER)(folder.resolve(), main):
        table = _table_for(pyproject, f"main = {json.dumps(app, ensure_ascii=False)}")
        sources = []
    else:
        table = _table_for(pyproject, 'config = "config/config.yaml"')
        sources = sorted(path for path in _TEMPLATE.rglob("*") if path.suffix in (".py", ".yaml"))
    files = {folder / path.relative_to(_TEMPLATE): path.read_bytes() for path in sources}
    new_folders = {parent for path in files for parent in path.parents if not parent.is_dir()}
    if taken := sorted(str(path) for path in (*files, *new_folders) if os.path.lexists(path)):
        raise UsageError(
            f"Nothing was written, since it would overwrite {some(taken)}. "
            "Give another folder: orch init DIR."
        )
    files[pyproject] = table
    ignored = {line.strip().strip(b"/") for line in _content(gitignore).splitlines()}
    if missing := [line for line in _IGNORED if line.strip("/").encode() not in ignored]:
        files[gitignore] = _addition(gitignore, "".join(f"{line}\n" for line in missing))
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(content)
    return list(files)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _addition(path: Path, text: str) -> bytes:
    """The text as it is appended to a file: after a blank line, in the file's own line endings."""
    old = _content(path)
    if old.strip():
        text = ("\n" if old.endswith(b"\n") else "\n\n") + text
    return text.replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()


def _require_no_project(pyproject: Path) -> None:
    if pyproject.exists() and table_in(pyproject) is not None:
        raise UsageError(
            f"{pyproject} already has [tool.orch], so nothing was written. "
            "Give another folder: orch init DIR."
        )


def _table_for(pyproject: Path, code: str) -> bytes:
    """What to append to a pyproject.toml to declare the project. `code` is one of its lines."""
    table = _addition(pyproject, _TABLE.format(id=new_id(), code=code))
    try:
        tomllib.loads((_content(pyproject) + table).decode("utf-8-sig"))
    except tomllib.TOMLDecodeError:
        raise UsageError(
            f"Nothing was written, since the `tool` of {pyproject} can't take another table. "
            "Write it as [tool.NAME]."
        ) from None
    return table
