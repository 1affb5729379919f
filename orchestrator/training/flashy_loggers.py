"""Importing flashy without W&B and TensorBoard, which it loads if they are installed, whether or not they are used.

That would add over a second to each rank's start, and let a broken tracker stop training.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

_TRACKERS = (
    # The package, the module that flashy imports, and where and under which name flashy keeps what it took.
    ("wandb", "wandb", "flashy.loggers.wandb", "wandb"),
    ("tensorboard", "torch.utils.tensorboard", "flashy.loggers.tensorboard", "SummaryWriter"),
)


class _Deferred:
    """A module, or a class of one, that is imported when it is first used."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def _load(self) -> Any:
        module = import_module(self._module)
        return module if self._name == self._module else getattr(module, self._name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Whatever looks through all modules' contents must not load it.
            raise AttributeError(name)
        return getattr(self._load(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._load()(*args, **kwargs)


def import_flashy() -> None:
    if "flashy" in sys.modules:
        return
    deferred = [entry for entry in _TRACKERS if entry[1] not in sys.modules and find_spec(entry[0])]
    modules: dict[str, Any] = sys.modules
    modules.update(
        (module, None) for _, module, _, _ in deferred
    )  # Importing these now fails as if they were missing.
    try:
        import_module("flashy")
    finally:
        for _, module, _, _ in deferred:
            del modules[module]
    for _, module, holder, name in deferred:
        setattr(modules[holder], name, _Deferred(module, name))
