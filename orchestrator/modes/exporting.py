"""`orch export`: what the solver writes, with the config and where it is from."""

import os
from pathlib import Path

import torch

from ..errors import UsageError
from ..experiment.config import Config, in_scope, to_yaml, value_at
from ..experiment.files import CONFIG
from ..experiment.task import Task, TaskRecord
from ..training.solver import Solver
from ..util import records
from .outputs import EXPORT_RECORD, ExportRecord

PROGRAM_FILE = "model.pt2"


def _model_config(config: Config) -> Config:
    """The config without what belongs to a machine or a site, such as a job's set-up lines."""
    excluded = value_at(config, "dora.exclude")
    patterns = excluded if isinstance(excluded, list) else []
    return in_scope(config, [*patterns, "dora.*", "slurm.*"])


def write_folder(
    solver: Solver, folder: Path, task: Task, config: Config, record: TaskRecord
) -> None:
    """Write the model, its config and `export.json` into an empty folder."""
    if task.format == "pt2":
        write_program(solver, folder / PROGRAM_FILE)
    else:
        with torch.no_grad():
            solver.export_to(folder, task.adapter)
    if not os.listdir(folder):
        raise UsageError(
            f"{type(solver).__name__}.export_to() wrote nothing. "
            "Have it write into the folder that it gets."
        )
    if not (folder / CONFIG).exists():
        (folder / CONFIG).write_text(to_yaml(_model_config(config)), encoding="utf-8")
    sig = solver.folder.name if Path(task.source).is_relative_to(solver.folder) else None
    files = sorted(os.listdir(folder))
    origin = ExportRecord(sig, task.solver, record.weights, record.step, record.best_epoch, files)
    records.create(folder / EXPORT_RECORD, origin)


def write_program(solver: Solver, path: Path) -> None:
    """Write the model as a `torch.export` program."""
    with torch.no_grad():
        program = solver.export_program()
    if not isinstance(program, torch.export.ExportedProgram):
        raise UsageError(
            f"{type(solver).__name__}.export_program() returned a {type(program).__name__}. "
            "Return what torch.export.export() gives."
        )
    with open(path, "wb") as file:
        torch.export.save(program, file)
