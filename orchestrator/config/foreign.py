"""The config in a checkpoint of another user or from a mirror: it may choose values, not code."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import OrchError, UsageError
from ..experiment.checkpoints import is_another_users, is_from_mirror
from ..experiment.config import Config, overlay, read_config_file
from ..text import printable, shorten
from .location import ConfigLocation
from .plugin_names import entries_of

_SECTIONS_OF_THE_JOB = ("slurm", "dora", "hydra")
"""orch stores none of these in a checkpoint, and `slurm.setup` would be run by a shell."""
_RESOLVER_CALL = re.compile(r"\$\{(?!oc\.env:)[^}]*:|\$\{[^}]*\$\{")
"""As in `${eval:...}`. A nested interpolation can spell a resolver's name."""


def without_foreign_code(
    config: Config, file: Path, project: ConfigLocation, trusted: Config
) -> Config:
    """A checkpoint's config as far as it is safe to run. The user's own is returned as it is.

    Args:
        config: The checkpoint's config.
        file: Where it was read from.
        project: The config may name any code that this project's config files name.
        trusted: The config of the XP that holds the checkpoint, whose code it may name too.

    Raises:
        UsageError: It names other code.
    """
    if not (is_from_mirror(file) or is_another_users(file)):
        return config
    known = _code_of_project(project) | set(_code_in(trusted))
    safe = {key: value for key, value in config.items() if key not in _SECTIONS_OF_THE_JOB}
    # The manifest names the solver's class too. That and the plugins are checked to be subclasses.
    if not known.issuperset(_code_in(safe.get("solver"))):
        safe["solver"] = _without_target(safe["solver"])
    plugin_arguments = [_without_target(entry) for entry in entries_of(safe.get("plugins"))]
    if _trusts_remote_code(safe) and not _trusts_remote_code(trusted):
        safe = overlay(safe, {"model": {"trust_remote_code": False}})
    for code in _code_in(safe | {"plugins": plugin_arguments}):
        if code not in known:
            raise UsageError(
                f"{file} is another user's or came from a mirror, and would run "
                f"{printable(shorten(code))}, which no config file in {project.config.parent} "
                "names. If you trust it, put the same value in one of them."
            )
    return safe


def _code_in(value: Any) -> Iterator[str]:
    """Each `_target_`, and each text that calls a resolver."""
    if isinstance(value, str) and _RESOLVER_CALL.search(value):
        yield value
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _code_in(item)


def _code_of_project(project: ConfigLocation) -> set[str]:
    code: set[str] = set()
    for file in project.config.parent.rglob("*.yaml"):
        with suppress(OrchError, OSError):
            _, content = read_config_file(file)
            code.update(_code_in(content))
    return code


def _without_target(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: value for key, value in section.items() if key != "_target_"}


def _trusts_remote_code(config: Config) -> bool:
    return isinstance(config.get("model"), dict) and bool(config["model"].get("trust_remote_code"))
