"""The result of `orch plan`, as JSON and as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..text import count, printable
from ..util.tables import align
from .estimates import Estimate, rates, rounded
from .hardware import GB
from .job import ParallelLayout, TrainingJob
from .keys import SHAPE
from .sizing import DAY_SECONDS, days_of

SHOWN = 10
_TITLES = {"micro_batch": "micro", "interleave": "stages"}


def in_short(number: float) -> str:
    """Format a count such as 8.03B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= size:
            return f"{figure(number / size)}{suffix}"
    return figure(number)


def figure(number: float | None) -> str:
    """Format a number with three digits, or with all that come before the point."""
    if number is None:
        return ""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:.3g}"


def unused_columns(layouts: Sequence[ParallelLayout]) -> list[str]:
    """Return the fields to leave out of a table: experts and interleaving, unless some has them."""
    optional = ("ep", "interleave")
    return [name for name in optional if all(getattr(layout, name) == 1 for layout in layouts)]


def layout_cells(layout: ParallelLayout, unused: Sequence[str]) -> dict[str, Any]:
    """Return a layout's cells by their titles, without the `unused` fields."""
    fields = layout._asdict().items()
    return {_TITLES.get(name, name): value for name, value in fields if name not in unused}


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Lay out rows under their keys. None is an empty cell."""
    titles = list(rows[0])
    cells = [["" if row[title] is None else str(row[title]) for title in titles] for row in rows]
    return "\n".join(align([titles, *cells]))


def describe(job: TrainingJob) -> str:
    """Return the two lines that head a report: the model, and how it trains."""
    model, cluster = job.model, job.cluster
    size = in_short(model.parameters)
    if model.experts:
        size += f", {in_short(model.active_parameters)} for each token"
    features = {
        job.precision: True,
        f"LoRA of rank {job.lora_rank}": job.lora_rank,
        "with EMA": job.ema,
        "each a pair, with a reference model": job.paired,
        "as the lm recipe trains": job.trainer == "lm",
    }
    how = ", ".join(text for text, applies in features.items() if applies)
    return (
        f"{printable(model.name)}: {model.parameters:,} parameters ({size})\n"
        f"{cluster.gpus:,} x {printable(cluster.name)}, {count(job.global_batch, 'sequence')} of "
        f"{count(job.seq_len, 'token')} a step, {how}"
    )


def _parts(parts: Any, unit: float, total: float) -> str:
    """List the parts of a memory or a time, without those under a 500th of the total."""
    shown = [(name, size) for name, size in parts._asdict().items() if size >= total / 500]
    return ", ".join(f"{name} {figure(size / unit)}" for name, size in shown)


@dataclass(frozen=True)
class Written:
    """A grid of trials that has been written."""

    name: str
    """What `orch grid` takes."""
    file: Path
    trials: int


@dataclass
class LayoutPlan:
    """A job's ranked layouts. `print` shows what `orch plan` does, and `record()` is its JSON."""

    job: TrainingJob
    estimates: list[Estimate] = field(repr=False)
    """Those that fit, fastest first, and then the others."""
    tokens: float | None = None
    days: float | None = None
    is_proposal: bool = False
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    """If nothing fits, the changes after which something would."""
    grid: Written | None = None

    @property
    def fitting(self) -> list[Estimate]:
        """The layouts that fit, fastest first."""
        return [estimate for estimate in self.estimates if estimate.fits]

    def _budget(self, estimate: Estimate) -> dict[str, float]:
        """Return the days that the tokens take, or without those, the tokens that the days give."""
        if not estimate.fits or not (self.tokens or self.days):
            return {}
        steps_in_time = (self.days or 0) * DAY_SECONDS / estimate.step_seconds
        tokens = self.tokens or steps_in_time * estimate.job.tokens
        days = days_of(estimate, tokens)
        return {
            "tokens": round(tokens),
            "days": rounded(days),
            "gpu_hours": rounded(days * 24 * estimate.job.cluster.gpus),
        }

    def record(self, everything: bool = False, limit: int | None = None) -> dict[str, Any]:
        """Return what `orch plan --json` prints.

        Args:
            everything: Include the layouts that don't fit.
            limit: Include only so many layouts.
        """
        job, model = self.job, self.job.model
        settings = ("seq_len", "global_batch", "precision", "lora_rank", "trainer")
        layouts = (self.estimates if everything else self.fitting)[:limit]
        return {
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "model": {name: getattr(model, name) for name in ("name", *SHAPE)},
            "gpu": job.cluster.name,
            "gpus": job.cluster.gpus,
            **{name: getattr(job, name) for name in settings},
            **self._budget(self.estimates[0]),
            "layouts": [estimate.record() | self._budget(estimate) for estimate in layouts],
            "advice": self.advice,
            "notes": self.notes,
            "grid": self.grid and str(self.grid.file),
        }

    def why_not(self) -> str:
        """Return the text for a plan in which nothing fits."""
        nearest = self.estimates[0]
        changes = "".join(f"\n  - {change}" for change in self.advice)
        return (
            f"Nothing fits. The nearest, {nearest.layout.describe()}, {nearest.reason}.\n"
            f"It would fit with:{changes}"
        )

    def _speed_cells(self, estimate: Estimate) -> dict[str, str]:
        cells = {
            "step s": figure(estimate.step_seconds),
            "tokens/s/GPU": figure(estimate.tokens_per_second_per_gpu),
            "MFU": f"{rates(estimate.job, estimate.step_seconds)['mfu']:.0%}",
        }
        if self.tokens:
            cells["days"] = figure(self._budget(estimate).get("days"))
        return cells if estimate.fits else dict.fromkeys(cells, "")

    def _rows(self, shown: list[Estimate]) -> list[dict[str, Any]]:
        unused = unused_columns([estimate.layout for estimate in shown])
        has_notes = any(estimate.job.fused or not estimate.fits for estimate in shown)
        rows = []
        for number, estimate in enumerate(shown, 1):
            row = {
                "#": number if estimate.fits else "-",
                **layout_cells(estimate.layout, unused),
                "GB": figure(estimate.memory_gb),
                **self._speed_cells(estimate),
            }
            if has_notes:
                row["note"] = (
                    "needs a fused loss and MLP" if estimate.job.fused else estimate.reason
                )
            rows.append(row)
        return rows

    def _about_the_best(self) -> list[str]:
        best = self.estimates[0]
        lines = [
            f"The first takes, in GB: {_parts(best.memory, GB, sum(best.memory))}",
            f"and in seconds: {_parts(best.time, 1, best.step_seconds)}",
        ]
        if budget := self._budget(best):
            days = figure(budget["days"])
            duration = "1 day" if days == "1" else f"{days} days"
            per_parameter = figure(budget["tokens"] / self.job.model.parameters)
            lines.append(
                f"{in_short(budget['tokens'])} tokens ({per_parameter} for each parameter) take "
                f"{duration} and {figure(budget['gpu_hours'])} GPU hours, "
                "without evaluation, checkpoints or restarts."
            )
        if self.tokens and self.days and budget["days"] > self.days:
            lines.append(
                f"That is more than --days {self.days:g}. "
                "Leave --model out for a size that is done by then."
            )
        return lines

    def to_text(self, everything: bool = False, limit: int | None = None) -> str:
        """Return what `orch plan` prints.

        Args:
            everything: Show all layouts, also those that don't fit.
            limit: Show only so many. By default 10, or with `everything`, all.
        """
        fitting = self.fitting
        lines = [describe(self.job)]
        if self.is_proposal:
            sizes = {name: getattr(self.job.model, name) for name in SHAPE}
            shape = ", ".join(f"{name} {size}" for name, size in sizes.items() if size)
            lines.append(f"It is the largest that {self.days:g} days train. Its shape: {shape}")
        shown = self.estimates[:limit] if everything else fitting[: limit or SHOWN]
        if shown:
            lines += ["", table(self._rows(shown))]
        lines.append("")
        if fitting:
            more = " --all shows every one." if len(shown) < len(self.estimates) else ""
            lines.append(f"{len(fitting):,} of {count(len(self.estimates), 'layout')} fit.{more}")
            lines += self._about_the_best()
        else:
            lines.append(self.why_not())
        return "\n".join([*lines, *map(printable, self.notes)])

    def __str__(self) -> str:
        return self.to_text()
