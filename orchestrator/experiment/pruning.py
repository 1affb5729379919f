"""Pruning: which XPs are compared with each other, and the rules that find one poor.

A launcher writes a grid's groups. A job reads them, and its rivals' metrics from their folders.
"""

import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import RecordError
from ..util import records
from .history import Epoch, as_float, flatten, is_finite, read_history
from .series import Series
from .steps import read_steps
from .store import Store

ASHA, MEDIAN = "asha", "median"
EPOCH, STEP = "epoch", "step"
MIN_RIVALS_FOR_MEDIAN = 3


@dataclass
class Curve:
    """A metric at rising epochs or steps, as costs: lower is better, and NaN is infinite."""

    positions: Sequence[int] = ()
    costs: Sequence[float] = ()

    @property
    def end(self) -> int:
        """The last epoch or step, or 0."""
        return self.positions[-1] if self.positions else 0

    def first_between(self, start: int, stop: float) -> int | None:
        """Return the index of the first point from `start` on and before `stop`, if any."""
        index = bisect_left(self.positions, start)
        return index if index < len(self.positions) and self.positions[index] < stop else None

    def costs_until(self, position: int) -> Sequence[float]:
        return self.costs[: bisect_right(self.positions, position)]


@dataclass
class Rule:
    """When XPs are compared, and by what.

    The rungs are `first` and then each `factor` times as far for ASHA, or each multiple of `first`
    for the median rule. An XP is judged by the first value that it reports from a rung on.
    """

    metric: str
    mode: str
    method: str
    first: int
    factor: int

    @property
    def unit(self) -> str:
        """What is counted. As in queries, a step metric has a name such as `step.loss`."""
        return STEP if self.metric.startswith(f"{STEP}.") else EPOCH

    def cost(self, value: Any) -> float:
        """Return a metric's value as a cost, or a finite cost as that value again."""
        if not is_finite(value):
            return math.inf
        return as_float(value) if self.mode == "min" else -as_float(value)

    def curve_of_epochs(self, history: Iterable[Epoch]) -> Curve:
        epochs = enumerate(map(flatten, history), start=1)
        values = {epoch: row[self.metric] for epoch, row in epochs if self.metric in row}
        return Curve(list(values), list(map(self.cost, values.values())))

    def curve_of_steps(self, all_series: dict[str, Series]) -> Curve:
        series = all_series.get(self.metric.removeprefix(f"{STEP}.")) or Series()
        return Curve(series.steps[:], list(map(self.cost, series.values)))

    def read_curve(self, xp_folder: Path) -> Curve:
        """Return an XP's curve, which is empty if it can't be read."""
        with suppress(RecordError):
            if self.unit == STEP:
                return self.curve_of_steps(read_steps(xp_folder))
            return self.curve_of_epochs(read_history(xp_folder))
        return Curve()

    def rung_at(self, position: int) -> int:
        """Return the highest rung that isn't past this epoch or step, or 0."""
        if self.method == MEDIAN:
            return position - position % self.first
        rung = 0
        while self.rung_after(rung) <= position:
            rung = self.rung_after(rung)
        return rung

    def rung_after(self, rung: int) -> int:
        """Return the rung that follows this one, or the first for 0."""
        return rung * self.factor if rung and self.method == ASHA else rung + self.first

    def _index_at(self, curve: Curve, rung: int) -> int | None:
        return curve.first_between(rung, self.rung_after(rung)) if rung else None

    def standing(self, curve: Curve) -> tuple[int, float | None]:
        """Return the highest rung that a curve has reached, and its cost there if it has one."""
        rung = self.rung_at(curve.end)
        index = self._index_at(curve, rung)
        return rung, None if index is None else curve.costs[index]

    def why_poor(self, curve: Curve, rivals: Iterable[Curve]) -> str | None:
        """Return why an XP shouldn't go on from the highest rung that it has reached, or None."""
        rung = self.rung_at(curve.end)
        index = self._index_at(curve, rung)
        if index is None:
            return None
        position, cost = curve.positions[index], curve.costs[index]
        opening = f"At {self.unit} {position}, its {self.metric}"
        if cost == math.inf:
            return f"{opening} was not finite."
        if self.method == MEDIAN:
            median = _median_of_means(rivals, position)
            if median is None or min(curve.costs_until(position)) <= median:
                return None
            return f"{opening} had never been as good as the median of the others' means."
        indices = ((rival, self._index_at(rival, rung)) for rival in rivals)
        costs = [rival.costs[index] for rival, index in indices if index is not None]
        better, total = sum(other < cost for other in costs), len(costs) + 1
        if better < max(1, total // self.factor):
            return None
        return f"{opening} of {self.cost(cost):.4g} was in place {better + 1} of {total}."


def _median_of_means(curves: Iterable[Curve], position: int) -> float | None:
    """Return the median of the running means of those that got this far. None if they are few."""
    so_far = [curve.costs_until(position) for curve in curves if curve.end >= position]
    means = [sum(costs) / len(costs) for costs in so_far if costs]
    return statistics.median(means) if len(means) >= MIN_RIVALS_FOR_MEDIAN else None


@dataclass
class Group(Rule):
    """XPs that are compared with each other, by one rule."""

    sigs: list[str] = field(default_factory=list)
    out: list[str] = field(default_factory=list)
    """Those that have failed or were cancelled. No XP is pruned in their favour."""
    length: int | None = None
    """How many epochs or steps a completed one has."""

    def rivals_of(self, sig: str) -> list[str]:
        left_out = {sig, *self.out}
        return [other for other in self.sigs if other not in left_out]


@dataclass
class GridPruning:
    """What a grid lets be pruned."""

    groups: list[dict[str, Any]]
    """The fields of each `Group`."""
    spared: list[str]
    """Members of groups that the grid also wants for something else, and so in full."""

    def groups_of(self, sig: str) -> list[Group]:
        """Return the groups that must all find an XP poor. Without any, it is never pruned."""
        if sig in self.spared:
            return []
        return [Group(**group) for group in self.groups if sig in group["sigs"]]


@dataclass
class PruningNote:
    """Why an attempt was pruned."""

    message: str
    starts_over: bool = False
    """Its epochs have no numbers, so nothing would tell where a later attempt has resumed."""


def read_pruning(store: Store, grid: str) -> GridPruning | None:
    """Return the record of a grid that prunes."""
    path = store.pruning_file(grid)
    records.look_again(path)
    return records.read(path, GridPruning, trust_cache=True)


def groups_in_other_grids(
    store: Store, grid: str | None, sigs: Iterable[str]
) -> dict[str, list[Group] | None]:
    """Return the groups that other grids have each XP in, or None if one wants it in full.

    Raises:
        RecordError: If a grid's record is damaged, which may hide that.
    """
    groups: dict[str, list[Group] | None] = {sig: [] for sig in sigs}
    for other in store.grid_names() if groups else []:
        membership = store.membership(other) if other != grid else None
        shared = groups.keys() & (membership.sigs if membership else ())
        pruning = read_pruning(store, other) if shared else None
        for sig in shared:
            known, found = groups[sig], pruning.groups_of(sig) if pruning else []
            groups[sig] = [*known, *found] if found and known is not None else None
    return groups
