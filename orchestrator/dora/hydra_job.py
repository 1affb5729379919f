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
from ..experiment.config import Config, to_yaml
from ..worker import patches
from ..worker.output import enable_worker_loggers
from . import internals as dora_internals


def _assign(node: DictConfig, key: Any, value: Any) -> None:
    if isinstance(value, dict | list):
        with suppress(
            OmegaConfBaseException, TypeError
        ):  # Only a merge turns mappings into a field's dataclass.
            return node.merge_with({key: value})
    node[key] = value


def _impose(node: DictConfig, stored: Config, spared: tuple[str, ...] = ()) -> None:
    present: Any = OmegaConf.to_container(node, enum_to_str=True)
    with flag_override(node, ["struct", "readonly"], False):
        for key in present.keys() - stored.keys() - set(spared):
            del node[key]
        for key, value in stored.items():
            if key in spared or (
                key in present and to_yaml({0: present[key]}) == to_yaml({0: value})
            ):
                continue
            if not (isinstance(value, dict) and isinstance(present.get(key), dict)):
                _assign(node, key, value)
            if isinstance(value, dict):
                _impose(node[key], value)


def impose(cfg: DictConfig, stored: Config) -> DictConfig:
    """Give a composed config the stored values. It keeps the types and flags of structured configs."""
    try:
        _impose(cfg, stored, spared=("hydra",))
    except OmegaConfBaseException as error:
        raise UsageError(
            f"The XP's stored value of {error.full_key} doesn't fit the project's structured config: "
            f"{str(error).splitlines()[0]}. Use --on-drift accept to adopt the present defaults, or --clear."
        ) from None
    return cfg


@contextmanager
def outside_hydra() -> Iterator[None]:
    """Hydra refuses to be initialised twice, and Dora initialises it whenever it composes."""
    running = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = running


@contextmanager
def _initialised(main: HydraMain) -> Iterator[Any]:
    """Gives Hydra's config loader."""
    name = (
        Path(inspect.getfile(inspect.unwrap(main.main))).stem
        if inspect.isfunction(main.main)
        else main.main_module
    )
    with outside_hydra(), ExitStack() as stack:
        with warnings.catch_warnings(
            action="ignore"
        ):  # Dora's own calls have warned about `version_base`.
            stack.enter_context(
                hydra.initialize_config_dir(str(main.full_config_path), name, **main.hydra_kwargs)
            )
        yield GlobalHydra.instance().config_loader()


def _compose(loader: Any, config_name: str, overrides: list[str]) -> DictConfig:
    """orch takes some values that Hydra can't parse. The stored config has those, so Hydra can do without them."""
    with suppress(HydraException):
        return loader.load_configuration(config_name, overrides, RunMode.RUN)
    needed = [
        one
        for one in overrides
        if re.match(r"hydra[./]", key_of(one))
        or loader.get_group_options(key_of(one).partition("@")[0])
    ]
    cfg = loader.load_configuration(config_name, needed, RunMode.RUN)
    cfg.hydra.overrides.task = [one for one in overrides if not re.match(r"hydra[./]", key_of(one))]
    return cfg


def compose_task_config(main: HydraMain, overrides: list[str]) -> DictConfig:
    with _initialised(main) as loader:
        cfg = _compose(loader, main.config_name, overrides)
    with flag_override(cfg, ["struct", "readonly"], False):
        del cfg["hydra"]
    return cfg


def _quoted(folder: Path) -> str:
    """Dora doesn't quote the folder, which fails for one with a comma or a bracket."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII):
        return str(folder)
    return "'" + str(folder).replace("${", "\\${").replace("'", "\\'") + "'"


def _run(main: HydraMain, task: Callable[..., Any], stored: Config, folder: Path) -> None:
    given = [
        f"hydra.run.dir={_quoted(folder)}" if one == f"hydra.run.dir={folder}" else one
        for one in sys.argv[1:]
    ]
    overrides = [*given, "hydra.mode=RUN"]

    def revived(cfg: DictConfig) -> Any:
        enable_worker_loggers()
        return task(cfg)

    with _initialised(main) as loader, ExitStack() as stack:
        cfg = impose(_compose(loader, main.config_name, overrides), stored)

        def load_once(*args: Any, **kwargs: Any) -> DictConfig:
            stack.close()  # The job itself may compose.
            return cfg

        patches.replace(stack, loader, "load_configuration", load_once)
        dora_internals.run_hydra_job(main.config_name, functools.wraps(task)(revived), overrides)


def use_stored_config(stack: ExitStack, main: HydraMain, stored: Config, folder: Path) -> None:
    """Stand in for Dora's one call of `hydra.main`, which would run the present defaults and swallow exceptions."""
    until_called = stack.enter_context(ExitStack())

    def decorator(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        until_called.close()
        return lambda task: lambda: _run(main, task, stored, folder)

    patches.replace(until_called, hydra, "main", decorator)
