"""Turning a wanted XP into a folder and a claimed attempt."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from .. import processes
from ..backends.base import JobSource
from ..errors import OrchError
from ..experiment import drift
from ..experiment.attempt import Attempt, Request
from ..experiment.config import to_yaml
from ..experiment.project import Project
from ..experiment.xp import Identity
from .expand import Wanted


@dataclass(frozen=True)
class Code:
    """What an attempt runs."""

    snapshot: str | None
    provenance: str | None
    main: str | None
    imports: list[str]

    @classmethod
    def of(cls, request: Request) -> "Code":
        return cls(request.snapshot, request.provenance, request.main, request.imports)


def new_token() -> str:
    return os.urandom(6).hex()


def create_xp(project: Project, wanted: Wanted) -> None:
    if wanted.own:
        return
    composed = wanted.composed
    identity = Identity(composed.digest, composed.own_overrides, composed.delta)
    try:
        while not wanted.xp.create(identity, composed.frozen):
            wanted.xp = project.store.locate(composed.digest)  # Another config has just taken these digits.
    except OSError as error:
        raise OrchError(
            f"The XP folder {wanted.xp.folder} can't be made: {error.strerror}. Set ORCH_DIR to a writable folder."
        ) from None


def claim(
    project: Project,
    wanted: Wanted,
    after: Attempt | None,
    source: JobSource,
    token: str,
    index: int = 0,
    accept_drift: bool = False,
    rendezvous: str | None = None,
    code: Code | None = None,
    avoided: Sequence[str] = (),
) -> Attempt | None:
    """Claim the attempt that follows `after`, with the XP's frozen config. None if someone else was first."""
    composed, xp = wanted.composed, wanted.xp
    code = code or Code(None, None, project.main, project.imports)
    stored = xp.frozen_config()
    frozen = composed.frozen
    if stored is not None and not accept_drift and xp.has_run():
        frozen = drift.with_frozen(frozen, stored)  # Keys added to the defaults since are frozen from now on.
    # What was meant for an attempt that never ran holds for the one that does.
    unused = after.request if after and not after.pulse() else None
    request = Request(
        kind=wanted.kind,
        backend=source.name,
        place=source.place(),
        token=token,
        index=index,
        config=to_yaml(drift.with_frozen(composed.config, frozen)),
        overrides=composed.overrides,
        project=str(project.root),
        launcher=processes.identify(),
        uid=os.getuid(),
        paths=project.profile.paths,
        scratch=project.profile.scratch,
        resources=dataclasses.asdict(wanted.resources),
        rendezvous=rendezvous,
        cleared=wanted.cleared or bool(unused and unused.cleared),
        accepted_drift=wanted.drift if accept_drift else unused.accepted_drift if unused else {},
        avoided=list(avoided),
        **vars(code),
    )
    attempt = xp.claim(request, after)
    if attempt and frozen != stored:
        xp.freeze(frozen)
    if attempt and accept_drift:
        wanted.drift = {}
        drift.remember(xp, {})
    if attempt:
        wanted.cleared = False
    return attempt
