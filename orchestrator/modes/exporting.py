"""`orch export`: what the solver writes, with the config and where it is from."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..errors import UsageError
from ..experiment.config import Config, in_scope, to_yaml
from ..experiment.files import CONFIG
from ..experiment.task import Done, Task
from ..util import records
from .outputs import EXPORT_RECORD, Exported

if TYPE_CHECKING:
    from ..training.solver import Solver

PROGRAM_FILE = "model.pt2"


def _of_the_model(config: Config) -> Config:
    """Without what belongs to a machine or a site, such as a job's set-up lines."""
    excluded = config["dora"].get("exclude") if isinstance(config.get("dora"), dict) else None
    return in_scope(
        config, [*(excluded if isinstance(excluded, list) else ()), "dora.*", "slurm.*"]
    )


def write_folder(solver: "Solver", folder: Path, task: Task, config: Config, done: Done) -> None:
    if task.format == "pt2":
        write_program(solver, folder / PROGRAM_FILE)
    else:
        with torch.no_grad():
            solver.export_to(folder, task.adapter)
    if not os.listdir(folder):
        raise UsageError(
            f"{type(solver).__name__}.export_to() wrote nothing. Have it write into the folder that it gets."
        )
    if not (folder / CONFIG).exists():
        (folder / CONFIG).write_text(to_yaml(_of_the_model(config)), encoding="utf-8")
    sig = solver.folder.name if Path(task.source).is_relative_to(solver.folder) else None
    about = Exported(
        sig, task.solver, done.weights, done.step, done.best_epoch, sorted(os.listdir(folder))
    )
    records.create(folder / EXPORT_RECORD, about)


def write_program(solver: "Solver", path: Path) -> None:
    with torch.no_grad():
        program = solver.export_program()
    if not isinstance(program, torch.export.ExportedProgram):
        raise UsageError(
            f"{type(solver).__name__}.export_program() returned a {type(program).__name__}. "
            "Return what torch.export.export() gives."
        )
    with open(path, "wb") as file:
        torch.export.save(program, file)
