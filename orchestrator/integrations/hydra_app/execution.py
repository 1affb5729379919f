"""Running a Hydra script as Python would, with orch in the place of Hydra's command line."""

import argparse
import importlib
import inspect
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra import version
from hydra._internal import utils as hydra_internals
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import get_valid_filename
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from ...config.hydra_loader import UNSPECIFIED
from ...config.location import PrimaryConfig
from ...config.nodes import REGISTERING_METHODS
from ...config.overrides import is_for_hydra
from ...errors import UsageError, last_line_in
from ...experiment.config import overlay
from ...project.project import without_migration_warnings
from ...text import shorten, some
from ...util.memory import importing_torch
from ...worker import patches, redirect
from ...worker.hydra_job import Task
from ...worker.own_code import allow_registering_resolvers_again
from .source import Script, config_folder_of, module_file

Handler = Callable[[PrimaryConfig, Task, list[str]], None]
"""Gets a call of the decorated function: its config, the function itself, and the overrides."""


@dataclass
class Registered:
    """What a script has set up in this process. Other scripts may use the same names."""

    configs: dict[str, Any] = field(default_factory=dict)
    resolvers: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    late_resolvers: set[str] = field(default_factory=set)
    """Those that only its decorated function registers."""

    def install(self, stack: ExitStack) -> None:
        """Have Hydra compose with these configs until the stack closes, and these resolvers."""
        patches.replace(stack, ConfigStore.instance(), "repo", self.configs)
        BaseContainer._resolvers.update(self.resolvers)
        register = getattr(OmegaConf, REGISTERING_METHODS[0])
        for name in self.late_resolvers:  # Their calls are signed by their arguments.
            register(name, partial(_call_as_text, name), replace=True)
            stack.callback(OmegaConf.clear_resolver, name)


def _call_as_text(name: str, *arguments: Any) -> str:
    return f"{name}{arguments}"


_earlier: dict[Path, Registered] = {}
"""What `look_into` last saw in each project, whose modules won't run a second time to set it up."""


class _Reached(BaseException):
    """Ends a script as it calls its decorated function."""


class _ScriptLoader(SourceFileLoader):
    """Loads a file as a module, whose use a job records, but keeps no bytecode of it."""

    def path_stats(self, path: str) -> Any:
        raise OSError


def primary_config(
    file: Path,
    config_path: str | None,
    config_name: str | None = None,
    version_base: Any = UNSPECIFIED,
) -> PrimaryConfig:
    """What the arguments of `hydra.main` mean for a function in this file."""
    folder = config_folder_of(file, config_path)
    return PrimaryConfig(folder, config_name, get_valid_filename(file.stem), version_base)


def _intercept(stack: ExitStack, script: Script, handler: Handler) -> None:
    """Replace what a decorated function calls, so that it doesn't matter when it was decorated."""

    def run_hydra(
        args: argparse.Namespace,
        args_parser: argparse.ArgumentParser,
        task_function: Task,
        config_path: str | None,
        config_name: str | None,
        **more: Any,
    ) -> None:
        function = inspect.unwrap(task_function)
        file = inspect.getfile(function) if inspect.isfunction(function) else str(script.file)
        if active := redirect.active():  # Its `config_path` may lead out of the project.
            file = active.original_of(file) or file
        base = version.getbase()
        primary = primary_config(
            Path(file),
            args.config_path or config_path,
            args.config_name or config_name,
            UNSPECIFIED if base in (None, UNSPECIFIED) else str(base),
        )
        handler(primary, task_function, args.overrides)

    patches.wrap_everywhere(stack, hydra_internals, "_run_hydra", lambda _: run_hydra)


def _make_importable(stack: ExitStack, script: Script) -> None:
    """Put the script's folders on the path, and forget the namesakes of the modules beside it."""
    first, *others = map(str, script.import_folders)
    patches.replace(stack, sys, "path", [first, *sys.path, *others])
    for name, _, its_globals in patches.loaded_modules():
        file, top = str(its_globals.get("__file__")), name.partition(".")[0]
        is_projects = file.startswith(f"{script.root}/") and "-packages/" not in file
        is_elsewhere = is_projects and not file.startswith(f"{first}/{top}")
        if is_elsewhere and top != "orchestrator" and module_file([Path(first)], top):
            del sys.modules[name]


def _execute(stack: ExitStack, script: Script) -> None:
    dotted_name = script.module or script.file.stem
    name = dotted_name if script.to_call else "__main__"
    loader = _ScriptLoader(name, str(script.file))
    module = ModuleType(name)
    module.__file__, module.__loader__ = str(script.file), loader
    if script.module:
        module.__spec__ = spec_from_file_location(script.module, script.file)
        module.__package__ = script.module.rpartition(".")[0]
        importlib.import_module(module.__package__)
    # A process that `multiprocessing` spawns knows the script by the second name.
    for alias in [name] if script.to_call else ["__main__", "__mp_main__"]:
        if alias in sys.modules:
            stack.callback(sys.modules.__setitem__, alias, sys.modules[alias])
        else:
            stack.callback(sys.modules.pop, alias, None)
        sys.modules[alias] = module
    loader.exec_module(module)
    if script.to_call:
        getattr(module, script.to_call)()


def run_script(stack: ExitStack, script: Script, overrides: list[str], handler: Handler) -> None:
    """Run the script with these arguments. Its configs and its path last as long as the stack."""
    _make_importable(stack, script)
    Plugins.instance()  # The plugins' configs are for all to share.
    earlier = _earlier.get(script.root, Registered())
    configs = overlay(ConfigStore.instance().repo, earlier.configs)
    patches.replace(stack, ConfigStore.instance(), "repo", configs)
    os.environ.update(earlier.variables)
    allow_registering_resolvers_again(stack)
    patches.replace(stack, sys, "argv", [str(script.file), *script.flags, *overrides])
    _intercept(stack, script, handler)
    _execute(stack, script)


def _failure(script: Script, error: BaseException) -> UsageError:
    root = f"{script.root}/"
    line = last_line_in(error, lambda file: file.startswith(root) and "-packages/" not in file)
    return UsageError(
        f"{script} has to be run up to its @hydra.main function, for the configs and resolvers "
        f"that it registers, but fails before that: {line or script}: {type(error).__name__}: "
        f"{shorten(str(error), 400)}. It must get that far on this machine too."
    )


def look_into(script: Script) -> tuple[PrimaryConfig, Registered]:
    """Run the script in the launcher until it calls its decorated function, which never starts."""
    calls: list[tuple[PrimaryConfig, list[str]]] = []

    def stop(primary: PrimaryConfig, task: Task, overrides: list[str]) -> None:
        calls.append((primary, overrides))
        raise _Reached

    variables = dict(os.environ)
    start_method = multiprocessing.get_start_method(allow_none=True)
    with ExitStack() as stack:
        stack.enter_context(importing_torch())
        stack.callback(os.environ.update, variables)  # Jobs get the caller's, not the script's.
        stack.callback(os.environ.clear)
        stack.enter_context(chdir(script.root))
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(without_migration_warnings())
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        multiprocessing.set_start_method(None, force=True)  # Under -m, the script has set it once.
        try:
            with suppress(_Reached):
                run_script(stack, script, [], stop)
        except (Exception, SystemExit) as error:
            if not calls:
                raise _failure(script, error) from error
        registered = _earlier[script.root] = Registered(
            ConfigStore.instance().repo,
            BaseContainer._resolvers,
            dict(os.environ.items() - variables.items()),
            script.resolver_names() - BaseContainer._resolvers.keys(),
        )
    if not calls:
        raise UsageError(
            f"{script} ended without calling its @hydra.main function. Name it: {script}:FUNCTION."
        )
    primary, overrides = calls[0]
    if added := [override for override in overrides if not is_for_hydra(override)]:
        raise UsageError(
            f"{script} adds {some(added)} to sys.argv, so its XPs would not run the config that "
            "they show. Put that into its config, or give it as an override."
        )
    return primary, registered
