"""Plugins: hooks that the config names or a package registers, which may change data and model."""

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
    """A `Hook` that works with any solver, and that can also supply data and change the model.

    Override the methods that you need, and name the class in the config's `plugins`. The keys
    beside its `_target_` are the constructor's arguments. A plugin that has `state_dict` and
    `load_state_dict` is saved in checkpoints.
    """

    automatic = False
    """Set it to join every training once the plugin's package is installed. The signature doesn't
    show such a plugin, so it may only watch."""

    def supply_datasets(self, solver: "Solver") -> Mapping[str, Any]:
        """Return datasets by split, in place of the solver's. With "train", it builds none."""
        return {}

    def after_model(self, solver: "Solver", model: nn.Module) -> nn.Module | None:
        """Change the model before it is moved, sharded and given an optimizer.

        It is called wherever the model is built, in a notebook too.

        Args:
            solver: The solver, which has no `model` yet.
            model: What `build_model` and earlier plugins have made.

        Returns:
            Another model to use, or None to keep this one.
        """

    def after_training(self, xp: XP, cfg: DictConfig) -> None:
        """Called on rank 0, once the last checkpoint is written and the solver's memory is free.

        Args:
            xp: The XP that has been trained.
            cfg: Its config.
        """


def _overrides(plugin_class: type[Plugin], method: str) -> bool:
    return getattr(plugin_class, method) is not getattr(Plugin, method)


def load_plugin_class(entry: Any) -> type[Plugin]:
    """The class that an entry of `plugins` names, checked against the entry's arguments."""
    target, arguments = target_of(entry)
    plugin_class = load_object(target, "A plugin")
    if not (isinstance(plugin_class, type) and issubclass(plugin_class, Plugin)):
        raise UsageError(
            f"plugins has {target}, which is not a subclass of orchestrator.Plugin. Make it one."
        )
    signature = inspect.signature(plugin_class)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UsageError(
            f"The plugin {target} can't be made: {error}. Its arguments go beside `_target_`, and "
            f"are: {', '.join(signature.parameters) or 'none'}."
        ) from None
    return plugin_class


def _require_only_watching(plugin_class: type[Plugin]) -> None:
    changes = _overrides(plugin_class, "supply_datasets") or _overrides(plugin_class, "after_model")
    if changes or hasattr(plugin_class, "state_dict"):
        raise UsageError("It changes the data, the model or the state, so `plugins` must name it.")


def _automatic_plugins(in_use: Iterable[Plugin]) -> list[Plugin]:
    """The installed plugins that join every training. A broken one only gets a warning."""
    plugins = []
    classes = set(map(type, in_use))
    for target in (target for targets in installed().values() for target in targets):
        try:
            plugin_class = load_object(target, "An installed plugin")
            if getattr(plugin_class, "automatic", False) and plugin_class not in classes:
                _require_only_watching(load_plugin_class(target))
                plugins.append(plugin_class())
                classes.add(plugin_class)
                logger.info("The installed plugin %s is on.", target)
        except Exception as error:
            logger.warning("The installed plugin %s is left out: %s", target, error)
    return plugins


class Plugins:
    """The plugins of one solver, in order. They hold no reference to it, so they can outlive it."""

    def __init__(self, of_solver: Iterable[Plugin], configured: Any, trains: bool) -> None:
        self.all = list(of_solver)
        for entry in entries_of(configured):
            _, arguments = target_of(entry)
            self.all.append(load_plugin_class(entry)(**arguments))
        if trains:
            self.all += _automatic_plugins(self.all)
        stateful: list[Any] = [plugin for plugin in self.all if hasattr(plugin, "state_dict")]
        self.stateful = {
            f"{index}-{type(plugin).__name__}": plugin for index, plugin in enumerate(stateful)
        }
        """Those that have a state, by its key in a checkpoint."""

    def supply_datasets(self, solver: "Solver") -> dict[str, Any]:
        supplied: dict[str, Any] = {}
        for plugin in self.all:
            name = type(plugin).__name__
            datasets = plugin.supply_datasets(solver)
            if not isinstance(datasets, Mapping):
                raise UsageError(
                    f"{name}.supply_datasets() returned a {type(datasets).__name__}. "
                    "Return {'train': dataset}."
                )
            if twice := sorted(supplied.keys() & datasets.keys()):
                raise UsageError(
                    f"{name} and an earlier plugin both supply the {twice[0]} dataset. Keep one."
                )
            supplied |= datasets
        return supplied

    def after_model(self, solver: "Solver", model: nn.Module) -> nn.Module:
        for plugin in self.all:
            replacement = plugin.after_model(solver, model)
            if isinstance(replacement, nn.Module):
                model = replacement
            elif replacement is not None:
                raise UsageError(
                    f"{type(plugin).__name__}.after_model() returned a "
                    f"{type(replacement).__name__}. Return a torch.nn.Module, or nothing."
                )
        return model

    def after_training(self, xp: XP, cfg: DictConfig) -> None:
        waiting = [plugin for plugin in self.all if _overrides(type(plugin), "after_training")]
        if waiting:
            gc.collect()
            torch.cuda.empty_cache()
        for plugin in waiting:
            plugin.after_training(xp, cfg)

    def state_dict(self) -> dict[str, Any]:
        return {key: plugin.state_dict() for key, plugin in self.stateful.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, plugin in self.stateful.items():
            if key not in state:
                raise UsageError(
                    f"The checkpoint has no state for the plugin {type(plugin).__name__}. List "
                    "the plugins that it was trained with, in their order, or use continue_from "
                    "to take only the weights."
                )
            plugin.load_state_dict(state[key])
