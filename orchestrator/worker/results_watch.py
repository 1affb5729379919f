"""Telling a run that only looks, as with an excluded `show=true`, from one that trains.

Both end without an error and have the same signature, so only what they leave behind can tell.
"""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..backends.registry import capabilities_of
from ..config.overrides import excluded_by
from ..errors import RecordError
from ..experiment import files
from ..experiment.attempt import TRAIN, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.results import read_result
from ..experiment.state import State
from ..experiment.xp import XP

MAX_FILES = 10_000
"""An XP with more files is taken to have been trained."""
_MADE_ON_STARTING = re.compile(
    r"^\.|\.log(\.\d+)?$|\.ya?ml$|tfevents|^(wandb|submitit|code|old_code)$"
    r"|^(config|args|hparams|hyperparams)\.json$"
)
"""The names of what a solver writes as it is built, before it has trained anything."""


def _files_with_results(xp_folder: Path) -> Iterator[tuple[str, int, int]]:
    ignored = {*files.BOOKKEEPING, files.HISTORY}

    def may_be_results(names: list[str]) -> list[str]:
        return sorted(name for name in set(names) - ignored if not _MADE_ON_STARTING.search(name))

    for folder, subfolders, names in os.walk(xp_folder):
        subfolders[:] = may_be_results(subfolders)
        for name in may_be_results(names):
            with suppress(OSError):
                status = os.lstat(f"{folder}/{name}")
                yield f"{folder}/{name}", status.st_size, status.st_mtime_ns


class ResultsWatch:
    """Compares an XP's results before and after an attempt that overrides excluded keys."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._xp = XP(attempt.xp_folder)
        spec = attempt.spec
        is_own_training = spec.kind == TRAIN and not spec.entry.runs_solver
        may_only_look = is_own_training and excluded_by(spec.overrides, spec.excluded or {})
        self._before = self._results() if may_only_look else None

    def _results(self) -> object:
        """A value that changes with the results. None if that can't be told."""
        listed = list(itertools.islice(_files_with_results(self._xp.folder), MAX_FILES))
        with suppress(RecordError):
            if len(listed) < MAX_FILES:
                result = read_result(self._xp.folder)
                return listed, repr(self._xp.history()), repr(result.metrics if result else {})
        return None

    def _has_left_nothing(self) -> bool:
        if self._before is None:
            return False
        has_logged = any((self._attempt.folder / name).exists() for name in files.ATTEMPT_RESULTS)
        return not has_logged and self._results() == self._before

    def _was_finished(self) -> bool:
        with suppress(RecordError):
            for attempt in self._xp.list_attempts().newest_first():
                if attempt.number < self._attempt.number:
                    earlier = attempt.exit_record()
                    return bool(earlier and earlier.state is State.COMPLETED and not earlier.reason)
        return False

    def exit_record(self, inputs: str | None) -> ExitRecord:
        """The record for an attempt whose code has returned.

        One that left nothing doesn't finish its XP. If it was a job, it still counts as completed
        for the grid that asked for just that, which would otherwise submit it for ever.
        """
        if not self._has_left_nothing() or self._was_finished():
            return ExitRecord(State.COMPLETED, inputs=inputs)
        if capabilities_of(self._attempt.spec).is_queued:
            return ExitRecord(State.COMPLETED, Reason.NO_RESULT, inputs=inputs)
        return ExitRecord(State.UNSUBMITTED, Reason.NO_RESULT)
