"""The XPs that a launch's decisions bring, composed and submitted as they become known."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ..project.project import make_importable
from ..scheduling.launches import Launch, key_of
from ..scheduling.membership import GridRecord, XPKey
from ..scheduling.reconciler import Reconciler
from ..scheduling.resuming import CodeVersion
from ..scheduling.submit import Submitter
from ..scheduling.wanted import WantedXP
from .pipeline import Pipeline
from .unfolding import Unfolded, unfold


@dataclass
class _LaterReconciler(Reconciler):
    """Submits some XPs of a grid whose record is already up to date."""

    keys: list[XPKey] = field(default_factory=list)

    @property
    def record_name(self) -> str:
        return self.grid_record.grid

    def coming_sigs(self) -> set[str]:
        return {sig for sig, _ in self.keys}


class LaterXPs:
    """Unfolds a launch's pipeline, with the code and the configs of that launch."""

    def __init__(self, submitter: Submitter, launch: Launch, tell: Callable[[str], None]) -> None:
        assert launch.code
        self._submitter, self._launch, self._tell = submitter, launch, tell
        self._project = submitter.project
        self._record = GridRecord(self._project.store, launch.name, lambda question: False, tell)
        self._unfolded: Unfolded | None = None
        submitter.code = CodeVersion(**launch.code)

    @property
    def is_open(self) -> bool:
        """Whether a decision may be still to come."""
        return self._unfolded is None or self._unfolded.is_open

    @property
    def problems(self) -> list[str]:
        return self._unfolded.problems if self._unfolded else []

    def is_promoted(self, label: str) -> bool:
        """Whether this pruned XP is to go on."""
        unfolded, key = self._unfolded, key_of(label)
        return bool(unfolded and key[0] not in unfolded.stays_pruned and key in unfolded.keys)

    def unfold(self) -> list[XPKey]:
        """Make the decisions that are due, submit the XPs that they give, and return those."""
        launch, options = self._launch, self._submitter.options
        self._unfolded = None
        if not launch.is_current():
            return []
        make_importable(self._project.root)  # A search's space may use the project's modules.
        pipeline = Pipeline.load(launch.read_private("pipeline"))
        signed_before = dict(pipeline.signed)
        unfolded = unfold(self._project, pipeline, self._record.grid, accepts_drift=options.redoes)
        if not launch.is_current():
            return []
        self._update_record(unfolded)
        if unfolded.new:
            self._submit(unfolded)
        if pipeline.signed != signed_before:  # Last, so that a kill has them submitted again.
            launch.write_private("pipeline", pipeline.dump())
        self._unfolded = unfolded
        return [wanted.key for wanted in unfolded.new]

    def _update_record(self, unfolded: Unfolded) -> None:
        stored = self._project.store.membership(self._record.grid)
        keys = list(zip(stored.sigs, stored.kinds, strict=True)) if stored else None
        if stored is None or (keys, stored.outlook) != (unfolded.keys, unfolded.outlook):
            self._record.update(unfolded.keys, unfolded.outlook)

    def _submit(self, unfolded: Unfolded) -> None:
        for wanted in unfolded.new:
            wanted.stays_pruned = wanted.sig in unfolded.stays_pruned
            self._name_own_config_folder(wanted)
        options, new = self._submitter.options, list(unfolded.new)
        reconciler = _LaterReconciler(self._project, self._launch.name, new, options)
        reconciler.keys, reconciler.tell = unfolded.keys, self._tell
        reconciler.submitter = self._submitter
        reconciler.apply()

    def _name_own_config_folder(self, wanted: WantedXP) -> None:
        """Have the XP's record name the project's folder of configs, and not the snapshot's."""
        snapshot = self._project.snapshot_folder
        if snapshot and wanted.config_files:
            folder, digest = wanted.config_files
            path = os.path.normpath(self._project.root / folder)
            if path.startswith(str(snapshot)):
                wanted.config_files = [os.path.relpath(path, snapshot), digest]
