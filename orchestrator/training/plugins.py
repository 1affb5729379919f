"""Plugins: hooks that the config names or a package registers, which can also supply data and change the model."""

import gc
import inspect
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from omegaconf import DictConfig
from torch import nn

from ..config.plugin_names import entries_of, installed, target_of
from ..errors import UsageError
from ..experiment.xp import XP
from ..worker.loading import load_object
from .hooks import Hook

if TYPE_CHECKING:
    from .solver import Solver

logger = logging.getLogger(__name__)


class Plugin(Hook):
    """Override what you need. One with `state_dict` and `load_state_dict` is saved in checkpoints."""

    automatic = False
    """Join every training once its package is installed. The signature doesn't show it then, so it may only watch."""

    def supply_datasets(self, solver: "Solver") -> Mapping[str, Any]:
        """Datasets in place of the solver's. With one for "train", the solver builds none."""
        return {}

    def after_model(self, solver: "Solver", model: nn.Module) -> nn.Module | None:
        """Change the model or return another, before it is moved, sharded and given an optimizer.

        It runs wherever the model is built, in a notebook too.
        """

    def after_training(self, xp: XP, cfg: DictConfig) -> None:
        """On rank 0, once the last checkpoint is written and the solver's memory is free."""


def load_plugin_class(entry: Any) -> type[Plugin]:
    """The class that an entry of `plugins` names, if it takes the entry's arguments."""
    target, arguments = target_of(entry)
    kind = load_object(target, "A plugin")
    if not (isinstance(kind, type) and issubclass(kind, Plugin)):
        raise UsageError(
            f"plugins has {target}, which is not a subclass of orchestrator.Plugin. Make it one."
        )
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"The plugin {target} can't be made: {error}. Its arguments go beside `_target_`, and are: "
            f"{', '.join(inspect.signature(kind).parameters) or 'none'}."
        ) from None
    return kind


def _only_watches(kind: type[Plugin]) -> bool:
    is_unchanged = (kind.supply_datasets, kind.after_model) == (
        Plugin.supply_datasets,
        Plugin.after_model,
    )
    return is_unchanged and not hasattr(kind, "state_dict")


def _automatic(named: Iterable[type[Plugin]]) -> list[Plugin]:
    """A package that this XP never asked for must not stop it by being broken."""
    plugins, kinds = [], set(named)
    for target in (target for targets in installed().values() for target in targets):
        try:
            kind = load_object(target, "An installed plugin")
            if getattr(kind, "automatic", False) and kind not in kinds:
                if not _only_watches(load_plugin_class(target)):
                    raise UsageError(
                        "It changes the data, the model or the state, so `plugins` must name it."
                    )
                plugins.append(kind())
                kinds.add(kind)
                logger.info("The installed plugin %s is on.", target)
        except Exception as error:
            logger.warning("The installed plugin %s is left out: %s", target, error)
    return plugins


class Plugins:
    """Those of one solver, in order. They hold no reference to it, so they can outlive it."""

    def __init__(self, own: Iterable[Plugin], configured: Any, trains: bool) -> None:
        named = [
            load_plugin_class(entry)(**target_of(entry)[1]) for entry in entries_of(configured)
        ]
        self.all = [*own, *named]
        self.all += _automatic(map(type, self.all)) if trains else []
        self.stateful: list[Any] = [plugin for plugin in self.all if hasattr(plugin, "state_dict")]

    def datasets(self, solver: "Solver") -> dict[str, Any]:
        supplied: dict[str, Any] = {}
        for plugin in self.all:
            name, datasets = type(plugin).__name__, plugin.supply_datasets(solver)
            if not isinstance(datasets, Mapping):
                raise UsageError(
                    f"{name}.supply_datasets() returned a {type(datasets).__name__}. Return {{'train': dataset}}."
                )
            if twice := sorted(supplied.keys() & datasets.keys()):
                raise UsageError(
                    f"{name} and an earlier plugin both supply the {twice[0]} dataset. Keep one."
                )
            supplied |= datasets
        return supplied

    def finish_model(self, solver: "Solver", model: nn.Module) -> nn.Module:
        for plugin in self.all:
            if (other := plugin.after_model(solver, model)) is not None:
                if not isinstance(other, nn.Module):
                    raise UsageError(
                        f"{type(plugin).__name__}.after_model() returned a {type(other).__name__}. "
                        "Return a torch.nn.Module, or nothing."
                    )
                model = other
        return model

    def after_training(self, xp: XP, cfg: DictConfig) -> None:
        if waiting := [
            plugin
            for plugin in self.all
            if type(plugin).after_training is not Plugin.after_training
        ]:
            gc.collect()
            torch.cuda.empty_cache()
            for plugin in waiting:
                plugin.after_training(xp, cfg)

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{index}-{type(one).__name__}": one.state_dict()
            for index, one in enumerate(self.stateful)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for index, plugin in enumerate(self.stateful):
            if (key := f"{index}-{type(plugin).__name__}") not in state:
                raise UsageError(
                    f"The checkpoint has no state for the plugin {type(plugin).__name__}. List the plugins that it "
                    "was trained with, in their order, or use continue_from to take only the weights."
                )
            plugin.load_state_dict(state[key])
