"""`--on-stale`: training stale XPs again with their old results set aside, or recording that they stand."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..config.resources import check_resources
from ..errors import OrchError, UsageError
from ..experiment import annotations
from ..experiment.attempt import TRAIN
from ..experiment.owners import other_owner_of_xp
from ..experiment.state import State
from ..experiment.xp import XP
from ..grid.expand import Wanted, expand
from ..grid.launcher import Declared
from ..project.project import Project
from ..snapshot.inputs import keep
from ..snapshot.parents import parent_xp
from ..states.staleness import Today
from ..states.status import Status
from .claims import create_xp
from .identify import identify
from .plan import Rules
from .stopping import clear_xps


def starts_over(wanted: Wanted, status: Status, rules: Rules) -> bool:
    """A finished result can't take on another config, so to accept its drift is to train it again too."""
    if wanted.kind != TRAIN or wanted.damage:
        return False
    is_accepted = (
        bool(wanted.drift)
        and not wanted.keeps_drift
        and rules.on_drift == "accept"
        and status.state == State.COMPLETED
    )
    return is_accepted or (rules.on_stale == "redo" and bool(status.stale or status.drift))


def _stale_parent(project: Project, today: Today, xp: XP) -> XP | None:
    inputs = today.inputs(xp)
    if inputs is None or inputs.parent is None:
        return None
    parent = parent_xp(project.store.folder / "xps" / inputs.parent["source"])
    is_here = parent.folder == project.store.xp(parent.sig).folder
    return parent if is_here and today.judge(parent.sig).changes else None


def _as_wanted(project: Project, parent: XP, child: Wanted) -> Wanted:
    [wanted] = expand(project, [Declared(parent.overrides())], {})
    identify(project, [wanted])
    if wanted.xp.sig != parent.sig or wanted.own:
        raise UsageError(
            f"XP {child.xp.sig} starts from {parent.sig}, which is stale, and whose overrides now give another "
            "signature. Train that XP, and name it as the parent."
        )
    trained = parent.latest()
    if (
        trained and trained.spec.job_id
    ):  # A grid's own settings, such as its partition, are only on record there.
        wanted.resources = check_resources(trained.spec.resources)
    return wanted


def stale_ancestors(
    project: Project, today: Today, stale: Sequence[Wanted], known: set[str]
) -> Iterator[Wanted]:
    """Those that the command doesn't want itself. A child that was trained from them again would be stale again."""
    for wanted in stale:
        while (parent := _stale_parent(project, today, wanted.xp)) and parent.sig not in known:
            known.add(parent.sig)
            yield (wanted := _as_wanted(project, parent, wanted))


def set_aside(project: Project, afresh: Sequence[Wanted], judged: Sequence[Status]) -> None:
    """Their jobs are stopped first. Tags and notes stay with the signature."""
    for status in judged:
        if status.attempt and status.attempt.number and not status.attempt.is_on_record():
            raise OrchError(
                f"Another command has just started XP {status.sig} afresh. Run this one again."
            )
    moved: dict[str, Path] = {}
    going = [wanted for wanted in afresh if wanted.xp.folder.exists()]
    clear_xps(
        project.store,
        [wanted.xp for wanted in going],
        lambda xp: moved.update({xp.sig: xp.set_aside()}),
    )
    for wanted in going:
        wanted.xp = XP(wanted.xp.folder)
        create_xp(project, wanted)
        with suppress(FileNotFoundError, FileExistsError):
            shutil.copytree(
                moved[wanted.xp.sig] / annotations.FOLDER, wanted.xp.folder / annotations.FOLDER
            )


def keep_results(statuses: Sequence[Status]) -> None:
    for status in statuses:
        if owner := other_owner_of_xp(status.xp):
            raise UsageError(
                f"Nothing was changed, since XP {status.sig} is of {owner}. Leave it out, or ask them."
            )
    for status in statuses:
        keep(status.xp, status.finding.changes)
