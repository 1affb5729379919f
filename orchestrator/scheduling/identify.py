"""Matching wanted XPs with stored ones, and what to say of drift, equivalent XPs and equal configs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..config import drift
from ..config.equivalent_xps import Fingerprints, equivalence_note
from ..config.matching import Match, Matcher
from ..errors import RecordError, UsageError
from ..experiment.state import State
from ..grid.expand import Wanted
from ..project.project import Project
from ..snapshot.inputs import drift_changes, without_kept
from ..states.staleness import Today
from ..states.status import Status
from ..text import shorten
from ..util.progress import tracked
from .plan import Rules
from .resuming import plan_resumption

MAX_LINES = 10


def _take(wanted: Wanted, match: Match) -> None:
    wanted.match, wanted.xp, wanted.drift, wanted.damage = (
        match,
        match.xp,
        match.drift,
        match.damage,
    )


def find_drift(project: Project, wanted: Wanted) -> None:
    matcher = Matcher(project.composer(), project.store)
    _take(wanted, matcher.check(wanted.composed, wanted.xp, digest_of(wanted)))


def digest_of(wanted: Wanted) -> str:
    return wanted.match.digest if wanted.match else wanted.composed.digest


def _listed(lines: Sequence[str]) -> list[str]:
    more = [f"  ... and {len(lines) - MAX_LINES:,} more"] if len(lines) > MAX_LINES else []
    return [*(f"  {shorten(line, 400)}" for line in lines[:MAX_LINES]), *more]


def _label(wanted: Wanted) -> str:
    if "label" in wanted.composed.config:
        return "a label=..."
    return "a label in a flag of your own" if wanted.composed.path == "dora" else "a +label=..."


def identify(project: Project, wanted: Sequence[Wanted], accepts_drift: bool = False) -> None:
    """Find each XP's drift, and put an equivalent XP in the place of a config that has been trained under another signature."""
    composer = project.composer()
    matcher, found = Matcher(composer, project.store), []
    with composer.steady(), tracked("Comparing with stored XPs", wanted) as each:
        for one in each:
            _take(one, match := matcher.own(one.composed, one.xp))
            found.append(matcher.equivalent(one.composed, match))
    # An XP that is about to take new defaults stands for its old config no longer.
    changing = {one.xp.sig for one in wanted if accepts_drift and one.drift}
    for one, equivalent in zip(wanted, found, strict=True):
        if equivalent and equivalent.sig not in changing:
            one.own, one.xp, one.drift = one.xp, equivalent, {}


def remember_drift(wanted: Sequence[Wanted]) -> None:
    for one in wanted:
        if one.own is None and not one.damage and one.xp.folder.is_dir():
            one.xp.record_drift(one.shown_drift)


def start_afresh(wanted: Wanted) -> None:
    """`--clear` trains the config under its own signature, and never deletes an XP that has another."""
    wanted.xp, wanted.own = wanted.own or wanted.xp, None
    _take(wanted, Match(wanted.xp, digest_of(wanted), wanted.composed))
    wanted.cleared, wanted.resumption = True, None


def weigh_changes(
    project: Project, today: Today, wanted: Wanted, status: Status, rules: Rules
) -> None:
    """Judge the XP's result, and find out how it would go on from its saved work."""
    wanted.resumption = None
    if status.attempt is None:
        return
    status.finding = today.judge(status.sig, status.kind, status.attempt.number)
    if wanted.own and rules.on_stale != "keep":
        status.finding = status.finding.as_equivalent()
    if wanted.drift:
        wanted.keeps_drift = not without_kept(status.folder, drift_changes(wanted.drift))
    is_left = status.state == State.COMPLETED and not rules.replace_done
    is_left |= status.state in (State.PENDING, State.RUNNING) and not (
        rules.replace or rules.on_drift == "accept"
    )
    if not (is_left or wanted.damage or wanted.cleared):
        with suppress(RecordError):
            wanted.resumption = plan_resumption(project, today, status, rules, bool(wanted.drift))


def report_equivalent_xps(wanted: Sequence[Wanted], tell: Callable[[str], None]) -> None:
    if lines := [equivalence_note(one.own.sig, one.xp) for one in wanted if one.own]:
        exit_record = f"Those stand in, and nothing is trained twice. To train anew all the same, add {_label(wanted[0])}"
        tell("\n".join(["Already there under other signatures:", *_listed(lines), exit_record]))


def report_equal_configs(wanted: Sequence[Wanted], tell: Callable[[str], None]) -> None:
    by_config: dict[tuple[str, str], dict[str, Wanted]] = defaultdict(dict)
    fingerprints = Fingerprints()
    for one in wanted:
        by_config[one.kind, fingerprints.of(one.composed.frozen)][one.xp.sig] = one
    lines = [
        " = ".join(
            f"{sig} ({shorten(' '.join(one.composed.overrides)) or 'the defaults'})"
            for sig, one in same.items()
        )
        for same in by_config.values()
        if len(same) > 1
    ]
    if lines:
        opening = (
            "warning: These XPs have equal configs under different signatures, so each is trained:"
        )
        tell(
            "\n".join(
                [
                    opening,
                    *_listed(lines),
                    f"Write their values alike, or tell them apart with {_label(wanted[0])}",
                ]
            )
        )


def drift_error(wanted: Sequence[Wanted], rules: Rules) -> UsageError | None:
    """For the XPs that were left alone since they have drifted, if there are any."""
    lines = []
    if drifted := [one for one in wanted if one.drift and not (one.keeps_drift or rules.on_drift)]:
        lines += [
            f"The defaults have changed under {len(drifted)} of the XPs since they ran, so they were left alone:",
            *_listed([f"{one.xp.sig}: {drift.describe(one.drift)}" for one in drifted]),
            "Choose one: --on-drift keep (go on with the frozen config), --on-drift accept (adopt the new one),",
            f"--clear (start them again), or {_label(drifted[0])} that gives the new config its own signature.",
        ]
    if obstructed := [one for one in wanted if one.obstacles]:
        lines += [
            f"The inputs of {len(obstructed)} of the XPs have drifted since they saved, so they were left alone:",
            *_listed([f"{one.xp.sig}: {drift.describe(one.obstacles)}" for one in obstructed]),
            "Put them back, or choose one: --on-stale redo (start again), --on-stale keep (the change doesn't matter),",
            "or --on-drift accept (go on, marked as mixed).",
        ]
    return UsageError("\n".join(lines)) if lines else None
