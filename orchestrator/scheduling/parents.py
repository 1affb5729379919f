"""The parents of a wanted XP: which it has, and whether each is ready, awaited or refused."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..errors import UsageError, raise_all
from ..experiment.attempt import TRAIN
from ..experiment.checkpoints import checkpoints_at, list_checkpoints
from ..experiment.edges import XP_PATH, XP_PREFIX, Edge, edge_to, with_real_paths
from ..experiment.files import CHECKPOINTS
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.paths import data_path
from ..project.project import Project
from ..snapshot.parents import KEYS, parent_of_main, parent_source, parent_xp, stands_for
from ..states.status import Status, observe
from ..states.waiting import Wait, parent_key, source_of, state_as_parent, wait_for
from ..util import processes, records
from .launches import label_of, launches_in
from .wanted import WantedMode, WantedXP


def hold_for_parent(
    project: Project, wanted: WantedXP, coming: Collection[str] = (), planned: Collection[str] = ()
) -> Reason | None:
    """Return why one XP can't be submitted yet, or None if it can. See `holds_for_parents`."""
    return holds_for_parents(project, [wanted], coming, planned)[0]


def holds_for_parents(
    project: Project,
    wanted_xps: Sequence[WantedXP],
    coming: Collection[str] = (),
    planned: Collection[str] = (),
) -> list[Reason | None]:
    """Set each XP's `parents` and `waits`, and return the hold of each that can't start yet.

    Args:
        project: The XPs' project.
        wanted_xps: The XPs.
        coming: The signatures that the same command wants. A parent among them that has stopped
            holds up only its children, and not the whole command.
        planned: The signatures that the command is about to submit.

    Raises:
        UsageError: If a parent isn't ready, and nothing is going to run it.
    """
    problems: list[str] = []
    for wanted in wanted_xps:
        try:
            wanted.parents = _edges_of(project, wanted, coming) or ()
        except UsageError as error:
            problems.append(str(error))
    keys = list({parent_key(edge, xp.xp) for xp in wanted_xps for edge in xp.parents})
    xps = [(XP(folder), kind) for folder, kind in keys]
    statuses = dict(zip(keys, observe(project.store, xps, metrics=False), strict=True))

    def judge(wanted: WantedXP, edge: Edge) -> Wait | None:
        folder, kind = parent_key(edge, wanted.xp)
        parent = statuses.get((folder, kind))
        if parent is None or (parent.sig in planned and parent.key != wanted.key):
            return Wait(folder.name)
        wait = wait_for(edge, wanted.xp, parent)
        if wait and parent.sig not in coming and _is_left_behind(parent, wait.obstacle):
            problems.append(_refusal(wanted, edge, parent))
        return wait

    for wanted in wanted_xps:
        wanted.waits = [wait for edge in wanted.parents if (wait := judge(wanted, edge))] or ()
    raise_all(list(dict.fromkeys(problems)))
    return [Reason.WAITING_FOR_PARENT if wanted.waits else None for wanted in wanted_xps]


def _is_left_behind(parent: Status, obstacle: str | None) -> bool:
    """Whether nothing is going to make a parent ready. Unknown is not the same as stopped."""
    if parent.is_waiting and parent.attempt:
        awaited = launches_in(Store.of(parent.xp), only_awaited=True)
        is_carried_on = any(launch.has_any_of([label_of(parent.key)]) for launch in awaited)
        return not is_carried_on and processes.is_alive(parent.attempt.spec.launcher) is False
    return obstacle is not None and parent.state is not State.UNKNOWN


def _edges_of(project: Project, wanted: WantedXP, coming: Collection[str]) -> list[Edge]:
    """Return the edges that handles, paths into XPs, `continue_from` and `resume_from` make."""
    overrides = wanted.composed.overrides
    edges = list(wanted.after)
    # A mode uses the XP's own weights, and can do without what those were made from.
    if XP_PREFIX in (text := " ".join(overrides)) and not isinstance(wanted, WantedMode):
        known = {wanted.sig, *(edge["source"] for edge in edges)}
        edges += [edge_to(sig) for sig in dict.fromkeys(XP_PATH.findall(text)) if sig not in known]
    project = project.for_xp(overrides)
    if project.entry.loads_parent_itself and wanted.kind == TRAIN:
        return [*edges, *_edges_of_main(project, wanted, coming)]
    return [*edges, *_edges_of_solver(project, wanted, coming)]


def _edges_of_solver(project: Project, wanted: WantedXP, coming: Collection[str]) -> Iterator[Edge]:
    """Yield the parent of a solver, which needs one of orch's checkpoints until it has its own."""
    for key in KEYS:
        source = getattr(wanted.settings, key, None)
        if source is None or (not wanted.cleared and list_checkpoints(wanted.xp.folder)):
            continue
        folder = _folder_of(project, key, with_real_paths(source, project.store.folder), coming)
        parent, checkpoints = parent_xp(folder), checkpoints_at(folder)
        is_xp = parent.sig in coming or records.exists(parent.identity_path)
        if not (is_xp or checkpoints):
            raise UsageError(
                f"{key}={source} has nothing to load: it is not a checkpoint of orch, or an XP. "
                "Give a signature, or a checkpoint's folder."
            )
        if is_xp and checkpoints != [folder]:
            source = parent_source(folder, wanted.xp)
            yield Edge(source=source, kind=TRAIN, key=key, needs_checkpoint=True)


def _edges_of_main(project: Project, wanted: WantedXP, coming: Collection[str]) -> Iterator[Edge]:
    """Yield the parent of a project's own `main`, which loads what it likes."""
    named = parent_of_main(wanted.composed.config, project.store)
    if named and (wanted.cleared or not project.entry.saved_work(wanted.xp)):
        key, parent = named
        if parent.sig in coming or records.exists(parent.folder):
            yield Edge(source=parent.sig, kind=TRAIN, key=key, needs_checkpoint=False)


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


def _refusal(wanted: WantedXP, edge: Edge, parent: Status) -> str:
    """Say why an XP can't start from this parent, which has no job."""
    key, state, folder = edge["key"], state_as_parent(parent), source_of(edge, wanted.xp)
    unfinished = f"XP {parent.sig}, which is unfinished and has no job (its state is {state})"
    if key is None:
        return f"XP {wanted.sig} needs {unfinished}. Run that first, or the grid that has both."
    if not edge["needs_checkpoint"]:
        return (
            f"{key} names {unfinished}. "
            "Finish it first, or give the path of one of its checkpoint files."
        )
    setting = f"{key}={getattr(wanted.settings, key)}"
    if checkpoints := checkpoints_at(folder):
        return (
            f"{setting} would start from weights that are not final, since XP {parent.sig} stopped "
            f"short (its state is {state}). Finish it first, or name a checkpoint: "
            f"{key}={checkpoints[0]}"
        )
    opening = f"{setting} has nothing to load: XP {parent.sig}"
    if folder.parent.name == CHECKPOINTS:
        return f"{opening} has no such checkpoint. Give one of {folder.parent}."
    if elsewhere := stands_for(parent.xp):
        return f"{opening} only stands for the checkpoint {elsewhere}. Give that path."
    return f"{opening} has no checkpoint and no job (its state is {state}). Train it first."
