"""Checking results against the project as it is now."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ...config.programs import program_in
from ...errors import BackendError, RecordError
from ...experiment import files
from ...experiment.attempt import TRAIN
from ...experiment.inputs import Inputs, Parent, has_kept, inputs_identity, read_inputs
from ...experiment.owners import other_project_of, record_if_mixed
from ...experiment.task import TaskRecord
from ...experiment.xp import XP
from ...project.project import Project
from ...snapshot import fingerprints
from ...snapshot.changes import (
    CODE,
    CURRENT,
    MIXED,
    PARENT,
    CurrentInputs,
    InputChange,
    Staleness,
    drift_changes,
    variable_changes,
    without_kept,
)
from ...snapshot.parents import of_parent, of_result, parent_xp
from ..status import Status
from .defaults import DefaultsChecker

if TYPE_CHECKING:
    from .legacy import LegacyInputs


def _without_record(now: str, cause: str) -> Staleness:
    return Staleness([InputChange("record", files.INPUTS, now, cause)])


class StalenessChecker:
    """Finds what has changed under results. It checks each input once, so it is for one moment."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.defaults = DefaultsChecker(project)
        self._by_record: dict[bytes | str, Staleness] = {}
        """By a record's identity, its digest, or what stands for it in an XP of version 0.1."""
        self._by_parent: dict[str, Staleness] = {}
        self._results: dict[str, str | None] = {}

    @cached_property
    def current(self) -> CurrentInputs:
        paths = {}
        with suppress(BackendError):  # Slurm names the profile. If it is down, data is unmapped.
            paths = self._project.profile.paths
        return CurrentInputs(self._project.root, self._project.store.folder, paths)

    @cached_property
    def _may_hold_other_projects(self) -> bool:
        return record_if_mixed(self._project.store.folder) is not None

    @cached_property
    def _legacy(self) -> "LegacyInputs":
        from .legacy import LegacyInputs  # Most commands meet no XP of version 0.1.

        return LegacyInputs(self._project)

    def inputs(self, xp: XP) -> Inputs | None:
        """Return what an XP's results were made from, if that is recorded or can be inferred."""
        return read_inputs(xp.folder) or self._legacy.inputs(xp)

    def mark(self, statuses: list[Status]) -> list[Status]:
        """Set the staleness of each status that has an attempt, and return the list."""
        for status in statuses:
            if status.attempt:
                status.staleness = self.check(status.xp, status.kind, status.attempt.number)
        return statuses

    def check(
        self, xp: XP, kind: str = TRAIN, number: int = 0, digest: str | None = None
    ) -> Staleness:
        """Return what has changed under an XP's training, or under an attempt of another kind.

        Args:
            number: That of the newest attempt. For training, 0 has it looked up if needed.
            digest: `ExitRecord.inputs`, which spares reading a record like one already checked.
        """
        staleness = self._by_record.get(digest) if digest else None
        if staleness is None:
            try:
                staleness = self._check_record(xp, kind, number, digest)
                if staleness is None:
                    staleness = self._check_unrecorded(xp, number) if kind == TRAIN else CURRENT
            except (OSError, RecordError) as error:
                staleness = _without_record("", f"what made it is not known: {error}")
        if staleness.changes and has_kept(xp.folder):
            return Staleness(without_kept(xp.folder, staleness.changes), staleness.mixed)
        return staleness

    def of_evaluation(self, xp: XP, done: TaskRecord) -> list[str]:
        """Return what has changed under a result of `orch eval`, in words.

        If it ran the XP's own code, changes to that code are the XP's affair, and are left out.
        """
        if not done.attempt:
            return []
        with suppress(RecordError):
            inputs = read_inputs(xp.folder / files.ATTEMPTS / done.attempt) or Inputs()
            trained = read_inputs(xp.folder) if done.code == "own" else None
            changes = [
                change
                for change in self.current.code_changes(inputs)
                if not (trained and change.name in trained.code)
            ]
            changes += self.current.data_changes(inputs)
            return [change.cause for change in without_kept(xp.folder, changes)]
        return []

    def _check_record(self, xp: XP, kind: str, number: int, digest: str | None) -> Staleness | None:
        """Check the stored record of inputs. None if there is none."""
        folder = xp.folder if kind == TRAIN else xp.attempt_folder(kind, number)
        identity = inputs_identity(folder)
        if identity is None:
            return None
        if identity not in self._by_record:
            self._by_record[identity] = self._compare(read_inputs(folder) or Inputs(), xp)
        if digest:
            self._by_record[digest] = self._by_record[identity]
        return self._by_record[identity]

    def _check_unrecorded(self, xp: XP, number: int) -> Staleness:
        """Check an XP without a record of inputs: one that is queued, of version 0.1, or Dora's."""
        with suppress(RecordError):
            latest = xp.latest() if self._may_hold_other_projects else None
            if latest and (other := other_project_of(latest)):
                return _without_record(other, f"{other} trained it")
        if not xp.has_result(number):
            return CURRENT
        if inputs := read_inputs(xp.folder):  # This host had only cached that it was missing.
            return self._compare(inputs, xp)
        likeness = self._legacy.likeness(xp)
        if likeness in self._by_record:
            return self._by_record[likeness]
        inputs = self._legacy.inputs(xp)
        if inputs is None:
            return Staleness(drift_changes(xp.last_drift()))
        self._by_record[likeness] = self._compare(inputs, xp)
        return self._by_record[likeness]

    def _compare(self, inputs: Inputs, xp: XP) -> Staleness:
        project, code = self._project, list(self.current.code_changes(inputs))
        has_other_main = inputs.main != project.main and not program_in(xp.identity.overrides)
        if inputs.defaults and has_other_main and project.entry.is_configurable:
            setting = "[tool.orch] main"
            code.append(InputChange(CODE, setting, str(project.main), f"{setting} has changed"))
        changes = [*code, *self.current.data_changes(inputs), *variable_changes(inputs)]
        changes += self.defaults.changes(inputs, xp, code)
        if inputs.parent:
            changes += self._parent_changes(inputs.parent)
        told = {change.name for change in changes if change.kind == PARENT}
        for sig in sorted(inputs.needed.keys() - told):
            changes += self._changes_of_needed(project.store.xp(sig), inputs.needed[sig])
        for mix in inputs.mixed:
            cause = f"mixed from {mix['since']}, when {', '.join(mix['causes'])}"
            changes.append(InputChange(MIXED, mix["since"], fingerprints.digest(cause), cause))
        return Staleness(changes, inputs.mixed[0]["since"] if inputs.mixed else None)

    def _parent_changes(self, parent: Parent) -> Iterator[InputChange]:
        """Yield how a parent has changed. One that has been deleted is not known to differ."""
        xps = self._project.store.folder / "xps"
        source = Path(xps, parent["source"])
        xp = parent_xp(source)
        if not os.path.isdir(xp.folder):
            return
        is_here = xp.folder.parent == xps
        label = xp.sig if is_here else str(source)
        now = of_parent(source)
        if now is None and source != xp.folder:
            # Retention has taken the checkpoint. That is no change, unless training began anew.
            lineage = fingerprints.training_of(xp.folder)
            if str(parent["checkpoint"]).startswith(f"{lineage} "):
                now = parent["checkpoint"]
        if now != parent["checkpoint"]:
            cause = f"its parent {label} has been trained since"
            yield InputChange(PARENT, label, now or "", cause)
        elif is_here:
            yield from self._inherited_changes(xp)

    def _changes_of_needed(self, xp: XP, result: str | None) -> Iterator[InputChange]:
        """Yield how an XP has changed that had to complete first, unless it has been deleted."""
        if not os.path.isdir(xp.folder):
            return
        if xp.sig not in self._results:
            self._results[xp.sig] = of_result(xp)
        now = self._results[xp.sig]
        if now != result:
            yield InputChange(PARENT, xp.sig, now or "", f"its parent {xp.sig} has run again since")
        else:
            yield from self._inherited_changes(xp)

    def _inherited_changes(self, parent: XP) -> Iterator[InputChange]:
        if changes := self._check_parent(parent).changes:
            reasons = fingerprints.digest(ascii([change[:3] for change in changes]))
            yield InputChange(PARENT, parent.sig, reasons, f"its parent {parent.sig} is stale")

    def _check_parent(self, xp: XP) -> Staleness:
        if xp.sig not in self._by_parent:
            self._by_parent[xp.sig] = CURRENT  # A chain may go round in a circle.
            with suppress(RecursionError):
                self._by_parent[xp.sig] = self.check(xp)
        return self._by_parent[xp.sig]
