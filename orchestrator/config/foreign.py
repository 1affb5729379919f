"""The config in a checkpoint of another user or from a mirror, which may choose values but no code to run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import OrchError, UsageError
from ..experiment.checkpoints import is_another_users, is_from_mirror
from ..experiment.config import Config, from_yaml, overlay, read_checked
from ..text import printable, shorten
from .location import ConfigLocation
from .plugin_names import entries_of

_OF_THE_JOB = ("slurm", "dora", "hydra")
"""orch stores none of these in a checkpoint, and `slurm.setup` would be run by a shell."""
_RESOLVER_CALL = re.compile(r"\$\{(?!oc\.env:)[^}]*:|\$\{[^}]*\$\{")
"""As in `${eval:...}`. A nested interpolation can spell a resolver's name."""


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
    found: set[str] = set()
    for file in project.config.parent.rglob("*.yaml"):
        with suppress(OrchError, OSError):
            found.update(_code_in(from_yaml(read_checked(file))))
    return found


def _without_target(section: Any) -> Any:
    return (
        {key: value for key, value in section.items() if key != "_target_"}
        if isinstance(section, dict)
        else section
    )


def _trusts_remote_code(config: Config) -> bool:
    return isinstance(config.get("model"), dict) and bool(config["model"].get("trust_remote_code"))


def without_foreign_code(
    config: Config, file: Path, project: ConfigLocation, own: Config
) -> Config:
    """A checkpoint's `config`, read from `file`, as far as it is safe to run. The user's own is returned as it is.

    It may name the code that the project's config files name, or `own`, the config of the XP that holds it.
    """
    if not (is_from_mirror(file) or is_another_users(file)):
        return config
    known = _code_of_project(project) | set(_code_in(own))
    safe = {key: value for key, value in config.items() if key not in _OF_THE_JOB}
    if (
        set(_code_in(safe.get("solver"))) - known
    ):  # The manifest names its class too, which is checked to be one.
        safe["solver"] = _without_target(safe["solver"])
    if _trusts_remote_code(safe) and not _trusts_remote_code(own):
        safe = overlay(safe, {"model": {"trust_remote_code": False}})
    plugin_arguments = [
        _without_target(entry) for entry in entries_of(safe.get("plugins"))
    ]  # Checked likewise.
    for code in _code_in(safe | {"plugins": plugin_arguments}):
        if code not in known:
            raise UsageError(
                f"{file} is another user's or came from a mirror, and would run {printable(shorten(code))}, which no "
                f"config file in {project.config.parent} names. If you trust it, put the same value in one of them."
            )
    return safe
