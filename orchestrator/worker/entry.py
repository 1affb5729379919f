"""Calling the user's code: the project's `main`, or the solver that the config names."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import wrapt
from omegaconf import DictConfig

from ..errors import UsageError, did_you_mean
from ..experiment.config import Config, resolved, to_dictconfig
from ..experiment.overrides import literal
from ..experiment.paths import locate_sources
from .context import Run, entered
from .signals import Stopped

if TYPE_CHECKING:
    import dora

Entry = Callable[[DictConfig], object]


def load_object(path: str, named_by: str) -> Any:
    """The object at `package.module:name` or `package.module.name`."""
    module_name, _, name = path.rpartition(":" if ":" in path else ".")
    if not module_name or module_name.startswith("."):
        raise UsageError(f"{named_by} is {path!r}, but must name a module and what is in it, as in mypkg.train.Name.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # The module is there, and it is one of its own imports that fails.
        raise UsageError(f"{named_by} is {path!r}, but there is no module {error.name!r} in the project.") from None
    if not hasattr(module, name):
        raise UsageError(f"{named_by} is {path!r}, but {module_name} has no {name!r}.{did_you_mean(name, dir(module))}")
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

    from .dora_link import FencedLink

    overrides = run.attempt.request.overrides if run.attempt else []
    xp = dora.XP(dora.conf.DoraConfig(dir=run.store.folder), cfg, list(overrides), delta=[], sig=run.xp.sig)
    xp.link = FencedLink(xp.history, run.attempt)
    return xp


@contextmanager
def _in_dora_xp(run: Run, cfg: DictConfig) -> Iterator[None]:
    """Dora imports torch, so its XP is entered only if and when the user's code imports Dora."""
    with ExitStack() as stack:
        waiting = [lambda: stack.enter_context(dora_xp(run, cfg).enter(stack=True))]
        stack.callback(waiting.clear)  # The hook itself can't be taken back.
        wrapt.register_post_import_hook(lambda module: waiting and waiting.pop()(), "dora")
        yield


def load_entry(config: Config, main: str | None) -> Entry:
    if main:
        return load_object(main, "[tool.orch] main")
    solver = load_object(to_dictconfig(config).solver._target_, "solver._target_")
    return lambda cfg: solver(cfg).run()


def call_entry(entry: Entry, config: Config, run: Run) -> None:
    cfg = runtime_config(config, run)
    with entered(run), _in_dora_xp(run, cfg):
        try:
            entry(cfg)
        except (Stopped, SystemExit) as ending:
            if run.conclude:
                run.conclude(isinstance(ending, Stopped))
            raise
        if run.conclude:
            run.conclude(False)
