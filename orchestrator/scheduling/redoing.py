"""`--on-stale`: setting stale XPs aside to train them again, or recording that they stand."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..config.resources import check_resources
from ..errors import OrchError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.files import ANNOTATIONS
from ..experiment.inputs import Inputs
from ..experiment.owners import other_owner_of_xp
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.project import Project
from ..snapshot.changes import keep
from ..snapshot.parents import parent_xp
from ..states.staleness.checker import StalenessChecker
from ..states.status import Status
from .claims import create_xp
from .expand import Declared, expand
from .identify import identify
from .options import Rules
from .stopping import clear_xps
from .wanted import WantedXP


def starts_over(wanted: WantedXP, status: Status, rules: Rules) -> bool:
    """Whether the XP's result is set aside, and the XP trained again."""
    if wanted.kind != TRAIN or wanted.damage:
        return False
    if rules.on_stale == "redo" and (status.stale or status.drift):
        return True
    # A finished result can't take on another config, so to accept its drift is to train it again.
    has_drifted = bool(wanted.drift) and not wanted.keeps_drift
    return has_drifted and rules.accepts_drift and status.state is State.COMPLETED


def _stale_parents(project: Project, checker: StalenessChecker, xp: XP) -> list[XP]:
    """Return the project's stale XPs that an XP's result was made from."""
    store, inputs = project.store, checker.inputs(xp) or Inputs()
    sources = [*inputs.needed, *([inputs.parent["source"]] if inputs.parent else [])]
    parents = [parent_xp(store.folder / "xps" / source) for source in sources]
    here = [parent for parent in parents if parent.folder == store.xp(parent.sig).folder]
    return [parent for parent in here if checker.check(parent).changes]


def _as_wanted(project: Project, parent: XP, child: WantedXP) -> WantedXP:
    """Declare a stored parent again, from its overrides."""
    [wanted] = expand(project, [Declared(parent.overrides())], {})
    identify(project, [wanted])
    if wanted.sig != parent.sig or wanted.own:
        raise UsageError(
            f"XP {child.sig} starts from {parent.sig}, which is stale, and whose overrides now "
            "give another signature. Train that XP, and name it as the parent."
        )
    # A grid's own settings, such as its partition and its edges, are only on record with the job.
    latest = parent.latest()
    if latest and latest.spec.job_id:
        wanted.resources = check_resources(latest.spec.resources)
        wanted.wait_for(edge for edge in latest.spec.parents if edge["key"] is None)
    return wanted


def stale_ancestors(
    project: Project, children: Sequence[WantedXP], known_sigs: set[str]
) -> Iterator[WantedXP]:
    """Yield the stale ancestors that are not among `known_sigs`, and add them to those.

    A child that was trained from them again would be stale again.
    """
    checker = StalenessChecker(project)
    family = list(children)
    for child in family:  # It grows meanwhile.
        for parent in _stale_parents(project, checker, child.xp):
            if parent.sig not in known_sigs:
                known_sigs.add(parent.sig)
                family.append(_as_wanted(project, parent, child))
                yield family[-1]


def set_aside(project: Project, afresh: Sequence[WantedXP], observed: Sequence[Status]) -> None:
    """Stop the XPs' jobs, and move their folders to `replaced`. Tags and notes stay."""
    for status in observed:
        if status.attempt and status.attempt.number and not status.attempt.is_on_record():
            raise OrchError(
                f"Another command has just started XP {status.sig} afresh. Run this one again."
            )
    old_folders: dict[str, Path] = {}

    def move(xp: XP) -> None:
        old_folders[xp.sig] = xp.set_aside()

    existing = [wanted for wanted in afresh if wanted.xp.folder.exists()]
    clear_xps(project.store, [wanted.xp for wanted in existing], move)
    for wanted in existing:
        wanted.xp = XP(wanted.xp.folder)
        create_xp(project, wanted)
        with suppress(FileNotFoundError, FileExistsError):
            shutil.copytree(old_folders[wanted.sig] / ANNOTATIONS, wanted.xp.folder / ANNOTATIONS)


def keep_results(statuses: Sequence[Status]) -> None:
    """Record that the changes which made these results stale don't matter."""
    for status in statuses:
        if owner := other_owner_of_xp(status.xp):
            raise UsageError(
                f"Nothing was changed, since XP {status.sig} is of {owner}. "
                "Leave it out, or ask them."
            )
    for status in statuses:
        keep(status.xp, status.staleness.changes)
