"""`orch plan --results`: the trials of a plan, ranked by what was measured."""

import math
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median
from typing import Any

from ..config.overrides import key_of
from ..errors import OrchError, UsageError
from ..experiment.config import from_yaml, leaves
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.steps import StepReader
from ..project.discovery import find_project
from ..project.grid_names import find_grid
from ..project.project import Project
from ..reports.curves import Curves
from ..reports.query.formats import Heading, as_csv
from ..reports.summary import stale_notes
from ..states import lookup
from ..states.status import Status
from ..text import count, printable, shorten
from .estimates import estimate, peak_memory, rates, rounded
from .hardware import GB
from .inputs import as_integer
from .job import RECOMPUTATIONS, SHARDINGS, ParallelLayout, TrainingJob, ranks_of
from .keys import SHAPE, UNSPLIT
from .report import describe, figure, layout_cells, table, unused_columns
from .search import Space, problems_of
from .trials import WARMUP_STEPS, Planned, read_plan

_QUOTED_WORD = re.compile(f'="({"|".join((*SHARDINGS, *RECOMPUTATIONS))})"$')
_RATES = ("step_seconds", "tokens_per_second_per_gpu", "tflops_per_gpu", "mfu")
_MEASURES = (*_RATES, "memory_gb", "predicted_step_seconds", "predicted_memory_gb")


@dataclass
class Trial:
    """One XP of a grid of trials, with its layout and what was measured and predicted for it."""

    status: Status
    job: TrainingJob
    layout: ParallelLayout
    measures: dict[str, float] = field(default_factory=dict)
    cause: str | None = None
    """Why it isn't ranked."""
    is_on_cpu: bool = False

    def record(self) -> dict[str, Any]:
        """Return the trial's row in the JSON and the CSV."""
        return {
            "sig": self.status.sig,
            "state": str(self.status.state),
            "gpus": self.job.cluster.gpus,
            **self.layout._asdict(),
            **{name: self.measures.get(name) for name in _MEASURES},
            "cause": self.cause,
            "stale": self.status.stale,
        }

    def with_expected(self, name: str) -> str:
        """Format a measure, with its estimate in brackets."""
        measured = figure(self.measures.get(name)) or "?"
        expected = figure(self.measures.get(f"predicted_{name}")) or "?"
        return f"{measured} ({expected})"


def _gpus_of(status: Status) -> int | None:
    """Return the GPUs that a trial had or asked for. For a trial on CPUs, its ranks count."""
    asked = status.attempt.spec.resources.get("gpus") if status.attempt else None
    if status.heartbeat is None:
        return asked
    return status.heartbeat.gpus or status.heartbeat.ranks


def _as_run(status: Status, planned: Planned) -> tuple[TrainingJob, ParallelLayout]:
    """Return a trial's job and layout from its own config, since the grid may have been edited."""
    job = planned.job
    config = from_yaml(status.attempt.spec.config) if status.attempt else status.xp.frozen_config()
    values = planned.keys.read(dict(leaves(config or {})))
    gpus = _gpus_of(status) or job.cluster.gpus
    shape = {name: values[name] for name in SHAPE if values.get(name) and getattr(job.model, name)}
    if job.trainer == "lm":
        shape["head_dim"] = 0  # It follows from the other sizes.
    with suppress(UsageError):  # The sizes of an edited trial may not go together.
        job = replace(job, model=replace(job.model, **shape))
    job = replace(
        job,
        cluster=replace(job.cluster, gpus=gpus),
        seq_len=values.get("seq_len", job.seq_len),
        global_batch=values.get("global_batch", job.global_batch),
    )
    layout = ParallelLayout(**{name: values.get(name, usual) for name, usual in UNSPLIT.items()})
    dp = max(1, gpus // layout.parallel.replica_ranks)
    implied_micro_batch = max(1, job.global_batch // dp // values.get("accumulation", 1))
    return job, layout._replace(dp=dp, micro_batch=values.get("micro_batch", implied_micro_batch))


def _predicted(job: TrainingJob, layout: ParallelLayout) -> dict[str, float]:
    """Return the estimates for a valid layout. The memory is rank 0's, as the measured one is."""
    if problems_of(job, Space(), layout.parallel) or not layout.micro_batches(job):
        return {}
    memory = peak_memory(job, layout, ranks_of(job, layout)[:1])
    return {
        "predicted_step_seconds": rounded(estimate(job, layout).step_seconds),
        "predicted_memory_gb": rounded(sum(memory) / GB),
    }


def _metric(status: Status, name: str) -> list[float]:
    """Return the positive values that a trial logged for a metric."""
    curves = Curves(status.xp)
    curve = curves.get(name, max_points=1 << 20) or curves.get(f"step.{name}", max_points=1 << 20)
    return [value for value in curve.y if 0 < value < math.inf] if curve else []


def _step_durations(reader: StepReader, warmup: int) -> list[float]:
    """Return the seconds for a step between each two logged ones, after the warm-up."""
    series = max(reader.series.values(), key=len, default=None)
    if not series:
        return []
    first_timed = series.steps[0] + warmup - 1
    points = zip(series.steps, series.times, strict=True)
    return [
        (next_time - time) / (next_step - step)
        for (step, time), (next_step, next_time) in pairwise(points)
        if step >= first_timed
    ]


def _measure(trial: Trial, metrics: dict[str, str], warmup: int) -> None:
    """Fill in a trial's speed and memory, from the named `metrics` or else from orch's own."""
    reader = StepReader(trial.status.folder)
    reader.refresh()
    name = metrics.get("step_seconds")
    seconds = _metric(trial.status, name)[warmup:] if name else _step_durations(reader, warmup)
    if seconds and median(seconds) > 0:
        trial.measures |= rates(trial.job, median(seconds))
    elif name or reader.series:
        what = f"value of {name}" if name else "step"
        trial.cause = (
            f"no {what} was timed after the {warmup} of the warm-up. "
            "Lower --warmup, or run more steps."
        )
    else:
        trial.cause = (
            "it logged no step. "
            "Call orchestrator.log_step, or name a metric as step_seconds in --keys."
        )
    if "memory_gb" in metrics:
        if sizes := _metric(trial.status, metrics["memory_gb"]):
            trial.measures["memory_gb"] = max(sizes)
    elif used := reader.series.get("gpu_memory_gb") or reader.series.get("host_memory_gb"):
        trial.measures["memory_gb"] = rounded(max(used.values) * 1e9 / GB)
        trial.is_on_cpu = "gpu_memory_gb" not in reader.series


def _why_unfinished(status: Status) -> str:
    """Return the reason and the first line of the message, or else the state."""
    lines = [shorten(line, 300) for line in (status.message or "").splitlines() if line.strip()]
    return ": ".join(filter(None, [status.reason, *lines[:1]])) or str(status.state)


def _trial(status: Status, planned: Planned, warmup: int) -> Trial:
    """Measure an XP. One that its time limit stopped counts, with the steps that it took."""
    job, layout = _as_run(status, planned)
    trial = Trial(status, job, layout, _predicted(job, layout))
    timed_out = status.state == State.FAILED and status.reason is Reason.TIME_LIMIT
    if status.state != State.COMPLETED and not timed_out:
        trial.cause = _why_unfinished(status)
        return trial
    try:
        _measure(trial, planned.keys.measured, warmup)
    except OrchError as error:
        trial.cause = str(error)
    if trial.cause and timed_out:
        trial.cause = f"time limit: {trial.cause}"
    return trial


@dataclass
class Results:
    """Ranked trials. `print` shows what `orch plan --results` does, and `record()` is its JSON."""

    planned: Planned = field(repr=False)
    trials: list[Trial]
    """The fastest first, and last those that have no measurement."""
    takes_flags: bool = False

    @property
    def ranked(self) -> list[Trial]:
        """The trials that have a measurement, fastest first."""
        return [trial for trial in self.trials if trial.cause is None]

    @property
    def winner(self) -> list[str] | None:
        """The fastest trial's overrides, without those that made it a trial."""
        if not self.ranked:
            return None
        keys = self.planned.keys
        of_trial = {key.lstrip("+") for key in (*keys.always, *keys.write({"steps": 0}))}

        def is_of_trial(override: str) -> bool:
            return key_of(override).lstrip("-") in of_trial

        overrides = self.ranked[0].status.overrides
        kept = [_QUOTED_WORD.sub(r"=\1", item) for item in overrides if not is_of_trial(item)]
        return kept + list(filter(is_of_trial, self.planned.overrides))

    def records(self) -> list[dict[str, Any]]:
        """Return a row for each trial."""
        return [
            {"rank": None if trial.cause else place, **trial.record()}
            for place, trial in enumerate(self.trials, 1)
        ]

    def record(self) -> dict[str, Any]:
        """Return what `orch plan --results --json` prints."""
        return {
            "parameters": self.planned.job.model.parameters,
            "trials": self.records(),
            "winner": self.winner,
        }

    def to_csv(self) -> str:
        """Return what `orch plan --results --csv` prints."""
        rows = self.records()
        return as_csv([Heading(name, "fact") for name in rows[0]], rows)

    def _table(self) -> str:
        unused = unused_columns([trial.layout for trial in self.ranked])
        rows = [
            {
                "#": place,
                "sig": trial.status.sig + trial.status.marks,
                **layout_cells(trial.layout, unused),
                "step s (expected)": trial.with_expected("step_seconds"),
                "GB (expected)": trial.with_expected("memory_gb"),
                "tokens/s/GPU": figure(trial.measures["tokens_per_second_per_gpu"]),
                "TFLOPS/GPU": figure(trial.measures["tflops_per_gpu"]),
                "MFU": f"{trial.measures['mfu']:.1%}",
            }
            for place, trial in enumerate(self.ranked, 1)
        ]
        return table(rows)

    def __str__(self) -> str:
        ranked = self.ranked
        others = self.trials[len(ranked) :]
        lines = [describe(self.planned.job)]
        if ranked:
            lines += ["", self._table()]
        lines += stale_notes([trial.status for trial in ranked])
        if any(trial.is_on_cpu for trial in ranked):
            lines.append(
                "These ran on CPUs: "
                "memory is the process's, and the expectations and MFU are for GPUs."
            )
        if others:
            lines += ["", f"{count(len(others), 'trial')} without a result:"]
        for trial in others:
            state = trial.status.state
            why = trial.cause if trial.cause == state else f"{state}, {trial.cause}"
            lines.append(printable(f"  {trial.status.sig}  {trial.layout.describe()}: {why}"))
        if self.winner is not None:
            so_far = " so far" if any(trial.status.live for trial in others) else ""
            command = ["orch", "launch", "--gpus", str(ranked[0].job.cluster.gpus)]
            command += ["--", *self.winner] if self.takes_flags else self.winner
            lines += ["", f"The fastest{so_far}:", printable(f"  {shlex.join(command)}")]
        return "\n".join(lines)


def plan_results(
    grid: str,
    *,
    warmup: int = WARMUP_STEPS,
    project: Project | str | os.PathLike[str] | None = None,
) -> Results:
    """Rank a plan's trials by their median step time, as `orch plan --results` does.

    Args:
        grid: The grid that `plan(write_grid=...)` wrote.
        warmup: How many steps at the start of each trial aren't timed.
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        The ranked trials, and in `winner` the overrides of the fastest.

    Raises:
        UsageError: If the grid has no plan, or hasn't been launched.
    """
    project = find_project(project)
    warmup = as_integer("warmup", warmup, 0)
    if project.builtin and os.path.isfile(f"{grid}.py"):
        grid += ".py"
    planned = read_plan(find_grid(project, grid)[1])
    statuses = lookup.observe_grid(project, grid)
    if not statuses:
        raise UsageError(f"The trials haven't been launched. Run: orch grid {shlex.quote(grid)}")
    trials = [_trial(status, planned, warmup) for status in statuses]
    trials.sort(
        key=lambda trial: (
            trial.cause is not None,
            -trial.measures.get("tokens_per_second_per_gpu", 0),
        )
    )
    return Results(planned, trials, project.takes_flags)
