"""The curves of several XPs on shared charts, in bounded numbers of points and bytes of memory.

Two things are cached for each XP. Its points take much memory, so only some XPs' are held. The
lines that were last drawn of it are small and outlive them, so a finished XP is read only once.
"""

import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from ..errors import OrchError
from ..experiment.files import ATTEMPTS, STEPS, XP_RESULT
from ..experiment.xp import XP
from ..reports.curves import STEP_PREFIX, Curve, Curves, check_view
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
"""XPs' points are held while their files add up to no more than this. The newest always are."""
MAX_XPS_HELD = 2 * MAX_XPS
PATIENCE_SECONDS = 1.0
"""After this long, a request gets the XPs that are ready, and is told to come again."""
DEFAULT_CHARTS = 4
"""Of epoch metrics, and as many of step metrics."""
_VITAL = ("step.grad_norm", "step.lr", "step.samples_per_second")
_LAGGING = (
    "These XPs have more points than the server keeps, so some update only now and then. "
    "Plot fewer to watch."
)

LineRecord = dict[str, Any]
Stamp = tuple[tuple[int, int, int], ...]
"""The size, time and inode of each of an XP's files of metrics."""


@dataclass(frozen=True)
class View:
    """What the page asks to see."""

    metrics: Sequence[str] = ()
    x: str = "auto"
    smoothing: float = 0.0
    zooms: dict[str, tuple[float, float]] = field(default_factory=dict)
    default_charts: int = DEFAULT_CHARTS


@dataclass
class _Drawn:
    """What was last sent of an XP."""

    stamp: Stamp
    names: list[str]
    problems: list[str]
    cost_seconds: float
    """Of reading it from the start."""
    read_at: float
    lines: LRUCache[tuple[Any, ...], LineRecord | None] = field(
        default_factory=lambda: LRUCache(MAX_CHARTS + 3)
    )


class _OutOfTime(Exception):
    """The request has had its share of reading."""


def _stamp(xp: XP) -> Stamp:
    attempts = xp.folder / ATTEMPTS
    steps = [attempts / name / STEPS for name in sorted(records.names_in(attempts))]
    paths = (xp.history_path, xp.folder / XP_RESULT, *steps)
    stats = [os.stat(path) for path in paths if os.path.isfile(path)]
    return tuple((stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats)


def _weight(stamp: Stamp) -> float:
    """Return what an XP's points count for among those held: its files' bytes, within limits."""
    file_bytes = sum(size for size, _, _ in stamp)
    return min(max(file_bytes, MAX_FILE_BYTES_HELD // MAX_XPS_HELD), MAX_FILE_BYTES_HELD)


def _rounded(values: Sequence[float], digits: int) -> list[float | None]:
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]


def _line_record(sig: str, curve: Curve) -> LineRecord:
    return {
        "sig": sig,
        "x": _rounded(curve.x, 12),
        "y": _rounded(curve.y, 7),
        "smoothed": curve.smoothed and _rounded(curve.smoothed, 7),
        "x_name": curve.x_name,
        "total": curve.total,
    }


def importance(name: str) -> tuple[int, bool, bool]:
    """Sort key of metrics, lowest first. Evaluation and generation often have just one point."""
    stage, is_loss = name.partition(".")[0], name.endswith((".loss", "/loss", "_loss"))
    rank = {"valid": 0, "step": 0 if is_loss else 2, "evaluate": 3, "generate": 3}.get(stage, 1)
    return rank, not is_loss and name not in _VITAL, stage == "step"


def _add_default_metrics(metrics: list[str], names: list[str], most: int) -> None:
    """Add the most important names, until there are so many of epochs and so many of steps."""
    for name in sorted(names, key=importance):
        is_step = name.startswith(STEP_PREFIX)
        taken = sum(other.startswith(STEP_PREFIX) == is_step for other in metrics)
        if taken < most and name not in metrics and not name.endswith(".duration"):
            metrics.append(name)


def _chart(name: str, lines: list[LineRecord], x: str) -> dict[str, Any]:
    """Put lines on one axis. That of an XP which lacks the records for it is left out."""
    axes = Counter(line["x_name"] for line in lines)
    x_name = x if x in axes else max(axes, key=axes.__getitem__, default="")
    kept = [line for line in lines if line["x_name"] == x_name]
    note = None
    if len(kept) < len(lines):
        note = f"Leaves out {count(len(lines) - len(kept), 'XP')} with no record of the {x_name}."
    return {"name": name, "x_name": x_name, "lines": kept, "note": note}


class Overlays:
    """Draws charts for one request at a time."""

    def __init__(self) -> None:
        self._held: LRUCache[str, tuple[Curves, Stamp]] = LRUCache(
            MAX_FILE_BYTES_HELD, getsizeof=lambda entry: _weight(entry[1])
        )
        self._drawn: LRUCache[str, _Drawn] = LRUCache(MAX_XPS_HELD)
        self._lock = threading.Lock()
        self._deadline = math.inf

    def draw(self, xps: Sequence[XP], view: View) -> dict[str, Any]:
        """Return the charts. `more` counts the XPs that there was no time to read."""
        check_view(view.x, view.smoothing)
        points = min(MAX_POINTS_PER_CURVE, POINTS_PER_CHART // max(1, len(xps)))
        metrics, unread = list(view.metrics), 0
        names: list[str] = []
        notes: list[str] = []
        lines = defaultdict(list)
        with self._lock:
            self._deadline = math.inf
            for xp in xps:
                try:
                    drawn = self._up_to_date(xp)
                    if not view.metrics:
                        _add_default_metrics(metrics, drawn.names, view.default_charts)
                    for name in metrics:
                        if line := self._line(xp, drawn, name, view, points):
                            lines[name].append(line)
                    names += drawn.names
                    notes += drawn.problems
                except _OutOfTime:
                    unread += 1
                except (OrchError, OSError) as error:
                    notes.append(str(error))
        order = view.metrics or sorted(metrics, key=importance)
        return {
            "charts": [_chart(name, lines[name], view.x) for name in order],
            "names": list(dict.fromkeys(names))[:MAX_NAMES],
            "notes": list(dict.fromkeys(notes)),
            "more": unread,
        }

    def _curves(self, xp: XP, stamp: Stamp) -> Curves:
        """Return an XP's points, and hold them. The first to be read starts the request's clock."""
        if xp.sig in self._held:
            curves, _ = self._held.pop(xp.sig)
        elif time.monotonic() > self._deadline:
            raise _OutOfTime
        else:
            self._deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)
            curves = Curves(xp)
        self._held[xp.sig] = curves, stamp
        return curves

    def _is_resting(self, xp: XP, drawn: _Drawn) -> bool:
        """Whether to leave a changed XP unread for now, since it would be read from the start."""
        due = drawn.read_at + IDLE_SHARE * MAX_XPS * drawn.cost_seconds
        return xp.sig not in self._held and not due <= time.monotonic() <= self._deadline

    def _up_to_date(self, xp: XP) -> _Drawn:
        """Return what was drawn of an XP, or start afresh if its files have changed."""
        check_records(xp)
        stamp, drawn = _stamp(xp), self._drawn.get(xp.sig)
        if drawn and drawn.stamp == stamp:
            return drawn
        if drawn and self._is_resting(xp, drawn):
            if _LAGGING not in drawn.problems:
                drawn.problems.append(_LAGGING)
            return drawn
        started = time.thread_time()
        curves = self._curves(xp, stamp)
        curves.refresh()
        cost = max(time.thread_time() - started, drawn.cost_seconds if drawn else 0)
        drawn = _Drawn(stamp, curves.names()[:MAX_NAMES], curves.problems, cost, time.monotonic())
        self._drawn[xp.sig] = drawn
        return drawn

    def _line(self, xp: XP, drawn: _Drawn, name: str, view: View, points: int) -> LineRecord | None:
        """Return an XP's line in one chart, or None if it has no such metric."""
        request = name, view.x, view.smoothing, points, view.zooms.get(name)
        may_have_it = name in drawn.names or len(drawn.names) == MAX_NAMES
        if may_have_it and request not in drawn.lines:
            curve = self._curves(xp, drawn.stamp).get(*request)
            drawn.lines[request] = _line_record(xp.sig, curve) if curve else None
        return drawn.lines.get(request)
