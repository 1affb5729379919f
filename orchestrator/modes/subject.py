"""Whose weights a mode uses: an XP's, or those of a checkpoint that may be anywhere."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..config.foreign import without_foreign_code
from ..config.overrides import to_overrides
from ..config.stored import for_reading, stored_config
from ..errors import NewerFormat, OrchError, RecordError, UsageError, did_you_mean
from ..experiment.checkpoints import Manifest, checkpoints_at, read_manifest
from ..experiment.config import Config, from_yaml, leaves, overlay, read_checked
from ..experiment.files import CHECKPOINTS, CONFIG
from ..experiment.task import WEIGHTS
from ..experiment.xp import XP, Identity
from ..project.project import Project
from ..snapshot.parents import stands_for
from ..text import say, shorten


@dataclass
class Subject:
    xp: XP
    """Where attempts and results go. For weights from elsewhere, an XP that stands for them, and may not exist yet."""
    source: Path
    manifest: Manifest
    config: Config
    has_main: bool
    """The project's own `main` built the solver, so only the checkpoint knows which."""
    stand_in: Identity | None = None
    frozen: Config = field(default_factory=dict)
    """The stand-in's config."""

    @property
    def label(self) -> str:
        return f"XP {self.xp.sig}" if self.source == self.xp.folder else str(self.source)

    @property
    def picked_step(self) -> int | None:
        """The step, if one of the XP's checkpoints was named."""
        return None if self.stand_in or self.source == self.xp.folder else self.manifest.step

    def choose(self, weights: str | None) -> str:
        """By default those that `continue_from` takes. This is told without torch: the checkpoint has the last word."""
        if weights not in (*WEIGHTS, None):
            hint = did_you_mean(str(weights), WEIGHTS)
            raise UsageError(
                f"--weights is {shorten(str(weights))!r}, but must be best, ema or last.{hint}"
            )
        use_ema = dict(leaves(self.config)).get("optim.ema.use")
        has = {"best": self.manifest.best_epoch is not None, "ema": bool(use_ema), "last": True}
        there = [name for name in has if has[name]]
        if weights is None and not has["best"]:
            say(f"note: {_lacks(self.label, 'best')}, so this is with --weights {there[0]}.")
        if weights and not has[weights]:
            raise no_such_weights(self.label, weights, there)
        return weights or there[0]

    def create(self) -> None:
        if self.stand_in:
            self.xp.create(self.stand_in, self.frozen)


def _lacks(label: str, weights: str) -> str:
    why = (
        "no validation has given a finite result"
        if weights == "best"
        else "it trained without optim.ema.use"
    )
    return f"{label} has no {weights.replace('ema', 'EMA')} weights, since {why}"


def no_such_weights(label: str, weights: str, others: list[str]) -> UsageError:
    return UsageError(
        f"{_lacks(label, weights)}. Use {' or '.join(f'--weights {other}' for other in others)}."
    )


def _newest(source: Path) -> tuple[Path, Manifest] | None:
    """An XP that is training may delete the checkpoints that were just listed."""
    while found := checkpoints_at(source):
        for path in found:
            try:
                return path, read_manifest(path)
            except NewerFormat:
                raise
            except RecordError as error:
                damage = error
        if checkpoints_at(source) == found:
            raise OrchError(
                f"The checkpoint {found[-1]} is damaged: {damage}. Restore it, or copy it again."
            )
    return None


def _without_checkpoint(xp: XP, project: Project) -> UsageError:
    latest = xp.latest()
    if not (latest.spec.entry if latest else project.entry).runs_solver:
        return UsageError(
            f"XP {xp.sig} has no checkpoint of an orchestrator.Solver: its project trains with a `main` of its own, "
            "so orch doesn't know how to build its model. Have `main` run a subclass of orchestrator.Solver, or use "
            "the project's own code on the XP."
        )
    return UsageError(
        f"XP {xp.sig} has no checkpoint yet, so it has no weights. `orch info {xp.sig}` tells its state."
    )


def _config_in(checkpoint: Path, project: Project, own: Config) -> Config:
    try:
        config = from_yaml(read_checked(checkpoint / CONFIG))
    except FileNotFoundError:
        raise UsageError(
            f"{checkpoint} has no {CONFIG}. Copy the checkpoint's whole folder."
        ) from None
    if not isinstance(config, dict):
        raise RecordError(f"{checkpoint / CONFIG} can't be read: it is not a mapping")
    return without_foreign_code(config, checkpoint / CONFIG, project, own)


def _of_xp(xp: XP, source: Path, project: Project, code: str) -> Subject:
    if (newest := _newest(source)) is None:
        raise _without_checkpoint(xp, project)
    latest = xp.latest()
    config = stored_config(xp, project, code)
    if source != xp.folder:  # The XP may have accepted other defaults since.
        config = overlay(config, _config_in(source, project, config))
    return Subject(
        xp,
        source,
        newest[1],
        for_reading(config),
        bool(latest and not latest.spec.entry.runs_solver),
    )


def _outside_signature(project: Project) -> Config:
    """The project's defaults for what a checkpoint's config leaves out, such as the device."""
    if not project.composes_without_torch:
        return {}
    composer, kept = project.composer(), Config()
    for key, value in leaves(composer.compose([]).config):
        if composer.excludes(key):
            for part in reversed(key.split(".")):
                value = {part: value}
            kept = overlay(kept, value)
    return kept


def _from_elsewhere(source: Path, project: Project) -> Subject:
    if (newest := _newest(source)) is None:
        raise UsageError(
            f"{source} is not a checkpoint of orch, or an XP that has one. Give a signature, or a folder such as "
            "outputs/xps/SIG/checkpoints/001-00004-step160."
        )
    checkpoint, manifest = newest
    frozen = _config_in(checkpoint, project, {})
    config = for_reading(overlay(_outside_signature(project), frozen))
    content = manifest.files if checkpoint == source else manifest.lineage
    digest = hashlib.sha1(repr((str(source), content)).encode()).hexdigest()
    identity = Identity(
        digest, to_overrides({"continue_from": source}, ()), [["checkpoint", str(source)]]
    )
    return Subject(
        project.store.locate(digest),
        source,
        manifest,
        config,
        not project.entry.runs_solver,
        identity,
        frozen,
    )


def find_subject(given: object, project: Project, code: str) -> Subject:
    """From a signature or its start, a path, a listing's row, or anything with a `folder`, such as a status."""
    given = given.get("sig", given) if isinstance(given, dict) else getattr(given, "folder", given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"{shorten(repr(given))} is not a signature or a checkpoint's path. Give one as text."
        )
    text, store = os.fspath(given).removeprefix("//sig/"), project.store
    path = Path(os.path.expanduser(text))
    is_word = isinstance(given, str) and re.fullmatch(r"\w*", text)
    if is_word and not (
        text and os.path.isdir(path) and (checkpoints_at(path) or not _is_hex(text))
    ):
        path = store.find(text).folder
    elif not os.path.exists(path):
        near = did_you_mean(
            path.name, os.listdir(path.parent) if os.path.isdir(path.parent) else []
        )
        raise UsageError(
            f"{shorten(text, 300)} doesn't exist.{near} Give a signature, or a checkpoint's folder."
        )
    path = path.resolve()
    path = path.parent if path.name == CHECKPOINTS else path
    folder = path.parent.parent if path.parent.name == CHECKPOINTS else path
    xp = store.xp(folder.name)
    if xp.folder.resolve() != folder:
        return _from_elsewhere(path, project)
    if path == folder and (elsewhere := stands_for(xp)):
        return find_subject(elsewhere, project, code)
    return _of_xp(xp, xp.folder / path.relative_to(folder), project, code)


def _is_hex(text: str) -> bool:
    return bool(re.fullmatch("[0-9a-fA-F]+", text))
