"""Turning a wanted XP into a folder and a claimed attempt."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..backends.base import JobSource
from ..config import drift
from ..config.composed import Composed
from ..errors import OrchError
from ..experiment.attempt import Attempt, AttemptSpec
from ..experiment.config import Config, to_yaml
from ..experiment.files import CONFIG_BESIDE_DORA
from ..experiment.frozen_config import excluded_values
from ..experiment.task import Task
from ..experiment.xp import XP, Identity
from ..grid.expand import Wanted
from ..project.privacy import may_publish
from ..project.project import Project
from ..project.shared import publish
from ..snapshot.defaults import defaults_digest
from ..snapshot.fingerprints import of_variables
from ..snapshot.inputs import INPUTS, Inputs, added_keys, drift_changes
from ..util import processes, records
from .identify import digest_of
from .resuming import Code


@dataclass
class WantedMode(Wanted):
    """An attempt that uses an XP's weights. `composed` is the XP as it is stored, and nothing of it is frozen anew."""

    task: Task = field(kw_only=True)
    own_code: Code | None = None

    @property
    def code(self) -> Code | None:
        return self.own_code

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
        key: _without_references(value, changed, f"{prefix}{key}.")
        if isinstance(value, dict)
        else value
        for key, value in stored.items()
        if not (f"{prefix}{key}" in changed and "${oc.env:" in str(value))
    }


def _kept(composed: Composed, stored: Config, adds_keys: bool = True) -> Config:
    """Keys that were added to the defaults since are frozen from now on, and those that were excluded no longer."""
    given = _without_references(stored, {key for key, _ in composed.delta})
    frozen = drift.with_frozen(
        composed.frozen, _in_scope_of(given, composed.config, composed.frozen)
    )
    return frozen if adds_keys else _in_scope_of(frozen, frozen, stored)


def _record_older_inputs(xp: XP, earlier: Inputs, choices: dict[str, Any]) -> None:
    """An XP of format 1 gets the record that its next attempt compares itself with."""
    if not (xp.folder / INPUTS).exists():
        records.create(
            xp.folder / INPUTS, dataclasses.replace(earlier, defaults=defaults_digest(xp, choices))
        )


def _keep_private(wanted: Wanted, create: bool = False) -> None:
    if wanted.privacy:
        wanted.privacy.close_xp(wanted.xp, wanted.composed, wanted.resources, create)


def create_xp(project: Project, wanted: Wanted) -> None:
    composed, found = wanted.composed, wanted.xp.stored_identity()
    is_doras = found is not None and not found.digest
    if wanted.own and not is_doras:
        return
    overrides = project.entry.own_overrides(composed.overrides)
    identity, frozen = Identity(digest_of(wanted), overrides, composed.delta), composed.frozen
    if project.shares_xps_with_dora or is_doras:
        identity.config_file = CONFIG_BESIDE_DORA
    if found and is_doras:
        as_it_ran = wanted.match.as_it_ran if wanted.match and wanted.drift else composed
        frozen = _kept(as_it_ran, wanted.xp.frozen_config() or {})
        if wanted.own:  # Of the hash that it had, only the signature is left.
            identity = dataclasses.replace(
                found, digest=wanted.xp.sig, config_file=CONFIG_BESIDE_DORA
            )
    try:
        project.claim_store()
        _keep_private(wanted, create=True)
        while not wanted.xp.create(identity, frozen):
            wanted.xp = project.store.locate(
                identity.digest
            )  # Another config has just taken these digits.
            _keep_private(wanted, create=True)
    except OSError as error:
        raise OrchError(
            f"The XP folder {wanted.xp.folder} can't be made: {error.strerror}. Set ORCH_DIR to a writable folder."
        ) from None
    if found is None and may_publish(overrides):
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
    frozen, config, resumption = composed.frozen, composed.config, wanted.resumption
    changed_defaults = []
    if task := wanted.task if isinstance(wanted, WantedMode) else None:
        frozen, stored = {}, {}
    elif stored is not None and not accept_drift and xp.has_run():
        frozen = _kept(composed, stored, adds_keys=not (resumption and resumption.keeps_defaults))
        config = _in_scope_of(config, composed.frozen, frozen)
    if resumption and resumption.earlier and stored is not None:
        _record_older_inputs(xp, resumption.earlier, after.spec.choices if after else {})
        accepted = wanted.drift if accept_drift else {}
        changed_defaults = [
            one.cause for one in (*drift_changes(accepted), *added_keys(stored, frozen, accepted))
        ]
    is_as_composed = not wanted.drift or accept_drift
    config = drift.with_frozen(config, frozen)
    config_text = to_yaml(config)
    # What was meant for an attempt that never ran holds for the one that does.
    unused = after.spec if after and not after.heartbeat() else None
    spec = AttemptSpec(
        kind=wanted.kind,
        backend=source.name,
        place=source.place(),
        token=token,
        index=index,
        config=config_text,
        excluded=excluded_values(config, frozen),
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
        store=str(project.store.folder),
        data_keys=project.inputs,
        variables=of_variables(repr(frozen)) if "oc.env:" in config_text else {},
        config_files=wanted.config_files if is_as_composed and frozen == composed.frozen else None,
        may_change=list(resumption.may_change) if resumption else [],
        changed_defaults=changed_defaults or (unused.changed_defaults if unused else []),
        **vars(code),
    )
    _keep_private(wanted)
    attempt = xp.claim(spec, after)
    if attempt and frozen != stored:
        xp.freeze(frozen)
    if attempt and accept_drift:
        wanted.drift = {}
        xp.record_drift({})
    if attempt:
        wanted.cleared = False
    return attempt
