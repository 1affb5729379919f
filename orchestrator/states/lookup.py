"""Finding XPs and their statuses by grid, signature, overrides or job id."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.attempt import mode_of
from ..experiment.owners import user_name
from ..experiment.store import ONLY_PRINTED, SIGNATURE_DIGITS, Membership, Store
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.grid_names import grid_files, recorded_grid, recorded_name
from ..project.project import Project
from ..project.shared import shared_overrides
from ..text import say, shorten
from ..util.progress import tracked
from .outlook import unsigned_statuses, up_to_date, with_unsigned
from .staleness.checker import StalenessChecker
from .state_counts import BriefStatus, StateCounts, count_states
from .status import Status, observe, observe_one

ProjectLike = Project | str | Path | None
Member = tuple[str, str]
"""An XP's signature, and a kind of attempt."""

_LIKE_AN_ID = re.compile(r"(?i:[0-9a-f]+)(_[0-9]+)?|(?=.*[0-9])\w{8}")
"""A signature, a job id, or a mistyped signature."""


def _members_of(membership: Membership) -> list[Member]:
    return list(zip(membership.sigs, membership.kinds, strict=True))


def _grid_members(project: Project, grid: str) -> list[Member]:
    return _members_of(recorded_grid(project, grid))


def is_recorded_grid(project: Project, name: str) -> bool:
    """Whether a grid of this name has been run."""
    return name in project.store.grid_names()


def observe_xps(project: Project, xps: Sequence[XP]) -> list[Status]:
    """Return the statuses of XPs, with stale results marked."""
    statuses = observe(project.store, [(xp, xp.main_kind()) for xp in xps])
    return StalenessChecker(project).mark(statuses)


def observe_grid(project: Project, grid: str | None) -> list[Status]:
    """Return the statuses of the XPs that a grid last wanted, or of all XPs, oldest first."""
    store = project.store
    if grid is not None:
        membership = recorded_grid(project, grid)
        wanted = [(store.xp(sig), kind) for sig, kind in _members_of(membership)]
        statuses = StalenessChecker(project).mark(observe(store, wanted))
        return with_unsigned(statuses, up_to_date(membership.outlook, statuses))
    statuses = observe_xps(project, [store.xp(sig) for sig in store.sigs()])
    statuses.sort(key=lambda status: status.attempts[0].spec.created if status.attempts else 0)
    return statuses


def state_counts(grid: str | None = None, *, project: ProjectLike = None) -> StateCounts:
    """Return the same XPs as `observe_grid`, with only their states read so far."""
    project = find_project(project)
    if grid is not None:
        membership = recorded_grid(project, grid)
        counts = count_states(project, _members_of(membership))
        counts.add_outlook(up_to_date(membership.outlook, counts.briefs))
        return counts
    counts = count_states(project, [(sig, None) for sig in project.store.sigs()])
    counts.briefs.sort(key=lambda brief: brief.created)
    return counts


def _sigs_by_job_id(store: Store, sigs: Sequence[str]) -> dict[str, str]:
    """Return each job id's signature. An id that came round again goes to the newer XP."""
    jobs = []
    with tracked("Reading job ids", sigs) as unread:
        for sig in unread:
            with suppress(RecordError):
                specs = [attempt.spec for attempt in store.xp(sig).attempts()]
                jobs += [(spec.created, spec.job_id, sig) for spec in specs if spec.job_id]
    return {job_id: sig for _, job_id, sig in sorted(jobs)}


def find_job(store: Store, job_id: str) -> XP:
    """Return the XP that has had this job."""
    jobs = _sigs_by_job_id(store, store.sigs())
    if job_id not in jobs:
        raise UsageError(
            f"No XP in {store.folder} has the job id {job_id!r}.{did_you_mean(job_id, jobs)} "
            "`orch status` lists the ids."
        )
    return store.xp(jobs[job_id])


def find_xp(store: Store, name: str) -> XP:
    """Return the XP with a signature, a unique start of one, or a job id.

    Raises:
        UsageError: There is none, or the name is both a job id and the start of another signature.
    """
    if "_" in name:
        return find_job(store, name)
    if not name.isdecimal() or os.path.isdir(store.xp(name).folder):
        return store.find(name)
    sigs = store.sigs()
    jobs = _sigs_by_job_id(store, sigs)
    starting = [sig for sig in sigs if sig.startswith(name)]
    if name in jobs:
        if others := [sig for sig in starting if sig != jobs[name]]:
            raise UsageError(
                f"{name} is both the job id of XP {jobs[name]} and the start of the signature "
                f"{others[0]}. Give the signature that you mean."
            )
        return store.xp(jobs[name])
    if not starting:
        hint = did_you_mean(name, [*sigs, *jobs], cutoff=0.5)
        raise UsageError(
            f"No XP has the signature or job id {shorten(name)!r} in {store.folder}.{hint} "
            f"`orch status` lists them. {ONLY_PRINTED if len(name) == SIGNATURE_DIGITS else ''}"
        )
    return store.find(name)


def _resolve(targets: Sequence[str], project: Project) -> Iterator[tuple[str, XP | None]]:
    """Yield each target with the XP that it names, or with None if it is a grid."""
    recorded = project.store.grid_names()
    for target in targets:
        if not isinstance(target, str):
            raise UsageError(
                f"{shorten(repr(target))} is not a grid's name or a signature. Give each as text."
            )
        is_grid = target in recorded or not _LIKE_AN_ID.fullmatch(target)
        if not is_grid and not os.path.isdir(project.store.xp(target).folder):
            is_grid = target in grid_files(project)  # Last, since it may import the project.
        yield target, None if is_grid else find_xp(project.store, target)


def named(targets: Sequence[str], project: Project) -> list[Member]:
    """Return the XPs that grids, signatures or job ids name, each with the kind that is wanted."""
    wanted = []
    for target, xp in _resolve(targets, project):
        wanted += [(xp.sig, xp.main_kind())] if xp else _grid_members(project, target)
    return list(dict.fromkeys(wanted))


def unsigned_in(
    targets: Sequence[str], project: Project, seen: Sequence[BriefStatus]
) -> list[Status]:
    """Return the XPs without a signature of the grids among the targets, whose XPs are `seen`."""
    grids = [target for target, xp in _resolve(list(dict.fromkeys(targets)), project) if xp is None]
    outlooks = [up_to_date(recorded_grid(project, grid).outlook, seen) for grid in grids]
    return [status for outlook in outlooks for status in unsigned_statuses(outlook)]


def launch_names(targets: Sequence[str], project: Project) -> list[str]:
    """Return the name of each grid among the targets, and the signature of each XP."""
    own_suffix = f"@{user_name(os.getuid())}"  # Only the grid's record has it.
    return [
        xp.sig if xp else recorded_name(project, target).removesuffix(own_suffix)
        for target, xp in _resolve(targets, project)
    ]


def _kinds_meant(xp: XP, target: str) -> list[str]:
    """Return the kind of the job with this id, or else the XP's main kind and its modes."""
    specs = []
    with suppress(RecordError):
        specs = [attempt.spec for attempt in xp.attempts()]
    of_job = [spec.kind for spec in specs if spec.job_id == target]
    if of_job and target != xp.sig:
        return of_job[-1:]
    return [xp.main_kind(), *(spec.kind for spec in specs if spec.task)]


def members(targets: Sequence[str], project: Project) -> list[Member]:
    """Return whose jobs the targets mean. Unlike in `named`, a signature includes its modes."""
    meant = []
    for target, xp in _resolve(targets, project):
        if xp:
            meant += [(xp.sig, kind) for kind in _kinds_meant(xp, target)]
        else:
            meant += _grid_members(project, target)
    return list(dict.fromkeys(meant))


def select(targets: Sequence[str], project: ProjectLike = None) -> list[XP]:
    """Return the XPs that grids, signatures or job ids name, each once."""
    project = find_project(project)
    sigs = dict.fromkeys(sig for sig, _ in named(targets, project))
    return [project.store.xp(sig) for sig in sigs]


def logged(sig_or_job_id: str, stage: str | None = None, *, project: ProjectLike = None) -> Status:
    """Return the status whose log is meant: a job's own, or a stage's.

    The stages `eval`, `predict` and `export` stand for the newest attempt of that mode.
    """
    status = info(sig_or_job_id, project=project)
    specs = sorted((attempt.spec for attempt in status.attempts), key=lambda spec: spec.created)
    if stage is None:
        kinds = [status.kind, *(spec.kind for spec in specs if spec.job_id == sig_or_job_id)]
    else:
        kinds = [stage, *(spec.kind for spec in specs if stage in (spec.kind, mode_of(spec.kind)))]
    if kinds[-1] == status.kind:
        return status
    return observe_one(Store.of(status.xp), status.xp, kinds[-1])


def info(
    sig: str | None = None,
    *,
    overrides: Sequence[str] = (),
    job_id: str | None = None,
    project: ProjectLike = None,
) -> Status:
    """Return the status of one XP, as `orch info` shows it.

    Args:
        sig: A signature, a unique start of one, or a job id.
        overrides: Overrides such as "optim.lr=0.01", on top of those of `sig` if that is given.
            The XP that they compose to need not exist yet.
        job_id: A job id, in place of the two above.
        project: The project or its folder. By default, that of the current folder.

    Raises:
        UsageError: No XP has this signature or job id, or the overrides don't fit the config.
    """
    project = find_project(project)
    if job_id is not None:
        if sig or overrides:
            raise UsageError("Give either a job id, or a signature and overrides.")
        return observe_xps(project, [find_job(project.store, job_id)])[0]
    if sig is None:
        return _status_of_overrides(project, overrides)
    try:
        xp = find_xp(project.store, sig)
    except UsageError:
        shared = shared_overrides(project, sig)
        if shared is None:
            raise
        return _status_of_overrides(project, [*shared, *overrides])
    if overrides:
        return _status_of_overrides(project, [*xp.overrides(), *overrides])
    return observe_xps(project, [xp])[0]


def _status_of_overrides(project: Project, overrides: Sequence[str]) -> Status:
    """Return the status of the XP that overrides compose to, or of an equivalent that has run."""
    # These import Hydra, which `orch status` and `orch info SIG` do without.
    from ..config.equivalent_xps import equivalence_note
    from ..config.matching import Matcher

    composer = project.for_xp(overrides).composer()
    composed, matcher = composer.compose(list(overrides)), Matcher(composer, project.store)
    match = matcher.own(composed, project.store.locate(composed.digest))
    equivalent = matcher.equivalent(composed, match)
    if equivalent:
        say(f"{equivalence_note(match.xp.sig, equivalent)}.")
    [status] = observe_xps(project, [equivalent or match.xp])
    status.overrides = status.overrides or composed.own_overrides
    status.delta = status.delta or composed.delta
    status.drift = match.drift
    if equivalent:
        status.staleness = status.staleness.as_equivalent()
    return status
