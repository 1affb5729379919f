"""Running a `@hydra_main` function as a job of Hydra's, in the place of Dora's own call."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import hydra
from dora.hydra import HydraMain
from omegaconf import DictConfig

from ..config.hydra_loader import UNSPECIFIED
from ..config.location import PrimaryConfig
from ..experiment.config import Config
from ..worker import patches
from ..worker.hydra_job import HydraJob, Task, without_hydra_section


def _job(main: HydraMain, overrides: list[str], folder: Path) -> HydraJob:
    job_name = main.main_module
    if inspect.isfunction(main.main):
        job_name = Path(inspect.getfile(inspect.unwrap(main.main))).stem
    version_base = main.hydra_kwargs.get("version_base", UNSPECIFIED)
    primary = PrimaryConfig(str(main.full_config_path), main.config_name, job_name, version_base)
    return HydraJob(primary, overrides, folder)


def compose_task_config(main: HydraMain, overrides: list[str]) -> DictConfig:
    """The config for these overrides without its `hydra` node, composed without Dora."""
    return without_hydra_section(_job(main, overrides, Path()).compose())


def _quoted(folder: Path) -> str:
    """The folder as an override's value. Dora leaves it bare, which fails on a comma."""
    if re.fullmatch(r"[\w/.-]+", str(folder), re.ASCII):
        return str(folder)
    return "'" + str(folder).replace("${", "\\${").replace("'", "\\'") + "'"


def _run_job(main: HydraMain, task: Task, stored: Config, folder: Path) -> Any:
    bare, quoted = f"hydra.run.dir={folder}", f"hydra.run.dir={_quoted(folder)}"
    overrides = [quoted if word == bare else word for word in sys.argv[1:]]
    return _job(main, overrides, folder).run(task, stored)


def use_stored_config(stack: ExitStack, main: HydraMain, stored: Config, folder: Path) -> None:
    """Stand in for Dora's call of `hydra.main`, which takes today's defaults and hides errors."""
    until_called = stack.enter_context(ExitStack())

    def hydra_main(*args: Any, **kwargs: Any) -> Callable[..., Any]:
        until_called.close()
        return lambda task: functools.partial(_run_job, main, task, stored, folder)

    patches.replace(until_called, hydra, "main", hydra_main)
