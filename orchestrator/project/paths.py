"""Data paths: relative to the project, and mapped to where this site keeps the data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def data_path(path: str | os.PathLike[str], root: Path, mapping: Mapping[str, str]) -> Path:
    """The path with its longest prefix in `mapping` replaced. A relative one starts at `root`."""
    given = Path(path)
    for prefix in sorted(mapping, key=lambda prefix: -len(Path(prefix).parts)):
        if given.is_relative_to(prefix):
            given = Path(os.path.expandvars(mapping[prefix]), given.relative_to(prefix))
            break
    return root / os.path.expanduser(given)


def locate_sources(value: Any, root: Path, mapping: Mapping[str, str]) -> Any:
    """`datasource` with its paths made absolute. Other text, such as a URL, stays as it is."""
    if isinstance(value, dict):
        return {key: locate_sources(item, root, mapping) for key, item in value.items()}
    if isinstance(value, list):
        return [locate_sources(item, root, mapping) for item in value]
    if not isinstance(value, str) or not Path(value).parts or "://" in value:
        return value
    is_mapped = any(Path(value).is_relative_to(prefix) for prefix in mapping)
    is_here = os.path.exists(root / os.path.expanduser(Path(value).parts[0]))
    return str(data_path(value, root, mapping)) if is_mapped or is_here else value
