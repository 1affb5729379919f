"""Matching wanted XPs with stored ones, and finding what has changed since those ran."""

from collections.abc import Sequence
from contextlib import suppress

from ..config.matching import Matcher
from ..errors import RecordError
from ..experiment.entries import Program
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..project.project import Project
from ..snapshot.changes import PARENT, InputChange, Staleness, drift_changes, without_kept
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status
from ..text import some
from ..util.progress import tracked
from .expand import Composers
from .options import Rules
from .resuming import plan_resumption
from .wanted import WantedXP


def identify(project: Project, wanted_xps: Sequence[WantedXP], accepts_drift: bool = False) -> None:
    """Find each XP's drift, or the XP that has trained its config under another signature."""
    matchers: dict[Program | None, Matcher] = {}
    equivalents = []
    with Composers() as composers, tracked("Comparing with stored XPs", wanted_xps) as in_turn:
        for wanted in in_turn:
            owner = project.for_xp(wanted.composed.overrides)
            if owner.program not in matchers:
                matchers[owner.program] = Matcher(composers.of(owner), project.store)
            matcher = matchers[owner.program]
            match = matcher.own(wanted.composed, wanted.xp)
            wanted.set_match(match)
            equivalents.append(matcher.equivalent(wanted.composed, match))
    # An XP that is about to take new defaults can't stand in for its old config.
    changing = {wanted.sig for wanted in wanted_xps if accepts_drift and wanted.drift}
    for wanted, equivalent in zip(wanted_xps, equivalents, strict=True):
        if equivalent and equivalent.sig not in changing:
            wanted.own, wanted.xp, wanted.drift = wanted.xp, equivalent, {}


def match_again(project: Project, wanted: WantedXP) -> None:
    """Compare the XP anew with its folder, which another launcher has changed."""
    matcher = Matcher(project.for_xp(wanted.composed.overrides).composer(), project.store)
    wanted.set_match(matcher.check(wanted.composed, wanted.xp, wanted.digest))


def remember_drift(wanted_xps: Sequence[WantedXP]) -> None:
    """Store each XP's drift, for the commands that compose no config."""
    for wanted in wanted_xps:
        if wanted.own is None and not wanted.damage and wanted.xp.folder.is_dir():
            wanted.xp.record_drift(wanted.shown_drift)


def _may_be_submitted(status: Status, rules: Rules) -> bool:
    if status.state is State.COMPLETED:
        return rules.replace_done or status.reason is Reason.NO_RESULT
    if status.state in (State.PENDING, State.RUNNING):
        return rules.replace or rules.accepts_drift
    return True


def _with_other_parents(status: Status, wanted: WantedXP) -> Staleness:
    """Add to a result's staleness that it came after other XPs than those it is now to wait for.

    Its signature doesn't tell if `after` or an excluded key names them, and a decision may change.
    """
    before = set(status.attempt.spec.needed_sigs if status.attempt else ())
    now = {edge["source"] for edge in wanted.after}
    gone, new = some(sorted(before - now)), some(sorted(now - before))
    if not (gone and new):
        return status.staleness
    change = InputChange(PARENT, gone, new, f"it came after {gone}, and now depends on {new}")
    changes = [*status.staleness.changes, *without_kept(status.folder, [change])]
    return Staleness(changes, status.staleness.mixed)


def weigh_changes(
    project: Project, checker: StalenessChecker, wanted: WantedXP, status: Status, rules: Rules
) -> None:
    """Mark the status as stale or drifted, and plan how the XP would go on from its saved work."""
    wanted.resumption = None
    if status.attempt:
        status.staleness = checker.check(status.xp, status.kind, status.attempt.number)
        if wanted.after and status.state is State.COMPLETED:
            status.staleness = _with_other_parents(status, wanted)
        if wanted.own and rules.on_stale != "keep":
            status.staleness = status.staleness.as_equivalent()
        if wanted.drift:
            wanted.keeps_drift = not without_kept(status.folder, drift_changes(wanted.drift))
        if _may_be_submitted(status, rules) and not (wanted.damage or wanted.cleared):
            with suppress(RecordError):
                has_drifted = bool(wanted.drift)
                owner = project.for_xp(wanted.composed.overrides)
                wanted.resumption = plan_resumption(owner, checker, status, rules, has_drifted)
    status.drift = wanted.shown_drift
