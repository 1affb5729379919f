"""What a launcher says of what it did and didn't do."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..config import drift
from ..config.equivalent_xps import Fingerprints, equivalence_note
from ..config.programs import program_in
from ..errors import UsageError
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..states.status import Status
from ..text import count, shorten, some
from ..util.records import as_stored
from .options import Rules
from .orders import Order, SubmitOrder
from .submit import Tally
from .wanted import WantedXP

MAX_LINES = 10


def submitted(tally: Tally, backend: str) -> str:
    lines = [f"Submitted {count(tally.submitted, 'XP')} to {backend}."] if tally.submitted else []
    if tally.held_back:
        lines.append(f"{count(tally.held_back, 'XP')} {Reason.SUBMIT_LIMIT}, until there is room.")
    if tally.waiting:
        lines.append(f"{count(tally.waiting, 'XP')} waiting for a parent to finish.")
    return "\n".join(lines) or "Nothing to submit."


def would_submit(orders: Sequence[SubmitOrder], backend: str) -> str:
    ready = sum(not order.hold for order in orders)
    waiting = sum(order.hold is Reason.WAITING_FOR_PARENT for order in orders)
    later = f", and {waiting:,} more once their parents have finished" if waiting else ""
    return f"Would submit {count(ready, 'XP')} to {backend}{later}."


def starting_over(afresh: Sequence[WantedXP], dry_run: bool) -> str:
    verb, sigs = "Would train" if dry_run else "Training", some(wanted.sig for wanted in afresh)
    return f"{verb} {sigs} again. Old results stay in `replaced` until `orch gc`."


def retrying(order: Order, has_own_code: bool) -> str:
    note = f"Retrying {order.status.sig} ({order.status.reason})"
    if order.avoided:
        note += f", away from {some(order.avoided)}"
    if has_own_code:
        note += ", with the code that it had"
    return f"{note}."


def _sigs_and_changed_files(wanted_xps: Sequence[WantedXP]) -> tuple[str, str]:
    resumptions = [wanted.resumption for wanted in wanted_xps if wanted.resumption]
    files = [change.name for resumption in resumptions for change in resumption.code_changes]
    return some(wanted.sig for wanted in wanted_xps), some(dict.fromkeys(files))


def on_code(wanted_xps: Sequence[WantedXP]) -> Iterator[str]:
    """Say which code the XPs go on with, if today's is not what made their saved work."""
    changed = [xp for xp in wanted_xps if xp.resumption and xp.resumption.code_changes]
    if with_own_code := [wanted for wanted in changed if wanted.code]:
        sigs, files = _sigs_and_changed_files(with_own_code)
        yield (
            f"Going on with the code that {sigs} had, without the changes to {files}. "
            "--code today takes those, and marks the XP as mixed."
        )
    if with_todays_code := [wanted for wanted in changed if not wanted.code]:
        sigs, files = _sigs_and_changed_files(with_todays_code)
        yield (
            f"Going on with today's {files}, which marks {sigs} as mixed. "
            "--code own goes on without the changes, and --on-stale redo starts again."
        )


def _changed_settings(wanted: WantedXP, status: Status) -> str:
    """Describe how the resources of an XP's live job differ from those that it asks for."""
    if not (status.attempt and status.job_id and status.state in (State.PENDING, State.RUNNING)):
        return ""
    old, new = status.attempt.spec.resources, as_stored(wanted.resources)
    keys = [key for key in new if key in old and old[key] != new[key]]
    return ", ".join(f"slurm.{key} was {old[key]!r} and is now {new[key]!r}" for key in keys)


def left_alone(xps: Sequence[tuple[WantedXP, Status]]) -> Iterator[str]:
    """Say which flags would have submitted the XPs that were left alone."""
    ended, sigs_by_change = [], defaultdict(list)
    for wanted, status in xps:
        if status.state in (State.FAILED, State.CANCELLED) and not status.drift:
            ended.append(status.sig)
        elif change := _changed_settings(wanted, status):
            sigs_by_change[shorten(change, 400)].append(status.sig)
    if ended:
        yield f"Failed or cancelled before, and left alone: {some(ended)}. Add --retry to run them."
    for change, sigs in sigs_by_change.items():
        yield f"The job of {some(sigs)} keeps the settings that it was submitted with: {change}."
    if sigs_by_change:
        yield "Add --replace to submit anew with these. A running job saves first."


def _listing(opening: str, lines: Sequence[str], closing: str) -> str:
    """Put the first few lines, indented, between two sentences."""
    shown = [f"  {shorten(line, 400)}" for line in lines[:MAX_LINES]]
    if len(lines) > MAX_LINES:
        shown.append(f"  ... and {len(lines) - MAX_LINES:,} more")
    return "\n".join([opening, *shown, closing])


def _label(wanted: WantedXP) -> str:
    """Return how this project gives a config a signature of its own."""
    if "label" in wanted.composed.config:
        return "a label=..."
    return "a +label=..." if wanted.composed.follows_hydra else "a label in a flag of your own"


def on_equivalent_xps(wanted_xps: Sequence[WantedXP]) -> Iterator[str]:
    """Say which configs have been trained under other signatures, if any."""
    lines = [equivalence_note(wanted.own.sig, wanted.xp) for wanted in wanted_xps if wanted.own]
    if lines:
        yield _listing(
            "Already there under other signatures:",
            lines,
            "Those stand in, and nothing is trained twice. "
            f"To train anew all the same, add {_label(wanted_xps[0])}",
        )


def on_equal_configs(wanted_xps: Sequence[WantedXP]) -> Iterator[str]:
    """Warn of a grid's XPs that have one config under several signatures, if any."""
    by_config: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    fingerprints = Fingerprints()
    for wanted in wanted_xps:
        program = program_in(wanted.composed.overrides)
        fingerprint = f"{program} {fingerprints.of(wanted.composed.frozen)}"
        by_config[wanted.kind, fingerprint][wanted.sig] = wanted.composed.overrides
    lines = [
        " = ".join(
            f"{sig} ({shorten(' '.join(overrides)) or 'the defaults'})"
            for sig, overrides in equal.items()
        )
        for equal in by_config.values()
        if len(equal) > 1
    ]
    if lines:
        yield _listing(
            "warning: These XPs have equal configs under different signatures, so each is trained:",
            lines,
            f"Write their values alike, or tell them apart with {_label(wanted_xps[0])}",
        )


def drift_error(wanted_xps: Sequence[WantedXP], rules: Rules) -> UsageError | None:
    """Return the error for the XPs that were left alone because they have drifted, if any."""
    listings = []
    drifted = [wanted for wanted in wanted_xps if wanted.drift and not wanted.keeps_drift]
    if drifted and not rules.on_drift:
        listing = _listing(
            f"The defaults have changed under {len(drifted)} of the XPs since they ran, "
            "so they were left alone:",
            [f"{wanted.sig}: {drift.describe(wanted.drift)}" for wanted in drifted],
            "Choose one: --on-drift keep (go on with the frozen config), "
            "--on-drift accept (adopt the new one),\n"
            f"--clear (start them again), or {_label(drifted[0])} "
            "that gives the new config its own signature.",
        )
        listings.append(listing)
    if obstructed := [wanted for wanted in wanted_xps if wanted.obstacles]:
        listing = _listing(
            f"The inputs of {len(obstructed)} of the XPs have drifted since they saved, "
            "so they were left alone:",
            [f"{wanted.sig}: {drift.describe(wanted.obstacles)}" for wanted in obstructed],
            "Put them back, or choose one: --on-stale redo (start again), "
            "--on-stale keep (the change doesn't matter),\n"
            "or --on-drift accept (go on, marked as mixed).",
        )
        listings.append(listing)
    return UsageError("\n".join(listings)) if listings else None


def parent_error(statuses: Sequence[Status]) -> UsageError | None:
    """Return the error for the XPs whose parent stopped short, if any."""
    blocked = [status for status in statuses if status.policy.is_blocked_by_failure]
    obstacles = dict.fromkeys(status.derived.obstacle for status in blocked if status.derived)
    if not blocked:
        return None
    listing = _listing(
        f"{count(len(blocked), 'XP')} can't start, and will go on waiting:",
        list(map(str, obstacles)),
        "Add --retry to run again what has failed or was cancelled, and leave out any pattern "
        "that keeps a parent out.",
    )
    return UsageError(listing)
