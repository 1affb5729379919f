"""What a config names: objects to import, and data paths as they are on this machine."""

import importlib
from typing import Any

from omegaconf import DictConfig

from ..config.overrides import literal
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, resolved, to_dictconfig
from ..project.paths import locate_sources
from .context import Run


def load_object(path: str, named_by: str) -> Any:
    """The object at `package.module:name` or `package.module.name`."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or module_name.startswith("."):
        raise UsageError(
            f"{named_by} is {path!r}, but must name a module and what is in it, as in mypkg.train.Name."
        )
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and it is one of its own imports that fails.
        raise UsageError(
            f"{named_by} is {path!r}, but there is no module {error.name!r} in the project."
        ) from None
    if not hasattr(module, name):
        raise UsageError(
            f"{named_by} is {path!r}, but {module_name} has no {name!r}.{did_you_mean(name, dir(module))}"
        )
    return getattr(module, name)


def runtime_config(config: Config, run: Run) -> DictConfig:
    """The config that the user's code gets, with the paths under `datasource` as they are on this machine."""
    cfg = to_dictconfig(config)
    if sources := resolved(cfg, "datasource"):
        located = locate_sources(sources, run.root, run.paths)
        if located != sources:
            cfg.datasource = literal(located)
    return cfg
