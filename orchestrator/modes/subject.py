"""Whose weights a mode uses: an XP's, or those of a checkpoint that may be anywhere."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ..config.answers import with_stored_answers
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
    """The weights that a mode works on, with their config."""

    xp: XP
    """Where attempts and results go. For weights from elsewhere, an XP that stands in for them."""
    source: Path
    """A checkpoint, or an XP's folder for its newest."""
    manifest: Manifest
    config: Config
    has_main: bool
    """The project's own `main` built the solver, so only the checkpoint knows its class."""
    stand_in: Identity | None = None
    """The identity of the XP that stands in, which may not exist yet."""
    stand_in_config: Config = field(default_factory=dict)

    @property
    def label(self) -> str:
        """Its name in messages."""
        return f"XP {self.xp.sig}" if self.source == self.xp.folder else str(self.source)

    @property
    def picked_step(self) -> int | None:
        """The step, if one of the XP's checkpoints was named."""
        return None if self.stand_in or self.source == self.xp.folder else self.manifest.step

    def choose_weights(self, asked: str | None) -> str:
        """The weights to use: those asked for, or else those that `continue_from` would take.

        This is told without torch. The checkpoint has the last word when it is loaded.
        """
        if asked not in (*WEIGHTS, None):
            hint = did_you_mean(str(asked), WEIGHTS)
            raise UsageError(
                f"--weights is {shorten(str(asked))!r}, but must be best, ema or last.{hint}"
            )
        has_best = self.manifest.best_epoch is not None
        has_ema = dict(leaves(self.config)).get("optim.ema.use")
        exists = {"best": has_best, "ema": has_ema, "last": True}
        available = [name for name in WEIGHTS if exists[name]]
        if asked and asked not in available:
            raise no_such_weights(self.label, asked, available)
        if not asked and not has_best:
            say(f"note: {_lacks(self.label, 'best')}, so this is with --weights {available[0]}.")
        return asked or available[0]

    def create_stand_in(self) -> None:
        """Create the XP that holds the results, if the weights are from elsewhere."""
        if self.stand_in:
            self.xp.create(self.stand_in, self.stand_in_config)


def _lacks(label: str, weights: str) -> str:
    if weights == "best":
        return f"{label} has no best weights, since no validation has given a finite result"
    return f"{label} has no EMA weights, since it trained without optim.ema.use"


def no_such_weights(label: str, weights: str, available: list[str]) -> UsageError:
    """The error for weights that a checkpoint lacks."""
    flags = " or ".join(f"--weights {name}" for name in available)
    return UsageError(f"{_lacks(label, weights)}. Use {flags}.")


def _newest_checkpoint(source: Path) -> tuple[Path, Manifest] | None:
    """The newest readable checkpoint. An XP that is training may delete those just listed."""
    while listed := checkpoints_at(source):
        for path in listed:
            try:
                return path, read_manifest(path)
            except NewerFormat:
                raise
            except RecordError as error:
                damage = error
        if checkpoints_at(source) == listed:
            raise OrchError(
                f"The checkpoint {listed[-1]} is damaged: {damage}. Restore it, or copy it again."
            )
    return None


def _no_checkpoint(xp: XP, project: Project) -> UsageError:
    latest = xp.latest()
    entry = latest.spec.entry if latest else project.entry
    if entry.runs_solver:
        return UsageError(
            f"XP {xp.sig} has no checkpoint yet, so it has no weights. "
            f"`orch info {xp.sig}` tells its state."
        )
    return UsageError(
        f"XP {xp.sig} has no checkpoint of an orchestrator.Solver: its project trains with a "
        "`main` of its own, so orch doesn't know how to build its model. Have `main` run a "
        "subclass of orchestrator.Solver, or use the project's own code on the XP."
    )


def _config_in(checkpoint: Path, project: Project, trusted: Config) -> Config:
    """A checkpoint's config. It may name only code that the project or `trusted` names too."""
    path = checkpoint / CONFIG
    try:
        config = from_yaml(read_checked(path))
    except FileNotFoundError:
        message = f"{checkpoint} has no {CONFIG}. Copy the checkpoint's whole folder."
        raise UsageError(message) from None
    if not isinstance(config, dict):
        raise RecordError(f"{path} can't be read: it is not a mapping")
    return without_foreign_code(config, path, project, trusted)


def _subject_of_xp(xp: XP, source: Path, project: Project, code: str) -> Subject:
    newest = _newest_checkpoint(source)
    if newest is None:
        raise _no_checkpoint(xp, project)
    _, manifest = newest
    config = stored_config(xp, project, code)
    if source != xp.folder:  # The XP may have accepted other defaults since.
        config = with_stored_answers(overlay(config, _config_in(source, project, config)), xp)
    latest = xp.latest()
    has_main = latest is not None and not latest.spec.entry.runs_solver
    return Subject(xp, source, manifest, for_reading(config), has_main)


def _defaults_outside_signature(project: Project) -> Config:
    """The project's defaults for what a checkpoint's config leaves out, such as the device."""
    if not project.composes_without_torch:
        return {}
    composer = project.composer()
    defaults: Config = {}
    for key, value in leaves(composer.compose([]).config):
        if composer.excludes(key):
            for part in reversed(key.split(".")):
                value = {part: value}
            defaults = overlay(defaults, value)
    return defaults


def _subject_from_elsewhere(source: Path, project: Project) -> Subject:
    newest = _newest_checkpoint(source)
    if newest is None:
        raise UsageError(
            f"{source} is not a checkpoint of orch, or an XP that has one. Give a signature, or a "
            "folder such as outputs/xps/SIG/checkpoints/001-00004-step160."
        )
    checkpoint, manifest = newest
    stored = _config_in(checkpoint, project, {})
    config = for_reading(overlay(_defaults_outside_signature(project), stored))
    content = manifest.files if checkpoint == source else manifest.lineage
    digest = hashlib.sha1(repr((str(source), content)).encode()).hexdigest()
    overrides = to_overrides({"continue_from": source}, ())
    identity = Identity(digest, overrides, [["checkpoint", str(source)]])
    has_main = not project.entry.runs_solver
    xp = project.store.locate(digest)
    return Subject(xp, source, manifest, config, has_main, identity, stored)


def _is_signature(word: str) -> bool:
    """Whether a word is meant as a signature, even if it names a folder here."""
    if not re.fullmatch(r"\w*", word):
        return False
    path = Path(word)
    if not (word and os.path.isdir(path)):
        return True
    return bool(re.fullmatch("[0-9a-fA-F]+", word)) and not checkpoints_at(path)


def _path_of(given: object, project: Project) -> Path:
    """The folder of the XP or the checkpoint that the user has named."""
    given = given.get("sig", given) if isinstance(given, dict) else getattr(given, "folder", given)
    if not isinstance(given, str | os.PathLike):
        raise UsageError(
            f"{shorten(repr(given))} is not a signature or a checkpoint's path. Give one as text."
        )
    text = os.fspath(given).removeprefix("//sig/")
    path = Path(os.path.expanduser(text))
    if isinstance(given, str) and _is_signature(text):
        path = project.store.find(text).folder
    elif not os.path.exists(path):
        siblings = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise UsageError(
            f"{shorten(text, 300)} doesn't exist.{did_you_mean(path.name, siblings)} "
            "Give a signature, or a checkpoint's folder."
        )
    path = path.resolve()
    return path.parent if path.name == CHECKPOINTS else path


def find_subject(given: object, project: Project, code: str) -> Subject:
    """The subject for a signature or its start, a path, a row of `ls`, or a status."""
    path = _path_of(given, project)
    folder = path.parent.parent if path.parent.name == CHECKPOINTS else path
    xp = project.store.xp(folder.name)
    if xp.folder.resolve() != folder:
        return _subject_from_elsewhere(path, project)
    if path == folder and (elsewhere := stands_for(xp)):
        return find_subject(elsewhere, project, code)
    return _subject_of_xp(xp, xp.folder / path.relative_to(folder), project, code)
