"""Loading what a config names: Python objects, and data paths as they are on this machine."""

import importlib
from typing import Any

from omegaconf import DictConfig

from ..config.overrides import literal
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, resolved, to_dictconfig
from ..project.paths import locate_sources
from .context import Run


def load_object(path: str, named_by: str) -> Any:
    """The object at `package.module:name` or `package.module.name`. `named_by` is its setting."""
    setting = f"{named_by} is {path!r}"
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or module_name.startswith("."):
        raise UsageError(
            f"{setting}, but must name a module and what is in it, as in mypkg.train.Name."
        )
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and it is one of its own imports that fails.
        message = f"{setting}, but there is no module {error.name!r} in the project."
        raise UsageError(message) from None
    if not hasattr(module, name):
        hint = did_you_mean(name, dir(module))
        raise UsageError(f"{setting}, but {module_name} has no {name!r}.{hint}")
    return getattr(module, name)


def runtime_config(config: Config, run: Run) -> DictConfig:
    """The config that the user's code gets, with this machine's paths under `datasource`."""
    cfg = to_dictconfig(config)
    if sources := resolved(cfg, "datasource"):
        located = locate_sources(sources, run.root, run.paths)
        if located != sources:
            cfg.datasource = literal(located)
    return cfg
