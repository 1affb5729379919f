"""The valid layouts of a job, ranked."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..config.layout import Parallel, Recompute
from ..errors import UsageError
from ..recipes.lm.options import Shape
from .constants import SIZES, SPEEDS, Sizes, Speeds
from .estimates import Estimate, estimate
from .job import RECOMPUTATIONS, SHARDINGS, Job, Layout, Sharding
from .models import Model

MAX_LAYOUTS, MAX_NOTES = 200_000, 4
MAX_MICRO_TOKENS = 1 << 17
LEAST_CP_TOKENS = 2048
"""Unless they are asked for, larger micro-batches and shorter parts of a sequence aren't tried."""
WORTH_INTERLEAVING = 0.97
"""More stages on a rank take more memory and messages, so they must cut the step to this share."""


@dataclass(frozen=True)
class Space:
    """The values to try. None stands for those that make sense."""

    tp: Sequence[int] | None = None
    pp: Sequence[int] | None = None
    cp: Sequence[int] | None = None
    ep: Sequence[int] | None = None
    interleave: Sequence[int] | None = None
    micro_batch: Sequence[int] | None = None
    sharding: Sequence[Sharding] | None = None
    recompute: Sequence[Recompute] | None = None
    min_model_parallel: int = 1
    max_model_parallel: int | None = None
    """Bounds on tp x pp x cp x ep."""
    may_fuse: bool = True
    """A layout that fits only with fused kernels is taken to have them."""


def _divisors(number: int, most: float = math.inf) -> list[int]:
    small = [one for one in range(1, math.isqrt(number) + 1) if number % one == 0]
    return [
        one for one in sorted({*small, *(number // one for one in small)}) if one <= max(1, most)
    ]


def shape_of(model: Model, seq_len: int) -> Shape:
    """For a model that the `lm` recipe can build."""
    sizes = {
        "dim": model.hidden,
        "layers": model.layers,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
    }
    sizes |= {
        "hidden": model.ffn,
        "vocab": model.vocab,
        "experts": model.experts,
        "context": seq_len,
    }
    return Shape(**sizes, active_experts=model.active_experts or 2)


def _model_problems(job: Job, degrees: Parallel) -> list[str]:
    model = job.model
    if job.trainer == "lm":
        return shape_of(model, job.seq_len).layout_problems(degrees)
    problems = degrees.must_divide(model.heads, "heads", "tp") + degrees.must_divide(
        model.ffn, "ffn", "tp"
    )
    if (
        degrees.tp % model.kv_heads
    ):  # With more ranks than key-value heads, each gets a copy of one.
        problems += degrees.must_divide(model.kv_heads, "kv_heads", "tp")
    problems += degrees.must_divide(job.seq_len, "--seq-len", "cp")
    problems += degrees.must_divide(model.experts, "experts", "ep")
    if degrees.ep > 1 and not model.experts:
        problems.append(f"ep={degrees.ep} needs experts, and {model.name} has none. Leave it out.")
    return problems + degrees.layer_problems(model.depth, model.name)


def problems_of(job: Job, space: Space, degrees: Parallel) -> list[str]:
    """Why these degrees are no layout, whatever the micro-batch."""
    gpus, total = job.cluster.gpus, degrees.replica_ranks * degrees.ep
    if problems := degrees.must_divide(gpus, "--gpus", "tp", "pp", "cp", "ep") + _model_problems(
        job, degrees
    ):
        return problems
    if not space.min_model_parallel <= total <= (space.max_model_parallel or total):
        return [
            f"tp x pp x cp x ep = {total} is outside the bounds on model parallelism. Widen them."
        ]
    if job.global_batch % (dp := gpus // degrees.replica_ranks):
        return [
            f"--global-batch={job.global_batch} doesn't divide among {dp} data-parallel ranks. Change it."
        ]
    return []


def _degrees(job: Job, space: Space) -> Iterator[Parallel]:
    gpus, model = job.cluster.gpus, job.model
    choices = (
        space.tp or _divisors(gpus, job.cluster.per_node),
        space.pp or _divisors(gpus, model.depth),
        space.cp
        or [
            one for one in _divisors(gpus, job.seq_len / LEAST_CP_TOKENS) if job.seq_len % one == 0
        ],
        space.ep or _divisors(math.gcd(gpus, model.experts or 1)),
    )
    if (combinations := math.prod(map(len, choices))) > MAX_LAYOUTS:
        raise _too_many(combinations)
    return itertools.starmap(Parallel, itertools.product(*choices))


def _too_many(number: int) -> UsageError:
    return UsageError(
        f"There are {number:,} layouts or more, and the planner takes {MAX_LAYOUTS:,}. Narrow --tp, --pp, --cp, --ep "
        "or --micro-batch."
    )


def _micro_batches(job: Job, space: Space, degrees: Parallel) -> list[int]:
    share = job.global_batch * degrees.replica_ranks // job.cluster.gpus
    if space.micro_batch:
        return [one for one in space.micro_batch if share % one == 0]
    return _divisors(share, MAX_MICRO_TOKENS * degrees.cp / job.seq_len)


def _interleavings(job: Job, space: Space, layout: Layout) -> list[int]:
    """Other trainers than orch's interleave only whole rounds of micro-batches."""
    most, parts = job.model.depth // layout.pp if layout.pp > 1 else 1, layout.micro_batches(job)
    if space.interleave:
        valid = (one for one in space.interleave if one <= most)
        return [
            one
            for one in valid
            if not replace(layout.parallel, interleave=one).schedule_problems(parts)
        ]
    return [
        one for one in (1, 2, 3, 4, 6, 8) if one <= most and (one == 1 or parts % layout.pp == 0)
    ]


def layouts_of(job: Job, space: Space) -> list[list[Layout]]:
    """The valid ones. Those in one list differ only in their interleaving, and the planner picks one of them."""
    found: list[list[Layout]] = []
    for degrees in _degrees(job, space):
        if problems_of(job, space, degrees):
            continue
        base = Layout(
            degrees.tp,
            degrees.pp,
            degrees.cp,
            degrees.ep,
            job.cluster.gpus // degrees.replica_ranks,
        )
        distinct = {
            base._replace(sharding=one).zero(job): one
            for one in reversed(space.sharding or SHARDINGS)
        }
        shardings = (
            space.sharding
            if space.sharding and base.dp * base.cp > 1
            else sorted(distinct.values())
        )
        for micro_batch in _micro_batches(job, space, degrees):
            interleavings = _interleavings(job, space, base._replace(micro_batch=micro_batch))
            for sharding, recompute in itertools.product(
                shardings, space.recompute or RECOMPUTATIONS
            ):
                alike = [
                    Layout(*base[:5], micro_batch, sharding, recompute, one)
                    for one in interleavings
                ]
                found += [[one] for one in alike] if space.interleave else [alike]
        if len(found) > MAX_LAYOUTS:
            raise _too_many(len(found))
    return found


def why_none(job: Job, space: Space) -> list[str]:
    """For a job without any valid layout."""
    each = [problems_of(job, space, degrees) for degrees in _degrees(job, space)]
    if all(each):
        fewest = min(map(len, each))
        nearest = (problem for problems in each if len(problems) == fewest for problem in problems)
        return [problem.replace("parallel.", "") for problem in dict.fromkeys(nearest)][:4]
    degrees = next(
        one for one, problems in zip(_degrees(job, space), each, strict=True) if not problems
    )
    share = job.global_batch * degrees.replica_ranks // job.cluster.gpus
    if not _micro_batches(job, space, degrees):
        return [
            f"No --micro-batch divides a data-parallel rank's {share} samples. Change it, or --global-batch."
        ]
    return [
        f"--interleave needs pp above 1, pp x interleave layers of the model's {job.model.depth}, and micro-batches "
        "in equal rounds of at least pp. Change it."
    ]


def left_out(job: Job, asked: Space, found: list[Estimate]) -> list[str]:
    """Why values that were asked for are in no layout, or have no effect."""
    notes = []
    for name in ("tp", "pp", "cp", "ep", "interleave", "micro_batch"):
        for value in sorted(
            {*(getattr(asked, name) or ())} - {getattr(one.layout, name) for one in found}
        )[:MAX_NOTES]:
            alone: dict[str, Any] = {name: [value]}
            notes.append(
                f"No layout has --{name.replace('_', '-')} {value}: {why_none(job, replace(asked, **alone))[0]}"
            )
    lowered = (
        one for one in found if one.layout.pp > 1 and SHARDINGS.index(one.layout.sharding) > 1
    )
    if job.trainer == "generic" and any(lowered):
        notes.append(
            "With pp, zero2 and zero3 count as zero1: most pipelines keep weights and gradients whole in a step."
        )
    return notes


def _best_of(job: Job, alike: list[Layout], speeds: Speeds, sizes: Sizes) -> Estimate:
    best = estimate(job, alike[0], speeds, sizes)
    for layout in alike[1:]:
        if not best.fits or best.time.bubble < best.step_seconds * (1 - WORTH_INTERLEAVING):
            break
        other = estimate(job, layout, speeds, sizes)
        if other.fits and other.step_seconds < best.step_seconds * WORTH_INTERLEAVING:
            best = other
    return best


def rank(job: Job, space: Space, speeds: Speeds = SPEEDS, sizes: Sizes = SIZES) -> list[Estimate]:
    """Those that fit, fastest first, and then the others, nearest to fitting first."""
    found, fused = (
        [],
        replace(job, fused=True) if space.may_fuse and job.trainer == "generic" else None,
    )
    for alike in layouts_of(job, space):
        found.append(_best_of(job, alike, speeds, sizes))
        if fused and not found[-1].fits and (leaner := _best_of(fused, alike, speeds, sizes)).fits:
            found[-1] = leaner
    return sorted(found, key=lambda one: (not one.fits, one.step_seconds * one.fits, one.memory_gb))
