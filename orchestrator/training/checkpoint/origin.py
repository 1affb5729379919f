"""Where an attempt's state comes from: its XP's checkpoint, the mirror, or a parent XP."""

import json
import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.settings import Settings
from ...errors import OrchError, RecordError, UsageError
from ...experiment import checkpoints
from ...experiment.attempt import TRAIN, Attempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...experiment.xp import XP
from ...project.paths import data_path
from ...snapshot.parents import parent_xp
from ...util import records
from ...worker.context import Run
from ...worker.exits import RunFailure
from ..control_group import ControlGroup
from .mirror import Mirror
from .mounts import Outage
from .reader import StoredCheckpoint, read_newest
from .state import SolverState

logger = logging.getLogger(__name__)

Loaded = dict[str, Any]
"""Which checkpoint was loaded and why, as the heartbeat records it."""


def _describe(stored: StoredCheckpoint, why: str) -> Loaded:
    step, epoch = stored.manifest.step, stored.manifest.epoch
    return {"why": why, "checkpoint": str(stored.path), "step": step, "epoch": epoch}


def _has_saved_before(xp: XP) -> bool:
    """Whether any attempt has written a checkpoint. A record that can't be read means yes."""
    try:
        trainings = [attempt for attempt in xp.attempts() if attempt.spec.kind == TRAIN]
        heartbeats = [attempt.heartbeat() for attempt in trainings]
        return any(beat and beat.saved_step for beat in heartbeats) or bool(xp.history())
    except RecordError:
        return True


def prepare_folder(run: Run, mirror: Mirror | None, was_cleared: bool) -> bool:
    """Tidy the XP's folder, restore it from the mirror, and refuse to lose earlier work.

    Rank 0 calls it before training. Returns False if a stop came while it waited for the mirror.
    """
    folder = run.xp.folder
    checkpoints.remove_leftovers(folder)
    is_new = not _has_saved_before(run.xp)
    if mirror and was_cleared and is_new:
        mirror.download.check_project()
    elif mirror and not checkpoints.list_checkpoints(folder):
        try:
            mirror.download.restore()
        except Outage:
            return False
    if not is_new and not checkpoints.list_checkpoints(folder):
        raise RunFailure(
            Reason.DAMAGED_CHECKPOINTS,
            f"XP {run.xp.sig} has trained before, but {folder / 'checkpoints'} has no checkpoint. "
            "orch won't start again from scratch by itself: put the checkpoints back, or use "
            "--clear.",
        )
    return True


def resume(
    run: Run, state: SolverState, group: ControlGroup, ignore: Collection[str] = ()
) -> Loaded | None:
    """Load all but `ignore` from the XP's newest good checkpoint, if it has one."""

    def load(stored: StoredCheckpoint) -> Loaded:
        state.load(stored, ignore)
        if run.attempt and run.attempt.spec.kind == TRAIN and group.rank == 0:
            for path in stored.damaged:
                path.rename(path.with_name(f"{path.name}.damaged"))
            history = json.dumps(stored.skeleton["history"])
            records.write_text(run.xp.history_path, history)
        logger.info(
            f"Resuming from {stored.path}, this XP's newest good checkpoint "
            f"(step {stored.manifest.step})."
        )
        return _describe(stored, "resumed from")

    return read_newest(run.xp.folder, group, load)


def load_own_best(run: Run, state: SolverState, group: ControlGroup) -> Loaded:
    """Load the XP's checkpoint and give the model its best weights, for `execute_inplace`."""

    def load(stored: StoredCheckpoint) -> Loaded:
        state.load(stored)
        what = state.load_best_weights(stored)
        logger.info("Loaded the %s of %s, because execute_inplace=true.", what, stored.path)
        return _describe(stored, f"execute_inplace took the {what} of")

    loaded = read_newest(run.xp.folder, group, load)
    if loaded is None:
        raise UsageError(
            f"execute_inplace=true, but XP {run.xp.sig} has no checkpoint. Train it first, or "
            "check the overrides."
        )
    return loaded


def _has_completed(attempt: Attempt) -> bool:
    exit_record = attempt.exit_record()
    return exit_record is not None and exit_record.state == State.COMPLETED


def _require_finished(key: str, source: str, folder: Path) -> None:
    """Refuse a parent that was started again while this job was in the queue."""
    with suppress(RecordError):
        names_a_checkpoint = checkpoints.checkpoints_at(folder) == [folder]
        latest = None if names_a_checkpoint else parent_xp(folder).latest()
        if latest is None or not latest.number:
            return
        heartbeat = latest.heartbeat()
        is_training = latest.exit_record() is None and heartbeat and heartbeat.is_beating()
        if is_training or (key == "continue_from" and not _has_completed(latest)):
            raise UsageError(
                f"{key}={source} is unfinished. Add --retry once it has finished, or name a "
                "checkpoint."
            )


def _is_of_unfinished_xp(stored: StoredCheckpoint) -> bool:
    try:
        latest = parent_xp(stored.path).latest()
        return latest is not None and not _has_completed(latest)
    except RecordError:
        return False


def inherit(run: Run, settings: Settings, state: SolverState, group: ControlGroup) -> Loaded | None:
    """Load what `continue_from` or `resume_from` names, if either does."""
    key = "continue_from" if settings.continue_from else "resume_from"
    source = getattr(settings, key)
    if source is None:
        return None
    folder = data_path(source, run.root, run.paths)
    if not os.path.isdir(folder):
        folder = run.store.find(source.removeprefix("//sig/")).folder
    _require_finished(key, source, folder)

    def load(stored: StoredCheckpoint) -> Loaded:
        if key == "continue_from":
            what = state.load_best_weights(stored)
        else:
            state.load(stored, is_inherited=True)
            what = "whole state"
        logger.info("Loaded the %s of %s, because %s=%s.", what, stored.path, key, source)
        if run.inputs:
            run.inputs.note_parent(folder, stored.path)
        why = f"{key} took the {what} of"
        is_unfinished = _is_of_unfinished_xp(stored)
        if is_unfinished:
            step = stored.manifest.step
            logger.warning("%s is unfinished: this is its state at step %d.", source, step)
            why += " the unfinished"
        return _describe(stored, why) | {"unfinished": is_unfinished}

    loaded = read_newest(folder, group, load)
    if loaded is None:
        raise OrchError(
            f"{key}={source} has no checkpoint to load. Train it first, then add --retry."
        )
    return loaded
