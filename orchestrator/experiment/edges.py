"""How an XP refers to another: the edges that it waits for, and paths into a parent's folder.

Such a path is stored and signed as `/@xp/SIG/FILE`, so that it holds wherever the XP folder is.
Only the code that reads the file gets the real path.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

XP_PREFIX = "/@xp/"
XP_PATH = re.compile(rf"{XP_PREFIX}([0-9a-f]{{8,40}})")


class Edge(TypedDict):
    """A parent that must be ready before an attempt starts."""

    source: str
    """Its signature. Or, for one of its checkpoints or a parent from elsewhere, the folder."""
    kind: str | None
    """The kind of attempt that must have ended. None for the parent's main kind."""
    key: str | None
    """`continue_from` or `resume_from`, if that names it. Any other parent must have completed,
    and its folder may be read for as long as the child runs."""
    needs_checkpoint: bool


def edge_to(sig: str, kind: str | None = None) -> Edge:
    """Return the edge to an XP that has to complete first."""
    return Edge(source=sig, kind=kind, key=None, needs_checkpoint=False)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return plain data with each of its texts changed, also those that are keys."""
    if isinstance(value, dict):
        return {map_texts(key, change): map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def with_real_paths(value: Any, store: Path, escape: Callable[[str], str] = str) -> Any:
    """Return plain data in which each `/@xp/SIG` has become that XP's folder in `store`.

    Args:
        escape: Writes the folder so that whatever reads the value takes it as it is.
    """
    if XP_PREFIX not in str(value):
        return value
    xps = escape(f"{store}/xps/")
    return map_texts(value, lambda text: XP_PATH.sub(lambda match: xps + match[1], text))
