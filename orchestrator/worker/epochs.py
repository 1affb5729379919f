"""The history of code that logs an epoch at a time, and keeps none of it across a requeue."""

import copy
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from ..errors import RecordError
from ..experiment import files, steps
from ..experiment.attempt import Attempt
from ..experiment.history import Epoch, flatten, is_finite, merged, read_history
from ..text import count
from ..util import records
from . import fence

logger = logging.getLogger(__name__)

_TIMING = re.compile(r"duration|time|elapsed|sec(ond)?s?\b|speed|throughput|memory", re.IGNORECASE)

_Numbers = dict[str, float]


def _numbers(epoch: Any) -> _Numbers:
    """Return those of an epoch's metrics that would be the same if it were done again."""
    metrics = flatten(epoch) if isinstance(epoch, dict) else {}
    return {
        name: value
        for name, value in metrics.items()
        if is_finite(value) and not _TIMING.search(name)
    }


def _repeats(new: _Numbers, old: _Numbers) -> bool:
    return bool(new) and new.items() <= old.items()


class _Resumption:
    """Tells how many earlier epochs an attempt goes on from, where its epochs have no numbers.

    Epochs are dropped only if they are shown to be done again: by the attempt's steps, by its
    equal metrics, or by its having looked at nothing that it could resume from.
    """

    def __init__(self, attempt: Attempt, earlier: list[Epoch], has_started_over: bool) -> None:
        self._has_started_over = has_started_over
        self._attempt = attempt
        self._earlier = list(map(_numbers, earlier))

    def kept(self, own: list[Epoch], first_step: int | None) -> tuple[int, str | None]:
        """Return how many earlier epochs come before the attempt's own, and what shows that."""
        if first_step is not None and self._epoch_ends:
            return sum(end <= first_step for end in self._epoch_ends), "its first step"
        place = self._place_of_repeat(own)
        if place is not None:
            return place, "equal metrics"
        if self._has_started_over:
            return 0, "its reading nothing that an earlier one has saved"
        return len(self._earlier), None

    @cached_property
    def _epoch_ends(self) -> list[int]:
        """The last step of each earlier epoch. Empty unless the code counts steps across epochs."""
        with suppress(RecordError, KeyError):
            by_epoch = steps.epoch_ends(self._attempt.xp_folder, self._attempt.number - 1)
            ends = [by_epoch[epoch + 1] for epoch in range(len(self._earlier))]
            if len(ends) > 1 and all(a < b for a, b in pairwise(ends)):
                return ends
        return []

    @cached_property
    def _are_distinct(self) -> bool:
        return len({repr(numbers) for numbers in self._earlier}) == len(self._earlier)

    def _place_of_repeat(self, own: list[Epoch]) -> int | None:
        """Return the index from which the attempt's own epochs repeat the earlier ones exactly."""
        if not self._are_distinct:  # Then equal metrics may well be those of another epoch.
            return None
        first = _numbers(own[0])
        places = [place for place, old in enumerate(self._earlier) if _repeats(first, old)]
        if len(places) != 1:
            return None
        repeats = map(_repeats, map(_numbers, own), self._earlier[places[0] :])
        return places[0] if all(repeats) else None


@dataclass
class _Numbering:
    first_number: int
    """The number that the code gives the history's first epoch, which is 0 or 1."""


class EpochLog:
    """An XP's history as an attempt adds to it.

    Args:
        attempt: The attempt that holds the claim.
        first_step: The step that the attempt resumed after, if it has logged any by now.
        has_started_over: As `ResumeWatch` tells.
    """

    def __init__(self, attempt: Attempt, first_step: int | None, has_started_over: bool) -> None:
        self._attempt = attempt
        self._first_step = first_step
        self._earlier: list[Epoch] = []
        self._stored: _Numbering | None = None
        with suppress(RecordError):
            self._earlier = read_history(attempt.xp_folder)
            self._stored = files.read(attempt.xp_folder, files.NUMBERING, _Numbering)
        self._first_number = self._stored.first_number if self._stored and self._earlier else None
        self._resumption = _Resumption(attempt, self._earlier, has_started_over)
        self._kept: int | None = None
        """How many of the earlier epochs come before `_own`."""
        self._own: list[Epoch] = []
        self.is_numbered = False
        self._evidence: str | None = None
        """What shows where unnumbered epochs resumed, if anything does."""
        self._touched: set[tuple[int, str]] = set()
        """The stages that this attempt has logged, with the indices of their epochs in `_own`."""

    @property
    def history(self) -> list[Epoch]:
        return self._earlier[: self._kept] + self._own

    @property
    def length(self) -> int:
        """The number of epochs, once the attempt has added any."""
        return (self._kept or 0) + len(self._own)

    @property
    def reached(self) -> int:
        """The epoch that the attempt has surely got to. It may have started over unseen."""
        return self.length if self._evidence else len(self._own)

    def add(self, metrics: Epoch, number: int | None) -> int:
        """Add metrics to the epoch with this number, or to the next. Return its place from 1."""
        index = self._next_index(metrics) if number is None else self._index_of(number)
        self._own += [{} for _ in range(index + 1 - len(self._own))]
        epoch = self._own[index]
        for stage, values in metrics.items():
            if (index, stage) not in self._touched:
                self._touched.add((index, stage))
                epoch.pop(stage, None)
            epoch |= merged(epoch, {stage: values})
        if not self.is_numbered:
            self._infer_kept()
        return (self._kept or 0) + index + 1

    def replace_own(self, epochs: list[Epoch]) -> None:
        """Set all the epochs that the attempt has logged, of which there must be some."""
        self._own = list(epochs)
        self._infer_kept()

    def _next_index(self, metrics: Epoch) -> int:
        """Metrics that the last epoch lacks, such as another stage's, belong to that epoch."""
        is_of_last = self._own and flatten(metrics).keys().isdisjoint(flatten(self._own[-1]))
        return len(self._own) - 1 if is_of_last else len(self._own)

    def _index_of(self, number: int) -> int:
        is_first_call = not self._own
        if not self.is_numbered:
            self.is_numbered = True
            self._touched = {(index + (self._kept or 0), stage) for index, stage in self._touched}
            self._own, self._kept = copy.deepcopy(self.history), 0
        if self._first_number is None:
            self._first_number = int(number > len(self._own))
        if number < self._first_number:  # Epoch 0 has come after epoch 1.
            self._first_number = 0
            self._own.insert(0, {})
            self._touched = {(index + 1, stage) for index, stage in self._touched}
        index = number - self._first_number
        if is_first_call:
            # Its other stages stay, since code may only validate again what it has resumed from.
            starts_over = index == 0 and len(self._own) > 1
            del self._own[0 if starts_over else index + 1 :]
        return index

    def _infer_kept(self) -> None:
        earlier = len(self._earlier)
        if not earlier:
            self._kept = 0
            return
        kept, self._evidence = self._resumption.kept(self._own, self._first_step)
        if kept == self._kept:
            return
        self._kept = kept
        if kept < earlier:
            path = self._attempt.folder / files.HISTORY_BEFORE
            with suppress(OSError):
                if not self._attempt.is_superseded():
                    records.write_text(path, json.dumps(self._earlier))
            logger.info(
                "By %s, this attempt goes on after %s of %s. The history as it was is in %s.",
                *(self._evidence, kept, count(earlier, "earlier epoch"), path),
            )
        elif self._evidence is None:
            logger.warning(
                "This attempt's epochs are added after %s, since nothing shows that it does any "
                "again. To leave no doubt, call orchestrator.log_epoch(metrics, epoch=NUMBER).",
                count(earlier, "earlier epoch"),
            )

    def write(self) -> None:
        """Store the history. Raises `OrchError` if the attempt is superseded."""
        if self._first_number is not None and _Numbering(self._first_number) != self._stored:
            fence.require_claim(self._attempt)
            numbering = _Numbering(self._first_number)
            records.write(self._attempt.xp_folder / files.NUMBERING, numbering)
            self._stored = numbering
        path = self._attempt.xp_folder / files.HISTORY
        with fence.replacing(self._attempt, path, "w") as file:
            file.write(json.dumps(self.history))
