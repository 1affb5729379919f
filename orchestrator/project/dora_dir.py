"""Reading `dora.dir` from the config files without Hydra, which completion and `status` avoid."""

import re
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..experiment.config import MAX_FILE_BYTES, read_config_file, resolved


def written_dora_dir(primary: Path, has_structured_configs: bool) -> str | None:
    """`dora.dir` if only the primary config can set it, or "" if nothing does.

    None if it takes Hydra to tell.
    """
    try:
        _, config = read_config_file(primary)
        others = (path for path in primary.parent.rglob("*.yaml") if path != primary)
        if "dora" in str(config.get("defaults")):
            return None
        if any(_may_set_dora_dir(path, primary.parent) for path in others):
            return None
        folder = (config.get("dora") or {}).get("dir")
    except (OSError, ValueError, AttributeError):
        return None
    if folder is None:
        has_other_sources = has_structured_configs or _has_key(config, "searchpath")
        return None if has_other_sources else ""
    if not isinstance(folder, str) or re.search(r"\$\{(?!oc\.env:)", folder):
        return None
    if "${" not in folder:
        return folder
    from omegaconf import OmegaConf

    return resolved(OmegaConf.create({"dora": {"dir": folder}}), "dora")["dir"] or ""


def _may_set_dora_dir(path: Path, config_folder: Path) -> bool:
    """Whether a config has or is in the `dora` section, and has a `dir` or includes more."""
    if "dora" in path.relative_to(config_folder).with_suffix("").parts:
        return True
    with open(path, "rb") as file:
        if b"dora" not in file.read(MAX_FILE_BYTES):
            return False
    try:
        text, config = read_config_file(path)
    except UsageError:
        return True
    is_moved_there = re.search(r"@(package +)?(_global_\.)?dora\b", text)
    is_about_dora = bool(is_moved_there) or _has_key(config, "dora")
    return is_about_dora and (_has_key(config, "dir") or _has_key(config, "defaults"))


def _has_key(value: Any, key: str) -> bool:
    """Whether any mapping in a value has the key."""
    if isinstance(value, dict):
        return key in value or _has_key(list(value.values()), key)
    return isinstance(value, list) and any(_has_key(item, key) for item in value)
