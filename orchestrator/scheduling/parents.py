"""Whether the parent that `continue_from` or `resume_from` names is ready, awaited or refused."""

import functools
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from ..errors import RecordError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.checkpoints import checkpoints_at, list_checkpoints
from ..experiment.files import CHECKPOINTS
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.paths import data_path
from ..project.project import Project
from ..snapshot.parents import KEYS, parent_of_main, parent_xp, stands_for
from ..states.status import Status, observe_one
from ..util import processes, records
from .wanted import WantedXP

STATUS_SECONDS = 5
"""How long a parent's status is reused, so that a grid's XPs don't each ask the scheduler."""


def hold_for_parent(
    project: Project, wanted: WantedXP, coming: Collection[str] = (), planned: Collection[str] = ()
) -> Reason | None:
    """Return why the XP can't be submitted yet, or None if it can.

    Args:
        project: The XP's project.
        wanted: The XP.
        coming: The signatures that the same command wants. A parent among them that has stopped
            holds up only its children, and not the whole command.
        planned: The signatures that the command is about to submit.

    Raises:
        UsageError: If the parent has nothing to load, and nothing is going to train it.
    """
    project = project.for_xp(wanted.composed.overrides)
    if project.entry.loads_parent_itself and wanted.kind == TRAIN:
        return _hold_of_main(project, wanted, coming, planned)
    for key in KEYS:
        source = getattr(wanted.settings, key, None)
        if source is None or (not wanted.cleared and list_checkpoints(wanted.xp.folder)):
            continue
        folder = _folder_of(project, key, source, coming)
        parent_sig = parent_xp(folder).sig
        if parent_sig in planned and parent_sig != wanted.sig:
            return Reason.WAITING_FOR_PARENT
        if hold := _hold_of_solver(key, source, folder, coming):
            return hold
    return None


def _hold_of_solver(key: str, source: str, folder: Path, coming: Collection[str]) -> Reason | None:
    """Judge the parent of a solver, which needs one of orch's checkpoints."""
    parent, checkpoints = parent_xp(folder), checkpoints_at(folder)
    if checkpoints == [folder]:
        return None
    if parent.sig not in coming and not records.exists(parent.identity_path):
        if checkpoints:
            return None
        raise UsageError(
            f"{key}={source} has nothing to load: it is not a checkpoint of orch, or an XP. "
            "Give a signature, or a checkpoint's folder."
        )
    state = _idle_state(parent, coming)
    if state is None:
        return Reason.WAITING_FOR_PARENT
    refusal = _why_refused(key, folder, state)
    if refusal is None:
        return None
    if parent.sig in coming:
        return Reason.PARENT_STOPPED
    raise UsageError(f"{key}={source} {refusal}")


def _hold_of_main(
    project: Project, wanted: WantedXP, coming: Collection[str], planned: Collection[str]
) -> Reason | None:
    """Judge the parent of a project's own `main` by its state alone: that loads what it likes."""
    named = parent_of_main(wanted.composed.config, project.store)
    if named is None or (not wanted.cleared and project.entry.saved_work(wanted.xp)):
        return None
    key, parent = named
    if parent.sig in planned:
        return Reason.WAITING_FOR_PARENT
    if parent.sig not in coming and not records.exists(parent.folder):
        return None
    state = _idle_state(parent, coming)
    if state is None:
        return Reason.WAITING_FOR_PARENT
    if state is State.COMPLETED or (key == "resume_from" and state is not State.NEW):
        return None
    if parent.sig in coming:
        return Reason.PARENT_STOPPED
    raise UsageError(
        f"{key} names XP {parent.sig}, which is unfinished and has no job (its state is {state}). "
        "Finish it first, or give the path of one of its checkpoint files."
    )


@functools.lru_cache(maxsize=256)
def _cached_status(folder: Path, *version: object) -> Status:
    """Return an XP's status. `version` is only a key of the cache."""
    return observe_one(Store.of(XP(folder)), XP(folder))


def _idle_state(xp: XP, coming: Collection[str]) -> State | None:
    """Return a parent's state. None if it may have a job, or a command is there to submit it."""
    try:
        latest = xp.latest()
        if latest is None and (checkpoints_at(xp.folder) or xp.history()):
            return State.COMPLETED  # Only its results were copied here.
        version = (latest.spec.token, repr(latest.exit_record())) if latest else None
        status = _cached_status(xp.folder, version, time.monotonic() // STATUS_SECONDS)
    except RecordError:  # Unknown is not the same as stopped.
        return None
    if status.is_waiting and latest:
        is_launcher_gone = processes.is_alive(latest.spec.launcher) is False
        if xp.sig in coming or not is_launcher_gone:
            return None
    if status.reason is Reason.DORA_LEFT_NO_RECORD:
        return State.COMPLETED  # Dora's job is over, and nothing tells how far it got.
    return None if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN) else status.state


def _folder_of(project: Project, key: str, source: str, coming: Collection[str]) -> Path:
    """Return the folder of the XP or the checkpoint that a path or a signature names."""
    sig = source.removeprefix("//sig/")
    path = data_path(source, project.root, project.profile.paths)
    if sig in coming:
        return project.store.xp(sig).folder
    parent = parent_xp(path)
    if os.path.exists(path) or parent.sig in coming or os.path.exists(parent.identity_path):
        return path
    if not re.fullmatch(r"\w+", sig):
        raise UsageError(
            f"{key} is {source!r}, but {path} doesn't exist. "
            "Give a signature or a checkpoint's path."
        )
    try:
        return project.store.find(sig).folder
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def _why_refused(key: str, folder: Path, state: State) -> str | None:
    """Return why a solver can't start from this parent, which has no job. None if it can."""
    parent, checkpoints = parent_xp(folder), checkpoints_at(folder)
    if checkpoints and (state is State.COMPLETED or key == "resume_from"):
        return None
    if checkpoints:
        return (
            f"would start from weights that are not final, since XP {parent.sig} stopped short "
            f"(its state is {state}). Finish it first, or name a checkpoint: {key}={checkpoints[0]}"
        )
    opening = f"has nothing to load: XP {parent.sig}"
    if folder.parent.name == CHECKPOINTS:
        return f"{opening} has no such checkpoint. Give one of {folder.parent}."
    if elsewhere := stands_for(parent):
        return f"{opening} only stands for the checkpoint {elsewhere}. Give that path."
    return f"{opening} has no checkpoint and no job (its state is {state}). Train it first."
