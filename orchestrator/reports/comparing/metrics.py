"""Two XPs' metrics side by side: the last values, the best, and those of the last shared epoch."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ...errors import RecordError
from ...experiment.attempt import TRAIN
from ...experiment.evaluations import PREFIX, measured_on, read_evaluations
from ...experiment.history import best_place, flatten, is_finite
from ...experiment.steps import read_steps
from ...states.status import Status
from ..goals import goal_of, mode_of

Points = dict[int, Any]
"""A metric's values by epoch or step, in order."""


@dataclass
class Pair:
    """A value of each of the sides "a" and "b" that has one, and the epoch or step it is from."""

    values: dict[str, Any] = field(default_factory=dict)
    at: dict[str, int] = field(default_factory=dict)

    @property
    def difference(self) -> float | None:
        """b - a, if that is a finite number."""
        if not all(is_finite(self.values.get(side)) for side in "ab"):
            return None
        change = self.values["b"] - self.values["a"]
        return change if is_finite(change) else None

    def record(self) -> dict[str, Any]:
        return {**self.values, "difference": self.difference, "at": self.at}


@dataclass
class MetricChange:
    """One metric in both XPs."""

    name: str
    unit: str
    """epoch, step, or result for a metric that has only one value."""
    last: Pair
    mode: str | None = None
    """min or max, where it is known which is better."""
    best: Pair | None = None
    level: Pair | None = None
    """At the last point that both have, if one has gone further."""

    def record(self) -> dict[str, Any]:
        best = self.best.record() | {"mode": self.mode} if self.best else None
        level = self.level.record() if self.level else None
        return self.last.record() | {"unit": self.unit, "best": best, "level": level}


def compare_metrics(a: Status, b: Status) -> tuple[list[MetricChange], list[str]]:
    """Return each metric of either XP, and notes on what the list doesn't tell.

    Step metrics stand in while one of the two has no epoch to compare.
    """
    notes: list[str] = []
    statuses = {"a": a, "b": b}
    by_unit = {"epoch": {side: _by_epoch(status) for side, status in statuses.items()}}
    both_have_epochs = all(by_unit["epoch"].values())
    if not both_have_epochs:
        by_unit["step"] = {side: _by_step(status, notes) for side, status in statuses.items()}
    goals = list(filter(None, [goal_of(a.heartbeat), goal_of(b.heartbeat)]))
    changes = []
    for unit, by_side in by_unit.items():
        for name in by_side["a"] | by_side["b"]:
            sides = {side: metrics[name] for side, metrics in by_side.items() if name in metrics}
            changes.append(_compare(name, unit, sides, mode_of(name, goals)))
    changes += _results(statuses)
    changes += _evaluations(statuses, notes)

    for side, status in statuses.items():
        if not any(side in change.last.values for change in changes):
            why = f"({status.reason})" if status.reason else "yet"
            notes.append(f"{status.sig} has no metrics {why}.")
    steps_a, steps_b = _steps_per_epoch(a), _steps_per_epoch(b)
    if both_have_epochs and steps_a and steps_b and steps_a != steps_b:
        notes.append(f"An epoch is {steps_a:,} steps in A and {steps_b:,} in B.")
    return changes, notes


def _by_epoch(status: Status) -> dict[str, Points]:
    metrics: dict[str, Points] = defaultdict(dict)
    history = status.history if status.kind == TRAIN else [status.metrics]
    for epoch, entry in enumerate(history, 1):
        for name, value in flatten(entry).items():
            metrics[name][epoch] = value
    return metrics


def _by_step(status: Status, notes: list[str]) -> dict[str, Points]:
    try:
        metrics = read_steps(status.folder)
    except RecordError as error:
        notes.append(str(error))
        return {}
    return {
        f"step.{name}": dict(zip(series.steps, series.values, strict=True))
        for name, series in metrics.items()
        if series.steps
    }


def _compare(name: str, unit: str, sides: dict[str, Points], mode: str | None) -> MetricChange:
    def pair_at(at: dict[str, int]) -> Pair:
        return Pair({side: sides[side][place] for side, place in at.items()}, at)

    last = {side: next(reversed(points)) for side, points in sides.items()}
    change = MetricChange(name, unit, pair_at(last), mode)
    if mode:
        indices = {side: best_place(list(points.values()), mode) for side, points in sides.items()}
        best = {side: list(sides[side])[at] for side, at in indices.items() if at is not None}
        change.best = pair_at(best) if best else None
    if len(set(last.values())) == 2 and (shared := sides["a"].keys() & sides["b"].keys()):
        change.level = pair_at(dict.fromkeys("ab", max(shared)))
    return change


def _results(statuses: dict[str, Status]) -> list[MetricChange]:
    """Compare what the XPs' code returned. Each is one number, of no epoch or step."""
    pairs: dict[str, Pair] = defaultdict(Pair)
    for side, status in statuses.items():
        for name, value in flatten(status.result).items():
            pairs[name].values[side] = value
    return [MetricChange(name, "result", pair) for name, pair in pairs.items()]


def _evaluations(statuses: dict[str, Status], notes: list[str]) -> list[MetricChange]:
    """Compare the results of `orch eval`. Each is one number, at the step of its checkpoint."""
    pairs: dict[str, Pair] = defaultdict(Pair)
    setups = defaultdict(set)
    for side, status in statuses.items():
        try:
            evaluations = read_evaluations(status.folder)
        except RecordError as error:
            notes.append(str(error))
            continue
        for name, done in evaluations.items():
            setups[name].add((done.weights, *measured_on(done.data, done.overrides)))
            for key, value in flatten(done.metrics, f"{PREFIX}{name}.").items():
                pairs[key].values[side] = value
                pairs[key].at[side] = done.step
    notes += [
        f"{PREFIX}{name} has other data, weights or overrides in A than in B. "
        "`orch info` shows them."
        for name in setups
        if len(setups[name]) > 1
    ]
    return [MetricChange(key, "step", pair) for key, pair in pairs.items()]


def _steps_per_epoch(status: Status) -> int | None:
    heartbeat = status.heartbeat
    if heartbeat and heartbeat.total_steps and heartbeat.epochs:
        return heartbeat.total_steps // heartbeat.epochs
    return None
