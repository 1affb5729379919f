"""Opening the checkpoints of flashy and Lightning outside a job, with torch's safe loading on."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..errors import UsageError
from ..experiment.checkpoints import FLASHY_CHECKPOINT
from ..project.discovery import find_project
from ..states.lookup import ProjectLike, find_xp
from ..worker.safe_types import UnsafeCheckpoint
from .safe_loading import LIGHTNING_SUFFIX, allow_configs, load_with_config


@contextmanager
def allowing_configs() -> Iterator[None]:
    """Let `torch.load` open files that hold configs and paths in a `with` block, as in a job.

    Safe loading stays on, so no code in the files is run.

        with orchestrator.allowing_configs():
            model = MyModule.load_from_checkpoint(path)
    """
    with ExitStack() as stack:
        allow_configs(stack)
        yield


def _newest_checkpoint(folder: Path) -> Path:
    if (folder / FLASHY_CHECKPOINT).is_file():
        return folder / FLASHY_CHECKPOINT
    files = [path for path in folder.rglob(f"*{LIGHTNING_SUFFIX}") if path.is_file()]
    if not files:
        raise UsageError(
            f"{folder} has no {FLASHY_CHECKPOINT} and no {LIGHTNING_SUFFIX} file. Give the file's "
            "path, or for an orchestrator.Solver use get_solver_from_sig."
        )
    return max(files, key=os.path.getmtime)


def load_checkpoint(xp: Any, map_location: Any = "cpu", *, project: ProjectLike = None) -> Any:
    """Return what a checkpoint of flashy or Lightning holds, without running any code from it.

    Args:
        xp: A signature, an XP's status or folder, or a file. Of an XP, flashy's checkpoint is
            taken, or else the newest of Lightning's.
        map_location: As for `torch.load`.
        project: The project, or a folder in it. By default, that of the current folder.

    Raises:
        OrchError: If there is no checkpoint, or it holds more than tensors, plain values, configs
            and paths.
    """
    path = Path(getattr(xp, "folder", xp))
    if isinstance(xp, str) and xp.isalnum() and not path.exists():
        project = find_project(project)
        path = find_xp(project.store, xp).folder
    if path.is_dir():
        path = _newest_checkpoint(path)
    elif not path.exists():
        raise UsageError(f"There is no file {path}. Give a checkpoint's path, or a signature.")
    load = partial(torch.load, path, map_location, weights_only=True)
    try:
        return load_with_config(load, path, path)
    except UnsafeCheckpoint:
        find_project(project).composer()  # The project's code registers its structured configs.
        return load_with_config(load, path, path)
