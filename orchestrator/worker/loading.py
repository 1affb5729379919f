"""Loading what a config names: Python objects, and data paths as they are on this machine."""

import importlib
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..config.answers import with_hydra_answers
from ..config.composed import Composed
from ..config.hydra_section import job_name_of
from ..config.lending import Loan
from ..config.location import PrimaryConfig
from ..config.overrides import literal
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, from_dictconfig, resolved, to_dictconfig
from ..experiment.files import HYDRA_OUTPUT
from ..experiment.xp import XP
from ..project.paths import locate_sources
from ..project.project import Project
from .context import ConfigOrigin, Run
from .hydra_job import HydraJob, impose, in_snapshot, without_hydra_section


def module_of(path: str) -> str:
    """The module in `package.module:name` or `package.module.name`."""
    return path.rpartition(":" if ":" in path else ".")[0]


def load_object(path: str, named_by: str) -> Any:
    """The object at `package.module:name` or `package.module.name`. `named_by` is its setting."""
    setting = f"{named_by} is {path!r}"
    module_name = module_of(path)
    name = path[len(module_name) + 1 :]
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
    cfg = to_dictconfig(run.with_real_paths(config))
    if sources := resolved(cfg, "datasource"):
        located = locate_sources(sources, run.root, run.paths)
        if located != sources:
            cfg.datasource = literal(located)
    return cfg


def run_without_attempt(project: Project, xp: XP, composed: Composed) -> Run:
    """The run for a look at a newly composed XP, which need not have a folder."""
    origin = ConfigOrigin(
        project.primary_config, composed.overrides, composed.needs_hydra, project.entry
    )
    return Run(xp, project.root, project.profile.paths, origin=origin)


def _origin_of_training(run: Run) -> ConfigOrigin | None:
    attempt = run.attempt if run.attempt and not run.attempt.spec.task else run.xp.latest()
    if attempt is None:
        return None
    spec = attempt.spec
    return ConfigOrigin(spec.primary_config, spec.overrides, spec.needs_hydra, spec.entry)


def hydra_job_of(run: Run, config: Config) -> HydraJob | None:
    """How Hydra would run a solver or a plain `main`. None for the code of an older release."""
    origin = run.origin or _origin_of_training(run)
    if origin is None or origin.primary_config is None:
        return None
    file = Path(os.path.normpath(run.root / origin.primary_config))
    loan = None
    if origin.entry.runs_solver:
        solvers = Path(in_snapshot(str(file.parent))).glob("solver/*.yaml")
        loan = Loan.to(file, [option.stem for option in solvers], origin.overrides)
        loan.primary = file.stem
    primary = PrimaryConfig(str(file.parent), file.stem, job_name_of(origin.entry.main, config))
    folder = run.xp.folder / HYDRA_OUTPUT
    return HydraJob(primary, origin.overrides, folder, origin.needs_hydra, loan, run.root)


def typed_config(stack: ExitStack, config: Config, run: Run) -> DictConfig:
    """`runtime_config` with the types of structured configs. It sets `HydraConfig` meanwhile."""
    job = hydra_job_of(run, config)
    if job:
        job.offer_hydra_config(stack, config)
    cfg = runtime_config(config, run)
    if job and job.needs_files:
        return without_hydra_section(impose(job.compose(), from_dictconfig(cfg)))
    return cfg


def lasting_config(stack: ExitStack, config: Config, run: Run) -> DictConfig:
    """`typed_config` whose `${hydra:...}` can still be read once the stack has closed."""
    if job := hydra_job_of(run, config):
        job.offer_hydra_config(stack, config)
        config = with_hydra_answers(config)
    return typed_config(stack, config, run)
