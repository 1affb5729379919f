"""The work that an XP has saved before an attempt, and whether its inputs are the attempt's."""

import dataclasses
import logging
from contextlib import suppress

from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.checkpoints import list_checkpoints
from ..experiment.files import HISTORY
from ..experiment.inputs import Inputs, Mix
from ..experiment.results import read_result
from ..experiment.xp import XP
from ..snapshot import fingerprints
from ..snapshot.changes import DEFAULT, CurrentInputs, InputChange, variable_changes, without_kept

logger = logging.getLogger(__name__)


class EarlierWork:
    """An XP's results as an attempt finds them.

    Args:
        attempt: The attempt that may go on from them.
        record: The XP's record of what they were made from, if it has one.
    """

    def __init__(self, attempt: Attempt, record: Inputs | None) -> None:
        self.record = record
        self.carried = Inputs()
        """What of the record holds for the work to come."""
        self.refused: list[InputChange] = []
        """The changes since, which nobody has said to mix into the saved work."""
        self._spec = attempt.spec
        self._xp = XP(attempt.xp_folder)
        self._results = self._results_now()
        self._mixed_first_epoch: str | None = None

    def _results_now(self) -> list[object]:
        """A value that changes with the results, but not when the same history is rewritten."""
        saved = self._spec.entry.saved_work(self._xp)
        paths = [path for path in saved if path.name != HISTORY]
        with suppress(RecordError):
            times = [(path, path.stat().st_mtime_ns) for path in paths]
            result = read_result(self._xp.folder)
            return [*times, *map(repr, self._xp.history()), *([repr(result)] if result else [])]
        return list(paths)

    @property
    def has_results(self) -> bool:
        return bool(self._results)

    def has_changed(self) -> bool:
        """Whether the attempt has added to the results."""
        return self._results != self._results_now()

    def fingerprint(self, name: str, source: bytes) -> str:
        """The fingerprint of a source file. The record spares parsing one that is the same."""
        known = self.record.code.get(name, "") if self.record else ""
        if known.startswith(fingerprints.digest(source)):
            return known
        return fingerprints.of_code(source)

    def carry_on(self, own: Inputs, current: CurrentInputs, changed_defaults: list[str]) -> None:
        """Take over the record. Each change since is refused, or else marks the XP as mixed."""
        record = self.record
        assert record
        changes = [
            *current.code_changes(record),
            *current.data_changes(record),
            *variable_changes(record, own.variables),
        ]
        changes = without_kept(self._xp.folder, changes)
        if record.defaults != own.defaults:
            changes += [InputChange(DEFAULT, "", "", cause) for cause in changed_defaults]
        self.refused = [change for change in changes if change.kind not in self._spec.may_change]
        self.carried = Inputs(data=record.data, parent=record.parent, mixed=list(record.mixed))
        self.carried.needed = record.needed
        for name in record.code:
            source = current.source(name)
            if source is not None:
                self.carried.code[name] = self.fingerprint(name, source)
        if changes and not self.refused:
            self._mark_as_mixed([change.cause for change in changes])

    def _mark_as_mixed(self, causes: list[str]) -> None:
        if checkpoints := list_checkpoints(self._xp.folder):
            since = f"step {checkpoints[0].name.rpartition('step')[2]}"
        else:
            since = f"epoch {len(self._xp.history()) + 1}"
        self.carried.mixed.append(Mix(since=since, causes=causes))
        if not self._spec.entry.runs_solver:
            self._mixed_first_epoch = self._first_epoch()
        logger.warning("This XP is mixed from %s on: %s.", since, ", ".join(causes))

    def _first_epoch(self) -> str | None:
        history = self._xp.history()
        return repr(history[0]) if history else None

    def _has_started_over(self) -> bool:
        """Whether a `main` has replaced the history that it could have gone on with."""
        if self._mixed_first_epoch is None:
            return False
        with suppress(RecordError):
            return self._first_epoch() not in (self._mixed_first_epoch, None)
        return False

    def merged_with(self, own: Inputs) -> Inputs:
        """The XP's new record: the attempt's inputs, and those of the work it goes on from."""
        if self._has_started_over():
            self.carried = Inputs()
            self._mixed_first_epoch = None
        return dataclasses.replace(
            own,
            code=self.carried.code | own.code,
            data=self.carried.data | own.data,
            parent=own.parent or self.carried.parent,
            needed=own.needed | self.carried.needed,
            mixed=self.carried.mixed,
        )
