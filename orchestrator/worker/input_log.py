"""Recording the code, data and parent that an attempt uses. Only rank 0 does so."""

import dataclasses
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.hydra_section import as_in_attempt
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.config import Config
from ..experiment.files import CHECKPOINTS, INPUTS
from ..experiment.inputs import Inputs, Parent, read_inputs
from ..experiment.reasons import Reason
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot import fingerprints
from ..snapshot.changes import CurrentInputs
from ..snapshot.fingerprints import defaults_digest
from ..snapshot.parents import of_parent, of_result, parent_of_main, parent_source
from ..util import records
from .data_log import DataLog, paths_in
from .earlier_work import EarlierWork
from .exits import RunFailure
from .reads import ReadTracker

UPDATE_SECONDS = 1.0
SETTLED_UPDATE_SECONDS = 10.0
"""Between updates once training has begun, when new imports and data are rare."""


class InputLog:
    """Keeps two `inputs.json` up to date, from a thread of its own.

    The attempt's says what it has used. The XP's, which only training writes, says what the results
    were made from: the attempt's inputs, merged with those of the earlier work that it resumes.

    Args:
        attempt: The running attempt.
        reads: What its processes read.
        report: The fields of its next heartbeat, which tell when training has begun.
    """

    _earlier: EarlierWork

    def __init__(self, attempt: Attempt, reads: ReadTracker, report: dict[str, Any]) -> None:
        self._attempt = attempt
        self._spec = spec = attempt.spec
        self._reads = reads
        self._report = report
        self._xp = XP(attempt.xp_folder)
        store = Store.of(self._xp)
        code = store.snapshot(spec.code) if spec.code else None
        self._current = CurrentInputs(Path(spec.project), store.folder, spec.paths, code)
        self._data = DataLog(reads, self._current)
        self._own = Inputs(
            variables=spec.variables, config_files=spec.config_files, snapshot=spec.code
        )
        self._written: dict[Path, Inputs] = {}
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="orch-inputs", daemon=True)

    def begin(self, config: Config) -> None:
        """Write the first records, once the user's code is imported and before it is called."""
        self.note_named_data(config)
        is_training = self._spec.kind == TRAIN
        self._earlier = EarlierWork(self._attempt, self._read_xp_record() if is_training else None)
        if is_training:
            self._own.defaults = defaults_digest(
                self._xp, self._spec.choices, self._spec.hydra_settings
            )
            self._own.main = self._spec.main
        if self._earlier.record and self._spec.entry.saved_work(self._xp):
            self._carry_on(self._spec.changed_defaults)
        store = Store.of(self._xp)
        self._own.needed = {sig: of_result(store.xp(sig)) for sig in sorted(self._spec.needed_sigs)}
        if self._spec.entry.loads_parent_itself:
            self._note_parent_named_in(config)
        self.check()
        self._thread.start()

    def note_named_data(self, config: Config) -> None:
        """Note the paths under the keys that lead to data, as far as they resolve by now."""
        config = as_in_attempt(config, self._attempt)
        for key in ("datasource", *self._spec.data_keys):
            for path in paths_in(config, key):
                self._reads.note_data(path)

    def check(self) -> None:
        """Update the records, and fail if the attempt would mix other inputs into saved work."""
        self._update()
        if self._earlier.refused:
            causes = ", ".join(change.cause for change in self._earlier.refused)
            raise RunFailure(
                Reason.DRIFT,
                f"XP {self._xp.sig} was left as it is, since going on would mix two experiments: "
                f"{causes}.",
            )

    def note_parent(self, source: Path, checkpoint: Path) -> None:
        """Record the checkpoint that a solver has loaded for `continue_from` or `resume_from`."""
        loaded = fingerprints.of_checkpoint(checkpoint)
        self._own.parent = Parent(source=parent_source(source, self._xp), checkpoint=loaded)
        self._update()

    def finish(self, has_completed: bool) -> None:
        """Write the last records. An attempt that added no results leaves the XP's as it was."""
        if self._thread.ident is None:  # It never began.
            return
        self._finished.set()
        self._thread.join()
        with suppress(OSError, RecordError):  # As on a full disk, where how it ended matters more.
            self._update(is_last=True)
            if self._has_made_nothing(has_completed):
                self._restore_xp_record()

    @property
    def digest(self) -> str | None:
        """The digest of the XP's record as this attempt leaves it."""
        record = self._written.get(self._xp.folder)
        return fingerprints.digest(ascii(record)) if record else None

    def _note_parent_named_in(self, config: Config) -> None:
        named = parent_of_main(config, Store.of(self._xp))
        if named and not self._earlier.carried.parent:
            _, parent = named
            self._own.parent = Parent(source=parent.sig, checkpoint=of_parent(parent.folder))

    def _carry_on(self, changed_defaults: list[str]) -> None:
        self._earlier.carry_on(self._own, self._current, changed_defaults)
        for name in self._earlier.carried.data:
            self._reads.note_data(name)

    def _has_made_nothing(self, has_completed: bool) -> bool:
        if self._spec.kind != TRAIN or self._earlier.refused or self._spec.changed_defaults:
            return False
        is_saving = any((self._xp.folder / CHECKPOINTS).glob(".*"))
        is_first_result = has_completed and not self._earlier.has_results
        return not (is_saving or is_first_result or self._earlier.has_changed())

    def _restore_xp_record(self) -> None:
        if self._earlier.has_results:
            self._write(self._attempt.folder, dataclasses.replace(self._own, made_nothing=True))
        if self._earlier.record:
            self._write(self._xp.folder, self._earlier.record)
        elif not self._attempt.is_superseded():
            (self._xp.folder / INPUTS).unlink()
            del self._written[self._xp.folder]

    def _read_xp_record(self) -> Inputs | None:
        with suppress(RecordError):
            return read_inputs(self._xp.folder)
        return None

    def _write(self, folder: Path, inputs: Inputs) -> None:
        code, data = dict(sorted(inputs.code.items())), dict(sorted(inputs.data.items()))
        inputs = dataclasses.replace(inputs, code=code, data=data)
        if self._written.get(folder) != inputs and not self._attempt.is_superseded():
            records.write(folder / INPUTS, inputs)
            self._written[folder] = inputs

    def _update_attempt_record(self, is_last: bool) -> None:
        for name, source in self._reads.new_sources():
            self._own.code[name] = self._earlier.fingerprint(name, source)
            if self._spec.code_copy and source != self._current.source(name):
                self._own.snapshot = None  # The project was edited between copy and import.
        has_stepped = self._report.get("step") != self._report.get("first_step")
        has_begun = has_stepped or self._data.is_settled or self._earlier.has_changed()
        self._own.data = self._data.update(self._earlier.carried.data, has_begun, is_last)
        self._write(self._attempt.folder, self._own)

    def _update_xp_record(self) -> None:
        written = self._written.get(self._xp.folder)
        on_disk = self._read_xp_record() if written else None
        if on_disk and on_disk != written:  # It came back from the mirror, with a checkpoint.
            self._written[self._xp.folder] = on_disk
            self._earlier = EarlierWork(self._attempt, on_disk)
            self._carry_on(["its defaults have changed"])
        if not self._earlier.refused:
            self._write(self._xp.folder, self._earlier.merged_with(self._own))

    def _update(self, is_last: bool = False) -> None:
        with self._lock:
            self._update_attempt_record(is_last)
            if self._spec.kind == TRAIN:
                self._update_xp_record()

    def _keep_up(self) -> None:
        while not self._finished.wait(
            SETTLED_UPDATE_SECONDS if self._data.is_settled else UPDATE_SECONDS
        ):
            with suppress(OSError, RecordError):  # A passing fault must not end the run.
                self._update()
