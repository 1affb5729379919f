"""Which classes the config's `plugins` name, found without importing them."""

import functools
from collections.abc import Mapping
from typing import Any

from ..errors import UsageError, did_you_mean
from ..text import shorten, some

GROUP = "orch.plugins"
BUILT_IN = {
    "activation_checkpointing": "orchestrator.training.recomputation:ActivationCheckpointing",
}


@functools.cache
def installed() -> dict[str, list[str]]:
    """The classes that packages register under each name."""
    from importlib.metadata import entry_points

    targets: dict[str, list[str]] = {}
    for point in sorted(entry_points(group=GROUP), key=lambda point: (point.name, point.value)):
        targets.setdefault(point.name, []).append(f"{point.module}:{point.attr}")
    return targets


def entries_of(plugins: Any) -> list[Any]:
    """The config's `plugins` as a list. It may also be null, or one entry."""
    if plugins is None:
        return []
    return list(plugins) if isinstance(plugins, list | tuple) else [plugins]


def target_of(entry: Any) -> tuple[str, dict[str, Any]]:
    """The class of one entry, as `module:name` or `module.name`, and its arguments."""
    arguments = dict(entry) if isinstance(entry, Mapping) else {"_target_": entry}
    name = arguments.pop("_target_", None)
    if not isinstance(name, str):
        raise UsageError(
            f"plugins has {shorten(repr(entry))}. Give a plugin's name, a class such as "
            "mypkg.MyPlugin, or a mapping with one of those as `_target_` and its arguments."
        )
    if name in BUILT_IN:
        return BUILT_IN[name], arguments
    targets = installed().get(name, [])
    if len(targets) > 1:
        raise UsageError(
            f"plugins has {name!r}, which several packages register: {some(targets)}. "
            "Name the class."
        )
    if not targets and "." not in name and ":" not in name:
        known = [*BUILT_IN, *installed()]
        raise UsageError(
            f"plugins has {shorten(name)!r}, but no installed package registers it."
            f"{did_you_mean(name, known)} There are: {some(known, 20)}. "
            "A class of your own is named with its module."
        )
    return targets[0] if targets else name, arguments
