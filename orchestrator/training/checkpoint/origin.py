"""Where an attempt's state comes from: its own checkpoint, the remote copy, or nowhere."""

import json
import logging
from contextlib import suppress
from typing import Any

from ...errors import RecordError, UsageError
from ...experiment import checkpoints
from ...experiment.attempt import TRAIN
from ...experiment.reasons import Reason
from ...experiment.xp import XP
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


def _has_saved_before(xp: XP) -> bool:
    with suppress(RecordError):
        heartbeats = [
            attempt.heartbeat() for attempt in xp.attempts() if attempt.spec.kind == TRAIN
        ]
        return any(heartbeat and heartbeat.saved_step for heartbeat in heartbeats) or bool(
            xp.history()
        )
    return True


def prepare_folder(run: Run, mirror: Mirror | None, was_cleared: bool) -> bool:
    """On rank 0, before training restores: tidy up, and make sure that earlier work is not about to be lost.

    False if the run was asked to stop while it waited for the mirror.
    """
    checkpoints.remove_leftovers(run.xp.folder)
    is_new = not _has_saved_before(run.xp)
    if mirror and was_cleared and is_new:
        mirror.download.check_project()
    elif mirror and not checkpoints.list_checkpoints(run.xp.folder):
        try:
            mirror.download.restore()
        except Outage:
            return False
    if not is_new and not checkpoints.list_checkpoints(run.xp.folder):
        raise RunFailure(
            Reason.DAMAGED_CHECKPOINTS,
            f"XP {run.xp.sig} has trained before, but {run.xp.folder / 'checkpoints'} has no checkpoint. orch won't "
            "start again from scratch by itself: put the checkpoints back, or use --clear.",
        )
    return True


def describe_loaded(stored: StoredCheckpoint, why: str) -> Loaded:
    return {
        "why": why,
        "checkpoint": str(stored.path),
        "step": stored.manifest.step,
        "epoch": stored.manifest.epoch,
    }


def resume(
    run: Run, state: SolverState, control_group: ControlGroup, ignore: tuple[str, ...] = ()
) -> Loaded | None:
    """Restore from the XP's own newest good checkpoint, if it has one."""

    def use(stored: StoredCheckpoint) -> Loaded:
        state.load(stored, ignore)
        if run.attempt and run.attempt.spec.kind == TRAIN and control_group.rank == 0:
            for path in stored.damaged:
                path.rename(path.with_name(f"{path.name}.damaged"))
            records.write_text(
                run.xp.folder / "history.json", json.dumps(stored.skeleton["history"])
            )
        logger.info(
            "Resuming from %s, this XP's newest good checkpoint (step %d).",
            stored.path,
            stored.manifest.step,
        )
        return describe_loaded(stored, "resumed from")

    return read_newest(run.xp.folder, control_group, use)


def load_own_best(run: Run, state: SolverState, control_group: ControlGroup) -> Loaded:
    """For `execute_inplace`."""

    def use(stored: StoredCheckpoint) -> Loaded:
        state.load(stored)
        what = state.load_best_weights(stored)
        logger.info("Loaded the %s of %s, because execute_inplace=true.", what, stored.path)
        return describe_loaded(stored, f"execute_inplace took the {what} of")

    loaded = read_newest(run.xp.folder, control_group, use)
    if loaded is None:
        raise UsageError(
            f"execute_inplace=true, but XP {run.xp.sig} has no checkpoint. Train it first, or check the overrides."
        )
    return loaded
