"""What `python train.py -m hydra/launcher=orch` does. `hydra_plugins.orch_launcher` calls it."""

import copy
import inspect
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra._internal.utils import get_args_parser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from ..config.resources import check_resources
from ..errors import OrchError, UsageError
from ..experiment.results import returned_value
from ..experiment.state import State
from ..grid.api import DeclaredGrid, Outcome, declare_xps, reconcile_grid
from ..grid.explorer import Explorer
from ..grid.options import GridOptions
from ..grid.sweep_api import other_config_folder, owner_of, path_from_root, store_sweep
from ..grid.sweep_names import check_name, derived_name, require_free
from ..grid.sweep_record import Sweep, record_path
from ..grid.sweep_syntax import steers_multirun, stored_form
from ..project.discovery import find_project
from ..project.grid_names import callers_record, grid_files
from ..project.project import Project
from ..scheduling.wanted import WantedXP
from ..states.status import Status
from ..text import count, masked, say, some
from ..util import records

_INTERRUPTED = 130
_OPTIONS = {option.name for option in fields(GridOptions)} - {"slurm"}


class JobFailed(CompactHydraException):
    """What a sweeper gets for an XP that didn't complete. Hydra prints it without a traceback."""


def launcher_for(settings: dict[str, Any]) -> Launcher:
    """Return the launcher for `hydra.launcher.*`. Inside an XP, the jobs just run where they are.

    A config that chooses this launcher would otherwise have each of its jobs submit it again.
    """
    return BasicLauncher() if "ORCH_METRICS" in os.environ else GridLauncher(settings)


@contextmanager
def _ending_as_orch_does() -> Iterator[None]:
    """End the program with a message. A sweeper would take an exception for one failed trial."""
    try:
        yield
    except OrchError as error:
        say(f"error: {error}")
        raise SystemExit(error.exit_status) from None
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED) from None


class GridLauncher(Launcher):
    """Adds each batch of a multirun to one grid, and waits for it.

    Args:
        settings: The values of `hydra.launcher.*`.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = {key: value for key, value in settings.items() if value is not None}
        self._started = time.time()

    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        self._hydra, self._config = hydra_context, config
        with _ending_as_orch_does():
            self._project = find_project()
            self._script = _script_of(self._project, inspect.unwrap(task_function))
            self._script += _config_name_flag()
            self._name = str(self._settings.pop("name", None) or self._default_name())
            check_name(self._name)
            keywords = {key: value for key, value in self._settings.items() if key in _OPTIONS}
            self._slurm = {key: self._settings[key] for key in self._settings.keys() - _OPTIONS}
            check_resources(self._slurm, "hydra.launcher.")
            self._options = GridOptions(slurm=self._slurm, **keywords)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        if not job_overrides:
            return []
        with _ending_as_orch_does():
            # Sweepers count on the launcher for the folder that they write their summary to.
            Path(self._config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
            statuses = self._run(job_overrides)
            return list(map(self._job_return, job_overrides, statuses))

    def _typed(self, kind: str) -> list[str]:
        """Return the command's overrides of one kind: "task" or "hydra"."""
        typed = OmegaConf.to_container(self._config.hydra.overrides[kind])
        assert isinstance(typed, list)
        return typed

    def _default_name(self) -> str:
        """Name the grid after the command, since its XPs aren't known before the last batch."""
        sweeper = repr(OmegaConf.to_container(self._config.hydra.sweeper))
        identity = [self._script, sweeper, *self._typed("task")]
        return derived_name([Path(self._script).stem, "multirun"], identity)

    def _run(self, job_overrides: Sequence[Sequence[str]]) -> list[Status]:
        """Run a batch, and return the status of each job's XP. Jobs may have the same XP."""
        project, batch = self._project, Sweep(script=self._script, slurm=self._slurm)
        composer = owner_of(project, batch).composer()
        of_hydra = [text for text in self._typed("hydra") if not steers_multirun(text)]
        batch.jobs = [
            [stored_form(text, composer) for text in [*of_hydra, *overrides]]
            for overrides in job_overrides
        ]
        explorer = Explorer(batch.declare)
        xps = declare_xps(project, explorer, None, self._options)
        row_by_digest = {wanted.composed.digest: row for row, wanted in enumerate(xps)}
        with composer.steady():
            rows = [row_by_digest[composer.compose(job).digest] for job in batch.jobs]

        outcome = reconcile_grid(project, self._grid(batch, xps, explorer), self._options)
        if outcome.detached:
            raise KeyboardInterrupt
        self._require_current(outcome)
        return [outcome[row] for row in rows]

    def _grid(self, batch: Sweep, xps: list[WantedXP], explorer: Explorer) -> DeclaredGrid:
        """Return the grid with this batch added to those of this command and of earlier ones."""
        project, name = self._project, self._name
        if name in grid_files(project):
            raise UsageError(
                f"The name {name!r} is that of a grid file. Give hydra.launcher.name another."
            )
        grid, whole = DeclaredGrid(name, xps, explorer), copy.copy(batch)
        earlier = records.read(record_path(project, name), Sweep)
        membership = project.store.membership(callers_record(project.store, name))
        if earlier and membership and earlier.code == batch.code:
            grid.kept_keys = list(zip(membership.sigs, membership.kinds, strict=True))
            jobs = dict.fromkeys(map(tuple, [*earlier.combinations(), *batch.jobs]))
            whole.jobs = list(map(list, jobs))
        else:
            require_free(project, name, xps)

        def record() -> None:
            say(f"The grid {name} has this batch of {count(len(xps), 'XP')}.")
            store_sweep(project, name, whole, xps)

        grid.on_record = record
        return grid

    def _require_current(self, outcome: Outcome) -> None:
        """Refuse to pass off an earlier result for that of other code, data or defaults.

        What this command has submitted counts, even if the code has been edited since.
        """
        if outcome.unresolved:
            raise UsageError(
                f"{outcome.unresolved}\nHere, such a flag is written as in "
                "hydra.launcher.on_drift=keep."
            )
        stale = [
            status
            for status in outcome
            if status.stale and status.attempt and status.attempt.spec.created < self._started
        ]
        if stale:
            raise UsageError(
                f"The results of {some(status.sig for status in stale)} are stale: "
                f"{some(stale[0].stale)}. To run them again, add hydra.launcher.on_stale=redo. "
                "If the change doesn't matter, add hydra.launcher.on_stale=keep."
            )

    def _job_return(self, overrides: Sequence[str], status: Status) -> JobReturn:
        """Return an XP's result, with the configs that Hydra's own launcher would give."""
        cfg = self._hydra.config_loader.load_sweep_config(self._config, list(overrides))
        hydra_cfg = OmegaConf.masked_copy(cfg, "hydra")
        with open_dict(cfg):
            del cfg["hydra"]
        job = JobReturn(list(overrides), cfg, hydra_cfg, str(status.folder))
        job.task_name = hydra_cfg.hydra.job.name
        if status.state is State.COMPLETED:
            job.status, job.return_value = JobStatus.COMPLETED, returned_value(status.folder)
        else:
            job.status, job.return_value = JobStatus.FAILED, JobFailed(_failure(status))
        return job


def _failure(status: Status) -> str:
    causes = ": ".join(filter(None, [status.state, status.reason, status.message]))
    return masked(f"XP {status.sig} didn't complete ({causes}). See `orch info {status.sig}`.")


def _script_of(project: Project, function: Any) -> str:
    """Return how `Launcher.script` names the function that `@hydra.main` has been given."""
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    if not file or not os.path.isfile(file):
        raise UsageError(
            "hydra/launcher=orch needs an app that is in a file, for its jobs to run. "
            "Save it as a script."
        )
    path = path_from_root(project, Path(file))
    return path if function.__module__ == "__main__" else f"{path}:{function.__name__}"


def _config_name_flag() -> str:
    """Return the command's `--config-name` as it follows a script's path, or "" if it has none."""
    flags, _ = get_args_parser().parse_known_args()
    for name in ("config_path", "config_dir"):
        if getattr(flags, name):  # The jobs would look where the script says all the same.
            raise other_config_folder(f"--{name.replace('_', '-')}")
    return f" --config-name {flags.config_name}" if flags.config_name else ""
