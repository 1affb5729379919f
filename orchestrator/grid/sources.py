"""Whether `continue_from` and `resume_from` will find anything to load."""

import functools
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ..backends.base import State
from ..errors import RecordError, UsageError
from ..experiment.checkpoints import checkpoints_at, list_checkpoints
from ..experiment.modes.subject import stands_for
from ..experiment.paths import data_path
from ..experiment.project import Project
from ..experiment.store import Store
from ..experiment.xp import XP
from ..tracking.status import observe_one
from .expand import Wanted


@functools.lru_cache(maxsize=256)
def _idle_state(folder: Path, *moment: object) -> str | None:
    """None if a job may yet save. `moment` only dates the answer: a grid's XPs mustn't each ask the scheduler."""
    status = observe_one(Store.of(XP(folder)), XP(folder))
    may_save = status.state in (State.PENDING, State.RUNNING, State.UNKNOWN) or status.is_waiting
    return None if may_save else str(status.state)


def _why_empty(folder: Path, coming: Collection[str]) -> str | None:
    xp = XP(folder.parent if folder.name == "checkpoints" else folder)
    if not folder.is_dir() or xp.stored_identity() is None:
        return "it is not a checkpoint of orch, or an XP. Give a signature, or a checkpoint's folder"
    if elsewhere := stands_for(xp):
        return f"XP {xp.sig} only stands for the checkpoint {elsewhere}. Give that path"
    latest = xp.latest()
    moment = (latest and (latest.request.token, repr(latest.ending())), time.monotonic() // 5)
    if xp.sig in coming or (state := _idle_state(xp.folder, *moment)) is None or checkpoints_at(folder):
        return None
    return f"XP {xp.sig} has no checkpoint and no job (its state is {state}). Train it first"


def _folder_of(project: Project, key: str, source: str) -> Path:
    path = data_path(source, project.root, project.profile.paths)
    if os.path.exists(path):
        return path
    if not re.fullmatch(r"(//sig/)?\w+", source):
        raise UsageError(f"{key} is {source!r}, but {path} doesn't exist. Give a signature or a checkpoint's path.")
    try:
        return project.store.find(source.removeprefix("//sig/")).folder
    except UsageError as error:
        raise UsageError(f"{key}: {error}") from None


def check_sources(project: Project, wanted: Wanted, coming: Collection[str]) -> None:
    """`coming` are the signatures that the same command wants."""
    for key in ("continue_from", "resume_from"):
        source = getattr(wanted.settings, key, None)
        if source is None or source.removeprefix("//sig/") in coming:
            continue
        folder = _folder_of(project, key, source)
        with suppress(RecordError):  # Unknown is not the same as nothing.
            if checkpoints_at(folder) or (not wanted.cleared and list_checkpoints(wanted.xp.folder)):
                continue
            if why := _why_empty(folder, coming):
                raise UsageError(f"{key}={source} has nothing to load: {why}.")
