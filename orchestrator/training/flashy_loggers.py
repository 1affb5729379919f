"""Importing flashy without W&B and TensorBoard, until one of its loggers is used.

flashy imports both wherever they are installed. One that fails to import, as with the wrong
protobuf, would stop a training that never uses it.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, NamedTuple


class _Tracker(NamedTuple):
    package: str
    imported: str
    """What flashy imports, as "module" or "module:name"."""
    logger_module: str
    """The module of flashy's that imports it."""
    name_there: str


_TRACKERS = (
    _Tracker("wandb", "wandb", "flashy.loggers.wandb", "wandb"),
    _Tracker(
        "tensorboard",
        "torch.utils.tensorboard:SummaryWriter",
        "flashy.loggers.tensorboard",
        "SummaryWriter",
    ),
)


class _Deferred:
    """A module, or a class of one, that is imported when it is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Whatever looks through all modules' contents must not load it.
            raise AttributeError(name)
        return getattr(resolve_name(self._name), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return resolve_name(self._name)(*args, **kwargs)


def import_flashy() -> None:
    """Import flashy, with stand-ins for the trackers that are installed but not yet imported."""
    if "flashy" in sys.modules:
        return
    hidden = {
        module: tracker
        for tracker in _TRACKERS
        if (module := tracker.imported.partition(":")[0]) not in sys.modules
        and find_spec(tracker.package)
    }
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(hidden))  # Importing these now fails as if they were missing.
    try:
        import_module("flashy")
    finally:
        for module in hidden:
            del modules[module]
    for tracker in hidden.values():
        setattr(modules[tracker.logger_module], tracker.name_there, _Deferred(tracker.imported))
