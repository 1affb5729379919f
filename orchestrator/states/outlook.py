"""What a grid has still to decide, as its record tells: the XPs without a signature, and why."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Outlook, Store, UnsignedXP
from ..experiment.xp import XP
from ..snapshot.parents import of_result
from ..text import printable, shorten, some
from .derivation import DerivedStatus
from .status import Status

T = TypeVar("T")
_NO_FOLDER = Path("/dev/null/unsigned")


class UnsignedStatus(Status):
    """The status of an XP whose overrides wait for a decision. It has no signature or folder."""

    @classmethod
    def of(cls, xp: UnsignedXP) -> "UnsignedStatus":
        reason = Reason.waiting(f"for {xp['decision']}")
        if xp["obstacle"]:
            reason = Reason.blocked(f"{reason}, which can't be decided")
        derived = DerivedStatus(State.WAITING, reason, waits_for=xp["waits_for"])
        derived.message = derived.obstacle = xp["obstacle"]
        status = cls(XP(_NO_FOLDER), state=State.WAITING, reason=reason, derived=derived)
        status.delta, status.overrides = xp["delta"], xp["overrides"]
        return status

    @property
    def sig(self) -> str:
        return ""

    def record(self) -> dict[str, Any]:
        return super().record() | {"sig": None, "folder": None}


def with_unsigned(rows: Sequence[T], outlook: Outlook) -> list[T | UnsignedStatus]:
    """Return the rows of a grid's XPs, with those that have no signature in their places."""
    merged: list[T | UnsignedStatus] = list(rows)
    for xp in outlook.unsigned:
        merged.insert(xp["row"], UnsignedStatus.of(xp))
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
