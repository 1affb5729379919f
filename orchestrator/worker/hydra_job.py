"""Running the user's code on an attempt's stored config, as a job of Hydra's.

Hydra composes once more in the job, for the types of structured configs and for its own `hydra`
section. The values are then replaced by the stored ones.
"""

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import hydra.core.utils
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import get_original_cwd
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ..backends.running import exported_rank
from ..config.answers import with_fixed_answers
from ..config.hydra_loader import new_hydra
from ..config.lending import Loan
from ..config.location import PrimaryConfig
from ..config.overrides import group_of, is_for_hydra, literal
from ..errors import UsageError
from ..experiment.config import Config, from_dictconfig, to_yaml
from ..text import shorten
from . import patches, redirect
from .context import current_run
from .output import enable_worker_loggers, project_logging

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3.")

Task = Callable[[DictConfig], Any]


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


def without_hydra_section(cfg: DictConfig) -> DictConfig:
    """Remove the `hydra` section, as Hydra does before it hands a config to the user's code."""
    with flag_override(cfg, ["struct", "readonly"], False):
        del cfg["hydra"]
    return cfg


@contextmanager
def outside_hydra() -> Iterator[None]:
    """Set the running Hydra aside, since there can't be two."""
    running = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        yield
    finally:
        GlobalHydra.instance().hydra = running


def in_snapshot(path: str) -> str:
    """The copy of a project's file or folder in the job's snapshot, or else the path itself."""
    active = redirect.active()
    copy = active.copy_of(path) if active and "://" not in path else None
    return copy if copy and os.path.exists(copy) else path


def _separate_files(settings: DictConfig, rank: int) -> None:
    """Give a rank its own copies of the files that Hydra writes. Rank 0 has the usual names."""
    if settings.output_subdir is not None:
        settings.output_subdir = f"{settings.output_subdir}/rank{rank}"
    written = from_dictconfig(settings)["job_logging"]
    handlers = written.get("handlers") if isinstance(written, dict) else None
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        file = handler.get("filename") if isinstance(handler, dict) else None
        if isinstance(file, str) and not file.startswith("/dev/"):
            stem = file.removesuffix(".log")
            renamed = f"{stem}.rank{rank}{file.removeprefix(stem)}"
            settings.job_logging.handlers[name].filename = renamed


def _save_variables_as_written(stack: ExitStack, env_set: DictConfig) -> None:
    """Keep Hydra 1.4 from writing the resolved `env_set`, which may hold secrets, to hydra.yaml."""
    written, save_config = from_dictconfig(env_set), hydra.core.utils._save_config

    def save(cfg: DictConfig, filename: str, output_dir: Path) -> None:
        if filename == "hydra.yaml":
            stack.close()
            cfg = copy.deepcopy(cfg)
            with flag_override(cfg.hydra.job, "readonly", False):
                cfg.hydra.job.env_set = written
        save_config(cfg, filename, output_dir)

    patches.replace(stack, hydra.core.utils, "_save_config", save)


def _compose_leniently(loader: Any, name: str | None, overrides: list[str]) -> DictConfig:
    """Compose, if need be without the values: orch takes some that Hydra can't parse."""
    with suppress(HydraException):
        return loader.load_configuration(name, overrides, RunMode.RUN)
    needed = [
        override
        for override in overrides
        if is_for_hydra(override) or loader.get_group_options(group_of(override))
    ]
    cfg = loader.load_configuration(name, needed, RunMode.RUN)
    cfg.hydra.overrides.task = [override for override in overrides if not is_for_hydra(override)]
    return cfg


@dataclass
class HydraJob:
    """One rank's run under Hydra."""

    primary: PrimaryConfig
    overrides: list[str]
    folder: Path
    """Hydra's output folder."""
    needs_files: bool = True
    """False if the config files give no types and no `hydra` settings, and so may be gone."""
    loan: Loan | None = None
    root: Path | None = None
    """What `get_original_cwd` gives. By default, the working folder."""

    @functools.cached_property
    def _hydra(self) -> Any:
        original = self.primary.folder
        folder = original and in_snapshot(original)
        fallback = original if folder != original else None
        return new_hydra(replace(self.primary, folder=folder, fallback=fallback), self.loan)

    def compose(self) -> DictConfig:
        """Today's config for the overrides, with its `hydra` section."""
        overrides = list(self.overrides)
        if IS_HYDRA_1_3:
            overrides.append("hydra.mode=RUN")  # As its own command line does.
        try:
            cfg = _compose_leniently(self._hydra.config_loader, self.primary.name, overrides)
        except (HydraException, UsageError) as error:
            if self.needs_files:
                raise UsageError(
                    "The job's config files, which give its types and its `hydra` settings, no "
                    f"longer compose: {shorten(str(error), 300)}. Mend them, and add --retry."
                ) from None
            del self._hydra
            self.primary = replace(self.primary, folder=None, name=None)
            cfg = _compose_leniently(self._hydra.config_loader, None, overrides)
        settings = cfg.hydra
        settings.mode = RunMode.RUN
        settings.run.dir = literal(str(self.folder))
        settings.runtime.cwd = literal(str(self.root or Path.cwd()))
        for name in settings.job.env_copy:  # Hydra would write their values into hydra.yaml.
            settings.job.env_set[name] = f"${{oc.env:{name}}}"
        if (run := current_run()) and run.attempt:  # The job's name may hold the time.
            written = {"hydra": {"job": from_dictconfig(settings.job)}}
            _impose(settings.job, with_fixed_answers(written, run.xp)["hydra"]["job"])
        return cfg

    def run(self, task: Task, stored: Config) -> Any:
        """Call the task as `@hydra.main` would, but return its result and raise its error."""
        cfg = impose(self.compose(), stored)
        with outside_hydra():
            GlobalHydra.instance().initialize(self._hydra)
            return self._run(task, cfg, configures_logging=True)

    def run_undecorated(self, stack: ExitStack, task: Task, stored: Config) -> Any:
        """Like `run`, for a solver or a plain function, which may initialise a Hydra of its own.

        It keeps orch's logging, unless the config has another, which lasts until the stack closes.
        """
        cfg = impose(self.compose(), stored)
        usual = self._hydra.config_loader.repository.load_config("hydra/job_logging/default")
        if from_dictconfig(cfg.hydra)["job_logging"] == from_dictconfig(usual.config):
            configure_log(OmegaConf.create({"root": None}), cfg.hydra.verbose)  # Only the levels.
            return self._run(task, cfg, configures_logging=False)
        stack.enter_context(project_logging([]))
        return self._run(task, cfg, configures_logging=True)

    def _run(self, task: Task, cfg: DictConfig, configures_logging: bool) -> Any:
        @functools.wraps(task)
        def with_worker_loggers(cfg: DictConfig) -> Any:
            enable_worker_loggers()  # Hydra has set up logging by this point.
            return task(cfg)

        if rank := exported_rank():
            _separate_files(cfg.hydra, rank)
        with ExitStack() as stack, ExitStack() as until_saved:
            if not IS_HYDRA_1_3:
                _save_variables_as_written(until_saved, cfg.hydra.job.env_set)

            def load_once(*args: Any, **kwargs: Any) -> DictConfig:
                stack.close()  # The job itself may compose.
                return cfg

            method = "load_configuration" if IS_HYDRA_1_3 else "_load_configuration"
            patches.replace(stack, self._hydra.config_loader, method, load_once)
            job = self._hydra.run(
                config_name=self.primary.name,
                task_function=with_worker_loggers,
                overrides=self.overrides,
                with_log_configuration=configures_logging,
            )
        return job.return_value

    def offer_hydra_config(self, stack: ExitStack, stored: Config) -> None:
        """Set `HydraConfig` until the stack closes, but compose only if something reads it."""

        def composed() -> Any:
            HydraConfig.instance().cfg = None  # Composing may resolve a `${hydra:...}` too.
            cfg = impose(self.compose(), stored)
            cfg.hydra.runtime.output_dir = cfg.hydra.run.dir
            with suppress(OSError):  # A notebook may have opened a colleague's XP.
                self.folder.mkdir(exist_ok=True)
            HydraConfig.instance().set_config(cfg)
            return HydraConfig.instance().cfg

        lazy = _LazyHydraConfig(composed, self.root or Path.cwd())
        patches.replace(stack, HydraConfig.instance(), "cfg", lazy)


class _LazyHydraConfig:
    """Stands in for the config that `HydraConfig` holds.

    `get_original_cwd`, which Dora and `to_absolute_path` call for any path, is answered without
    composing. Other callers may hand what they get to OmegaConf, and so get the real config.
    """

    def __init__(self, load: Callable[[], Any], cwd: Path) -> None:
        self._load = load
        self._cwd = cwd

    @property
    def hydra(self) -> Any:
        caller_of_get = sys._getframe(1).f_back
        if caller_of_get and caller_of_get.f_code is get_original_cwd.__code__:
            return SimpleNamespace(runtime=SimpleNamespace(cwd=str(self._cwd)))
        return self._load().hydra

    def __reduce__(self) -> Any:
        """Copy the config itself, as when `Singleton.get_state()` goes to another process."""
        return self._load().__reduce_ex__(2)
