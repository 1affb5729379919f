"""What a query can ask of one XP. Each file is read when it is first needed, and only once."""

import re
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from ...errors import RecordError
from ...experiment import annotations, history, steps
from ...experiment.attempt import TRAIN, Heartbeat, last_progress
from ...experiment.config import ABSENT
from ...experiment.dora_format import read_choices
from ...experiment.evaluations import as_metrics, read_evaluations
from ...experiment.frozen_config import FlatConfig, excluded_values
from ...experiment.history import HistorySummary
from ...experiment.xp import XP, Identity
from ...states.names import name_of
from ...states.state_counts import BriefStatus, brief_of_unsigned
from ...states.status import Status
from ..goals import Goal, goal_of

STEP = "step."
"""What the names of step metrics start with."""
MAX_REFERENCES = 10
_REFERENCE = re.compile(r"\$\{(\.*)([\w.-]+)\}")
_INTERPOLATION = re.compile(r"(?<!\\)(\\\\)*\$\{")

T = TypeVar("T")


class Unresolved(str):
    """A setting that only the job works out, such as `${oc.env:DATA}`."""


class _read_once(Generic[T]):
    """A cached property of a row. A damaged file gives the `empty` value, and marks the row."""

    def __init__(self, empty: T) -> None:
        self.empty = empty

    def __call__(self, read: Callable[["Row"], T]) -> "_read_once[T]":
        self.read = read
        return self

    def __get__(self, row: "Row", owner: type) -> T:
        try:
            value = self.read(row)
        except RecordError as error:
            value, row.damage = self.empty, str(error)
        vars(row)[self.read.__name__] = value
        return value


class Row:
    """One XP's settings and metrics. A value that the XP lacks is ABSENT."""

    def __init__(self, xp: XP, brief: BriefStatus) -> None:
        self.xp, self.brief, self.sig = xp, brief, brief.sig
        self.damage: str | None = None
        """The error of a file that could not be read."""
        self._step_extremes: dict[str, dict[str, Any]] = {}
        self._extremes: dict[tuple[str, str], Any] = {}
        self._best_epochs: dict[Goal, tuple[int | None, dict[str, Any]]] = {}

    @classmethod
    def of_unsigned(cls, status: Status) -> "Row":
        """Return the row of an XP that waits for a decision. Only its overrides are known."""
        row = cls(status.xp, brief_of_unsigned(status))
        vars(row)["identity"] = Identity("", status.overrides, status.delta)
        return row

    def renew(self, brief: BriefStatus) -> None:
        """Forget what can change in an XP that had ended and has not run since."""
        self.brief = brief
        for name in ("tags", "notes", "evaluations"):
            vars(self).pop(name, None)

    @_read_once[Identity](Identity("", [], []))
    def identity(self) -> Identity:
        return self.xp.stored_identity() or Identity("", [], [])

    @property
    def name(self) -> str:
        return name_of(self.identity.delta)

    @property
    def created(self) -> str | None:
        if not self.brief.created:
            return None
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.brief.created))

    @_read_once[list[str]]([])
    def tags(self) -> list[str]:
        return annotations.tags_of(self.xp.folder)

    @_read_once[list[str]]([])
    def notes(self) -> list[str]:
        return [note.text for note in annotations.notes_of(self.xp.folder)]

    # Settings.

    @_read_once[FlatConfig](FlatConfig())
    def frozen(self) -> FlatConfig:
        return self.xp.flat_config(self.identity)

    @_read_once[dict[str, Any]]({})
    def choices(self) -> dict[str, Any]:
        """The option of each config group."""
        latest = self.xp.latest(self.brief.kind)
        return latest.spec.choices if latest and latest.number else read_choices(self.xp.folder)

    @_read_once[dict[str, Any]]({})
    def excluded(self) -> dict[str, Any]:
        """The newest attempt's values of the keys that the signature leaves out."""
        latest = self.xp.latest(self.brief.kind)
        if latest is None:
            return {}
        stored = latest.spec.excluded
        return excluded_values(latest.config(), {}) if stored is None else stored

    def key_of(self, change: str) -> str:
        """Return the key that an entry of the delta is about."""
        key = change.lstrip("~")
        # Of `--batch-size`, argparse makes `batch_size`. Its XPs have no stored config.
        return key if self.frozen else key.replace("-", "_")

    def written(self, key: str) -> Any:
        """Return a key's value, or a group's option, as it is stored."""
        value = self.frozen.get(key)
        if value is ABSENT:
            value = self.choices.get(key, ABSENT)
        if value is ABSENT:
            value = self.excluded.get(key, ABSENT)
        if value is not ABSENT:
            return value
        for name, value in self.identity.delta:
            if key in (name, name.replace("-", "_")):
                return value
        return ABSENT

    def setting(self, key: str) -> Any:
        """Return a key's value. A plain reference to another key gives that key's value."""
        first = value = self.written(key)
        if first is ABSENT:
            return ABSENT
        for _ in range(MAX_REFERENCES):
            if not (isinstance(value, str) and _INTERPOLATION.search(value)):
                return Unresolved(first) if value is ABSENT else value
            reference = _REFERENCE.fullmatch(value)
            if reference is None:
                break
            dots, target = reference.groups()
            parents = key.split(".")[: -len(dots)] if dots else []
            key = ".".join([*parents, target])
            value = self.written(key)
        return Unresolved(first)

    # Results.

    @_read_once[Heartbeat | None](None)
    def heartbeat(self) -> Heartbeat | None:
        attempts = self.xp.list_attempts().newest_first(self.brief.kind)
        return last_progress(attempt.heartbeat() for attempt in attempts)

    def _history(self) -> list[history.Epoch]:
        """Read the epochs. They are not kept, being far larger than all the rest."""
        if self.brief.kind != TRAIN:
            result = self.heartbeat and self.heartbeat.result
            return [{self.brief.kind: result}] if result else []
        try:
            return self.xp.history()
        except RecordError as error:
            self.damage = str(error)
            return []

    @_read_once[HistorySummary](HistorySummary(0, {}))
    def summary(self) -> HistorySummary:
        if self.brief.kind != TRAIN:
            return HistorySummary(0, history.newest(self._history()))
        return self.xp.summary()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """Each stage's newest metrics and those of the result, by dotted name."""
        summary = self.summary
        return {**summary.metrics, **summary.result} if summary.result else summary.metrics

    @_read_once[dict[str, Any]]({})
    def evaluations(self) -> dict[str, Any]:
        """The metrics of `orch eval`, which belong to no epoch."""
        return as_metrics(read_evaluations(self.xp.folder)) if self.brief.evaluated else {}

    @_read_once[dict[str, Any]]({})
    def last_step(self) -> dict[str, Any]:
        """The newest value of each step metric. One that is seldom logged may be missing."""
        if self.brief.kind != TRAIN or not self.brief.attempt:
            return {}
        newest = steps.newest_steps(self.xp.folder, self.brief.attempt[0])
        return {f"{STEP}{name}": value for name, value in newest.items()}

    @property
    def step(self) -> int:
        if self.heartbeat and self.heartbeat.step:
            return self.heartbeat.step
        return self.last_step.get(f"{STEP}step", 0)

    def last(self, name: str) -> Any:
        """Return a metric's newest value. Of the steps, only the last few are read."""
        if name.startswith(STEP) and name not in self.metrics:
            return self.last_step.get(name, ABSENT)
        return self.metrics.get(name, ABSENT)

    def of_steps(self, name: str) -> dict[str, Any]:
        """Return a step metric's "last", "min" and "max", from all steps. Empty if it has none."""
        if name not in self._step_extremes:
            self._step_extremes[name] = self._read_step_extremes(name)
        return self._step_extremes[name]

    def _read_step_extremes(self, name: str) -> dict[str, Any]:
        try:
            all_series = steps.read_steps(self.xp.folder) if self.last_step else {}
        except RecordError as error:
            self.damage = str(error)
            return {}
        series = all_series.get(name.removeprefix(STEP))
        if not series:
            return {}
        extremes = {"last": series.values[-1]}
        for mode in ("min", "max"):
            index = history.best_place(series.values, mode)
            extremes[mode] = series.values[-1 if index is None else index]
        return extremes

    def newest(self, name: str) -> Any:
        """Return a metric's newest value, even of a step metric that is seldom logged."""
        value = self.last(name)
        if value is ABSENT and name.startswith(STEP):
            return self.of_steps(name).get("last", ABSENT)
        return value

    def extreme(self, name: str, mode: str) -> Any:
        """Return a metric's "min" or "max". If no value is finite, return the last."""
        if name.startswith(STEP) and self.of_steps(name):
            return self.of_steps(name)[mode]
        if (name, mode) not in self._extremes:
            values = [history.flatten(epoch).get(name) for epoch in self._history()]
            index = history.best_place(values, mode)
            self._extremes[name, mode] = self.last(name) if index is None else values[index]
        return self._extremes[name, mode]

    @property
    def goal(self) -> Goal | None:
        """What the XP's solver picks its best checkpoint by."""
        return goal_of(self.heartbeat)

    def best_epoch(self, default_goal: Goal) -> tuple[int | None, dict[str, Any]]:
        """Return the best epoch and its metrics, by the XP's own goal or else by this one."""
        goal = self.goal or default_goal
        if goal not in self._best_epochs:
            self._best_epochs[goal] = self._find_best_epoch(*goal)
        return self._best_epochs[goal]

    def _find_best_epoch(self, metric: str, mode: str) -> tuple[int | None, dict[str, Any]]:
        if self.brief.kind != TRAIN:
            return None, self.metrics
        epochs, stage = self._history(), metric.partition(".")[0]
        values = [history.flatten({stage: epoch.get(stage)}).get(metric) for epoch in epochs]
        index = history.best_place(values, mode)
        if index is None:
            return None, {metric: self.last(metric)}
        # A solver runs these stages on its best weights, so a later epoch's are of the best too.
        stages = ("evaluate", "generate") if self.goal else ()
        later = {name: epoch[name] for epoch in epochs[index:] for name in stages if name in epoch}
        return index + 1, history.flatten(epochs[index] | later)
