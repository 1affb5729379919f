"""`plot`: the curves of a few XPs, for a terminal, a file or a notebook."""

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
from .goals import Goal, mode_of
from .query.catalog import matching
from .query.query import Conditions, Names
from .summary import stale_notes
from .targets import Target, is_table

DEFAULT_LIMIT = 8
MAX_XPS = 30
MAX_METRICS = 12
MAX_POINTS = 1200


class _Drawing:
    """The XPs that are shown, and the notes on them."""

    def __init__(self, project: Project, xps: Sequence[XP]) -> None:
        self.statuses = lookup.observe_xps(project, xps)
        self.curves = [Curves(xp) for xp in xps]
        self.shared_name, self._names = factor_names([status.delta for status in self.statuses])
        if len(xps) == 1:
            self.shared_name, self._names = self._names[0], [""]
        self.notes = stale_notes(self.statuses)

    def metric_names(self) -> dict[str, None]:
        return dict.fromkeys(name for curves in self.curves for name in curves.names())

    def panel(
        self, metric: str, goals: Sequence[Goal], x: str, smoothing: float, log: bool
    ) -> Panel | None:
        lines, lacking = [], []
        for style, (status, name) in enumerate(zip(self.statuses, self._names, strict=True)):
            if curve := self.curves[style].get(metric, x, smoothing, MAX_POINTS):
                lines.append(
                    Line(status.sig, (name + status.marks).strip(), str(status.state), style, curve)
                )
            else:
                lacking.append(f"{status.sig} ({status.state})")
        if lacking:
            self.notes.append(f"No {metric} in {some(lacking)}.")
        if unplaced := [line for line in lines if x not in ("auto", line.curve.x_name)]:
            lines = [line for line in lines if line.curve.x_name == x] or unplaced
            outcome = (
                f"it is drawn by {lines[0].curve.x_name}"
                if lines is unplaced
                else "it is left out there"
            )
            sigs = some(line.sig for line in unplaced)
            self.notes.append(f"The {x} of each {metric} is not on record in {sigs}, so {outcome}.")
        if not lines:
            return None
        self.notes += (
            panel := Panel(metric, lines, mode_of(metric, goals), log, smoothing)
        ).notes()
        return panel


def _check(metrics: Sequence[str], limit: int | None) -> None:
    if limit is not None and not 1 <= limit <= MAX_XPS:
        raise UsageError(
            f"The limit is {limit}, but a plot holds 1 to {MAX_XPS} XPs. `orch ls` compares more."
        )
    if len(metrics) > MAX_METRICS:
        raise UsageError(
            f"A plot holds up to {MAX_METRICS} metrics, not {len(metrics)}. Make several plots."
        )


def _build(
    project: Project,
    xps: list[XP],
    metrics: list[str],
    limit: int,
    is_ordered: bool,
    x: str,
    smooth: float,
    log: bool,
) -> Plot:
    candidates, notes = Candidates(xps), []
    if len(xps) > limit:
        measure = None if is_ordered else candidates.measure(metrics)
        shown = f"the {limit} of {count(len(xps), 'XP')} with the best {measure}"
        shown = shown if measure else f"the first {limit} of {count(len(xps), 'XP')}"
        notes.append(f"Showing {shown}. --where, --sort and --limit choose others.")
        xps = (xps if is_ordered else candidates.ranked(metrics, measure))[:limit]
    drawing, names = _Drawing(project, xps), candidates.names
    if not names or len(xps) == 1 or not names.keys() >= set(metrics):
        names = names | drawing.metric_names()
    check_metrics(metrics, names)
    if not metrics:
        metrics = default_metrics(names, candidates.goals)
        if (
            len(xps) == 1 and "step.loss" in names
        ):  # It tells more of a run than its mean over each epoch.
            metrics = list(
                dict.fromkeys([*(name for name in metrics if name != "train.loss"), "step.loss"])
            )
    # A weight that calms thousands of steps would hide the shape of a few epochs.
    smoothed = [metric for metric in metrics if metric.startswith(STEP_PREFIX)] or metrics
    found = (
        drawing.panel(metric, candidates.goals, x, smooth * (metric in smoothed), log)
        for metric in metrics
    )
    panels = [panel for panel in found if panel]
    if not metrics:
        notes.append(
            f"No metrics yet in {some(f'{one.sig} ({one.state})' for one in drawing.statuses)}."
        )
    problems = [problem for curves in drawing.curves for problem in curves.problems]
    return Plot(panels, drawing.shared_name, [*notes, *drawing.notes, *problems])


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
    """The curves of signatures, grids, statuses or a listing, or with none of these, of all the project's XPs.

    Of more XPs than `limit` it shows the best, or if they are sorted or come from a listing, the first. `output` is a
    .png or .svg file to write too.
    """
    metrics = list(dict.fromkeys([metric] if isinstance(metric, str) else metric))
    check_view(x, smooth)
    _check(metrics, limit)
    if output is not None:
        image_format(output)
    if xps := matching(targets, where, sort, project):
        is_listed = any(map(is_table, targets))
        are_all_chosen = len(xps) <= min(MAX_XPS if is_listed else len(targets), MAX_XPS)
        limit = limit or (len(xps) if are_all_chosen else DEFAULT_LIMIT)
        result = _build(
            find_project(project), xps, metrics, limit, is_listed or bool(sort), x, smooth, log
        )
    else:
        wanted = where if isinstance(where, str) else " and ".join(where or ())
        note = (
            f"No XP matches {shorten(wanted)!r}."
            if wanted
            else "No XPs yet. `orch grid` starts some."
        )
        result = Plot([], "", [note])
    if output is not None:
        result.save(output)
    return result
