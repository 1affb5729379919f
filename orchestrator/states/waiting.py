"""What an XP without a job waits for, told from its parents' present states.

None of this is stored. So a child is blocked as soon as its parent fails, and no longer once that
runs again, whichever command brought either about.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import RecordError
from ..experiment.attempt import TRAIN
from ..experiment.checkpoints import checkpoints_at
from ..experiment.edges import Edge
from ..experiment.reasons import MAX_AUTOMATIC_RETRIES, Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..experiment.xp import XP
from ..snapshot.parents import parent_xp
from ..text import some
from .derivation import DerivedStatus

if TYPE_CHECKING:
    from .status import Status

ParentKey = tuple[Path, str]
"""A parent's folder, and the kind of its attempts that counts."""


@dataclass(frozen=True)
class Wait:
    """A parent that isn't ready."""

    sig: str
    obstacle: str | None = None
    """Why it won't get ready by itself, as in "3eb9a1c2 has failed". None if it will."""
    is_failure: bool = True
    """False if the obstacle is as intended, as when the parent was pruned."""


def source_of(edge: Edge, child: XP) -> Path:
    """Return the folder of the XP or the checkpoint that an edge leads to."""
    return child.folder.parent / edge["source"]


def parent_key(edge: Edge, child: XP) -> ParentKey:
    parent = parent_xp(source_of(edge, child))
    with suppress(RecordError):
        return parent.folder, edge["kind"] or parent.main_kind()
    return parent.folder, TRAIN


def state_as_parent(parent: "Status") -> State:
    """Return a parent's state. One with results that orch didn't see end counts as completed."""
    if parent.reason is Reason.DORA_LEFT_NO_RECORD:
        return State.COMPLETED
    if parent.state is State.NEW and parent.attempt is None:
        with suppress(RecordError):
            if checkpoints_at(parent.folder) or parent.xp.history():
                return State.COMPLETED  # Only its results were copied here.
    return parent.state


def is_retry_due(status: "Status") -> bool:
    """Whether the XP has failed in a way that is tried again without `--retry`."""
    if status.state is State.FAILED and status.reason and status.reason.is_retryable:
        with suppress(RecordError):
            return count_recent_failures(status.xp.attempts()) <= MAX_AUTOMATIC_RETRIES
    return False


def wait_to_complete(parent: "Status") -> Wait | None:
    """Return what it takes for an XP to complete, or None if it has."""
    state, sig = state_as_parent(parent), parent.sig
    if state is State.COMPLETED:
        return None
    if parent.is_waiting or state in (State.PENDING, State.RUNNING):
        return Wait(sig)
    if state is State.WAITING and parent.derived and parent.derived.obstacle:
        return Wait(sig, parent.derived.obstacle, parent.policy.is_blocked_by_failure)
    if state is State.UNKNOWN:
        return Wait(sig, None if parent.live else f"the state of {sig} is unknown")
    if state is State.FAILED:
        return Wait(sig, f"{sig} has failed ({parent.reason})")
    if state in (State.NEW, State.WAITING):
        return Wait(sig, f"{sig} has not been submitted")
    return Wait(sig, f"{sig} was {state}", is_failure=state is State.CANCELLED)


def wait_for(edge: Edge, child: XP, parent: "Status") -> Wait | None:
    """Return what keeps a parent from being ready for its child, or None if nothing does."""
    wait = wait_to_complete(parent)
    has_stopped = parent.state not in (State.NEW, State.WAITING, State.UNKNOWN)
    if wait and not (wait.obstacle and has_stopped and edge["key"] == "resume_from"):
        return wait
    if edge["needs_checkpoint"] and not checkpoints_at(source_of(edge, child)):
        return wait or Wait(parent.sig, f"{parent.sig} has no checkpoint to start from")
    return None


def is_held(status: "Status") -> bool:
    """Whether an XP is on record to be submitted, and has parents that have a say in when."""
    return bool(_edges(status)) and status.is_waiting


def show_waits(status: "Status", waits: Sequence[Wait]) -> None:
    """Give an XP the state `waiting`, with the parents that aren't ready as its reason."""
    sigs = list(dict.fromkeys(wait.sig for wait in waits))
    blocked = [wait for wait in waits if wait.obstacle]
    worst = max(blocked, key=lambda wait: wait.is_failure, default=None)
    status.state = State.WAITING
    if worst:
        status.reason = Reason.blocked(f"for {worst.sig}, but {worst.obstacle}", worst.is_failure)
    else:
        status.reason = Reason.waiting(f"for {some(sigs, 4)}")
    derived = status.derived or DerivedStatus(State.NEW)
    status.derived = replace(derived, waits_for=sigs, obstacle=worst.obstacle if worst else None)


def parent_keys(status: "Status") -> list[ParentKey]:
    """Return the parent that each edge of an XP's newest attempt leads to."""
    return [parent_key(edge, status.xp) for edge in _edges(status)]


def _edges(status: "Status") -> list[Edge]:
    return status.attempt.spec.parents if status.attempt else []


def mark_waiting(held: Sequence["Status"], everyone: Sequence["Status"]) -> None:
    """Mark the held XPs whose parents aren't ready. One may be the parent of another.

    Args:
        held: The statuses for which `is_held` is true.
        everyone: Those, and the statuses of their parents.
    """
    statuses = {(status.folder, status.kind): status for status in everyone}
    graph = {(status.folder, status.kind): parent_keys(status) for status in held}
    ranks = {key: rank for rank, key in enumerate(_parents_first(graph, statuses))}
    in_order = [status for status in held if (status.folder, status.kind) in ranks]
    for status in sorted(in_order, key=lambda status: ranks[status.folder, status.kind]):
        waits = []
        for edge, key in zip(_edges(status), graph[status.folder, status.kind], strict=True):
            parent = statuses.get(key)
            if parent is None:  # It has begun with another kind of attempt just now.
                waits.append(Wait(key[0].name))
            elif is_retry_due(parent):  # Not even `resume_from` starts from what it has so far.
                waits.append(Wait(parent.sig, f"{parent.sig} has failed ({parent.reason})"))
            elif wait := wait_for(edge, status.xp, parent):
                waits.append(wait)
        if waits:
            show_waits(status, waits)
        elif status.reason is Reason.WAITING_FOR_PARENT:
            status.reason = Reason.PARENTS_READY


def _parents_first(
    graph: Mapping[ParentKey, list[ParentKey]], statuses: Mapping[ParentKey, "Status"]
) -> list[ParentKey]:
    """Sort the XPs. Those that different commands have made wait in a circle are marked so."""
    graph = dict(graph)
    circles: set[ParentKey] = set()
    while True:
        try:
            return [key for key in TopologicalSorter(graph).static_order() if key not in circles]
        except CycleError as error:
            circle = error.args[1]
            obstacle = f"{some(folder.name for folder, _ in circle[1:])} wait for each other"
            for parent, child in pairwise(circle):
                show_waits(statuses[child], [Wait(parent[0].name, obstacle)])
                circles.add(child)
                del graph[child]
