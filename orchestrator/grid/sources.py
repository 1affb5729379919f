"""The parent that `continue_from` or `resume_from` names: whether it is ready, waited for, or refused."""

import functools
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..backends.base import State
from ..errors import RecordError, UsageError
from ..experiment.attempt import FOR_PARENT, PARENT_STOPPED
from ..experiment.checkpoints import checkpoints_at, list_checkpoints
from ..experiment.modes.subject import stands_for
from ..experiment.paths import data_path
from ..experiment.project import Project
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot.inputs import parent_xp
from ..tracking.status import observe_one
from .expand import Wanted


@functools.lru_cache(maxsize=256)
def _state_at(folder: Path, *moment: object) -> State | None:
    """`moment` only dates the answer: a grid's XPs mustn't each ask the scheduler."""
    status = observe_one(Store.of(XP(folder)), XP(folder))
    may_go_on = status.state in (State.PENDING, State.RUNNING, State.UNKNOWN) or status.is_waiting
    return None if may_go_on else status.state


def _idle_state(xp: XP) -> State | None:
    """None if a job may yet train it."""
    with suppress(RecordError):  # Unknown is not the same as stopped.
        latest = xp.latest()
        if latest is None and checkpoints_at(xp.folder):  # Only its checkpoints were copied here.
            return State.COMPLETED
        return _state_at(xp.folder, latest and (latest.request.token, repr(latest.ending())), time.monotonic() // 5)
    return None


def _folder_of(project: Project, key: str, source: str, coming: Collection[str]) -> Path:
    path, sig = data_path(source, project.root, project.profile.paths), source.removeprefix("//sig/")
    if sig in coming:
        return project.store.xp(sig).folder
    if os.path.exists(path) or parent_xp(path).sig in coming or os.path.exists(parent_xp(path).folder / "xp.json"):
        return path
    if not re.fullmatch(r"(//sig/)?\w+", source):
        raise UsageError(f"{key} is {source!r}, but {path} doesn't exist. Give a signature or a checkpoint's path.")
    try:
        return project.store.find(sig).folder
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def _why_refused(key: str, folder: Path, state: State) -> str | None:
    """For a parent that has no job."""
    xp, newest = parent_xp(folder), checkpoints_at(folder)[:1]
    if newest and (state == State.COMPLETED or key == "resume_from"):
        return None
    if newest:
        return (
            f"would start from weights that are not final, since XP {xp.sig} stopped short (its state is {state}). "
            f"Finish it first, or name a checkpoint: {key}={newest[0]}"
        )
    if folder.parent.name == "checkpoints":
        return f"has nothing to load: XP {xp.sig} has no such checkpoint. Give one of {folder.parent}."
    if elsewhere := stands_for(xp):
        return f"has nothing to load: XP {xp.sig} only stands for the checkpoint {elsewhere}. Give that path."
    return f"has nothing to load: XP {xp.sig} has no checkpoint and no job (its state is {state}). Train it first."


def hold_for_parent(project: Project, wanted: Wanted, coming: Collection[str], planned: Collection[str]) -> str | None:
    """Why the XP is not to be submitted yet, if it isn't. Raises if its parent is refused.

    `coming` are the signatures that the same command wants, and `planned` those that it is about to submit. A parent
    among them holds up its children only, not the whole command.
    """
    for key in ("continue_from", "resume_from"):
        source = getattr(wanted.settings, key, None)
        if source is None or (not wanted.cleared and list_checkpoints(wanted.xp.folder)):
            continue
        folder = _folder_of(project, key, source, coming)
        parent = parent_xp(folder)
        if parent.sig in planned and parent.sig != wanted.xp.sig:
            return FOR_PARENT
        if checkpoints_at(folder) == [folder]:
            continue
        if parent.sig not in coming and not os.path.exists(parent.folder / "xp.json"):
            if checkpoints_at(folder):
                continue
            raise UsageError(
                f"{key}={source} has nothing to load: it is not a checkpoint of orch, or an XP. "
                "Give a signature, or a checkpoint's folder."
            )
        if (state := _idle_state(parent)) is None:
            return FOR_PARENT
        if why := _why_refused(key, folder, state):
            if parent.sig in coming:
                return PARENT_STOPPED
            raise UsageError(f"{key}={source} {why}")
    return None
