"""Which metrics a plot shows, and of many XPs, which few."""

import difflib
import math
from collections.abc import Collection, Sequence
from contextlib import suppress

from ...errors import RecordError, UsageError
from ...experiment.steps import newest_steps, spans
from ...experiment.xp import XP
from ...text import shorten, some
from ...util.progress import tracked
from ..curves import STEP_PREFIX, Curves
from ..goals import Goal, goal_of, mode_of

MAX_GOALS_READ = 20
"""Of how many XPs the solver's goal is read."""
_NO_VALUES = (math.inf, -math.inf)


def default_metrics(names: Collection[str], goals: Sequence[Goal]) -> list[str]:
    """Return the solver's goal, or else the losses, or else the first metric that is a result."""
    keys = {name: name.rpartition(".")[2] for name in names}
    results = [name for name in names if keys[name] not in ("duration", "epoch", "lr")]
    choices = (
        [name for name, _ in goals if name in names][:1],
        [name for name in ("valid.loss", "train.loss") if name in names],
        [name for name in results if "loss" in keys[name]][:2],
        results[:1],
        list(names)[:1],
    )
    return next(filter(None, choices), [])


def check_metrics(metrics: Sequence[str], names: Collection[str]) -> None:
    """Refuse a metric that no XP has. While they have none at all, any name passes."""
    for metric in metrics:
        if metric in names or not names:
            continue
        key = metric.rpartition(".")[2]
        near = [name for name in names if name.rpartition(".")[2] == key]
        near += difflib.get_close_matches(metric[:200], list(names), n=4)
        hint = f"Near it: {some(dict.fromkeys(near))}" if near else f"They have: {some(names, 20)}"
        raise UsageError(f"None of these XPs has a numeric metric {shorten(metric)!r}. {hint}.")


def _latest_goal(xp: XP) -> Goal | None:
    with suppress(RecordError):
        for attempt in reversed(xp.attempts()):
            if goal := goal_of(attempt.heartbeat()):
                return goal
    return None


def _extremes(xp: XP) -> dict[str, tuple[float, float]]:
    """Return the least and the greatest finite value of each metric of the history."""
    extremes = {}
    for name, values in Curves(xp).by_epoch().items():
        finite = list(filter(math.isfinite, values))
        extremes[name] = (min(finite), max(finite)) if finite else _NO_VALUES
    return extremes


def _last_steps(xp: XP) -> dict[str, tuple[float, float]]:
    """Return each step metric's last value as its extremes, which reads only the end of a file."""
    newest = {}
    with suppress(RecordError):
        if latest := xp.latest():
            newest = newest_steps(xp.folder, latest.number)
    return {
        STEP_PREFIX + name: (value, value) if math.isfinite(value) else _NO_VALUES
        for name, value in newest.items()
        if name != "step"
    }


def _has_steps(xp: XP) -> bool:
    with suppress(RecordError):
        return bool(spans(xp.folder))
    return False


class Candidates:
    """The XPs that could be drawn. Their histories are all read, but steps only where needed."""

    def __init__(self, xps: Sequence[XP]) -> None:
        self.xps = xps
        with tracked("Reading metrics", xps) as reading:
            self._extremes = {xp.sig: _extremes(xp) for xp in reading}
        self.names = dict.fromkeys(name for names in self._extremes.values() for name in names)
        """The metrics of epochs that any of the XPs has."""
        trained_first = sorted(xps, key=lambda xp: not self._extremes[xp.sig])
        goals = filter(None, map(_latest_goal, trained_first[:MAX_GOALS_READ]))
        self.goals = list(dict.fromkeys(goals))

    def measure(self, metrics: Sequence[str]) -> str | None:
        """Return the metric to rank by: the first that has a better side.

        It is one of epochs, unless no XP has any. Then the XPs are ranked by their last steps.
        """
        if not self.names:
            self._extremes = {xp.sig: _last_steps(xp) for xp in self.xps}
        names = dict.fromkeys(name for extremes in self._extremes.values() for name in extremes)
        for name in (*metrics, *default_metrics(names, self.goals)):
            if name in names and mode_of(name, self.goals):
                return name
        return None

    def ranked(self, metrics: Sequence[str], measure: str | None) -> list[XP]:
        """Return the XPs with the best first, and those with none of the metrics last."""
        higher_is_better = measure is not None and mode_of(measure, self.goals) == "max"
        wants_steps = not metrics or any(metric.startswith(STEP_PREFIX) for metric in metrics)

        def rank(xp: XP) -> tuple[bool, float]:
            extremes = self._extremes[xp.sig]
            has_epochs = any(name in extremes for name in metrics or extremes)
            is_empty = not (has_epochs or (wants_steps and _has_steps(xp)))
            lowest, highest = extremes.get(measure or "", _NO_VALUES)
            return is_empty, -highest if higher_is_better else lowest

        return sorted(self.xps, key=rank)
