"""Reading TOML files, and finding the [tool.orch] table of a pyproject.toml."""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from ..errors import UsageError

MAX_TOML_BYTES = 1 << 20
_HEADER = re.compile(rb"^[^#\n]*\[\s*tool\s*\.\s*orch\s*\]", re.MULTILINE)


def read_toml(path: Path) -> dict[str, Any]:
    """A TOML file's content. Raises UsageError if it is too large or can't be read."""
    try:
        size = path.stat().st_size
        if size > MAX_TOML_BYTES:
            raise UsageError(
                f"{path} has {size:,} bytes; orch reads TOML files of up to {MAX_TOML_BYTES:,}."
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} can't be read as UTF-8 TOML: {error}. Mend the file.") from None


def user_file(name: str) -> Path:
    """Return the path of a file with the user's own settings, which hold in all projects."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "orch", name)


def table_in(file: Path) -> Any:
    """Return the [tool.orch] table of a pyproject.toml, or None if it declares no project.

    [tool.orch.notify] alone declares none, or asking for alerts would change a project's kind.
    """
    tools = read_toml(file).get("tool")
    table = tools.get("orch") if isinstance(tools, dict) else None
    has_only_notify = isinstance(table, dict) and list(table) == ["notify"]
    return None if has_only_notify and not _HEADER.search(file.read_bytes()) else table


def table_above(start: Path) -> tuple[Path, Any] | None:
    """The nearest folder whose pyproject.toml has [tool.orch], and that table."""
    for root in (start, *start.parents):
        file = root / "pyproject.toml"
        if os.path.isfile(file) and os.access(file, os.R_OK):
            table = table_in(file)
            if table is not None:
                return root, table
    return None
