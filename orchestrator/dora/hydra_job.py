"""Running a `@hydra_main` function on an attempt's stored config, as a job of Hydra's."""

import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import hydra
from dora.hydra import HydraMain
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ..config.overrides import key_of
from ..errors import UsageError
from ..experiment.config import Config, from_dictconfig, to_yaml
from ..worker import patches
from ..worker.output import enable_worker_loggers
from . import internals


def _assign(node: DictConfig, key: Any, value: Any) -> None:
    if isinstance(value, dict | list):  # Only a merge turns mappings into a field's dataclass.
        with suppress(OmegaConfBaseException, TypeError):
            node.merge_with({key: value})
            return
    if isinstance(key, str) and key.isidentifier():
        OmegaConf.update(node, key, value, merge=False)  # It converts text to a field's enum.
    else:
        node[key] = value


def _impose(node: DictConfig, stored: Config, spared: tuple[str, ...] = ()) -> None:
    composed = from_dictconfig(node, enum_to_str=True)
    with flag_override(node, ["struct", "readonly"], False):
        for key in composed.keys() - stored.keys() - set(spared):
            del node[key]
        for key, value in stored.items():
            is_same = key in composed and to_yaml({0: composed[key]}) == to_yaml({0: value})
            if is_same or key in spared:
                continue
            if not (isinstance(value, dict) and isinstance(composed.get(key), dict)):
                _assign(node, key, value)
            if isinstance(value, dict):
                _impose(node[key], value)


def impose(cfg: DictConfig, stored: Config) -> DictConfig:
    """Give a composed config the stored values. Structured configs keep their types and flags."""
    try:
        _impose(cfg, stored, spared=("hydra",))
    except OmegaConfBaseException as error:
        raise UsageError(
            f"The XP's stored value of {error.full_key} doesn't fit the project's structured "
            f"config: {str(error).splitlines()[0]}. Use --on-drift accept to adopt the present "
            "defaults, or --clear."
        ) from None
    return cfg


@contextmanager
def outside_hydra() -> Iterator[None]:
    """Set the running Hydra aside. Dora initialises one to compose, and there can't be two."""
    running = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = running


@contextmanager
def _config_loader(main: HydraMain) -> Iterator[Any]:
    """Initialise Hydra as `hydra.main` would for this function, and give its config loader."""
    job_name = main.main_module
    if inspect.isfunction(main.main):
        job_name = Path(inspect.getfile(inspect.unwrap(main.main))).stem
    folder = str(main.full_config_path)
    with outside_hydra(), ExitStack() as stack:
        with warnings.catch_warnings(action="ignore"):  # Dora has warned about `version_base`.
            stack.enter_context(hydra.initialize_config_dir(folder, job_name, **main.hydra_kwargs))
        yield GlobalHydra.instance().config_loader()


def _is_for_hydra(override: str) -> bool:
    return key_of(override).startswith(("hydra.", "hydra/"))


def _compose(loader: Any, config_name: str, overrides: list[str]) -> DictConfig:
    """Compose, if need be without the values: orch takes some that Hydra can't parse."""
    with suppress(HydraException):
        return loader.load_configuration(config_name, overrides, RunMode.RUN)
    needed = [
        override
        for override in overrides
        if _is_for_hydra(override) or loader.get_group_options(key_of(override).partition("@")[0])
    ]
    cfg = loader.load_configuration(config_name, needed, RunMode.RUN)
    cfg.hydra.overrides.task = [override for override in overrides if not _is_for_hydra(override)]
    return cfg


def compose_task_config(main: HydraMain, overrides: list[str]) -> DictConfig:
    """The config for these overrides without its `hydra` node, composed without Dora."""
    with _config_loader(main) as loader:
        cfg = _compose(loader, main.config_name, overrides)
    with flag_override(cfg, ["struct", "readonly"], False):
        del cfg["hydra"]
    return cfg


def _quoted(folder: Path) -> str:
    """The folder as an override's value. Dora leaves it bare, which fails on a comma."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII):
        return str(folder)
    return "'" + str(folder).replace("${", "\\${").replace("'", "\\'") + "'"


def _run_job(main: HydraMain, task: Callable[..., Any], stored: Config, folder: Path) -> None:
    bare, quoted = f"hydra.run.dir={folder}", f"hydra.run.dir={_quoted(folder)}"
    overrides = [quoted if word == bare else word for word in sys.argv[1:]]
    is_hydra_1_3 = hydra.__version__.startswith("1.3.")
    if is_hydra_1_3:
        overrides.append("hydra.mode=RUN")  # As its own command line does.

    @functools.wraps(task)
    def task_with_logging(cfg: DictConfig) -> Any:
        enable_worker_loggers()  # Hydra has set up logging by this point.
        return task(cfg)

    with _config_loader(main) as loader, ExitStack() as stack:
        cfg = impose(_compose(loader, main.config_name, overrides), stored)
        cfg.hydra.mode = RunMode.RUN

        def load_once(*args: Any, **kwargs: Any) -> DictConfig:
            stack.close()  # The job itself may compose.
            return cfg

        method = "load_configuration" if is_hydra_1_3 else "_load_configuration"
        patches.replace(stack, loader, method, load_once)
        internals.run_hydra_job(main.config_name, task_with_logging, overrides)


def use_stored_config(stack: ExitStack, main: HydraMain, stored: Config, folder: Path) -> None:
    """Stand in for Dora's call of `hydra.main`, which takes today's defaults and hides errors."""
    until_called = stack.enter_context(ExitStack())

    def hydra_main(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        until_called.close()
        return lambda task: functools.partial(_run_job, main, task, stored, folder)

    patches.replace(until_called, hydra, "main", hydra_main)
