"""Running a Hydra script in a job."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from ...config.answers import with_fixed_answers
from ...config.location import PrimaryConfig
from ...config.nodes import REGISTERING_METHODS
from ...config.programs import without_program
from ...config.resolver_calls import MAY_CHANGE, at_place, interpolations_in
from ...errors import UsageError
from ...experiment.config import Config, from_dictconfig
from ...experiment.entries import Entry, Program
from ...experiment.files import HYDRA_OUTPUT
from ...experiment.xp import XP
from ...worker import patches
from ...worker.context import Run
from ...worker.hydra_job import HydraJob, Task, in_snapshot
from ...worker.output import project_logging
from ...worker.runners import EntryRunner, with_dora_xp
from .composer import for_orch
from .execution import run_script
from .source import Script


def _as_submitted(run: Run, name: str) -> Script:
    """The script in the job's copy of the project, if it has one that holds it."""
    copy = Script.named(run.workspace or Path(in_snapshot(str(run.root))), name)
    return copy if copy.file.exists() else Script.named(run.root, name)


def _fixing_late_resolvers(task: Task, stored: Config, xp: XP) -> Task:
    """The task, in whose config a changing resolver has the XP's value once it is registered."""

    def register_and_fix(cfg: DictConfig, register: Any, *args: Any, **kwargs: Any) -> None:
        register(*args, **kwargs)
        fixed = with_fixed_answers(stored, xp)
        untouched = dict(interpolations_in(from_dictconfig(cfg)))
        for place, text in interpolations_in(stored):
            if untouched.get(place) == text != at_place(fixed, place):
                parent = at_place(cfg, place[:-1])
                with read_write(parent):
                    parent[place[-1]] = at_place(fixed, place)

    @wraps(task)
    def fixing(cfg: DictConfig) -> Any:
        with ExitStack() as stack:
            for name in REGISTERING_METHODS:
                patches.wrap_method(stack, OmegaConf, name, partial(register_and_fix, cfg))
            return task(cfg)

    return fixing if MAY_CHANGE.search(str(stored)) else task


class ScriptRunner(EntryRunner):
    """Runs the script from its first line, as `python SCRIPT OVERRIDES` would."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        return cls(Program.of_main(entry.main))  # Importing it is the start of running it.

    @classmethod
    def first_module(cls, entry: Entry, config: Config, root: Path) -> tuple[str, list[Path]]:
        program = Program.of_main(entry.main)
        assert program
        script = Script.named(Path(in_snapshot(str(root))), program.text)
        return script.module or script.file.stem, script.import_folders

    def prepare(self, stack: ExitStack, config: Config, run: Run) -> Callable[[], object]:
        stack.enter_context(project_logging([]))
        return partial(self._run, stack, config, run)

    def _run(self, stack: ExitStack, config: Config, run: Run) -> Any:
        """Return what the decorated function returns, which `@hydra.main` itself drops."""
        assert run.attempt
        spec = run.attempt.spec
        results: list[Any] = []
        errors: list[Exception] = []

        def run_job(primary: PrimaryConfig, task: Task, overrides: list[str]) -> None:
            job = HydraJob(primary, overrides, run.xp.folder / HYDRA_OUTPUT, spec.needs_hydra)
            try:
                # By now the script has registered its resolvers, and set its variables.
                stored = with_fixed_answers(config, run.xp)
                if run.inputs:
                    run.inputs.note_named_data(stored)
                    run.inputs.check()
                task = _fixing_late_resolvers(task, stored, run.xp)
                results.append(job.run(with_dora_xp(stack, run, task), stored))
            except Exception as error:
                errors.append(error)
                raise

        script = _as_submitted(run, self.function.text)
        orchs = for_orch(spec.overrides, config)
        overrides = [word for word in without_program(spec.overrides) if word not in orchs]
        try:
            run_script(stack, script, overrides, run_job)
        except SystemExit as stop:
            if not errors and (stop.code not in (None, 0) or not results):
                raise
        if errors:  # Hydra would have exited, which the script's `except Exception` doesn't stop.
            raise errors[0]
        if not results:
            raise UsageError(f"{script} ended without calling its @hydra.main function.")
        return results[-1]
