"""Turning a wanted XP into a folder and a claimed attempt."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .. import processes
from ..backends.base import JobSource
from ..errors import OrchError
from ..experiment import drift
from ..experiment.attempt import Attempt, Request
from ..experiment.composed import Composed
from ..experiment.config import Config, to_yaml
from ..experiment.modes.task import ENTRY, Task
from ..experiment.project import Project
from ..experiment.shared import publish
from ..experiment.xp import CONFIG_BESIDE_DORA, Identity
from .expand import Wanted
from .identify import digest_of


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


@dataclass
class WantedMode(Wanted):
    """An attempt that uses an XP's weights. `composed` is the XP as it is stored, and nothing of it is frozen anew."""

    task: Task = field(kw_only=True)

    @property
    def kind(self) -> str:
        return self.task.kind


def new_token() -> str:
    return os.urandom(6).hex()


def _in_scope_of(whole: Config, config: Config, frozen: Config) -> Config:
    """`whole` without the keys that `config` has and its part `frozen` lacks."""
    kept = {key: value for key, value in whole.items() if key in frozen or key not in config}
    for key, value in kept.items():
        if all(isinstance(part, dict) for part in (value, config.get(key), frozen.get(key))):
            kept[key] = _in_scope_of(value, config[key], frozen[key])
    return kept


def _without_references(stored: Config, changed: Collection[str], prefix: str = "") -> Config:
    """The signature holds a changed key's value. The variable that stood for it may have another by now."""
    return {
        key: _without_references(value, changed, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in stored.items()
        if not (f"{prefix}{key}" in changed and "${oc.env:" in str(value))
    }


def _kept(composed: Composed, stored: Config) -> Config:
    """Keys that were added to the defaults since are frozen from now on, and those that were excluded no longer."""
    stored = _without_references(stored, {key for key, _ in composed.delta})
    return drift.with_frozen(composed.frozen, _in_scope_of(stored, composed.config, composed.frozen))


def create_xp(project: Project, wanted: Wanted) -> None:
    composed, found = wanted.composed, wanted.xp.stored_identity()
    is_doras = found is not None and not found.digest
    if wanted.own and not is_doras:
        return
    overrides = composed.overrides if project.main else composed.own_overrides
    identity, frozen = Identity(digest_of(wanted), overrides, composed.delta), composed.frozen
    if project.is_dora or is_doras:
        identity.config_file = CONFIG_BESIDE_DORA
    if found and is_doras:
        as_it_ran = wanted.match.as_it_ran if wanted.match and wanted.drift else composed
        frozen = _kept(as_it_ran, wanted.xp.frozen_config() or {})
        if wanted.own:  # Of the hash that it had, only the signature is left.
            identity = dataclasses.replace(found, digest=wanted.xp.sig, config_file=CONFIG_BESIDE_DORA)
    try:
        while not wanted.xp.create(identity, frozen):
            wanted.xp = project.store.locate(identity.digest)  # Another config has just taken these digits.
    except OSError as error:
        raise OrchError(
            f"The XP folder {wanted.xp.folder} can't be made: {error.strerror}. Set ORCH_DIR to a writable folder."
        ) from None
    if found is None:
        publish(project, wanted.xp.sig, overrides)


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
    xp, is_kept = wanted.xp, wanted.match and wanted.drift and not accept_drift
    composed = wanted.match.as_it_ran if wanted.match and is_kept else wanted.composed
    code = code or Code(None, None, project.main, project.imports)
    stored = xp.frozen_config()
    frozen = composed.frozen
    if task := wanted.task if isinstance(wanted, WantedMode) else None:
        code, frozen, stored = dataclasses.replace(code, main=ENTRY), {}, {}
    elif stored is not None and not accept_drift and xp.has_run():
        frozen = _kept(composed, stored)
    # What was meant for an attempt that never ran holds for the one that does.
    unused = after.request if after and not after.pulse() else None
    request = Request(
        kind=wanted.kind,
        backend=source.name,
        place=source.place(),
        token=token,
        index=index,
        config=to_yaml(drift.with_frozen(composed.config, frozen)),
        overrides=wanted.composed.overrides,
        kept=[] if accept_drift else list(wanted.drift),
        choices=composed.choices,
        project=str(project.root),
        launcher=processes.identify(),
        uid=os.getuid(),
        paths=project.profile.paths,
        scratch=project.profile.scratch,
        resources=dict(vars(wanted.resources)),
        rendezvous=rendezvous,
        cleared=wanted.cleared or bool(unused and unused.cleared),
        accepted_drift=wanted.drift if accept_drift else unused.accepted_drift if unused else {},
        avoided=list(avoided),
        task=dataclasses.asdict(task) if task else None,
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
