"""Finding XPs by grid, signature, overrides or job id."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .. import records
from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.attempt import TRAIN
from ..experiment.grid_names import recorded_grid
from ..experiment.project import Project, find_project
from ..experiment.store import Store
from ..experiment.xp import XP
from ..text import say, shorten
from .status import Status, observe

ProjectLike = Project | str | Path | None


def kind_of(xp: XP) -> str:
    """Training, unless the XP has only ever run a single stage, as with `execute_only` and `continue_from`."""
    names = records.names_in(xp.folder / "attempts")
    return TRAIN if not names or any(name.isdecimal() for name in names) else max(names).rpartition("-")[0]


def observe_xps(store: Store, xps: Sequence[XP]) -> list[Status]:
    return observe(store, [(xp, kind_of(xp)) for xp in xps])


def status(grid: str | None = None, *, project: ProjectLike = None) -> list[Status]:
    """The XPs that a grid wanted when it was last run, or with no grid, all of the project's, oldest first."""
    project = find_project(project)
    store = project.store
    if grid is None:
        statuses = observe_xps(store, [store.xp(sig) for sig in store.sigs()])
        return sorted(statuses, key=lambda found: found.attempts[0].request.created if found.attempts else 0)
    membership = recorded_grid(project, grid)
    return observe(store, [(store.xp(sig), kind) for sig, kind in zip(membership.sigs, membership.kinds, strict=True)])


def _jobs(store: Store) -> dict[str, XP]:
    """Each job id's XP. An id that came round again goes to the newer one."""
    attempts = []
    for sig in store.sigs():
        with suppress(RecordError):
            attempts += store.xp(sig).attempts()
    attempts.sort(key=lambda attempt: attempt.request.created)
    return {attempt.request.job_id: XP(attempt.xp_folder) for attempt in attempts if attempt.request.job_id}


def find_job(store: Store, job_id: str) -> XP:
    jobs = _jobs(store)
    if job_id not in jobs:
        hint = did_you_mean(job_id, jobs)
        raise UsageError(f"No XP in {store.folder} has the job id {job_id!r}.{hint} `orch status` lists the ids.")
    return jobs[job_id]


def find_xp(store: Store, sig_or_job_id: str) -> XP:
    """By signature, a unique start of one, or job id. Digits that could be either must be told apart."""
    word = sig_or_job_id
    if "_" in word:
        return find_job(store, word)
    if word.isdecimal() and not os.path.isdir(store.xp(word).folder) and (of_job := _jobs(store).get(word)):
        others = [sig for sig in store.sigs() if sig.startswith(word) and sig != of_job.sig]
        if others:
            raise UsageError(
                f"{word} is both the job id of XP {of_job.sig} and the start of the signature {others[0]}. "
                "Give the signature that you mean."
            )
        return of_job
    if word.isdecimal() and not any(sig.startswith(word) for sig in store.sigs()):
        hint = did_you_mean(word, [*store.sigs(), *_jobs(store)], cutoff=0.5)
        raise UsageError(
            f"No XP has the signature or job id {shorten(word)!r} in {store.folder}.{hint} `orch status` lists them."
        )
    return store.find(word)


def info(
    sig: str | None = None, *, overrides: Sequence[str] = (), job_id: str | None = None, project: ProjectLike = None
) -> Status:
    """One XP, by signature or job id, or by overrides (applied on top of the signature's, if one is given)."""
    project = find_project(project)
    store = project.store
    if job_id is not None and (sig or overrides):
        raise UsageError("Give either a job id, or a signature and overrides.")
    xp = find_job(store, job_id) if job_id is not None else find_xp(store, sig) if sig is not None else None
    if xp and not overrides:
        return observe_xps(store, [xp])[0]
    from ..experiment.compose import Composer
    from ..experiment.twins import Twins, twin_note

    composer = Composer(project)
    composed = composer.compose([*(xp.overrides() if xp else []), *overrides])
    own, drift, twin = store.locate(composed.digest), {}, None
    with suppress(RecordError):
        drift = composed.drift_of(own) if own.has_run() else {}
        twin = Twins(composer).find(composed, own, own.has_run(), drift)
    if twin:
        say(f"{twin_note(own.sig, twin)}.")
    [found] = observe_xps(store, [twin or own])
    found.overrides, found.delta = found.overrides or composed.own_overrides, found.delta or composed.delta
    found.drift = {} if twin else drift
    return found
