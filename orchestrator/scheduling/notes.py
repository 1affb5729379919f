"""What a launcher says of what it did and didn't do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..experiment.reasons import Reason
from ..experiment.state import State
from ..grid.expand import Wanted
from ..states.status import Status
from ..text import count, shorten, some
from ..util.records import as_stored
from .submit import Order, Tally


def submitted(tally: Tally, backend: str) -> str:
    lines = [f"Submitted {count(tally.submitted, 'XP')} to {backend}."] if tally.submitted else []
    if tally.held_back:
        lines.append(
            f"{count(tally.held_back, 'XP')} {Reason.SUBMIT_LIMIT}. "
            "orch submits more as room frees up while it watches, or when you run this again."
        )
    if tally.waiting:
        lines.append(
            f"{count(tally.waiting, 'XP')} waiting for a parent to finish. "
            "orch submits such an XP while it watches, or when you run this again."
        )
    return "\n".join(lines) or "Nothing to submit."


def would_submit(orders: Sequence[Order], backend: str) -> str:
    waiting = sum(order.hold is Reason.WAITING_FOR_PARENT for order in orders)
    later = f", and {waiting:,} more once their parents have finished" * bool(waiting)
    return (
        f"Would submit {count(sum(not order.hold for order in orders), 'XP')} to {backend}{later}."
    )


def starting_over(afresh: Sequence[Wanted], dry_run: bool) -> str:
    sigs = some(wanted.xp.sig for wanted in afresh)
    return f"{'Would train' if dry_run else 'Training'} {sigs} again. Old results stay in `replaced` until `orch gc`."


def retrying(order: Order) -> str:
    away = f", away from {some(order.avoided)}" if order.avoided else ""
    earlier = order.status.attempt and order.status.attempt.spec.snapshot
    code = (
        ", with the code that it had"
        if order.code and earlier and order.code.snapshot == earlier
        else ""
    )
    return f"Retrying {order.status.sig} ({order.status.reason}){away}{code}."


def on_code(wanted: Sequence[Wanted]) -> Iterator[str]:
    """For XPs that go on from saved work whose code is not today's."""
    sigs: dict[bool, list[str]] = defaultdict(list)
    files: dict[bool, dict[str, None]] = defaultdict(dict)
    for one in wanted:
        if one.resumption and one.resumption.code_changes:
            sigs[one.code is not None].append(one.xp.sig)
            files[one.code is not None] |= {
                change.name: None for change in one.resumption.code_changes
            }
    if sigs[True]:
        yield (
            f"Going on with the code that {some(sigs[True])} had, without the changes to {some(files[True])}. "
            "--code today takes those, and marks the XP as mixed."
        )
    if sigs[False]:
        yield (
            f"Going on with today's {some(files[False])}, which marks {some(sigs[False])} as mixed. "
            "--code own goes on without the changes, and --on-stale redo starts again."
        )


def left_alone(left: Sequence[tuple[Wanted, Status]]) -> Iterator[str]:
    if ended := [
        s.sig for _, s in left if s.state in (State.FAILED, State.CANCELLED) and not s.drift
    ]:
        yield f"Failed or cancelled before, and left alone: {some(ended)}. Add --retry to run them."
    changed = defaultdict(list)
    for wanted, status in left:
        if status.attempt and status.job_id and status.state in (State.PENDING, State.RUNNING):
            old, new = status.attempt.spec.resources, as_stored(wanted.resources)
            keys = [key for key in new if key in old and old[key] != new[key]]
            if words := ", ".join(
                f"slurm.{key} was {old[key]!r} and is now {new[key]!r}" for key in keys
            ):
                changed[shorten(words, 400)].append(status.sig)
    for words, sigs in changed.items():
        yield f"The job of {some(sigs)} keeps the settings that it was submitted with: {words}."
    if changed:
        yield "Add --replace to submit anew with these. A running job saves first."
