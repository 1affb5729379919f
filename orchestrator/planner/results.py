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
from .inputs import whole
from .job import RECOMPUTATIONS, SHARDINGS, Job, Layout, ranks_of
from .keys import SHAPE, UNSPLIT
from .report import describe, figure, layout_cells, table
from .search import Space, problems_of
from .trials import WARMUP_STEPS, Planned, read_plan

_QUOTED_WORD = re.compile(f'="({"|".join((*SHARDINGS, *RECOMPUTATIONS))})"$')
_RATES = ("step_seconds", "tokens_per_second_per_gpu", "tflops_per_gpu", "mfu")
_MEASURES = (*_RATES, "memory_gb", "predicted_step_seconds", "predicted_memory_gb")


@dataclass
class Trial:
    status: Status
    job: Job
    layout: Layout
    measures: dict[str, float] = field(default_factory=dict)
    cause: str | None = None
    """Why it isn't ranked."""
    is_on_cpu: bool = False

    def record(self) -> dict[str, Any]:
        record = {
            "sig": self.status.sig,
            "state": str(self.status.state),
            "gpus": self.job.cluster.gpus,
        }
        record |= self.layout._asdict() | {name: self.measures.get(name) for name in _MEASURES}
        return record | {"cause": self.cause, "stale": self.status.stale}


def _as_run(status: Status, planned: Planned) -> tuple[Job, Layout]:
    """From the XP's own config, since the grid may have been edited."""
    job, spec = planned.job, status.attempt.spec if status.attempt else None
    values = planned.keys.read(
        dict(leaves(from_yaml(spec.config) if spec else status.xp.frozen_config() or {}))
    )
    asked = spec and spec.resources.get("gpus")
    gpus = (
        (status.heartbeat and (status.heartbeat.gpus or (not asked and status.heartbeat.ranks)))
        or asked
        or job.cluster.gpus
    )
    with suppress(UsageError):
        shape = {
            name: values[name] for name in SHAPE if values.get(name) and getattr(job.model, name)
        }
        job = replace(
            job,
            model=replace(job.model, **shape, head_dim=job.model.head_dim * (job.trainer != "lm")),
        )
    job = replace(
        job, **{name: values[name] for name in ("seq_len", "global_batch") if name in values}
    )
    layout = Layout(**{name: values.get(name, usual) for name, usual in UNSPLIT.items()})
    dp = max(1, gpus // layout.parallel.replica_ranks)
    micro_batch = values.get("micro_batch") or max(
        1, job.global_batch // dp // values.get("accumulation", 1)
    )
    return replace(job, cluster=replace(job.cluster, gpus=gpus)), layout._replace(
        dp=dp, micro_batch=micro_batch
    )


def _predicted(job: Job, layout: Layout) -> dict[str, float]:
    """Memory is rank 0's, as the measured is."""
    if problems_of(job, Space(), layout.parallel) or not layout.micro_batches(job):
        return {}
    return {
        "predicted_step_seconds": rounded(estimate(job, layout).step_seconds),
        "predicted_memory_gb": rounded(
            sum(peak_memory(job, layout, ranks_of(job, layout)[:1])) / GB
        ),
    }


def _metric(status: Status, name: str) -> list[float]:
    curves = Curves(status.xp)
    curve = curves.get(name, max_points=1 << 20) or curves.get(f"step.{name}", max_points=1 << 20)
    return [value for value in curve.y if 0 < value < math.inf] if curve else []


def _measure(trial: Trial, metrics: dict[str, str], warmup: int) -> None:
    status, reader = trial.status, StepReader(trial.status.folder)
    reader.refresh()
    if name := metrics.get("step_seconds"):
        seconds = _metric(status, name)[warmup:]
    else:
        series = max(reader.series.values(), key=len, default=None)
        points = list(zip(series.steps, series.times, strict=True)) if series else []
        spans = [(a, b) for a, b in pairwise(points) if a[0] - points[0][0] + 1 >= warmup]
        seconds = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in spans]
    if seconds and median(seconds) > 0:
        trial.measures |= rates(trial.job, median(seconds))
    elif name or reader.series:
        what = f"value of {name}" if name else "step"
        trial.cause = f"no {what} was timed after the {warmup} of the warm-up. Lower --warmup, or run more steps."
    else:
        trial.cause = "it logged no step. Call orchestrator.log_step, or name a metric as step_seconds in --keys."
    if name := metrics.get("memory_gb"):
        trial.measures |= {"memory_gb": max(found)} if (found := _metric(status, name)) else {}
    elif used := reader.series.get("gpu_memory_gb") or reader.series.get("host_memory_gb"):
        trial.measures["memory_gb"] = rounded(max(used.values) * 1e9 / GB)
        trial.is_on_cpu = "gpu_memory_gb" not in reader.series


def _trial(status: Status, planned: Planned, warmup: int) -> Trial:
    """One that its time limit has stopped counts, with the steps that it took."""
    trial = Trial(status, *_as_run(status, planned))
    trial.measures = _predicted(trial.job, trial.layout)
    if status.state == State.COMPLETED or (
        status.state == State.FAILED and status.reason is Reason.TIME_LIMIT
    ):
        try:
            _measure(trial, planned.keys.measured, warmup)
        except OrchError as error:
            trial.cause = str(error)
        if trial.cause and status.state == State.FAILED:
            trial.cause = f"time limit: {trial.cause}"
    else:
        message = next((line for line in (status.message or "").splitlines() if line.strip()), None)
        trial.cause = ": ".join(
            filter(None, [status.reason, message and shorten(message, 300)])
        ) or str(status.state)
    return trial


@dataclass
class Results:
    """`print` shows what `orch plan --results` does, and `record()` is its JSON."""

    planned: Planned = field(repr=False)
    trials: list[Trial]
    """The fastest first, and last those that have no measurement."""
    takes_flags: bool = False

    @property
    def ranked(self) -> list[Trial]:
        return [one for one in self.trials if one.cause is None]

    @property
    def winner(self) -> list[str] | None:
        """The fastest trial's overrides, without those that made it a trial."""
        if not self.ranked:
            return None
        keys = self.planned.keys
        of_trial = {key.lstrip("+") for key in (*keys.always, *keys.write({"steps": 0}))}

        def is_of_trial(override: str) -> bool:
            return key_of(override).lstrip("-") in of_trial

        own = [
            _QUOTED_WORD.sub(r"=\1", one)
            for one in self.ranked[0].status.overrides
            if not is_of_trial(one)
        ]
        return own + list(filter(is_of_trial, self.planned.overrides))

    def records(self) -> list[dict[str, Any]]:
        return [
            {"rank": None if one.cause else place, **one.record()}
            for place, one in enumerate(self.trials, 1)
        ]

    def record(self) -> dict[str, Any]:
        return {
            "parameters": self.planned.job.model.parameters,
            "trials": self.records(),
            "winner": self.winner,
        }

    def to_csv(self) -> str:
        rows = self.records()
        return as_csv([Heading(name, "fact") for name in rows[0]], rows)

    def _row(self, place: int, trial: Trial) -> dict[str, Any]:
        get, cells = (
            trial.measures.get,
            layout_cells(trial.layout, [one.layout for one in self.ranked]),
        )
        return {"#": place, "sig": trial.status.sig + trial.status.marks, **cells} | {
            "step s (expected)": f"{figure(get('step_seconds'))} ({figure(get('predicted_step_seconds')) or '?'})",
            "GB (expected)": f"{figure(get('memory_gb')) or '?'} ({figure(get('predicted_memory_gb')) or '?'})",
            "tokens/s/GPU": figure(get("tokens_per_second_per_gpu")),
            "TFLOPS/GPU": figure(get("tflops_per_gpu")),
            "MFU": f"{trial.measures['mfu']:.1%}",
        }

    def __str__(self) -> str:
        ranked, lines = self.ranked, [describe(self.planned.job)]
        if ranked:
            lines += ["", table([self._row(place, one) for place, one in enumerate(ranked, 1)])]
        lines += stale_notes([one.status for one in ranked])
        if any(one.is_on_cpu for one in ranked):
            lines.append(
                "These ran on CPUs: memory is the process's, and the expectations and MFU are for GPUs."
            )
        if others := self.trials[len(ranked) :]:
            lines += ["", f"{count(len(others), 'trial')} without a result:"]
        for one in others:
            why = f"{one.status.state}, {one.cause}" if one.cause != one.status.state else one.cause
            lines.append(printable(f"  {one.status.sig}  {one.layout.describe()}: {why}"))
        if (winner := self.winner) is not None:
            so_far = " so far" * any(one.status.live for one in others)
            words = [
                "orch",
                "launch",
                "--gpus",
                str(ranked[0].job.cluster.gpus),
                *["--"] * self.takes_flags,
                *winner,
            ]
            lines += ["", f"The fastest{so_far}:", printable(f"  {shlex.join(words)}")]
        return "\n".join(lines)


def plan_results(
    grid: str,
    *,
    warmup: int = WARMUP_STEPS,
    project: Project | str | os.PathLike[str] | None = None,
) -> Results:
    """Rank the trials that `plan(write_grid=...)` wrote by their median step time, without the first `warmup` steps."""
    project, warmup = find_project(project), whole("warmup", warmup, 0)
    grid = f"{grid}.py" if project.builtin and os.path.isfile(f"{grid}.py") else grid
    planned = read_plan(find_grid(project, grid)[1])
    if not (statuses := lookup.observe_grid(find_project(project), grid)):
        raise UsageError(f"The trials haven't been launched. Run: orch grid {shlex.quote(grid)}")
    trials = [_trial(status, planned, warmup) for status in statuses]
    trials.sort(
        key=lambda one: (one.cause is not None, -one.measures.get("tokens_per_second_per_gpu", 0))
    )
    return Results(planned, trials, project.takes_flags)
