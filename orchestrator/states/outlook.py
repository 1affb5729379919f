"""What a grid has still to decide, as its record tells: the XPs without a signature, and why."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..experiment.reasons import Reason, policy_of
from ..experiment.state import State
from ..experiment.store import Decision, Outlook, Store, UnsignedXP
from ..experiment.xp import XP
from ..snapshot.parents import of_result
from ..text import printable, shorten, some
from .derivation import DerivedStatus
from .status import Status

if TYPE_CHECKING:
    from .state_counts import BriefStatus

T = TypeVar("T")
_NO_FOLDER = Path("/dev/null/unsigned")


class UnsignedStatus(Status):
    """The status of an XP whose overrides wait for a decision. It has no signature or folder."""

    @classmethod
    def of(cls, xp: UnsignedXP, decision: Decision) -> "UnsignedStatus":
        reason, obstacle = Reason.waiting(f"for {decision['label']}"), None
        if decision["is_blocked"]:
            obstacle = decision["text"]
            reason = Reason.blocked(f"{reason}, but {shorten(obstacle, 200)}")
        derived = DerivedStatus(State.WAITING, waits_for=decision["waits_for"], obstacle=obstacle)
        status = cls(XP(_NO_FOLDER), state=State.WAITING, reason=reason, derived=derived)
        status.delta, status.overrides = xp["delta"], xp["overrides"]
        return status

    @property
    def sig(self) -> str:
        return ""

    def record(self) -> dict[str, Any]:
        return super().record() | {"sig": None, "folder": None}


def unsigned_statuses(outlook: Outlook) -> list[Status]:
    """Return a status for each XP that has no signature yet."""
    decisions = {decision["label"]: decision for decision in outlook.decisions}
    return [UnsignedStatus.of(xp, decisions[xp["decision"]]) for xp in outlook.unsigned]


def up_to_date(outlook: Outlook, xps: "Sequence[Status | BriefStatus]") -> Outlook:
    """Return a stored outlook as the states of the grid's XPs correct it.

    It is written when a job ends, and not when one is cancelled in the queue or submitted again.
    """
    if not outlook.decisions:
        return outlook
    cancelled = {xp.sig for xp in xps if xp.state is State.CANCELLED}
    coming = {xp.sig for xp in xps if xp.live or policy_of(xp.reason).is_waiting}
    coming -= {xp.sig for xp in xps if xp.state is State.FAILED}
    decisions = [decision.copy() for decision in outlook.decisions]
    for decision in decisions:
        awaited = decision["waits_for"]
        if not decision["is_blocked"] and (sigs := cancelled.intersection(awaited)):
            decision["is_blocked"], decision["text"] = True, f"{min(sigs)} was cancelled"
        elif decision["is_blocked"] and awaited and (coming - cancelled).issuperset(awaited):
            decision["is_blocked"], decision["text"] = False, f"it needs {some(awaited, 4)}"
    return Outlook(decisions, outlook.unsigned)


def with_unsigned(rows: Sequence[T], outlook: Outlook) -> list[T | Status]:
    """Return the rows of a grid's XPs, with those that have no signature in their places."""
    merged: list[T | Status] = list(rows)
    for xp, status in zip(outlook.unsigned, unsigned_statuses(outlook), strict=True):
        merged.insert(xp["row"], status)
    return merged


def of_results(store: Store, sigs: Iterable[str]) -> dict[str, str | None]:
    """Return the fingerprint of each XP's result."""
    return {sig: of_result(store.xp(sig)) for sig in sigs}


def decision_notes(store: Store, outlook: Outlook) -> list[str]:
    """Return a line for each decision: its winner, or what it waits for."""
    notes = []
    for decision in outlook.decisions:
        label, winner, text = decision["label"], decision["winner"], decision["text"]
        now = of_results(store, decision["results"])
        changed = [sig for sig, result in decision["results"].items() if now[sig] != result]
        if changed:
            note = (
                f"{label} was {winner}, which no longer stands: {some(changed, 4)} has been "
                "cleared or run again. `orch grid` decides anew."
            )
        elif winner:
            note = f"{label} is {winner}, with {text}"
        else:
            verb = "can't be decided" if decision["is_blocked"] else "is not decided yet"
            note = f"{label} {verb}: {text}"
        notes.append(printable(shorten(note, 400)))
    return notes
