"""The parent that `continue_from` or `resume_from` names: whether it is ready, waited for, or refused."""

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
from ..grid.expand import Wanted
from ..project.paths import data_path
from ..project.project import Project
from ..snapshot.parents import KEYS, parent_of_main, parent_xp, stands_for
from ..states.status import Status, observe_one
from ..util import processes, records


@functools.lru_cache(maxsize=256)
def _status_at(folder: Path, *moment: object) -> Status:
    """`moment` only dates the answer: a grid's XPs mustn't each ask the scheduler."""
    return observe_one(Store.of(XP(folder)), XP(folder))


def _idle_state(xp: XP, coming: Collection[str]) -> State | None:
    """None if it has a job, or if some command is still there to submit it."""
    try:
        latest = xp.latest()
        if latest is None and (
            checkpoints_at(xp.folder) or xp.history()
        ):  # Only its results were copied here.
            return State.COMPLETED
        status = _status_at(
            xp.folder,
            latest and (latest.spec.token, repr(latest.exit_record())),
            time.monotonic() // 5,
        )
    except RecordError:  # Unknown is not the same as stopped.
        return None
    if (
        status.is_waiting
        and latest
        and (xp.sig in coming or processes.is_alive(latest.spec.launcher) is not False)
    ):
        return None
    if (
        status.reason is Reason.DORA_LEFT_NO_RECORD
    ):  # Dora's job is over, and nothing tells how far it got.
        return State.COMPLETED
    return None if status.state in (State.PENDING, State.RUNNING, State.UNKNOWN) else status.state


def _hold_of_main(
    project: Project, wanted: Wanted, coming: Collection[str], planned: Collection[str]
) -> Reason | None:
    """A project's own `main` loads what it likes, so only the parent's state is judged."""
    named = parent_of_main(wanted.composed.config, project.store)
    if named is None or (not wanted.cleared and project.entry.saved_work(wanted.xp)):
        return None
    key, parent = named
    if parent.sig in planned:
        return Reason.WAITING_FOR_PARENT
    if parent.sig not in coming and not records.exists(parent.folder):
        return None
    if (state := _idle_state(parent, coming)) is None:
        return Reason.WAITING_FOR_PARENT
    if state == State.COMPLETED or (key == "resume_from" and state != State.NEW):
        return None
    if parent.sig in coming:
        return Reason.PARENT_STOPPED
    raise UsageError(
        f"{key} names XP {parent.sig}, which is unfinished and has no job (its state is {state}). "
        "Finish it first, or give the path of one of its checkpoint files."
    )


def _folder_of(project: Project, key: str, source: str, coming: Collection[str]) -> Path:
    path, sig = (
        data_path(source, project.root, project.profile.paths),
        source.removeprefix("//sig/"),
    )
    if sig in coming:
        return project.store.xp(sig).folder
    if (
        os.path.exists(path)
        or parent_xp(path).sig in coming
        or os.path.exists(parent_xp(path).identity_path)
    ):
        return path
    if not re.fullmatch(r"(//sig/)?\w+", source):
        raise UsageError(
            f"{key} is {source!r}, but {path} doesn't exist. Give a signature or a checkpoint's path."
        )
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
    if folder.parent.name == CHECKPOINTS:
        return (
            f"has nothing to load: XP {xp.sig} has no such checkpoint. Give one of {folder.parent}."
        )
    if elsewhere := stands_for(xp):
        return f"has nothing to load: XP {xp.sig} only stands for the checkpoint {elsewhere}. Give that path."
    return f"has nothing to load: XP {xp.sig} has no checkpoint and no job (its state is {state}). Train it first."


def hold_for_parent(
    project: Project, wanted: Wanted, coming: Collection[str], planned: Collection[str]
) -> Reason | None:
    """Why the XP is not to be submitted yet, if it isn't. Raises if its parent is refused.

    `coming` are the signatures that the same command wants, and `planned` those that it is about to submit. A parent
    among them holds up its children only, not the whole command.
    """
    if project.entry.loads_parent_itself and wanted.kind == TRAIN:
        return _hold_of_main(project, wanted, coming, planned)
    for key in KEYS:
        source = getattr(wanted.settings, key, None)
        if source is None or (not wanted.cleared and list_checkpoints(wanted.xp.folder)):
            continue
        folder = _folder_of(project, key, source, coming)
        parent = parent_xp(folder)
        if parent.sig in planned and parent.sig != wanted.xp.sig:
            return Reason.WAITING_FOR_PARENT
        if checkpoints_at(folder) == [folder]:
            continue
        if parent.sig not in coming and not records.exists(parent.identity_path):
            if checkpoints_at(folder):
                continue
            raise UsageError(
                f"{key}={source} has nothing to load: it is not a checkpoint of orch, or an XP. "
                "Give a signature, or a checkpoint's folder."
            )
        if (state := _idle_state(parent, coming)) is None:
            return Reason.WAITING_FOR_PARENT
        if why := _why_refused(key, folder, state):
            if parent.sig in coming:
                return Reason.PARENT_STOPPED
            raise UsageError(f"{key}={source} {why}")
    return None
