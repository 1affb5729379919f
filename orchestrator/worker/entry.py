"""Calling the user's code: the project's `main`, or the solver that the config names."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from ..config.overrides import literal
from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, resolved, to_dictconfig
from ..project.paths import locate_sources
from . import fence, patches
from .context import Run, entered
from .output import noting_basic_configs, project_logging
from .recorder import Recorder
from .signals import Stopped

if TYPE_CHECKING:
    import dora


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


def dora_xp(run: Run, cfg: DictConfig) -> "dora.XP":
    """The XP as `dora.get_xp()` and flashy expect it."""
    import dora

    from ..dora.link import FencedLink

    overrides = run.attempt.spec.overrides if run.attempt else []
    xp = dora.XP(
        dora.conf.DoraConfig(dir=run.store.folder), cfg, list(overrides), delta=[], sig=run.xp.sig
    )
    xp.link = FencedLink(xp.history, run.attempt)
    return xp


@dataclass
class Entry:
    function: Any
    """It takes the config, or is a decorated `main` of Dora's."""
    basic_configs: list[dict[str, Any]] = field(default_factory=list)
    """How its module tried to set up logging while it was imported."""

    @property
    def is_dora_main(self) -> bool:
        return isinstance(self.function, getattr(sys.modules.get("dora.main"), "DecoratedMain", ()))


def load_entry(config: Config, main: str | None) -> Entry:
    if main:
        with noting_basic_configs() as calls:
            return Entry(load_object(main, "[tool.orch] main"), calls)
    solver = load_object(to_dictconfig(config).solver._target_, "solver._target_")
    return Entry(lambda cfg: solver(cfg).run())


def _guard_flashy(stack: ExitStack) -> None:
    from ..dora.flashy_solvers import guard_solvers

    guard_solvers(stack)


def _prepare(stack: ExitStack, entry: Entry, config: Config, run: Run) -> Callable[[], object]:
    """Dora and flashy import torch, so they are dealt with only if and when the user's code imports them."""
    if run.attempt and run.attempt.spec.main:
        fence.revoke_earlier_drafts(run.attempt)
        patches.when_imported(stack, "flashy", lambda: _guard_flashy(stack))
    if entry.is_dora_main:
        from ..dora import entry as dora_main

        stack.enter_context(project_logging(entry.basic_configs))
        return dora_main.prepare(stack, entry.function, config, run)
    cfg = runtime_config(config, run)
    patches.when_imported(
        stack, "dora", lambda: stack.enter_context(dora_xp(run, cfg).enter(stack=True))
    )
    return lambda: entry.function(cfg)


def call_entry(entry: Entry, config: Config, run: Run) -> None:
    with entered(run), ExitStack() as stack:
        if run.attempt and int(os.environ.get("RANK", 0)) == 0:
            run.recorder = Recorder(run.attempt)
            stack.callback(run.recorder.close)
        call = _prepare(stack, entry, config, run)
        try:
            call()
        except (Stopped, SystemExit) as exit_record:
            if run.conclude:
                run.conclude(isinstance(exit_record, Stopped))
            raise
        if run.conclude:
            run.conclude(False)
        if run.afterwards:
            run.hang_seconds, run.stops_itself = (
                None,
                False,
            )  # It reports no progress, and has nothing to save.
            run.afterwards()
