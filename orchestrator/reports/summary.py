"""What a table says besides its rows, and which rows a large table shows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Protocol

from ..config.drift import describe
from ..experiment.reasons import Reason, policy_of
from ..experiment.state import XP_STATES, State
from ..snapshot.changes import Staleness
from ..states.status import Status
from ..text import count, masked, printable, shorten, some

MAX_ROWS = 100
"""A table of more XPs is summarised."""
SUMMARY_ROWS = 20
MAX_REASONS = 6
"""Of one state, in a summary."""
MAX_CAUSES = 10
_BY_URGENCY = (
    State.FAILED,
    State.UNKNOWN,
    State.RUNNING,
    State.PENDING,
    State.CANCELLED,
    State.WAITING,
    State.NEW,
    State.COMPLETED,
    State.PRUNED,
)
URGENCY: dict[str, int] = {state: rank for rank, state in enumerate(_BY_URGENCY)}
STATE_STYLES: dict[str, str] = {
    State.RUNNING: "cyan",
    State.COMPLETED: "green",
    State.PRUNED: "dim",
    State.FAILED: "bold red",
    State.CANCELLED: "yellow",
    State.UNKNOWN: "magenta",
}


class Counted(Protocol):
    """The little that a table needs of every XP, shown or not: a `Status` or a `BriefStatus`."""

    state: State
    reason: Reason | None
    live: bool
    staleness: Staleness

    @property
    def sig(self) -> str: ...

    @property
    def drift(self) -> object:
        """True if it has drifted."""


def _shared_reason(xp: Counted) -> str | None:
    """Return the reason in words that XPs can share. That of a damaged file would name the file."""
    if xp.state == State.COMPLETED:
        return None
    return policy_of(xp.reason).heading or xp.reason


def choose_rows(xps: Sequence[Counted]) -> list[int]:
    """Return the rows of a summary: one of each state and reason, then the most urgent.

    So many failures of one kind don't hide a rare one.
    """
    groups = defaultdict(list)
    for number, xp in enumerate(xps):
        is_marked = bool(xp.drift or xp.staleness.changes)
        groups[xp.state, _shared_reason(xp), is_marked].append(number)
    ranks = {}
    for (state, _, is_marked), numbers in groups.items():
        if state not in (State.NEW, State.WAITING, State.PENDING):
            numbers.reverse()  # The newest, but of those that wait, the next to start.
        for place, number in enumerate(numbers[:SUMMARY_ROWS]):
            ranks[number] = place > 0, URGENCY[state], not is_marked, place, number
    return sorted(sorted(ranks, key=ranks.__getitem__)[:SUMMARY_ROWS])


def summarize(xps: Sequence[Counted]) -> str:
    """Return a table's last line, such as "3 running, 1 failed; 2 stale"."""
    counts = Counter(xp.state for xp in xps)
    order = _BY_URGENCY if len(xps) > MAX_ROWS else XP_STATES
    text = ", ".join(f"{counts[state]:,} {state}" for state in order if counts[state]) or "No XPs."
    stale = sum(bool(xp.staleness.changes) for xp in xps)
    return f"{text}; {stale:,} stale" if stale else text


def stale_notes(xps: Sequence[Counted]) -> list[str]:
    """Return each cause of staleness once, with the XPs that it holds for."""
    sigs_by_cause = defaultdict(list)
    for xp in xps:
        for cause in xp.staleness.causes:
            sigs_by_cause[cause].append(xp.sig)
    if not sigs_by_cause:
        return []
    shown = list(sigs_by_cause.items())[:MAX_CAUSES]
    notes = [f"Stale: {shorten(cause, 300)} ({some(sigs, 4)})" for cause, sigs in shown]
    if more := len(sigs_by_cause) - len(shown):
        notes.append(f"... and {count(more, 'more cause')}. `orch info SIG` has all of an XP's.")
    notes.append(
        "`orch grid NAME --on-stale redo` trains them again, "
        "and --on-stale keep says it doesn't matter."
    )
    return [printable(note) for note in notes]


def failure_of(status: Status) -> str:
    """Return why an XP has failed, in a line such as "failed: ValueError: no data"."""
    message = status.exit_record.message if status.exit_record else None
    first_line = (message or status.reason or "").strip().partition("\n")[0]
    says_more = status.reason not in (first_line, Reason.EXCEPTION, None)
    reason = f" ({status.reason})" if says_more else ""
    return f"failed{reason}: {shorten(masked(first_line), 160)}"


def notes_on(status: Status) -> list[str]:
    """Return what is said of one row, below the table."""
    sig, notes = status.sig, []
    if status.state == State.FAILED:
        notes.append(f"{sig} {failure_of(status)} (`orch info {sig}`)")
    elif status.reason and status.state != State.CANCELLED and not _is_only_counted(status):
        notes.append(f"{sig} {status.state}: {status.reason}")
    if status.drift:
        notes.append(f"{sig} has drifted: {shorten(describe(status.drift), 200)}")
    return [printable(note) for note in notes]


def _is_only_counted(xp: Counted) -> bool:
    """Whether its reason is one that many XPs have at once, which gets a count and no notes."""
    if xp.state == State.NEW:
        return policy_of(xp.reason).is_waiting
    if xp.state == State.UNKNOWN:
        return xp.live
    return xp.state in (State.WAITING, State.PENDING) and bool(xp.reason)


def _counts_by_reason(xps: Sequence[Counted]) -> list[str]:
    reasons = defaultdict[State, Counter[str]](Counter)
    for xp in xps:
        if reason := _shared_reason(xp):
            reasons[xp.state][reason] += 1
    lines = []
    for state in _BY_URGENCY:
        listed = reasons[state].most_common(MAX_REASONS)
        lines += [f"{number:,} {state}: {reason}" for reason, number in listed]
        if rest := reasons[state].total() - sum(number for _, number in listed):
            lines.append(f"{rest:,} {state} for other reasons")
    return lines


def closing_notes(xps: Sequence[Counted], shown: int) -> list[str]:
    """Return what is said of all the XPs, of which `shown` have a row."""
    notes, is_summary = stale_notes(xps), shown < len(xps)
    if drifted := sum(bool(xp.drift) for xp in xps):
        if is_summary:
            notes.append(f"{count(drifted, 'XP')} {'has' if drifted == 1 else 'have'} drifted")
        notes.append(
            "Ways out of drift: --on-stale redo or keep, --on-drift accept, or a label=..."
        )
    if is_summary:
        notes += _counts_by_reason(xps)
        notes.append(
            f"Showing {shown:,} of {len(xps):,} XPs. "
            "--all prints every row, and --json every record."
        )
    else:
        notes += _counts_of_shown(xps)
    return [printable(note) for note in notes]


def _counts_of_shown(xps: Sequence[Counted]) -> list[str]:
    """Return a line for each reason that XPs share. Those that wait are told by their rows."""
    rows = defaultdict(list)
    for number, xp in enumerate(xps):
        if _is_only_counted(xp):
            rows[xp.state, xp.reason].append(f"#{number}")
    lines = []
    for state, reason in sorted(rows, key=lambda pair: pair[0] == State.UNKNOWN):
        if state == State.WAITING:
            lines.append(f"{some(rows[state, reason])} waiting {reason}")
        else:
            lines.append(f"{len(rows[state, reason]):,} {state}: {reason}")
    return lines
