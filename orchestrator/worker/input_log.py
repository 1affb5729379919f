"""Recording what an attempt uses, and keeping other inputs out of a history that it goes on with. On rank 0."""

import dataclasses
import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.checkpoints import list_checkpoints
from ..experiment.config import Config
from ..experiment.files import CHECKPOINTS, HISTORY
from ..experiment.reasons import Reason
from ..experiment.store import Store
from ..experiment.xp import XP
from ..snapshot import fingerprints
from ..snapshot.changes import AtHand, variable_changes
from ..snapshot.defaults import defaults_digest
from ..snapshot.inputs import (
    DEFAULT,
    INPUTS,
    Change,
    Inputs,
    Mix,
    Parent,
    read_inputs,
    without_kept,
)
from ..snapshot.parents import of_parent, parent_of_main, parent_source
from ..util import records
from .data_log import DataLog
from .exits import RunFailure
from .reads import Reads

logger = logging.getLogger(__name__)

LOOK_SECONDS = 1.0
IDLE_SECONDS = 10.0
"""Between looks once training has begun, when new imports and data are rare."""


class InputLog:
    """Keeps two records up to date, from a thread of its own: that of the attempt, and in training that of the XP."""

    def __init__(self, attempt: Attempt, reads: Reads, report: dict[str, Any]) -> None:
        spec = attempt.spec
        self._attempt, self._spec, self._reads, self._report = attempt, spec, reads, report
        self._xp = XP(attempt.xp_folder)
        store = Store.of(self._xp)
        code = store.snapshot(spec.code) if spec.code else None
        self._at_hand = AtHand(Path(spec.project), store.folder, spec.paths, code)
        self._own = Inputs(
            variables=spec.variables, config_files=spec.config_files, snapshot=spec.code
        )
        self._earlier: Inputs | None = None
        """The XP's record as this attempt found it, and in `_carried`, what of it holds for the work to come."""
        self._carried = Inputs()
        self._results: object = None
        self._first_epoch: str | None = None
        """Of the history that a `main` is about to mix."""
        self._refused: list[Change] = []
        self._stored: dict[Path, Inputs] = {}
        self._data = DataLog(reads, self._at_hand)
        self._lock, self._finished = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="orch-inputs", daemon=True)

    def begin(self, config: Config) -> None:
        """Once the entry is imported, and before it is called."""
        self._data.note_keys(config, ["datasource", *self._spec.data_keys])
        self._results = self._results_now()
        if self._spec.kind == TRAIN:
            self._own.defaults = defaults_digest(self._xp, self._spec.choices)
            self._go_on_from(self._xps_record(), self._spec.changed_defaults)
            self._own.main = self._spec.main
        named = (
            parent_of_main(config, Store.of(self._xp))
            if self._spec.entry.loads_parent_itself
            else None
        )
        if named and not self._carried.parent:
            self._own.parent = Parent(source=named[1].sig, checkpoint=of_parent(named[1].folder))
        self.check()
        self._thread.start()

    def check(self) -> None:
        """Bring the records up to date. Fails if the XP has unfinished work of other inputs, and nobody said to mix."""
        self._update()
        if self._refused:
            raise RunFailure(
                Reason.DRIFT,
                f"XP {self._xp.sig} was left as it is, since going on would mix two experiments: "
                f"{', '.join(change.cause for change in self._refused)}.",
            )

    def note_parent(self, source: Path, checkpoint: Path) -> None:
        loaded = fingerprints.of_checkpoint(checkpoint)
        self._own.parent = Parent(source=parent_source(source, self._xp), checkpoint=loaded)
        self._update()

    def finish(self, has_completed: bool) -> None:
        """An attempt that added nothing to the results leaves their record as it was."""
        if self._thread.ident is None:  # It never began.
            return
        self._finished.set()
        self._thread.join()
        with suppress(OSError, RecordError):  # As on a full disk, where how it ended matters more.
            self._update(is_last=True)
            is_own_work = self._spec.kind == TRAIN and not (
                self._refused or self._spec.changed_defaults
            )
            is_saving = any((self._xp.folder / CHECKPOINTS).glob(".*"))
            is_first_result = has_completed and not self._results
            if (
                is_own_work
                and not (is_saving or is_first_result)
                and self._results == self._results_now()
            ):
                self._put_back()

    @property
    def digest(self) -> str | None:
        """Of the XP's record as this attempt leaves it."""
        record = self._stored.get(self._xp.folder)
        return fingerprints.digest(ascii(record)) if record else None

    def _put_back(self) -> None:
        if self._results:
            self._store(self._attempt.folder, dataclasses.replace(self._own, made_nothing=True))
        if self._earlier:
            self._store(self._xp.folder, self._earlier)
        elif not self._attempt.is_superseded():
            (self._xp.folder / INPUTS).unlink()
            del self._stored[self._xp.folder]

    def _xps_record(self) -> Inputs | None:
        with suppress(RecordError):
            return read_inputs(self._xp.folder)
        return None

    def _results_now(self) -> list[object]:
        """Resuming writes the same history again, so that counts by its content."""
        saved = [path for path in self._spec.entry.saved_work(self._xp) if path.name != HISTORY]
        with suppress(RecordError):
            return [
                *((path, path.stat().st_mtime_ns) for path in saved),
                *map(repr, self._xp.history()),
            ]
        return list(saved)

    def _since(self) -> str:
        for checkpoint in list_checkpoints(self._xp.folder)[:1]:
            return f"step {checkpoint.name.rpartition('step')[2]}"
        return f"epoch {len(self._xp.history()) + 1}"

    def _go_on_from(
        self, earlier: Inputs | None, changed_defaults: list[str], is_restored: bool = False
    ) -> None:
        self._earlier, self._results, self._carried = earlier, self._results_now(), Inputs()
        if earlier is None or not (is_restored or self._spec.entry.saved_work(self._xp)):
            return
        found = [*self._at_hand.code_changes(earlier), *self._at_hand.data_changes(earlier)]
        changes = without_kept(
            self._xp.folder, [*found, *variable_changes(earlier, self._own.variables)]
        )
        if earlier.defaults != self._own.defaults:
            changes += [Change(DEFAULT, "", "", cause) for cause in changed_defaults]
        self._refused = [change for change in changes if change.kind not in self._spec.may_change]
        sources = {name: self._at_hand.source(name) for name in earlier.code}
        code = {
            name: self._fingerprint(name, source)
            for name, source in sources.items()
            if source is not None
        }
        self._carried = Inputs(code, earlier.data, parent=earlier.parent, mixed=list(earlier.mixed))
        for name in earlier.data:
            self._reads.note_data(name)
        if changes and not self._refused:
            mix = Mix(since=self._since(), causes=[change.cause for change in changes])
            self._carried.mixed.append(mix)
            history = [] if self._spec.entry.runs_solver else self._xp.history()
            self._first_epoch = repr(history[:1]) if history else None
            logger.warning(
                "This XP is mixed from %s on: %s.", mix["since"], ", ".join(mix["causes"])
            )

    def _fingerprint(self, name: str, source: bytes) -> str:
        known = self._earlier.code.get(name, "") if self._earlier else ""
        return (
            known if known.startswith(fingerprints.digest(source)) else fingerprints.of_code(source)
        )

    def _look_at_code(self) -> None:
        for name, source in self._reads.new_sources():
            self._own.code[name] = self._fingerprint(name, source)
            if self._spec.code_copy and source != self._at_hand.source(name):
                self._own.snapshot = None  # The project was edited between the copy and the import.

    def _has_started_over(self) -> bool:
        """Whether a `main` has put a new history in the place of the one that it could have gone on with."""
        with suppress(RecordError):
            return self._first_epoch is not None and repr(self._xp.history()[:1]) not in (
                self._first_epoch,
                "[]",
            )
        return False

    def _is_training(self) -> bool:
        has_stepped = self._report.get("step") != self._report.get("first_step")
        return has_stepped or self._data.is_settled or self._results != self._results_now()

    def _store(self, folder: Path, inputs: Inputs) -> None:
        inputs = dataclasses.replace(
            inputs, code=dict(sorted(inputs.code.items())), data=dict(sorted(inputs.data.items()))
        )
        if self._stored.get(folder) != inputs and not self._attempt.is_superseded():
            records.write(folder / INPUTS, inputs)
            self._stored[folder] = inputs

    def _update(self, is_last: bool = False) -> None:
        with self._lock:
            self._look_at_code()
            self._own.data = self._data.look(self._carried.data, self._is_training(), is_last)
            self._store(self._attempt.folder, self._own)
            if self._spec.kind != TRAIN:
                return
            written = self._stored.get(self._xp.folder)
            if (
                written and (found := self._xps_record()) and found != written
            ):  # The mirror's has taken its place.
                self._stored[self._xp.folder] = found
                self._go_on_from(found, ["its defaults have changed"], is_restored=True)
            if self._has_started_over():
                self._carried, self._first_epoch = Inputs(), None
            if not self._refused:
                own, carried = self._own, self._carried
                merged = dataclasses.replace(
                    own, code=carried.code | own.code, data=carried.data | own.data
                )
                merged.parent, merged.mixed = own.parent or carried.parent, carried.mixed
                self._store(self._xp.folder, merged)

    def _keep_up(self) -> None:
        while not self._finished.wait(IDLE_SECONDS if self._data.is_settled else LOOK_SECONDS):
            with suppress(
                OSError, RecordError
            ):  # A passing fault of the file system must not end the run.
                self._update()
