"""What a table says besides its rows, and which rows a large table shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Protocol

from ..config.drift import describe
from ..experiment.reasons import Reason, policy_of
from ..experiment.state import XP_STATES, State
from ..snapshot.inputs import Finding
from ..states.status import Status
from ..text import count, printable, shorten, some

MAX_ROWS = 100
"""A table of more XPs is summarised."""
SUMMARY_ROWS = 20
MAX_REASONS = 6
"""Of one state, in a summary."""
MAX_CAUSES = 10
_ORDER = (
    State.FAILED,
    State.UNKNOWN,
    State.RUNNING,
    State.PENDING,
    State.CANCELLED,
    State.NEW,
    State.COMPLETED,
)
URGENCY: dict[str, int] = {state: rank for rank, state in enumerate(_ORDER)}
STATE_STYLES: dict[str, str] = {
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.FAILED: "bold red",
    State.CANCELLED: "yellow",
    State.UNKNOWN: "magenta",
}


class Counted(Protocol):
    """The little that is needed of every XP, shown or not."""

    state: State
    reason: Reason | None
    live: bool
    finding: Finding

    @property
    def sig(self) -> str: ...

    @property
    def drift(self) -> object:
        """True if it has drifted."""


def _cause(xp: Counted) -> str | None:
    """The reason, in words that XPs can share. That of a damaged file names the file."""
    if xp.state == State.COMPLETED:
        return None
    return policy_of(xp.reason).heading or xp.reason


def choose_rows(xps: Sequence[Counted]) -> list[int]:
    """The rows of a summary: one of each state and reason, so that no rare failure is hidden, then the most urgent."""
    groups = defaultdict(list)
    for number, xp in enumerate(xps):
        groups[xp.state, _cause(xp), bool(xp.drift or xp.finding.changes)].append(number)
    ranked = []
    for (state, _, has_drifted), numbers in groups.items():
        # Of those that wait, the next to start. Of the others, the newest.
        best = (
            numbers[:SUMMARY_ROWS]
            if state in (State.NEW, State.PENDING)
            else numbers[: -SUMMARY_ROWS - 1 : -1]
        )
        ranked += [
            (place > 0, URGENCY[state], not has_drifted, place, number)
            for place, number in enumerate(best)
        ]
    return sorted(entry[-1] for entry in sorted(ranked)[:SUMMARY_ROWS])


def summarize(xps: Sequence[Counted]) -> str:
    counts = Counter(xp.state for xp in xps)
    order = _ORDER if len(xps) > MAX_ROWS else XP_STATES
    stale = sum(bool(xp.finding.changes) for xp in xps)
    states = ", ".join(f"{counts[state]:,} {state}" for state in order if counts[state])
    return (states or "No XPs.") + f"; {stale:,} stale" * bool(stale)


def stale_notes(xps: Sequence[Counted]) -> list[str]:
    """Each cause once, with the XPs that it holds for."""
    sigs = defaultdict(list)
    for xp in xps:
        for cause in xp.finding.causes:
            sigs[cause].append(xp.sig)
    notes = [
        f"Stale: {shorten(cause, 300)} ({some(own, 4)})"
        for cause, own in list(sigs.items())[:MAX_CAUSES]
    ]
    if len(sigs) > MAX_CAUSES:
        notes.append(
            f"... and {count(len(sigs) - MAX_CAUSES, 'more cause')}. `orch info SIG` has all of an XP's."
        )
    if sigs:
        notes.append(
            "`orch grid NAME --on-stale redo` trains them again, and --on-stale keep says it doesn't matter."
        )
    return [printable(note) for note in notes]


def notes_on(status: Status) -> list[str]:
    """What is said of one row, below the table."""
    notes = []
    if status.state == State.FAILED:
        detail = (
            ((status.exit_record and status.exit_record.message) or status.reason or "")
            .strip()
            .partition("\n")[0]
        )
        reason = (
            f" ({status.reason})" if status.reason not in (detail, Reason.EXCEPTION, None) else ""
        )
        notes.append(
            f"{status.sig} failed{reason}: {shorten(detail, 160)} (`orch info {status.sig}`)"
        )
    elif status.reason and status.state != State.CANCELLED and not _is_told_in_bulk(status):
        notes.append(f"{status.sig} {status.state}: {status.reason}")
    if status.drift:
        notes.append(f"{status.sig} has drifted: {shorten(describe(status.drift), 200)}")
    return [printable(note) for note in notes]


def _is_told_in_bulk(xp: Counted) -> bool:
    if xp.state == State.NEW:
        return policy_of(xp.reason).is_waiting
    return xp.live if xp.state == State.UNKNOWN else xp.state == State.PENDING and bool(xp.reason)


def _by_reason(xps: Sequence[Counted]) -> list[str]:
    reasons = defaultdict[State, Counter[str]](Counter)
    for xp in xps:
        if cause := _cause(xp):
            reasons[xp.state][cause] += 1
    lines = []
    for state in _ORDER:
        listed = reasons[state].most_common(MAX_REASONS)
        lines += [f"{number:,} {state}: {cause}" for cause, number in listed]
        if rest := reasons[state].total() - sum(number for _, number in listed):
            lines.append(f"{rest:,} {state} for other reasons")
    return lines


def closing_notes(xps: Sequence[Counted], shown: int) -> list[str]:
    """What is said of all the XPs, of which `shown` have a row."""
    notes = stale_notes(xps)
    if drifted := sum(bool(xp.drift) for xp in xps):
        if shown < len(xps):
            notes.append(f"{count(drifted, 'XP')} {'has' if drifted == 1 else 'have'} drifted")
        notes.append(
            "Ways out of drift: --on-stale redo or keep, --on-drift accept, or a label=..."
        )
    if shown < len(xps):
        notes += _by_reason(xps)
        notes.append(
            f"Showing {shown:,} of {len(xps):,} XPs. --all prints every row, and --json every record."
        )
    else:
        told = Counter((xp.state, xp.reason) for xp in xps if _is_told_in_bulk(xp))
        in_order = sorted(told.items(), key=lambda item: item[0][0] == State.UNKNOWN)
        notes += [f"{number:,} {state}: {reason}" for (state, reason), number in in_order]
    return [printable(note) for note in notes]
