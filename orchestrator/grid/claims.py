"""Turning a wanted XP into a folder and a claimed attempt."""

import dataclasses
import os

from .. import processes
from ..backends.base import JobSource
from ..errors import OrchError, UsageError
from ..experiment import drift
from ..experiment.attempt import Attempt, Request
from ..experiment.config import overlay, to_yaml
from ..experiment.project import Project
from ..experiment.xp import Identity
from .expand import Wanted


def new_token() -> str:
    return os.urandom(6).hex()


def create_xp(project: Project, wanted: Wanted) -> None:
    composed = wanted.composed
    identity = Identity(composed.digest, composed.own_overrides, composed.delta)
    try:
        while not wanted.xp.create(identity, composed.frozen):
            wanted.xp = project.store.locate(composed.digest)  # Another config has just taken these digits.
    except OSError as error:
        raise OrchError(
            f"The XP folder {wanted.xp.folder} can't be made: {error.strerror}. Set ORCH_DIR to a writable folder."
        ) from None


def drift_error(drifted: list[Wanted]) -> UsageError:
    lines = [f"  {one.xp.sig}: {drift.describe(one.drift)}" for one in drifted[:10]]
    return UsageError(
        "\n".join(
            [
                f"The defaults have changed under {len(drifted)} of the XPs since they ran, so they were left alone:",
                *lines,
                "Choose one: --on-drift keep (go on with the frozen config), --on-drift accept (adopt the new one),",
                "--clear (start them again), or a label=... that gives the new config its own signature.",
            ]
        )
    )


def claim(
    project: Project,
    wanted: Wanted,
    after: Attempt | None,
    source: JobSource,
    token: str,
    index: int = 0,
    accept_drift: bool = False,
    rendezvous: str | None = None,
) -> Attempt | None:
    """Claim the attempt that follows `after`, with the XP's frozen config. None if someone else was first."""
    composed, xp = wanted.composed, wanted.xp
    stored = xp.frozen_config()
    frozen = composed.frozen
    if stored is not None and not accept_drift and xp.attempts():
        frozen = overlay(frozen, stored)  # Keys added to the defaults since are frozen from now on.
    request = Request(
        kind=wanted.kind,
        backend=source.name,
        place=source.place(),
        token=token,
        index=index,
        config=to_yaml(overlay(composed.config, frozen)),
        overrides=composed.overrides,
        project=str(project.root),
        launcher=processes.identify(),
        uid=os.getuid(),
        main=project.main,
        imports=project.imports,
        paths=project.profile.paths,
        scratch=project.profile.scratch,
        resources=dataclasses.asdict(wanted.resources),
        rendezvous=rendezvous,
        cleared=wanted.cleared,
        accepted_drift=wanted.drift if accept_drift else {},
    )
    attempt = xp.claim(request, after)
    if attempt and frozen != stored:
        xp.freeze(frozen)
    if attempt and accept_drift:
        wanted.drift = {}
        drift.remember(xp, {})
    return attempt
