"""`orch init`: a small working project."""

import os
import tomllib
from pathlib import Path

from ..errors import UsageError
from ..experiment.project_record import new_id
from ..text import some
from .pyproject import read_toml

_TEMPLATE = Path(__file__).with_name("template")
_TABLE = """\
[tool.orch]
id = "{id}"  # Tells this project's XPs from another's. A copy that is to be a new project needs a new one.
config = "config/config.yaml"
grids = "grids"
"""


def _appended(path: Path, text: str) -> bytes:
    """What to add to a file that may exist, in its own line endings."""
    old = path.read_bytes() if path.exists() else b""
    gap = "" if not old.strip() else "\n" if old.endswith(b"\n") else "\n\n"
    return (gap + text).replace("\n", "\r\n" if b"\r\n" in old else "\n").encode()


def init_project(folder: str | os.PathLike[str] = ".") -> list[Path]:
    """Write the project and return its files. It adds to a pyproject.toml or .gitignore, and overwrites nothing."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder for the project.")
    sources = sorted(path for path in _TEMPLATE.rglob("*") if path.suffix in (".py", ".yaml"))
    files = {folder / path.relative_to(_TEMPLATE): path.read_bytes() for path in sources}
    pyproject, ignore = folder / "pyproject.toml", folder / ".gitignore"
    tools = read_toml(pyproject).get("tool") if pyproject.exists() else None
    if isinstance(tools, dict) and "orch" in tools:
        raise UsageError(
            f"{pyproject} already has [tool.orch], so nothing was written. Give another folder: orch init DIR."
        )
    parents = {parent for path in files for parent in path.parents if not parent.is_dir()}
    if taken := sorted(str(path) for path in (*files, *parents) if os.path.lexists(path)):
        raise UsageError(
            f"Nothing was written, since it would overwrite {some(taken)}. Give another folder: orch init DIR."
        )
    files[pyproject] = _appended(pyproject, _TABLE.format(id=new_id()))
    try:
        tomllib.loads(
            ((pyproject.read_bytes() if tools is not None else b"") + files[pyproject]).decode(
                "utf-8-sig"
            )
        )
    except tomllib.TOMLDecodeError:
        raise UsageError(
            f"Nothing was written, since the `tool` of {pyproject} can't take another table. Write it as [tool.NAME]."
        ) from None
    ignored = (
        {line.strip().strip(b"/") for line in ignore.read_bytes().splitlines()}
        if ignore.exists()
        else set()
    )
    if missing := [
        line
        for line in ("/outputs/", "__pycache__/", ".env")
        if line.strip("/").encode() not in ignored
    ]:
        files[ignore] = _appended(ignore, "".join(f"{line}\n" for line in missing))
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab") as file:
            file.write(content)
    return list(files)
