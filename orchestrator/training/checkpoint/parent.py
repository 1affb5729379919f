"""Starting from the state of another XP: `continue_from` and `resume_from`."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from ...config.settings import Settings
from ...errors import OrchError, RecordError, UsageError
from ...experiment.checkpoints import checkpoints_at
from ...experiment.state import State
from ...project.paths import data_path
from ...snapshot.parents import parent_xp
from ...worker.context import Run
from ..control_group import ControlGroup
from .origin import Loaded, describe_loaded
from .reader import StoredCheckpoint, read_newest
from .state import SolverState

logger = logging.getLogger(__name__)


def _require_finished(key: str, source: str, folder: Path) -> None:
    """The launcher has waited for the parent, which may have been started again while this job was in the queue."""
    with suppress(RecordError):
        latest = parent_xp(folder).latest() if checkpoints_at(folder) != [folder] else None
        if latest is None or not latest.number:
            return
        exit_record, heartbeat = latest.exit_record(), latest.heartbeat()
        is_training = exit_record is None and heartbeat is not None and heartbeat.is_beating()
        if is_training or (
            key == "continue_from" and (exit_record is None or exit_record.state != State.COMPLETED)
        ):
            raise UsageError(
                f"{key}={source} is unfinished. Add --retry once it has finished, or name a checkpoint."
            )


def _is_unfinished(stored: StoredCheckpoint) -> bool:
    with suppress(RecordError):
        if latest := parent_xp(stored.path).latest():
            exit_record = latest.exit_record()
            return exit_record is None or exit_record.state != State.COMPLETED
    return False


def _locate(run: Run, source: str) -> Path:
    path = data_path(source, run.root, run.paths)
    return path if os.path.isdir(path) else run.store.find(source.removeprefix("//sig/")).folder


def inherit(
    run: Run, settings: Settings, state: SolverState, control_group: ControlGroup
) -> Loaded | None:
    """Load what `continue_from` or `resume_from` names, if either does."""
    key = "continue_from" if settings.continue_from else "resume_from"
    source = getattr(settings, key)
    if source is None:
        return None
    folder = _locate(run, source)
    _require_finished(key, source, folder)

    def use(stored: StoredCheckpoint) -> Loaded:
        if key == "continue_from":
            what = state.load_best_weights(stored)
        else:
            state.load(stored, is_inherited=True)
            what = "whole state"
        logger.info("Loaded the %s of %s, because %s=%s.", what, stored.path, key, source)
        if run.inputs:
            run.inputs.note_parent(folder, stored.path)
        unfinished = _is_unfinished(stored)
        if unfinished:
            logger.warning(
                "%s is unfinished: this is its state at step %d.", source, stored.manifest.step
            )
        why = f"{key} took the {what} of" + " the unfinished" * unfinished
        return describe_loaded(stored, why) | {"unfinished": unfinished}

    loaded = read_newest(folder, control_group, use)
    if loaded is None:
        raise OrchError(
            f"{key}={source} has no checkpoint to load. Train it first, then add --retry."
        )
    return loaded
