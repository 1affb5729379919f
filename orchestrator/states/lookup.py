"""Finding XPs by grid, signature, overrides or job id."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.attempt import AttemptSpec, mode_of
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.grid_names import grid_files, recorded_grid
from ..project.project import Project
from ..project.shared import shared_overrides
from ..reports.display import Statuses
from ..text import say, shorten
from ..util import records
from ..util.progress import tracked
from .counts import Census, kind_of, take_census
from .staleness import Today
from .status import Status, observe, observe_one

ProjectLike = Project | str | Path | None


def observe_xps(project: Project, xps: Sequence[XP]) -> list[Status]:
    """Their statuses, with stale results marked."""
    return Today(project).mark(observe(project.store, [(xp, kind_of(xp)) for xp in xps]))


def status(grid: str | None = None, *, project: ProjectLike = None) -> Statuses:
    """The XPs that a grid wanted when it was last run, or with no grid, all of the project's, oldest first."""
    project = find_project(project)
    store = project.store
    if grid is None:
        statuses = observe_xps(project, [store.xp(sig) for sig in store.sigs()])
        return Statuses(
            sorted(
                statuses, key=lambda found: found.attempts[0].spec.created if found.attempts else 0
            )
        )
    membership = recorded_grid(project, grid)
    wanted = zip(membership.sigs, membership.kinds, strict=True)
    return Statuses(
        Today(project).mark(observe(store, [(store.xp(sig), kind) for sig, kind in wanted]))
    )


def census(grid: str | None = None, *, project: ProjectLike = None) -> Census:
    """The same XPs as `status` gives, with only their states read so far."""
    project = find_project(project)
    if grid is None:
        found = take_census(project, [(sig, None) for sig in project.store.sigs()])
        found.glances.sort(key=lambda glance: glance.created)
        return found
    membership = recorded_grid(project, grid)
    return take_census(project, list(zip(membership.sigs, membership.kinds, strict=True)))


def _requests(store: Store, sig: str) -> list[AttemptSpec]:
    folder = f"{store.folder}/xps/{sig}/attempts"
    if records.names_in(folder) == ["1"] and (
        only := records.read(f"{folder}/1/attempt.json", AttemptSpec)
    ):
        return [only]
    return [attempt.spec for attempt in store.xp(sig).attempts()]


def _jobs(store: Store, sigs: Sequence[str]) -> dict[str, str]:
    """Each job id's signature. An id that came round again goes to the newer XP."""
    jobs = []
    with tracked("Reading job ids", sigs) as each:
        for sig in each:
            with suppress(RecordError):
                jobs += [
                    (one.created, one.job_id, sig) for one in _requests(store, sig) if one.job_id
                ]
    return {job_id: sig for _, job_id, sig in sorted(jobs)}


def find_job(store: Store, job_id: str) -> XP:
    jobs = _jobs(store, store.sigs())
    if job_id not in jobs:
        hint = did_you_mean(job_id, jobs)
        raise UsageError(
            f"No XP in {store.folder} has the job id {job_id!r}.{hint} `orch status` lists the ids."
        )
    return store.xp(jobs[job_id])


def find_xp(store: Store, sig_or_job_id: str) -> XP:
    """By signature, a unique start of one, or job id. Digits that could be either must be told apart."""
    word = sig_or_job_id
    if "_" in word:
        return find_job(store, word)
    if not word.isdecimal() or os.path.isdir(store.xp(word).folder):
        return store.find(word)
    sigs = store.sigs()
    jobs, starting = _jobs(store, sigs), [sig for sig in sigs if sig.startswith(word)]
    if of_job := jobs.get(word):
        if others := [sig for sig in starting if sig != of_job]:
            raise UsageError(
                f"{word} is both the job id of XP {of_job} and the start of the signature {others[0]}. "
                "Give the signature that you mean."
            )
        return store.xp(of_job)
    if not starting:
        hint = did_you_mean(word, [*sigs, *jobs], cutoff=0.5)
        raise UsageError(
            f"No XP has the signature or job id {shorten(word)!r} in {store.folder}.{hint} `orch status` lists them."
        )
    return store.find(word)


def _each(
    targets: Sequence[str], project: Project
) -> Iterator[tuple[str, list[tuple[str, str]], XP | None]]:
    """Each target with its XPs' signatures and kinds, and unless it is a grid, with its one XP."""
    store = project.store
    grids = {*store.grid_names(), *grid_files(project)}
    for target in targets:
        if not isinstance(target, str):
            raise UsageError(
                f"{shorten(repr(target))} is not a grid's name or a signature. Give each as text."
            )
        if target in grids or not re.fullmatch(
            r"(?i:[0-9a-f]+)(_[0-9]+)?|(?=.*[0-9])\w{8}", target
        ):
            membership = recorded_grid(project, target)
            yield target, list(zip(membership.sigs, membership.kinds, strict=True)), None
        else:
            xp = find_xp(store, target)
            yield target, [(xp.sig, kind_of(xp))], xp


def named(targets: Sequence[str], project: Project) -> list[tuple[str, str]]:
    """The signature of each XP that these grids, signatures or job ids name, with the kind that a grid wants of it."""
    return list(dict.fromkeys(one for _, found, _ in _each(targets, project) for one in found))


def members(targets: Sequence[str], project: Project) -> list[tuple[str, str]]:
    """Whose jobs the targets mean: a grid's own, the one with a job id, and for a signature its modes' too."""
    lanes = []
    for target, found, xp in _each(targets, project):
        with suppress(RecordError):
            requests = [attempt.spec for attempt in xp.attempts()] if xp else []
            if of_job := [spec.kind for spec in requests if spec.job_id == target != found[0][0]]:
                found = [(found[0][0], of_job[-1])]
            else:
                found += [(found[0][0], spec.kind) for spec in requests if spec.task]
        lanes += found
    return list(dict.fromkeys(lanes))


def logged(sig_or_job_id: str, stage: str | None = None, *, project: ProjectLike = None) -> Status:
    """Whose log is meant: a job's own, or a stage's, where `eval`, `predict` and `export` stand for the newest such."""
    status = info(sig_or_job_id, project=project)
    attempts = sorted(status.attempts, key=lambda attempt: attempt.spec.created)
    if stage is None:
        kinds = [one.spec.kind for one in attempts if one.spec.job_id == sig_or_job_id]
    else:
        kinds = [
            stage,
            *(
                one.spec.kind
                for one in attempts
                if stage in (one.spec.kind, mode_of(one.spec.kind))
            ),
        ]
    return (
        observe_one(Store.of(status.xp), status.xp, kinds[-1])
        if kinds and kinds[-1] != status.kind
        else status
    )


def select(targets: Sequence[str], project: ProjectLike = None) -> list[XP]:
    """The XPs that these grids, signatures or job ids name, each once."""
    project = find_project(project)
    return [
        project.store.xp(sig) for sig in dict.fromkeys(sig for sig, _ in named(targets, project))
    ]


def info(
    sig: str | None = None,
    *,
    overrides: Sequence[str] = (),
    job_id: str | None = None,
    project: ProjectLike = None,
) -> Status:
    """One XP, by signature or job id, or by overrides (applied on top of the signature's, if one is given)."""
    project = find_project(project)
    store = project.store
    if job_id is not None and (sig or overrides):
        raise UsageError("Give either a job id, or a signature and overrides.")
    try:
        xp = (
            find_job(store, job_id)
            if job_id is not None
            else find_xp(store, sig)
            if sig is not None
            else None
        )
        if xp and not overrides:
            return observe_xps(project, [xp])[0]
        inherited = xp.overrides() if xp else []
    except UsageError:
        if sig is None or (shared := shared_overrides(project, sig)) is None:
            raise
        inherited = shared
    from ..config.equivalent_xps import equivalence_note
    from ..config.matching import Matcher

    composer = project.composer()
    composed, matcher = composer.compose([*inherited, *overrides]), Matcher(composer, project.store)
    own = matcher.own(composed, store.locate(composed.digest))
    if equivalent := matcher.equivalent(composed, own):
        say(f"{equivalence_note(own.xp.sig, equivalent)}.")
    [found] = observe_xps(project, [equivalent or own.xp])
    found.overrides, found.delta = (
        found.overrides or composed.own_overrides,
        found.delta or composed.delta,
    )
    found.drift, found.finding = (
        own.drift,
        found.finding.as_equivalent() if equivalent else found.finding,
    )
    return found
