"""Pruning, as a launcher sees it: whom the jobs are to compare, and who is promoted."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby, takewhile
from typing import TYPE_CHECKING

from ..errors import RecordError, UsageError
from ..experiment.attempt import TRAIN
from ..experiment.pruning import (
    ASHA,
    MEDIAN,
    STEP,
    Curve,
    GridPruning,
    Group,
    groups_in_other_grids,
    read_pruning,
)
from ..experiment.state import State
from ..experiment.store import Store
from ..states.status import Status
from ..states.waiting import is_retry_due, state_as_parent
from ..text import shorten
from ..util import records
from .best import missing_metric, score_of
from .deciding import Decider, Progress

if TYPE_CHECKING:
    from .unfolding import Context

MAX_RIVALS = 10_000
"""Each job reads the metrics of all its rivals."""
FACTOR = 4
"""Simulated searches did best with it, and Ray Tune and Optuna have it too."""
RUNGS_OF_STEPS = 3


def check_count(name: str, value: object, least: int = 1, most: int = 10**12) -> None:
    """Raise unless an argument is a whole number within limits."""
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        limits = f"from {least} to {most:,}" if most < 10**12 else f"of at least {least}"
        raise UsageError(f"{name} is {shorten(repr(value))}, but must be a whole number {limits}.")


def has_ended(status: Status) -> bool:
    """Whether an XP stays as it is, unless it is promoted or the user asks for more."""
    state = state_as_parent(status)
    if state in (State.FAILED, State.CANCELLED):
        return not (is_retry_due(status) or status.policy.is_resubmitted)
    return state.is_settled


def why_unrecorded(statuses: Sequence[Status], metric: str, mode: str) -> str | None:
    """Return the error for a metric that an XP has completed without, if none has recorded it."""
    completed = [status for status in statuses if status.state is State.COMPLETED]
    for status in [*completed, *statuses] if completed else []:
        with suppress(RecordError):
            if score_of(status, metric, mode) is not None:
                return None
    return missing_metric(completed[0], metric) if completed else None


@dataclass
class Pruning:
    """How a grid wants some XPs pruned. `Launcher.prune` describes the fields."""

    metric: str
    mode: str
    method: str
    grace: int | None = None
    factor: int | None = None

    def __post_init__(self) -> None:
        if self.method not in (ASHA, MEDIAN):
            raise UsageError(
                f"The way to prune is {shorten(repr(self.method))}, "
                f"but must be {ASHA!r} or {MEDIAN!r}."
            )
        if self.grace is not None:
            check_count("grace", self.grace)
        if self.factor is not None:
            check_count("factor", self.factor, least=2)


class Contest:
    """The XPs of one group, as they stand."""

    def __init__(self, pruning: Pruning, statuses: Sequence[Status]) -> None:
        self._statuses = statuses
        first, factor = pruning.grace or 1, pruning.factor or FACTOR
        self.group = group = Group(pruning.metric, pruning.mode, pruning.method, first, factor)
        self.curves = {status.sig: group.read_curve(status.folder) for status in statuses}
        group.sigs = list(self.curves)
        group.out = [status.sig for status in statuses if self._is_out(status)]
        self._completed = [status.sig for status in statuses if status.state is State.COMPLETED]
        lengths = [self.curves[sig].end for sig in self._completed if self.curves[sig].end]
        group.length = lengths[0] if lengths else None
        self.has_rungs = bool(pruning.grace or group.unit != STEP or group.length)
        """Steps have none until a completed XP shows how many of them are few."""
        if group.unit == STEP and group.length and not pruning.grace:
            group.first = max(1, group.length // group.factor**RUNGS_OF_STEPS)

    def _is_out(self, status: Status) -> bool:
        has_diverged = math.inf in self.curves[status.sig].costs[-1:]
        return has_ended(status) and (has_diverged or not status.state.is_settled)

    @property
    def problem(self) -> str | None:
        """Why nothing can be pruned, if the XPs have the metric only as a result."""
        if not self._completed or any(curve.end for curve in self.curves.values()):
            return None
        return (
            f"XP {self._completed[0]} has {self.group.metric!r} for no epoch, so nothing can be "
            "pruned by it. Log it in each epoch, name a step metric as in 'step.loss', or don't "
            "prune."
        )

    def _rivals(self, sig: str) -> list[Curve]:
        return [self.curves[rival] for rival in self.group.rivals_of(sig)]

    def promotable(self, context: "Context") -> list[str]:
        """Return the pruned XPs that should go on now, the furthest and best first."""
        pruned = [
            status.sig
            for status in self._statuses
            if status.state is State.PRUNED and not status.xp.has_drift()
        ]
        if not self.has_rungs:
            return pruned
        standings = {sig: self.group.standing(self.curves[sig]) for sig in pruned}
        pruned.sort(key=lambda sig: (-standings[sig][0], standings[sig][1] or 0))

        def is_good(sig: str) -> bool:
            return not self.group.why_poor(self.curves[sig], self._rivals(sig))

        rungs = groupby(pruned, key=lambda sig: standings[sig][0])
        good = [sig for _, of_rung in rungs for sig in takewhile(is_good, of_rung)]
        with suppress(RecordError):  # Another grid may have come to want one while it stopped.
            elsewhere = groups_in_other_grids(context.project.store, context.grid, pruned)
            good += [sig for sig in pruned if elsewhere[sig] is None and sig not in good]
        return good

    def enter(self, context: "Context", is_over: bool) -> None:
        """Tell the grid whom its jobs compare, and whether pruned XPs may yet go on."""
        if self.has_rungs:
            context.pruning.groups.append(self.group)
        context.stays_pruned.update(self.group.sigs)
        if not is_over:
            context.may_resume.update(self.group.sigs)


@dataclass
class PruningPlan:
    """What the deciders of one grid say of pruning."""

    groups: list[Group] = field(default_factory=list)
    promoted: set[str] = field(default_factory=set)
    declared: set[str] = field(default_factory=set)
    """The XPs that the grid has declared by calls of its launchers."""
    offered: set[str] = field(default_factory=set)
    """Those of them that it has passed to `prune`."""
    in_full: set[str] = field(default_factory=set)
    """The trials of searches that don't prune."""

    def settle(self, context: "Context") -> None:
        """After the last decider, spare the XPs that are also wanted in full, and tell the jobs."""
        grouped = {sig for group in self.groups for sig in group.sigs}
        spared = ((self.declared - self.offered) | self.in_full) & grouped
        context.stays_pruned -= spared | self.promoted
        if context.decides:
            record = GridPruning(list(map(asdict, self.groups)), sorted(spared))
            _store(context.project.store, context.grid, record if self.groups else None)


def _store(store: Store, grid: str, record: GridPruning | None) -> None:
    """Store what a grid lets be pruned, or that it prunes nothing."""
    path = store.pruning_file(grid)
    if record is None:
        path.unlink(missing_ok=True)
        return
    with suppress(RecordError):
        if read_pruning(store, grid) == record:
            return
    path.parent.mkdir(parents=True, exist_ok=True)
    records.write(path, record)


@dataclass(kw_only=True)
class Prune(Decider):
    """Prunes and promotes the XPs of its inputs, as far as they are known."""

    pruning: Pruning

    def step(self, context: "Context") -> Progress:
        keys = [context.keys[handle] for handle in self.inputs if handle in context.keys]
        statuses = context.observe(list(dict.fromkeys(sig for sig, kind in keys if kind == TRAIN)))
        contest = Contest(self.pruning, statuses)
        promoted = contest.promotable(context)
        are_done = all(has_ended(status) or status.is_blocked for status in statuses)
        is_over = len(keys) == len(self.inputs) and are_done and not promoted
        contest.enter(context, is_over)
        context.pruning.promoted.update(promoted)
        context.pruning.offered.update(contest.curves)
        problem = why_unrecorded(statuses, self.pruning.metric, self.pruning.mode)
        is_busy = promoted or any(status.live or status.is_waiting for status in statuses)
        text = "its XPs haven't ended" if is_busy else ""
        return Progress(text=text, problem=problem or contest.problem)
