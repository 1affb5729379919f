"""Turning a wanted XP into a folder and a claimed attempt."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ..backends.base import JobSource
from ..config import drift
from ..config.composed import Composed
from ..errors import OrchError
from ..experiment.attempt import Attempt, AttemptSpec
from ..experiment.config import Config, to_yaml
from ..experiment.files import CONFIG_BESIDE_DORA, INPUTS
from ..experiment.frozen_config import excluded_values
from ..experiment.inputs import Inputs
from ..experiment.xp import XP, Identity
from ..project.privacy import may_publish
from ..project.project import Project
from ..project.shared import publish
from ..snapshot.changes import added_keys, drift_changes
from ..snapshot.fingerprints import defaults_digest, of_variables
from ..util import processes, records
from .resuming import CodeVersion
from .wanted import WantedMode, WantedXP


def new_token() -> str:
    """Return a name for a submission."""
    return os.urandom(6).hex()


def _without_excluded(target: Config, config: Config, part: Config) -> Config:
    """Return `target` without the keys that `config` has and its `part` lacks."""
    kept = {key: value for key, value in target.items() if key in part or key not in config}
    for key, value in kept.items():
        if all(isinstance(node, dict) for node in (value, config.get(key), part.get(key))):
            kept[key] = _without_excluded(value, config[key], part[key])
    return kept


def _without_references(stored: Config, changed: Collection[str], prefix: str = "") -> Config:
    """Leave out the changed keys that read a variable.

    The signature holds such a key's value, and the variable may have another by now.
    """
    return {
        key: _without_references(value, changed, f"{prefix}{key}.")
        if isinstance(value, dict)
        else value
        for key, value in stored.items()
        if not (f"{prefix}{key}" in changed and "${oc.env:" in str(value))
    }


def _refreeze(composed: Composed, stored: Config, adds_keys: bool = True) -> Config:
    """Return the frozen config of an XP that has run: its stored values, over today's keys.

    Keys that were added to the defaults since get frozen, and those that were excluded are freed.
    """
    stored_values = _without_references(stored, {key for key, _ in composed.delta})
    stored_values = _without_excluded(stored_values, composed.config, composed.frozen)
    frozen = drift.with_frozen(composed.frozen, stored_values)
    return frozen if adds_keys else _without_excluded(frozen, frozen, stored)


def _keep_private(wanted: WantedXP, create: bool = False) -> None:
    if wanted.privacy:
        wanted.privacy.close_xp(wanted.xp, wanted.composed, wanted.resources, create)


def create_xp(project: Project, wanted: WantedXP) -> None:
    """Make the XP's folder, or add orch's records to one that Dora made."""
    composed, existing = wanted.composed, wanted.xp.stored_identity()
    is_doras = existing is not None and not existing.digest
    if wanted.own and not is_doras:
        return
    owner = project.for_xp(composed.overrides)
    overrides = owner.entry.own_overrides(composed.overrides)
    identity, frozen = Identity(wanted.digest, overrides, composed.delta), composed.frozen
    if existing and is_doras:
        as_it_ran = wanted.match.as_it_ran if wanted.match and wanted.drift else composed
        frozen = _refreeze(as_it_ran, wanted.xp.frozen_config() or {})
        if wanted.own:  # Of the hash that it had, only the signature is left.
            identity = dataclasses.replace(existing, digest=wanted.sig)
    if owner.shares_xps_with_dora or is_doras:
        identity.config_file = CONFIG_BESIDE_DORA
    try:
        project.claim_store()
        _keep_private(wanted, create=True)
        while not wanted.xp.create(identity, frozen):  # Another config has just taken these digits.
            wanted.xp = project.store.locate(identity.digest)
            _keep_private(wanted, create=True)
    except OSError as error:
        raise OrchError(
            f"The XP folder {wanted.xp.folder} can't be made: {error.strerror}. "
            "Set ORCH_DIR to a writable folder."
        ) from None
    if existing is None and project.shared and may_publish(overrides):
        publish(project, wanted.sig, overrides)


@dataclass
class _AttemptConfig:
    """The config that an attempt runs, and what it means for the XP's frozen config."""

    composed: Composed
    values: Config
    frozen: Config = field(default_factory=dict)
    is_frozen_anew: bool = False
    """`frozen` is not what the XP has stored."""
    changed_defaults: list[str] = field(default_factory=list)


def _config_for(wanted: WantedXP, after: Attempt | None, accept_drift: bool) -> _AttemptConfig:
    """Work out the next attempt's config. An XP that has run keeps its frozen values."""
    composed, resumption = wanted.composed, wanted.resumption
    if wanted.match and wanted.drift and not accept_drift:
        composed = wanted.match.as_it_ran
    config, frozen = composed.config, composed.frozen
    is_unchanged = wanted.xp.is_frozen_as(frozen)
    stored = frozen if is_unchanged else wanted.xp.frozen_config()
    if isinstance(wanted, WantedMode):
        return _AttemptConfig(composed, config)

    if stored is not None and not (is_unchanged or accept_drift) and wanted.xp.has_run():
        keeps_defaults = resumption is not None and resumption.keeps_defaults
        frozen = _refreeze(composed, stored, adds_keys=not keeps_defaults)
        config = _without_excluded(config, composed.frozen, frozen)
    changes = []
    if stored is not None and resumption and resumption.earlier:
        _record_older_inputs(wanted.xp, resumption.earlier, after)
        accepted = wanted.drift if accept_drift else {}
        changes = [*drift_changes(accepted), *added_keys(stored, frozen, accepted)]
    values = drift.with_frozen(config, frozen)
    causes = [change.cause for change in changes]
    return _AttemptConfig(composed, values, frozen, frozen != stored, causes)


def _record_older_inputs(xp: XP, earlier: Inputs, last: Attempt | None) -> None:
    """Give an XP of format 1 the record that its next attempt compares itself with."""
    if not (xp.folder / INPUTS).exists():
        defaults = defaults_digest(xp, last.spec.choices if last else {})
        records.create(xp.folder / INPUTS, dataclasses.replace(earlier, defaults=defaults))


def claim(
    project: Project,
    wanted: WantedXP,
    after: Attempt | None,
    source: JobSource,
    token: str,
    *,
    index: int = 0,
    code: CodeVersion | None = None,
    accept_drift: bool = False,
    avoided: Sequence[str] = (),
    rendezvous: str | None = None,
    grid: str | None = None,
) -> Attempt | None:
    """Claim the XP's next attempt, and return it. None if another launcher was first.

    Args:
        project: The XP's project.
        wanted: The XP, whose folder exists.
        after: The newest attempt that the caller has seen. The claim fails if there is a later one.
        source: The back end that will run it.
        token: The name of its submission.
        index: Its place in that submission.
        code: What it runs. None for the project as it is, with nothing recorded.
        accept_drift: Freeze today's config in the place of the stored one, if the XP has drifted.
        avoided: Nodes to keep the job off.
        rendezvous: Where the ranks of an `orch run` on several machines meet.
        grid: The name of the record of the grid that submits it.
    """
    accept_drift = accept_drift and bool(wanted.drift)
    config = _config_for(wanted, after, accept_drift)
    config_text = to_yaml(config.values)
    code = code or CodeVersion(
        None, None, project.main, project.imports, primary_config=project.primary_config
    )
    owner = project.for_xp(wanted.composed.overrides)
    if owner.program:
        code = dataclasses.replace(code, main=owner.main, imports=owner.imports)
    kept_drift = [] if accept_drift else list(wanted.drift)
    is_as_composed = not kept_drift and config.frozen == config.composed.frozen
    spec = AttemptSpec(
        kind=wanted.kind,
        task=dataclasses.asdict(wanted.task) if isinstance(wanted, WantedMode) else None,
        # Where it runs.
        backend=source.name,
        place=source.place(),
        token=token,
        index=index,
        resources=dict(vars(wanted.resources)),
        avoided=list(avoided),
        array=wanted.array,
        rendezvous=rendezvous,
        # Who launched it, and from where.
        launcher=processes.identify(),
        uid=os.getuid(),
        grid=grid,
        parents=list(wanted.parents),
        project=str(project.root),
        store=str(project.store.folder),
        paths=project.profile.paths,
        scratch=project.profile.scratch,
        # What it runs.
        **vars(code),
        config=config_text,
        excluded=excluded_values(config.values, config.frozen),
        overrides=wanted.composed.overrides,
        choices=config.composed.choices,
        needs_hydra=wanted.composed.needs_hydra,
        hydra_settings=wanted.composed.hydra_settings,
        config_files=wanted.config_files if is_as_composed else None,
        data_keys=project.inputs,
        variables=of_variables(repr(config.frozen)) if "oc.env:" in config_text else {},
        # How that differs from the attempt before.
        cleared=wanted.cleared,
        kept=kept_drift,
        accepted_drift=wanted.drift if accept_drift else {},
        may_change=list(wanted.resumption.may_change) if wanted.resumption else [],
        changed_defaults=config.changed_defaults,
    )
    if after and not after.heartbeat():
        # What was meant for an attempt that never ran holds for the one that does.
        spec.cleared = spec.cleared or after.spec.cleared
        spec.accepted_drift = spec.accepted_drift or after.spec.accepted_drift
        spec.changed_defaults = spec.changed_defaults or after.spec.changed_defaults

    _keep_private(wanted)
    attempt = wanted.xp.claim(spec, after)
    if attempt is None:
        return None
    if config.is_frozen_anew:
        wanted.xp.freeze(config.frozen)
    if accept_drift:
        wanted.drift = {}
        wanted.xp.record_drift({})
    wanted.cleared = False
    return attempt
