"""`orch plot`: the curves of a few XPs, for a terminal, a file or a notebook."""

import os
from collections.abc import Sequence

from ..errors import UsageError
from ..experiment.xp import XP
from ..project.discovery import find_project
from ..project.project import Project
from ..states import lookup
from ..states.names import factor_names
from ..text import count, shorten, some
from .charts.choice import Candidates, check_metrics, default_metrics
from .charts.panel import Line, Panel
from .charts.plot import Plot, image_format
from .curves import STEP_PREFIX, Curves, check_view
from .goals import mode_of
from .query.catalog import matching
from .query.query import Conditions, Names
from .summary import stale_notes
from .targets import Target, is_table

DEFAULT_LIMIT = 8
MAX_XPS = 30
MAX_METRICS = 12
MAX_POINTS = 1200


def plot(
    *targets: Target,
    metric: str | Sequence[str] = (),
    smooth: float = 0.0,
    log: bool = False,
    x: str = "auto",
    where: Conditions = None,
    sort: Names = (),
    limit: int | None = None,
    output: str | os.PathLike[str] | None = None,
    project: lookup.ProjectLike = None,
) -> Plot:
    """Draw XPs' curves, with their last and best values.

    Args:
        *targets: Signatures, grids, statuses or a listing. Without any, all the project's XPs.
        metric: One or several, such as `valid.loss` or `step.lr`, each of which gets a chart. By
            default the solver's goal, or else the losses.
        smooth: TensorBoard's smoothing weight, from 0 to less than 1. If there are charts of step
            metrics, only those are smoothed.
        log: Whether the values get a log scale.
        x: The horizontal axis: `auto`, `epoch`, `step` or `time`.
        where: Conditions that the XPs must meet, as for `ls`.
        sort: The order of the XPs, as for `ls`.
        limit: How many XPs to show, up to 30. By default those that are named, or else 8. They are
            the best, or the first if they are sorted or come from a listing.
        output: A .png or .svg file to write too.
        project: A project or its folder. By default, the one at or above the current folder.

    Returns:
        The plot, which prints as text and which a notebook shows as an image.

    Raises:
        UsageError: If an argument is wrong, or none of the XPs has one of the metrics.
    """
    metrics = list(dict.fromkeys([metric] if isinstance(metric, str) else metric))
    check_view(x, smooth)
    _check_sizes(metrics, limit)
    if output is not None:
        image_format(output)
    xps = matching(targets, where, sort, project)
    if xps:
        is_listed = any(map(is_table, targets))
        are_all_named = len(xps) <= MAX_XPS and (is_listed or len(xps) <= len(targets))
        limit = limit or (len(xps) if are_all_named else DEFAULT_LIMIT)
        drawing = _Drawing(find_project(project), xps, metrics, limit, is_listed or bool(sort))
        result = drawing.plot(x, smooth, log)
    elif condition := (where if isinstance(where, str) else " and ".join(where or ())):
        result = Plot([], "", [f"No XP matches {shorten(condition)!r}."])
    else:
        result = Plot([], "", ["No XPs yet. `orch grid` starts some."])
    if output is not None:
        result.save(output)
    return result


def _check_sizes(metrics: Sequence[str], limit: int | None) -> None:
    if limit is not None and not 1 <= limit <= MAX_XPS:
        raise UsageError(
            f"The limit is {limit}, but a plot holds 1 to {MAX_XPS} XPs. `orch ls` compares more."
        )
    if len(metrics) > MAX_METRICS:
        raise UsageError(
            f"A plot holds up to {MAX_METRICS} metrics, not {len(metrics)}. Make several plots."
        )


class _Drawing:
    """The XPs and the metrics that a plot shows, and the notes on what it leaves out."""

    def __init__(
        self, project: Project, xps: list[XP], metrics: list[str], limit: int, is_ordered: bool
    ) -> None:
        self._notes: list[str] = []
        self._candidates = Candidates(xps)
        if len(xps) > limit:
            xps = self._choose_xps(metrics, limit, is_ordered)
        self._statuses = lookup.observe_xps(project, xps)
        self._curves = [Curves(xp) for xp in xps]
        self._metrics = self._choose_metrics(metrics)
        self._notes += stale_notes(self._statuses)

    def _choose_xps(self, metrics: list[str], limit: int, is_ordered: bool) -> list[XP]:
        xps = list(self._candidates.xps)
        measure = None
        if not is_ordered:
            measure = self._candidates.measure(metrics)
            xps = self._candidates.ranked(metrics, measure)
        share = f"{limit} of {count(len(xps), 'XP')}"
        shown = f"the {share} with the best {measure}" if measure else f"the first {share}"
        self._notes.append(f"Showing {shown}. --where, --sort and --limit choose others.")
        return xps[:limit]

    def _choose_metrics(self, asked: list[str]) -> list[str]:
        names, is_single = dict(self._candidates.names), len(self._curves) == 1
        if not names or is_single or not names.keys() >= set(asked):  # This reads the steps.
            names |= dict.fromkeys(name for curves in self._curves for name in curves.names())
        check_metrics(asked, names)
        if asked:
            return asked
        metrics = default_metrics(names, self._candidates.goals)
        if is_single and "step.loss" in names:  # It tells more than its mean over each epoch.
            metrics = [name for name in metrics if name not in ("train.loss", "step.loss")]
            metrics.append("step.loss")
        if not metrics:
            xps = some(f"{status.sig} ({status.state})" for status in self._statuses)
            self._notes.append(f"No metrics yet in {xps}.")
        return metrics

    def plot(self, x: str, smoothing: float, log: bool) -> Plot:
        shared_name, names = factor_names([status.delta for status in self._statuses])
        if len(names) == 1:
            shared_name, names = names[0], [""]
        # A weight that calms thousands of steps would hide the shape of a few epochs.
        smoothed = [name for name in self._metrics if name.startswith(STEP_PREFIX)] or self._metrics
        panels = []
        for metric in self._metrics:
            weight = smoothing if metric in smoothed else 0.0
            if lines := self._on_one_axis(self._lines(metric, names, x, weight), metric, x):
                panel = Panel(metric, lines, mode_of(metric, self._candidates.goals), log, weight)
                panels.append(panel)
                self._notes += panel.notes()
        problems = [problem for curves in self._curves for problem in curves.problems]
        return Plot(panels, shared_name, self._notes + problems)

    def _lines(self, metric: str, names: list[str], x: str, smoothing: float) -> list[Line]:
        lines, lacking = [], []
        for index, status in enumerate(self._statuses):
            if curve := self._curves[index].get(metric, x, smoothing, MAX_POINTS):
                name = (names[index] + status.marks).strip()
                lines.append(Line(status.sig, name, str(status.state), index, curve))
            else:
                lacking.append(f"{status.sig} ({status.state})")
        if lacking:
            self._notes.append(f"No {metric} in {some(lacking)}.")
        return lines

    def _on_one_axis(self, lines: list[Line], metric: str, x: str) -> list[Line]:
        """Leave out the lines that can't be placed on `x`, unless that is all of them."""
        placed = [line for line in lines if x in ("auto", line.curve.x_name)]
        if len(placed) < len(lines):
            sigs = some(line.sig for line in lines if line.curve.x_name != x)
            fate = "left out there" if placed else f"drawn by {lines[0].curve.x_name}"
            self._notes.append(
                f"The {x} of each {metric} is not on record in {sigs}, so it is {fate}."
            )
        return placed or lines
