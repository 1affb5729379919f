"""A framework's metrics, recorded under the names that orch's tables show."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...worker.loggable import MAX_METRICS, MAX_NAME_CHARS, as_number
from ...worker.recording import log_step, record_epoch

TRAIN, VALID, TEST, FINAL = "train", "valid", "test", "final"
_STAGES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval"), VALID),
    "test": TEST,
}
_STAGE_WORD = "|".join(_STAGES)
_STAGE_FIRST = re.compile(rf"(?P<stage>{_STAGE_WORD})[_/.-](?P<name>.+)")
_STAGE_LAST = re.compile(rf"(?P<name>.+)[_/.-](?P<stage>{_STAGE_WORD})")

Stages = dict[str, dict[str, float]]


def by_stage(metrics: Mapping[str, Any], default_stage: str) -> Stages:
    """Return the numbers among these metrics by stage, so that `val_loss` is `valid`'s `loss`."""
    stages: Stages = {}
    for key, value in list(metrics.items())[:MAX_METRICS]:
        match = _STAGE_FIRST.fullmatch(key) or _STAGE_LAST.fullmatch(key)
        stage, name = (_STAGES[match["stage"]], match["name"]) if match else (default_stage, key)
        if name != key and (name in metrics or name in stages.get(stage, ())):
            name = key  # Both are kept.
        with suppress(TypeError, ValueError, RuntimeError):
            number = as_number(value)
            stages.setdefault(stage, {})[name[: MAX_NAME_CHARS // 2]] = number
    return stages


@dataclass
class MetricLog:
    """Records steps and epochs, which count on from one training of an XP to the next.

    A checkpoint holds its fields, so that a resumed epoch has the row of an unbroken one.
    """

    steps_before: int = 0
    """What is added to the framework's own step."""
    step: int = 0
    step_row: dict[str, float] = field(default_factory=dict)
    """What has been logged at `step`."""
    epochs: int = 0
    """How many have ended."""
    epoch_row: Stages = field(default_factory=dict)
    """What is known of the running epoch."""
    loss_sum: float = 0.0
    loss_count: int = 0
    was_validated: bool = False
    """Whether the last epoch has validation metrics."""

    def resume(self) -> None:
        """Log the checkpoint's step again, since an attempt's first step replaces earlier ones."""
        if self.step_row:
            log_step(self.step, self.step_row)

    def reach(self, own_step: int) -> None:
        """Move on to this step of the framework's."""
        if self.steps_before + own_step != self.step:
            self.step, self.step_row = self.steps_before + own_step, {}

    def _log_step(self, stages: Stages) -> None:
        row = {
            name if stage == TRAIN else f"{stage}.{name}": value
            for stage, metrics in stages.items()
            for name, value in metrics.items()
        }
        if row:
            self.step_row |= row
            log_step(self.step, row)

    def add_step(self, own_step: int, stages: Stages) -> None:
        """Record the metrics of a training step."""
        self.reach(own_step)
        self._log_step(stages)
        if "loss" in stages.get(TRAIN, ()):
            self.loss_sum += stages[TRAIN]["loss"]
            self.loss_count += 1

    def add_evaluation(self, own_step: int, stages: Stages) -> None:
        """Record an evaluation during training. The epoch's row gets the last one."""
        self.reach(own_step)
        self._log_step({stage: stages[stage] for stage in stages if stage != TRAIN})
        self._add_to_epoch(stages)

    def _add_to_epoch(self, stages: Stages) -> None:
        for stage, metrics in stages.items():
            self.epoch_row.setdefault(stage, {}).update(metrics)

    def end_epoch(self, stages: Stages) -> None:
        """Record an epoch. Without a training loss of its own, it gets the mean of its steps'."""
        self._add_to_epoch(stages)
        if self.loss_count:
            mean = self.loss_sum / self.loss_count
            self.epoch_row.setdefault(TRAIN, {}).setdefault("loss", mean)
        self.epochs += 1
        self.was_validated = VALID in self.epoch_row
        record_epoch(self.epoch_row, self.epochs)
        self.epoch_row, self.loss_sum, self.loss_count = {}, 0.0, 0

    def add_separate_evaluation(self, stages: Stages) -> None:
        """Record an evaluation outside training: with the last epoch, or else at step 0."""
        if not self.epochs:
            self._log_step(stages)
            return
        if self.was_validated:  # This may be of other weights, such as the best epoch's.
            stages = {FINAL if stage == VALID else stage: stages[stage] for stage in stages}
        record_epoch(stages, self.epochs)


class UserEpochs:
    """Finds the rows for the user's own calls of `log_epoch`, which may count from any number."""

    def __init__(self, log: MetricLog) -> None:
        self.running: int | None = log.epochs + 1
        """The row of the epoch that the last step was in. None once the training is over."""
        self._log = log
        self._first_row = log.epochs + 1
        self._offset: int | None = None
        self._has_stepped = False

    def row_of(self, number: int) -> int:
        """Return the row for a number. The first call in an epoch is taken to be about that one."""
        offset = self._offset
        if offset is None:
            if self.running is not None and self.running > self._log.epochs:
                offset = self.running - number
            else:
                offset = self._first_row if number == 0 else 0
        # A validation before any step may still have the number of a checkpoint's last epoch.
        if self._has_stepped or self.running is None:
            self._offset = offset
        return max(0, number + offset)

    def note_step(self) -> None:
        self.running, self._has_stepped = self._log.epochs + 1, True
