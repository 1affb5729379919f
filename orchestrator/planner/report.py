"""A plan, as records and as text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..text import count, printable
from ..util.tables import align
from .estimates import Estimate, rounded
from .hardware import GB
from .job import Job, Layout
from .keys import SHAPE
from .sizing import DAY, days_of

SHOWN = 10
_TITLES = {"micro_batch": "micro", "interleave": "stages"}


def in_short(number: float) -> str:
    """Such as 8.03B."""
    size, suffix = next(
        (
            (size, s)
            for size, s in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))
            if number >= size
        ),
        (1, ""),
    )
    return f"{figure(number / size)}{suffix}"


def figure(number: float | None) -> str:
    """With three digits, or all that come before the point."""
    return "" if number is None else f"{number:,.0f}" if number >= 99.95 else f"{number:.3g}"


def layout_cells(layout: Layout, among: Sequence[Layout]) -> dict[str, Any]:
    """Experts and interleaving get a column only if some layout has them."""
    unused = [
        name for name in ("ep", "interleave") if all(getattr(one, name) == 1 for one in among)
    ]
    return {
        _TITLES.get(name, name): value
        for name, value in layout._asdict().items()
        if name not in unused
    }


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Lay out rows under their keys. None is an empty cell."""
    titles = list(rows[0])
    cells = [["" if row[title] is None else str(row[title]) for title in titles] for row in rows]
    return "\n".join(align([titles, *cells]))


def describe(job: Job) -> str:
    model, cluster = job.model, job.cluster
    active = f", {in_short(model.active_parameters)} for each token" * bool(model.experts)
    how = [
        job.precision,
        *[f"LoRA of rank {job.lora_rank}"] * bool(job.lora_rank),
        *["with EMA"] * job.ema,
    ]
    how += ["each a pair, with a reference model"] * job.paired
    how += ["as the lm recipe trains"] * (job.trainer == "lm")
    return (
        f"{printable(model.name)}: {model.parameters:,} parameters ({in_short(model.parameters)}{active})\n"
        f"{cluster.gpus:,} x {printable(cluster.name)}, {count(job.global_batch, 'sequence')} of "
        f"{count(job.seq_len, 'token')} a step, {', '.join(how)}"
    )


def _parts(parts: Any, unit: float, total: float) -> str:
    shown = [(name, size) for name, size in parts._asdict().items() if size >= total / 500]
    return ", ".join(f"{name} {figure(size / unit)}" for name, size in shown)


@dataclass(frozen=True)
class Written:
    name: str
    """What `orch grid` takes."""
    file: Path
    trials: int


@dataclass
class Plan:
    """`print` shows what `orch plan` does, and `record()` is its JSON."""

    job: Job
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
        return [one for one in self.estimates if one.fits]

    def _budget(self, one: Estimate) -> dict[str, float]:
        """The days that the tokens take, or without them, the tokens that the days give."""
        if not one.fits or not (self.tokens or self.days):
            return {}
        tokens = self.tokens or (self.days or 0) * DAY / one.step_seconds * one.job.tokens
        days = days_of(one, tokens)
        return {
            "tokens": round(tokens),
            "days": rounded(days),
            "gpu_hours": rounded(days * 24 * one.job.cluster.gpus),
        }

    def record(self, everything: bool = False, limit: int | None = None) -> dict[str, Any]:
        job, model = self.job, self.job.model
        layouts = (self.estimates if everything else self.fitting)[:limit]
        return {
            "parameters": model.parameters,
            "active_parameters": model.active_parameters,
            "model": {name: getattr(model, name) for name in ("name", *SHAPE)},
            "gpu": job.cluster.name,
            "gpus": job.cluster.gpus,
            **{
                name: getattr(job, name)
                for name in ("seq_len", "global_batch", "precision", "lora_rank", "trainer")
            },
            **self._budget(self.estimates[0]),
            "layouts": [one.record() | self._budget(one) for one in layouts],
            "advice": self.advice,
            "notes": self.notes,
            "grid": self.grid and str(self.grid.file),
        }

    def why_not(self) -> str:
        nearest = self.estimates[0]
        changes = "".join(f"\n  - {one}" for one in self.advice)
        return f"Nothing fits. The nearest, {nearest.layout.describe()}, {nearest.reason}.\nIt would fit with:{changes}"

    def _rows(self, shown: list[Estimate]) -> list[dict[str, Any]]:
        rows, layouts = [], [one.layout for one in shown if one.layout.ep > 1][:1]
        layouts += [one.layout for one in shown if one.layout.interleave > 1][:1]
        has_notes = any(one.job.fused or not one.fits for one in shown)
        for number, one in enumerate(shown, 1):
            record = one.record()
            speeds = {
                "step s": figure(one.step_seconds),
                "tokens/s/GPU": figure(one.tokens_per_second_per_gpu),
            }
            speeds["MFU"] = f"{record['mfu']:.0%}"
            speeds |= {"days": figure(self._budget(one).get("days"))} if self.tokens else {}
            row = {
                "#": number if one.fits else "-",
                **layout_cells(one.layout, layouts),
                "GB": figure(one.memory_gb),
            }
            row |= speeds if one.fits else dict.fromkeys(speeds)
            rows.append(
                row | {"note": one.reason or "needs a fused loss and MLP" * one.job.fused}
                if has_notes
                else row
            )
        return rows

    def _about_the_best(self) -> list[str]:
        best, model = self.estimates[0], self.job.model
        lines = [
            f"The first takes, in GB: {_parts(best.memory, GB, sum(best.memory))}",
            f"and in seconds: {_parts(best.time, 1, best.step_seconds)}",
        ]
        if budget := self._budget(best):
            days, each = (
                figure(budget["days"]),
                f" ({figure(budget['tokens'] / model.parameters)} for each parameter)",
            )
            lines.append(
                f"{in_short(budget['tokens'])} tokens{each} take {days} day{'s' * (days != '1')} and "
                f"{figure(budget['gpu_hours'])} GPU hours, without evaluation, checkpoints or restarts."
            )
        if self.tokens and self.days and budget["days"] > self.days:
            lines.append(
                f"That is more than --days {self.days:g}. Leave --model out for a size that is done by then."
            )
        return lines

    def to_text(self, everything: bool = False, limit: int | None = None) -> str:
        fitting, lines = self.fitting, [describe(self.job)]
        if self.is_proposal:
            shape = ", ".join(
                f"{name} {size}" for name in SHAPE if (size := getattr(self.job.model, name))
            )
            lines.append(f"It is the largest that {self.days:g} days train. Its shape: {shape}")
        if shown := self.estimates[:limit] if everything else fitting[: limit or SHOWN]:
            lines += ["", table(self._rows(shown))]
        lines.append("")
        if fitting:
            more = " --all shows every one." * (len(shown) < len(self.estimates))
            lines += [
                f"{len(fitting):,} of {count(len(self.estimates), 'layout')} fit.{more}",
                *self._about_the_best(),
            ]
        return "\n".join(
            [*lines, *([] if fitting else [self.why_not()]), *map(printable, self.notes)]
        )

    def __str__(self) -> str:
        return self.to_text()
