"""The curves of several XPs on shared charts, in a bounded number of points and a bounded amount of memory."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import OrchError
from ..experiment.files import ATTEMPTS, STEPS
from ..experiment.xp import XP
from ..reports.curves import STEP_PREFIX, Curves, check_view
from ..text import count
from ..util import records
from .files import check_records
from .memo import IDLE_SHARE

MAX_XPS = 20
MAX_CHARTS = 12
MAX_NAMES = 500
POINTS_PER_CHART = 4000
MAX_POINTS_PER_CURVE = 1500
MAX_FILE_BYTES_HELD = 256 << 20
"""XPs stay in memory while their metrics' files add up to no more than this. The one being read always does."""
MAX_XPS_HELD = 2 * MAX_XPS
PATIENCE_SECONDS = 1.0
"""After this long, a request gets the XPs that are ready, and is told to come again for the others."""
DEFAULT_CHARTS = 4
"""Of epoch metrics, and as many of step metrics."""
_VITAL = ("step.grad_norm", "step.lr", "step.samples_per_second")
_LAGGING = "These XPs have more points than the server keeps, so some update only now and then. Plot fewer to watch."

Range = tuple[float, float]
Stamp = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class View:
    metrics: Sequence[str] = ()
    x: str = "auto"
    smoothing: float = 0.0
    zooms: dict[str, Range] = field(default_factory=dict)
    default_charts: int = DEFAULT_CHARTS


@dataclass
class _Drawn:
    """What was last sent of an XP. It outlives the XP's points, so that a finished XP is not read at each poll."""

    stamp: Stamp
    names: list[str]
    problems: list[str]
    cost_seconds: float
    """Of reading it from the start."""
    read_at: float
    lines: dict[tuple[Any, ...], dict[str, Any] | None] = field(default_factory=dict)


class _OutOfTime(Exception):
    pass


def _stamp(xp: XP) -> Stamp:
    attempts = xp.folder / ATTEMPTS
    files = [attempts / name / STEPS for name in sorted(records.names_in(attempts))]
    stats = [os.stat(path) for path in (xp.history_path, *files) if os.path.isfile(path)]
    return tuple((stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats)


def _rounded(values: Sequence[float], digits: int) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]


def importance(name: str) -> tuple[int, bool, bool]:
    """Lower is earlier. Evaluation and generation often have just one point."""
    stage, is_loss = name.partition(".")[0], name.endswith(".loss")
    rank = {"valid": 0, "step": 0 if is_loss else 2, "evaluate": 3, "generate": 3}.get(stage, 1)
    return rank, not is_loss and name not in _VITAL, stage == "step"


def _add_defaults(metrics: list[str], names: list[str], most: int) -> None:
    for name in sorted(names, key=importance):
        is_step = name.startswith(STEP_PREFIX)
        taken = sum(other.startswith(STEP_PREFIX) == is_step for other in metrics)
        if taken < most and name not in metrics and not name.endswith(".duration"):
            metrics.append(name)


def _chart(name: str, lines: list[dict[str, Any]], x: str) -> dict[str, Any]:
    """An XP that lacks the records for an axis falls back to another, and can't share a chart with those that don't."""
    axes = Counter(line["x_name"] for line in lines)
    x_name = x if x in axes else max(axes, key=axes.__getitem__, default="")
    kept = [line for line in lines if line["x_name"] == x_name]
    note = (
        f"Leaves out {count(len(lines) - len(kept), 'XP')} with no record of the {x_name}."
        if kept != lines
        else None
    )
    return {"name": name, "x_name": x_name, "lines": kept, "note": note}


class Overlays:
    def __init__(self) -> None:
        self._held: dict[str, tuple[Curves, int]] = {}
        self._drawn: dict[str, _Drawn] = {}
        self._lock = threading.Lock()
        self._deadline = math.inf

    def _curves(self, xp: XP, stamp: Stamp) -> Curves:
        if xp.sig not in self._held:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            self._deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)
        curves, size = self._held.pop(xp.sig, (Curves(xp), 0))[0], sum(file[0] for file in stamp)
        while self._held and (
            len(self._held) >= MAX_XPS_HELD
            or size + sum(held for _, held in self._held.values()) > MAX_FILE_BYTES_HELD
        ):
            del self._held[next(iter(self._held))]
        self._held[xp.sig] = curves, size
        return curves

    def _is_resting(self, xp: XP, drawn: _Drawn) -> bool:
        """Running XPs that don't all fit in memory would otherwise be read from the start at each poll."""
        due = drawn.read_at + IDLE_SHARE * MAX_XPS * drawn.cost_seconds
        return xp.sig not in self._held and not due <= time.monotonic() <= self._deadline

    def _current(self, xp: XP) -> _Drawn:
        check_records(xp)
        stamp, drawn = _stamp(xp), self._drawn.get(xp.sig)
        if drawn is None or (drawn.stamp != stamp and not self._is_resting(xp, drawn)):
            started, curves = time.thread_time(), self._curves(xp, stamp)
            curves.refresh()
            cost = max(time.thread_time() - started, drawn.cost_seconds if drawn else 0)
            drawn = _Drawn(
                stamp, curves.names()[:MAX_NAMES], curves.problems, cost, time.monotonic()
            )
        elif drawn.stamp != stamp:
            drawn.problems = list(dict.fromkeys([*drawn.problems, _LAGGING]))
        self._drawn.pop(xp.sig, None)
        self._drawn[xp.sig] = drawn
        if len(self._drawn) > MAX_XPS_HELD:
            del self._drawn[next(iter(self._drawn))]
        return drawn

    def _line(
        self, xp: XP, drawn: _Drawn, name: str, view: View, points: int
    ) -> dict[str, Any] | None:
        asked = name, view.x, view.smoothing, points, view.zooms.get(name)
        line = drawn.lines.pop(asked, None)
        may_have = name in drawn.names or len(drawn.names) == MAX_NAMES
        if line is None and may_have and (curve := self._curves(xp, drawn.stamp).get(*asked)):
            line = {
                "sig": xp.sig,
                "x": _rounded(curve.x, 12),
                "y": _rounded(curve.y, 7),
                "smoothed": curve.smoothed and _rounded(curve.smoothed, 7),
                "x_name": curve.x_name,
                "total": curve.total,
            }
        drawn.lines[asked] = line
        if len(drawn.lines) > MAX_CHARTS + 3:
            del drawn.lines[next(iter(drawn.lines))]
        return line

    def draw(self, xps: Sequence[XP], view: View) -> dict[str, Any]:
        check_view(view.x, view.smoothing)
        points = min(MAX_POINTS_PER_CURVE, POINTS_PER_CHART // max(1, len(xps)))
        metrics, notes, unread = list(view.metrics), [], 0
        names: dict[str, None] = {}
        lines: dict[str, list[dict[str, Any]]] = {}
        with self._lock:
            self._deadline = math.inf
            for xp in xps:
                try:
                    drawn = self._current(xp)
                    if not view.metrics:
                        _add_defaults(metrics, drawn.names, view.default_charts)
                    for name in metrics:
                        if line := self._line(xp, drawn, name, view, points):
                            lines.setdefault(name, []).append(line)
                    names |= dict.fromkeys(drawn.names)
                    notes += drawn.problems
                except _OutOfTime:
                    unread += 1
                except (OrchError, OSError) as error:
                    notes.append(str(error))
        order = view.metrics or sorted(metrics, key=importance)
        charts = [_chart(name, lines.get(name, []), view.x) for name in order]
        return {
            "charts": charts,
            "names": list(names)[:MAX_NAMES],
            "notes": list(dict.fromkeys(notes)),
            "more": unread,
        }
