"""Judging results against the project as it is now."""

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import BackendError, OrchError, RecordError
from ...experiment.attempt import TRAIN, folder_name
from ...experiment.owners import other_project_of, record_if_mixed
from ...experiment.state import State
from ...experiment.task import TaskRecord
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot import fingerprints
from ...snapshot.changes import AtHand, variable_changes
from ...snapshot.inputs import (
    CODE,
    CURRENT,
    INPUTS,
    KEPT,
    KEY,
    MIXED,
    PARENT,
    Change,
    Finding,
    Inputs,
    Parent,
    config_files_of,
    drift_changes,
    read_inputs,
    without_kept,
)
from ...snapshot.parents import of_parent, parent_xp
from ...text import shorten
from ...util import records
from ..lineage import is_named_in
from ..status import Status
from .cache import cached

if TYPE_CHECKING:
    from .older import Older


@dataclass
class _Changes:
    changes: list[list[str]]


def _unreadable(error: Exception) -> Finding:
    return Finding([Change("record", INPUTS, "", f"what made it is not known: {error}")])


def _has_result(folder: str, number: int) -> bool:
    """Whether an XP has a history, or its latest training completed. A `number` of 0 leaves that one to be found."""
    xp = XP(Path(folder))
    if os.path.exists(xp.history_path):
        return True
    latest = xp.latest()
    exit_record = latest.peek_exit_record() if latest else None
    return exit_record is not None and exit_record.state == State.COMPLETED


class Today:
    """Judges each distinct record once, so it is for one moment."""

    def __init__(self, project: Project) -> None:
        self._project, self._xps = project, f"{project.store.folder}/xps"
        self._by_record: dict[bytes | str, Finding] = {}
        """By its text, and by whatever else stands for it."""
        self.by_defaults: dict[str, list[Change]] = {}
        """How the defaults have changed, for each digest of them that took composing."""
        self._parents: dict[str, Finding] = {}
        self._config_files: dict[str, list[str] | None] = {}

    @cached_property
    def at_hand(self) -> AtHand:
        paths = {}
        with suppress(
            BackendError
        ):  # Slurm, which is down, names the profile. Mapped data is then out of sight.
            paths = self._project.profile.paths
        return AtHand(self._project.root, self._project.store.folder, paths)

    @cached_property
    def _has_flags(self) -> bool:
        return self._project.takes_flags

    @cached_property
    def _may_hold_other_projects(self) -> bool:
        return record_if_mixed(self._project.store.folder) is not None

    @cached_property
    def _older(self) -> "Older":
        from .older import Older

        return Older(self._project)

    def inputs(self, xp: XP) -> Inputs | None:
        return read_inputs(xp.folder) or self._older.inputs(xp)

    def mark(self, statuses: list[Status]) -> list[Status]:
        for status in statuses:
            if status.attempt:
                status.finding = self.judge(status.sig, status.kind, status.attempt.number)
        return statuses

    def judge(
        self, sig: str, kind: str = TRAIN, number: int = 0, digest: str | None = None
    ) -> Finding:
        """Of an XP's training, or of its attempt of another kind. `digest` is that of its record, if known.

        `number` is that of the latest attempt, which for training is looked up if it is not given.
        Paths are text, since this runs for every XP.
        """
        folder = f"{self._xps}/{sig}"
        finding = self._by_record.get(digest) if digest else None
        if finding is None:
            try:
                finding = self._judge_record(folder, kind, number, digest)
            except FileNotFoundError:
                finding = self._judge_older(folder, number) if kind == TRAIN else CURRENT
            except (OSError, RecordError) as error:
                finding = _unreadable(error)
        if not finding.changes or not os.access(f"{folder}/{KEPT}", os.F_OK):
            return finding
        return Finding(without_kept(folder, finding.changes), finding.mixed)

    def _judge_record(self, folder: str, kind: str, number: int, digest: str | None) -> Finding:
        record = folder if kind == TRAIN else f"{folder}/attempts/{folder_name(kind, number)}"
        text = records.read_bytes(f"{record}/{INPUTS}")
        if text not in self._by_record:
            self._by_record[text] = self._judge(read_inputs(record) or Inputs(), XP(Path(folder)))
        if digest:
            self._by_record[digest] = self._by_record[text]
        return self._by_record[text]

    def of_evaluation(self, sig: str, done: TaskRecord) -> list[str]:
        """What has changed under a result of `orch eval`. Code that training ran too is the XP's own affair."""
        with suppress(RecordError):
            if done.attempt and (
                inputs := read_inputs(f"{self._xps}/{sig}/attempts/{done.attempt}")
            ):
                trained = read_inputs(f"{self._xps}/{sig}") if done.code == "own" else None
                code = [
                    one
                    for one in self.at_hand.code_changes(inputs)
                    if not (trained and one.name in trained.code)
                ]
                changes = without_kept(
                    f"{self._xps}/{sig}", [*code, *self.at_hand.data_changes(inputs)]
                )
                return [change.cause for change in changes]
        return []

    def _judge_older(self, folder: str, number: int) -> Finding:
        """Of a sweep of format 1, one XP is read whole. It stands for those that ran once and have no parent."""
        from .older import likeness

        with suppress(RecordError):
            attempt = XP(Path(folder)).latest() if self._may_hold_other_projects else None
            if attempt and (other := other_project_of(attempt)):
                return Finding([Change("record", INPUTS, other, f"{other} trained it")])
        try:
            if not _has_result(folder, number):
                return CURRENT
            if read_inputs(folder):  # This host had only cached that it was missing.
                return self._judge_record(folder, TRAIN, number, None)
            spec = first.spec if number == 1 and (first := XP(Path(folder)).latest()) else None
            alike = likeness(spec) if spec and not is_named_in(spec.config) else None
            if alike and alike in self._by_record:
                return self._by_record[alike]
            xp = XP(Path(folder))
            if (inputs := self._older.inputs(xp)) is None:
                return Finding(drift_changes(xp.last_drift()))
            finding = self._judge(inputs, xp)
        except RecordError as error:
            return _unreadable(error)
        if alike:
            self._by_record[alike] = finding
        return finding

    def _judge(self, inputs: Inputs, xp: XP) -> Finding:
        code = list(self.at_hand.code_changes(inputs))
        if (
            inputs.defaults
            and inputs.main != self._project.main
            and self._project.entry.is_configurable
        ):
            code.append(
                Change(
                    CODE,
                    "[tool.orch] main",
                    str(self._project.main),
                    "[tool.orch] main has changed",
                )
            )
        changes = [*code, *self.at_hand.data_changes(inputs), *variable_changes(inputs)]
        changes += self._default_changes(inputs, xp, code)
        if inputs.parent:
            changes += self._parent_changes(inputs.parent)
        for mix in inputs.mixed:
            cause = f"mixed from {mix['since']}, when {', '.join(mix['causes'])}"
            changes.append(Change(MIXED, mix["since"], fingerprints.digest(cause), cause))
        return Finding(changes, inputs.mixed[0]["since"] if inputs.mixed else None)

    def _config_files_now(self, folder: str) -> list[str] | None:
        if folder not in self._config_files:
            self._config_files[folder] = config_files_of(self._project, folder)
        return self._config_files[folder]

    def _default_changes(self, inputs: Inputs, xp: XP, code: list[Change]) -> list[Change]:
        if inputs.defaults is None or self._has_flags:  # Those of argparse are code.
            return []
        digest = inputs.defaults
        if digest not in self.by_defaults:
            try:
                files = self._config_files_now(self._config_folder(inputs))
                if files and files == inputs.config_files:
                    return []
                key, compose = (
                    (str(self._project.root), digest, files, code),
                    partial(self._compose, digest, xp),
                )
                found = cached(key, _Changes, compose) if files else compose()
                self.by_defaults[digest] = [Change(*change) for change in found.changes]
            except OrchError as error:
                cause = f"today's defaults can't be read: {shorten(str(error), 200)}"
                self.by_defaults[digest] = [Change(KEY, "", fingerprints.digest(cause), cause)]
        return self.by_defaults[digest]

    def _compose(self, digest: str, xp: XP) -> _Changes:
        if threading.current_thread() is threading.main_thread():
            from .defaults import default_changes

            changes = default_changes(self._project.composer(), xp)
        else:
            from .apart import default_changes_of_all

            self.by_defaults |= default_changes_of_all(self._project)
            if digest not in self.by_defaults:
                raise OrchError("the config files changed while they were read")
            changes = self.by_defaults[digest]
        return _Changes([list(change) for change in changes])

    def _config_folder(self, inputs: Inputs) -> str:
        return self._project.config_folder(inputs.config_files[0] if inputs.config_files else None)

    def _parent_changes(self, parent: Parent) -> Iterator[Change]:
        """A parent that has been deleted is not known to differ."""
        source = Path(self._xps, parent["source"])
        xp = parent_xp(source)
        is_here = str(xp.folder.parent) == self._xps
        label = xp.sig if is_here else str(source)
        if not os.path.isdir(xp.folder):
            return
        now = of_parent(source)
        if (
            now is None and source != xp.folder
        ):  # Retention has taken the checkpoint, which is no change.
            training = (fingerprints.of_checkpoint(xp.folder) or "").partition(" ")[0]
            now = (
                parent["checkpoint"]
                if str(parent["checkpoint"]).startswith(f"{training} ")
                else None
            )
        if now != parent["checkpoint"]:
            yield Change(PARENT, label, now or "", f"its parent {label} has been trained since")
        elif is_here and (finding := self._of_parent(xp.sig)).changes:
            reasons = fingerprints.digest(ascii([change[:3] for change in finding.changes]))
            yield Change(PARENT, label, reasons, f"its parent {label} is stale")

    def _of_parent(self, sig: str) -> Finding:
        if sig not in self._parents:
            self._parents[sig] = CURRENT  # A chain may go round in a circle.
            with suppress(RecursionError):
                self._parents[sig] = self.judge(sig)
        return self._parents[sig]
