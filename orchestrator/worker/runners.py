"""Runners: importing and calling the user's code in a job, with a class for each kind of entry."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

from omegaconf import DictConfig

from ..experiment.config import Config, from_dictconfig, to_dictconfig, value_at
from ..experiment.entries import Entry
from ..util.extensions import DECORATED_MAIN_RUNNERS, FRAMEWORK_HOOKS, IMPORT_HOOKS
from . import fence, patches
from .context import Run, entered
from .hydra_job import Task
from .loading import hydra_job_of, load_object, module_of, runtime_config, typed_config
from .output import noting_basic_configs
from .signals import Stopped
from .stopping import raise_if_stopped


class EntryRunner:
    """The worker's side of an `Entry`. A subclass has `load`, and may override `prepare`."""

    import_hooks: ClassVar[dict[str, str]] = IMPORT_HOOKS | FRAMEWORK_HOOKS

    def __init__(self, function: Any) -> None:
        self.function = function

    @classmethod
    def load(cls, entry: Entry, config: Config) -> "EntryRunner":
        """Import the user's code, without calling it."""
        raise NotImplementedError

    @classmethod
    def first_module(cls, entry: Entry, config: Config, root: Path) -> tuple[str, list[Path]]:
        """The module that the user's code starts in, or "", and folders that it adds to the path.

        A pack imports the libraries that this module begins with once, for many XPs.
        """
        return "", []

    def prepare(self, stack: ExitStack, config: Config, run: Run) -> Callable[[], object]:
        """Set up what the code needs until the stack closes, and return the call to make."""
        task = with_dora_xp(stack, run, self.function)
        spec = run.attempt.spec if run.attempt else None
        job = hydra_job_of(run, config) if spec and spec.needs_hydra else None
        if job is None:
            return partial(task, typed_config(stack, config, run))
        job.offer_hydra_config(stack, config)  # The paths of data may need it.
        stored = from_dictconfig(runtime_config(config, run))
        return partial(job.run_undecorated, stack, task, stored)

    def run(self, config: Config, run: Run) -> None:
        """Call the code as part of this run, and then whatever it has left to do at the end."""
        with entered(run), ExitStack() as stack:
            self.guard(stack, run)
            call = self.prepare(stack, config, run)
            try:
                returned = _call_unless_stopped(call, run)
            except (Stopped, SystemExit) as error:
                if run.conclude:
                    run.conclude(isinstance(error, Stopped))
                raise
            if run.conclude:
                run.conclude(False)
            if run.recorder:
                run.recorder.write_returned(returned)
            if run.afterwards:
                # It reports no progress, and has nothing to save.
                run.hang_seconds = None
                run.stops_itself = False
                run.afterwards()

    def guard(self, stack: ExitStack, run: Run) -> None:
        """Keep an earlier attempt from overwriting the files that the code saves by itself."""
        if run.attempt:
            fence.revoke_earlier_drafts(run.attempt)
        for library, hook in self.import_hooks.items():
            patches.when_imported(stack, library, partial(_call_hook, hook, stack))


def with_dora_xp(stack: ExitStack, run: Run, function: Task) -> Task:
    """The function, in which `dora.get_xp()` gives the run's XP until the stack closes."""

    def enter_dora_xp(cfg: DictConfig) -> None:
        from .dora_xp import dora_xp

        stack.enter_context(dora_xp(run, cfg).enter(stack=True))

    @wraps(function)
    def task(cfg: DictConfig) -> Any:
        # Dora imports torch, so this is done only for code that imports Dora.
        patches.when_imported(stack, "dora", partial(enter_dora_xp, cfg))
        return function(cfg)

    return task


def _call_unless_stopped(call: Callable[[], object], run: Run) -> object:
    """Return what the code returns. It has not completed if it ends after being told to stop."""
    try:
        returned = call()
    except SystemExit:
        raise_if_stopped(run)
        raise
    raise_if_stopped(run)
    return returned


def _call_hook(name: str, stack: ExitStack) -> None:
    resolve_name(name)(stack)


class SolverRunner(EntryRunner):
    """Builds the solver that the config names, and runs it."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        # Building all of a config is slow, and only an interpolation needs more than this section.
        section = {"solver": config.get("solver")}
        cfg = to_dictconfig(config if "${" in repr(section) else section)
        solver_class = load_object(cfg.solver._target_, "solver._target_")

        def run_solver(cfg: DictConfig) -> None:
            solver_class(cfg).run()

        return cls(run_solver)

    @classmethod
    def first_module(cls, entry: Entry, config: Config, root: Path) -> tuple[str, list[Path]]:
        return module_of(str(value_at(config, "solver._target_"))), []

    def guard(self, stack: ExitStack, run: Run) -> None:
        """Nothing to do: each attempt of a solver writes checkpoints under names of its own."""


class MainRunner(EntryRunner):
    """Calls the project's `main`. One that another tool has decorated gets that tool's runner."""

    def __init__(self, function: Any, basic_configs: list[dict[str, Any]]) -> None:
        super().__init__(function)
        self.basic_configs = basic_configs
        """The arguments that its module gave `logging.basicConfig` while it was imported."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        assert entry.main
        with noting_basic_configs() as basic_configs:
            function = load_object(entry.main, "[tool.orch] main")
        for decorator, runner in DECORATED_MAIN_RUNNERS.items():
            module, _, name = decorator.partition(":")
            if isinstance(function, getattr(sys.modules.get(module), name, ())):
                return resolve_name(runner)(function, basic_configs)
        return cls(function, basic_configs)

    @classmethod
    def first_module(cls, entry: Entry, config: Config, root: Path) -> tuple[str, list[Path]]:
        return module_of(entry.main or ""), []
