"""Which metrics a plot shows, and of many XPs, which few."""

import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from ...errors import RecordError, UsageError
from ...experiment.steps import spans
from ...experiment.xp import XP
from ...text import shorten, some
from ...util.progress import tracked
from ..curves import STEP_PREFIX, Curves
from ..goals import Goal, goal_of, mode_of

MAX_ASKED = 20
"""Of how many XPs the solver's goal is read."""


def goals_of(xps: Iterable[XP]) -> list[Goal]:
    goals = []
    for xp in xps:
        with suppress(RecordError):
            goals.append(
                next(
                    filter(
                        None, (goal_of(attempt.heartbeat()) for attempt in reversed(xp.attempts()))
                    ),
                    None,
                )
            )
    return list(dict.fromkeys(filter(None, goals)))


def default_metrics(names: Collection[str], goals: Sequence[Goal]) -> list[str]:
    """The solver's goal, or else the losses, or else the first metric that isn't about time or the schedule."""
    last = {name: name.rpartition(".")[2] for name in names}
    others = [name for name in names if last[name] not in ("duration", "epoch", "lr")]
    return (
        [name for name, _ in goals if name in last][:1]
        or [name for name in ("valid.loss", "train.loss") if name in last]
        or [name for name in others if "loss" in last[name]][:2]
        or [*others, *names][:1]
    )


def check_metrics(metrics: Sequence[str], names: Collection[str]) -> None:
    """While no XP has any metric, nothing can be called a mistake."""
    for metric in metrics:
        if names and metric not in names:
            last = metric.rpartition(".")[2]
            near = [name for name in names if name.rpartition(".")[2] == last]
            near += difflib.get_close_matches(metric[:200], list(names), n=4)
            hint = (
                f"Near it: {some(dict.fromkeys(near))}."
                if near
                else f"They have: {some(names, 20)}."
            )
            raise UsageError(f"None of these XPs has a numeric metric {shorten(metric)!r}. {hint}")


def _extremes(curves: Curves) -> dict[str, tuple[float, float]]:
    """The least and the greatest finite value of each metric of the history."""
    finite = {
        name: list(filter(math.isfinite, values)) for name, values in curves.by_epoch().items()
    }
    return {
        name: (min(values, default=math.inf), max(values, default=-math.inf))
        for name, values in finite.items()
    }


def _has_steps(xp: XP) -> bool:
    with suppress(RecordError):
        return bool(spans(xp.folder))
    return False


class Candidates:
    """The XPs that could be drawn. Their histories are all read, but steps only where they are needed."""

    def __init__(self, xps: Sequence[XP]) -> None:
        self.xps = xps
        self.names: dict[str, None] = {}
        self._epochs: dict[str, dict[str, tuple[float, float]]] = {}
        with tracked("Reading metrics", xps) as each:
            for xp in each:
                extremes = self._epochs[xp.sig] = _extremes(Curves(xp))
                self.names.update(dict.fromkeys(extremes))
        self.goals = goals_of(sorted(xps, key=lambda xp: not self._epochs[xp.sig])[:MAX_ASKED])

    def measure(self, metrics: Sequence[str]) -> str | None:
        """What to rank by: the first of the metrics that is of epochs and has a better side, or else the default."""
        choices = [*metrics, *default_metrics(self.names, self.goals)]
        ranking = (name for name in choices if name in self.names)
        return next((name for name in ranking if mode_of(name, self.goals)), None)

    def ranked(self, metrics: Sequence[str], measure: str | None) -> list[XP]:
        """Best first. Those that have none of the metrics come last, so that they take no other's place."""
        is_higher = measure is not None and mode_of(measure, self.goals) == "max"
        wants_steps = not metrics or any(metric.startswith(STEP_PREFIX) for metric in metrics)

        def rank(xp: XP) -> tuple[bool, float]:
            own = self._epochs[xp.sig]
            lowest, highest = own.get(measure or "", (math.inf, -math.inf))
            has_any = bool(own.keys() & set(metrics) if metrics else own) or (
                wants_steps and _has_steps(xp)
            )
            return not has_any, -highest if is_higher else lowest

        return sorted(self.xps, key=rank)
