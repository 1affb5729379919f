"""Two XPs' metrics side by side: the last values, the best, and those at the last epoch that both have."""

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
    """A value of each side that has one, and the epoch or step that it is from."""

    values: dict[str, Any] = field(default_factory=dict)
    at: dict[str, int] = field(default_factory=dict)

    @property
    def difference(self) -> float | None:
        """b - a."""
        if not all(is_finite(self.values.get(side)) for side in "ab"):
            return None
        return change if is_finite(change := self.values["b"] - self.values["a"]) else None

    def record(self) -> dict[str, Any]:
        return {**self.values, "difference": self.difference, "at": self.at}


@dataclass
class MetricChange:
    name: str
    unit: str
    """epoch or step."""
    last: Pair
    mode: str | None
    """min or max, where it is known which is better."""
    best: Pair | None
    level: Pair | None
    """At the last point that both have, if one has gone further."""


def _by_epoch(status: Status) -> dict[str, Points]:
    found: dict[str, Points] = defaultdict(dict)
    for epoch, entry in enumerate(status.history if status.kind == TRAIN else [status.metrics], 1):
        for name, value in flatten(entry).items():
            found[name][epoch] = value
    return found


def _by_step(status: Status, notes: list[str]) -> dict[str, Points]:
    try:
        series = read_steps(status.folder)
    except RecordError as error:
        notes.append(str(error))
        return {}
    return {
        f"step.{name}": dict(zip(one.steps, one.values, strict=True))
        for name, one in series.items()
        if one.steps
    }


def _pair(sides: dict[str, Points], at: dict[str, int]) -> Pair:
    return Pair({side: sides[side][place] for side, place in at.items()}, at)


def _compare(name: str, unit: str, sides: dict[str, Points], mode: str | None) -> MetricChange:
    last = _pair(sides, {side: next(reversed(points)) for side, points in sides.items()})
    best, level = {}, None
    for side, points in sides.items() if mode else ():
        if (place := best_place(list(points.values()), mode)) is not None:
            best[side] = list(points)[place]
    if len(set(last.at.values())) == 2 and (shared := sides["a"].keys() & sides["b"].keys()):
        level = _pair(sides, dict.fromkeys("ab", max(shared)))
    return MetricChange(name, unit, last, mode, _pair(sides, best) if best else None, level)


def _evaluations(statuses: dict[str, Status], notes: list[str]) -> list[MetricChange]:
    """The results of `orch eval`. Each is one number, of the step of its checkpoint."""
    pairs: dict[str, Pair] = defaultdict(Pair)
    measured = defaultdict(set)
    for side, status in statuses.items():
        try:
            evaluations = read_evaluations(status.folder)
        except RecordError as error:
            notes.append(str(error))
            continue
        for name, done in evaluations.items():
            measured[name].add((done.weights, *measured_on(done.data, done.overrides)))
            for key, value in flatten(done.metrics, f"{PREFIX}{name}.").items():
                pairs[key].values[side], pairs[key].at[side] = value, done.step
    for name in (name for name, ways in measured.items() if len(ways) > 1):
        notes.append(
            f"{PREFIX}{name} has other data, weights or overrides in A than in B. `orch info` shows them."
        )
    return [MetricChange(key, "step", pair, None, None, None) for key, pair in pairs.items()]


def _steps_per_epoch(status: Status) -> int | None:
    heartbeat = status.heartbeat
    return (
        heartbeat.total_steps // heartbeat.epochs
        if heartbeat and heartbeat.total_steps and heartbeat.epochs
        else None
    )


def compare_metrics(a: Status, b: Status) -> tuple[list[MetricChange], list[str]]:
    """Step metrics stand in while one of the two has no epoch to compare."""
    notes: list[str] = []
    tables = {"epoch": [_by_epoch(a), _by_epoch(b)]}
    if not all(tables["epoch"]):
        tables["step"] = [_by_step(a, notes), _by_step(b, notes)]
    changes, goals = [], list(filter(None, (goal_of(a.heartbeat), goal_of(b.heartbeat))))
    for unit, (first, second) in tables.items():
        for name in first | second:
            sides = {
                side: table[name] for side, table in (("a", first), ("b", second)) if name in table
            }
            changes.append(_compare(name, unit, sides, mode_of(name, goals)))
    changes += _evaluations({"a": a, "b": b}, notes)
    for side, status in (("a", a), ("b", b)):
        if not any(side in change.last.values for change in changes):
            notes.append(
                f"{status.sig} has no metrics"
                + (f" ({status.reason})." if status.reason else " yet.")
            )
    first_length, second_length = _steps_per_epoch(a), _steps_per_epoch(b)
    if first_length and second_length and first_length != second_length and all(tables["epoch"]):
        notes.append(f"An epoch is {first_length:,} steps in A and {second_length:,} in B.")
    return changes, notes
