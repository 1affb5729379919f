"""Listing the valid layouts of a job, and ranking them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from ..config.layout import Parallel, Recompute
from ..errors import UsageError
from ..recipes.lm.options import Shape
from .constants import SIZES, SPEEDS, Sizes, Speeds
from .estimates import Estimate, estimate
from .inputs import flag_of
from .job import RECOMPUTATIONS, SHARDINGS, ParallelLayout, Sharding, TrainingJob
from .models import Model

NUMBERED = ("tp", "pp", "cp", "ep", "interleave", "micro_batch")
"""The fields of a `Space` whose values are numbers."""
MAX_LAYOUTS = 200_000
MAX_NOTES = 4
MAX_MICRO_TOKENS = 1 << 17
"""A larger micro-batch is tried only if it is asked for."""
LEAST_CP_TOKENS = 2048
"""A shorter part of a sequence is tried only if it is asked for."""
WORTH_INTERLEAVING = 0.97
"""More stages on a rank take more memory and messages, so they must cut the step to this share."""


@dataclass(frozen=True)
class Space:
    """The values to try for each field of a layout. None stands for all that make sense."""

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
    """Whether a layout that fits only with fused kernels is taken to have them."""


def _divisors(number: int, most: float = math.inf) -> list[int]:
    """Return the divisors of a number up to `most`, in order. 1 is always among them."""
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    divisors = sorted({*small, *(number // divisor for divisor in small)})
    return [divisor for divisor in divisors if divisor <= max(1, most)]


def shape_of(model: Model, seq_len: int) -> Shape:
    """Return the `lm` recipe's settings for a model that it can build."""
    return Shape(
        dim=model.hidden,
        layers=model.layers,
        heads=model.heads,
        kv_heads=model.kv_heads,
        hidden=model.ffn,
        context=seq_len,
        vocab=model.vocab,
        experts=model.experts,
        active_experts=model.active_experts or 2,
    )


def _model_problems(job: TrainingJob, degrees: Parallel) -> list[str]:
    """Return why the model can't be split by these degrees."""
    model = job.model
    if job.trainer == "lm":
        return shape_of(model, job.seq_len).layout_problems(degrees)
    problems = degrees.must_divide(model.heads, "heads", "tp")
    problems += degrees.must_divide(model.ffn, "ffn", "tp")
    if degrees.tp % model.kv_heads:  # A multiple is fine: each rank gets a copy of one head.
        problems += degrees.must_divide(model.kv_heads, "kv_heads", "tp")
    problems += degrees.must_divide(job.seq_len, "--seq-len", "cp")
    problems += degrees.must_divide(model.experts, "experts", "ep")
    if degrees.ep > 1 and not model.experts:
        problems.append(f"ep={degrees.ep} needs experts, and {model.name} has none. Leave it out.")
    return problems + degrees.layer_problems(model.depth, model.name)


def problems_of(job: TrainingJob, space: Space, degrees: Parallel) -> list[str]:
    """Return why these degrees give no layout, whatever the micro-batch."""
    problems = degrees.must_divide(job.cluster.gpus, "--gpus", "tp", "pp", "cp", "ep")
    problems += _model_problems(job, degrees)
    if problems:
        return problems
    total = degrees.replica_ranks * degrees.ep
    if not space.min_model_parallel <= total <= (space.max_model_parallel or total):
        return [
            f"tp x pp x cp x ep = {total} is outside the bounds on model parallelism. Widen them."
        ]
    dp = job.cluster.gpus // degrees.replica_ranks
    if job.global_batch % dp:
        return [
            f"--global-batch={job.global_batch} doesn't divide among {dp} data-parallel ranks. "
            "Change it."
        ]
    return []


def _degrees(job: TrainingJob, space: Space) -> Iterator[Parallel]:
    """Return each combination of tp, pp, cp and ep to try, valid or not."""
    gpus, model = job.cluster.gpus, job.model
    choices = (
        space.tp or _divisors(gpus, job.cluster.per_node),
        space.pp or _divisors(gpus, model.depth),
        space.cp or _divisors(math.gcd(gpus, job.seq_len), job.seq_len / LEAST_CP_TOKENS),
        space.ep or _divisors(math.gcd(gpus, model.experts or 1)),
    )
    combinations = math.prod(map(len, choices))
    if combinations > MAX_LAYOUTS:
        raise _too_many(combinations)
    return itertools.starmap(Parallel, itertools.product(*choices))


def _too_many(number: int) -> UsageError:
    return UsageError(
        f"There are {number:,} layouts or more, and the planner takes {MAX_LAYOUTS:,}. "
        "Narrow --tp, --pp, --cp, --ep or --micro-batch."
    )


def _samples_per_rank(job: TrainingJob, degrees: Parallel) -> int:
    return job.global_batch * degrees.replica_ranks // job.cluster.gpus


def _micro_batches(job: TrainingJob, space: Space, degrees: Parallel) -> list[int]:
    """Return the sizes of micro-batch to try."""
    share = _samples_per_rank(job, degrees)
    if space.micro_batch:
        return [size for size in space.micro_batch if share % size == 0]
    return _divisors(share, MAX_MICRO_TOKENS * degrees.cp / job.seq_len)


def _interleavings(job: TrainingJob, space: Space, layout: ParallelLayout) -> list[int]:
    """Return the numbers of stages on each rank to try."""
    most = job.model.depth // layout.pp if layout.pp > 1 else 1
    micro_batches = layout.micro_batches(job)
    if space.interleave:
        return [
            stages
            for stages in space.interleave
            if stages <= most
            and not replace(layout.parallel, interleave=stages).schedule_problems(micro_batches)
        ]
    if micro_batches % layout.pp:  # Other trainers than orch's interleave only whole rounds.
        return [1]
    return [stages for stages in (1, 2, 3, 4, 6, 8) if stages <= most]


def _shardings(job: TrainingJob, space: Space, layout: ParallelLayout) -> Sequence[Sharding]:
    """Return the shardings to try. Of several with one effect, only those asked for repeat."""
    if space.sharding and layout.dp * layout.cp > 1:
        return space.sharding
    first_by_stage: dict[int, Sharding] = {}
    for sharding in space.sharding or SHARDINGS:
        first_by_stage.setdefault(layout._replace(sharding=sharding).zero(job), sharding)
    return sorted(first_by_stage.values())


def layouts_of(job: TrainingJob, space: Space) -> list[list[ParallelLayout]]:
    """Return the valid layouts, in groups that differ only in interleaving. One of each is kept."""
    groups: list[list[ParallelLayout]] = []
    for degrees in _degrees(job, space):
        if problems_of(job, space, degrees):
            continue
        dp = job.cluster.gpus // degrees.replica_ranks
        split = ParallelLayout(degrees.tp, degrees.pp, degrees.cp, degrees.ep, dp)
        savings = list(
            itertools.product(_shardings(job, space, split), space.recompute or RECOMPUTATIONS)
        )
        for micro_batch in _micro_batches(job, space, degrees):
            batched = split._replace(micro_batch=micro_batch)
            interleavings = _interleavings(job, space, batched)
            for sharding, recompute in savings:
                layout = batched._replace(sharding=sharding, recompute=recompute)
                group = [layout._replace(interleave=stages) for stages in interleavings]
                # Each interleaving that was asked for is shown.
                groups += [[member] for member in group] if space.interleave else [group]
        if len(groups) > MAX_LAYOUTS:
            raise _too_many(len(groups))
    return groups


def why_none(job: TrainingJob, space: Space) -> list[str]:
    """Return the nearest reasons why a job has no valid layout."""
    tried = [(degrees, problems_of(job, space, degrees)) for degrees in _degrees(job, space)]
    degrees, fewest = min(tried, key=lambda pair: len(pair[1]))
    if fewest:
        nearest = [problems for _, problems in tried if len(problems) == len(fewest)]
        distinct = dict.fromkeys(itertools.chain(*nearest))
        return [problem.replace("parallel.", "") for problem in distinct][:MAX_NOTES]
    if not _micro_batches(job, space, degrees):
        share = _samples_per_rank(job, degrees)
        return [
            f"No --micro-batch divides a data-parallel rank's {share} samples. "
            "Change it, or --global-batch."
        ]
    return [
        f"--interleave needs pp above 1, pp x interleave layers of the model's {job.model.depth}, "
        "and micro-batches in equal rounds of at least pp. Change it."
    ]


def left_out(job: TrainingJob, asked: Space, estimates: list[Estimate]) -> list[str]:
    """Return notes on the values that were `asked` for, but are in no layout or have no effect."""
    notes = []
    layouts = [estimate.layout for estimate in estimates]
    for name in NUMBERED:
        unused = set(getattr(asked, name) or ()) - {getattr(layout, name) for layout in layouts}
        for value in sorted(unused)[:MAX_NOTES]:
            alone: dict[str, Any] = {name: [value]}
            reason = why_none(job, replace(asked, **alone))[0]
            notes.append(f"No layout has {flag_of(name)} {value}: {reason}")
    is_lowered = any(layout.pp > 1 and layout.sharding in ("zero2", "zero3") for layout in layouts)
    if job.trainer == "generic" and is_lowered:
        notes.append(
            "With pp, zero2 and zero3 count as zero1: "
            "most pipelines keep weights and gradients whole in a step."
        )
    return notes


def _best_of(
    job: TrainingJob, group: list[ParallelLayout], speeds: Speeds, sizes: Sizes
) -> Estimate:
    """Estimate the first of these layouts, or a more interleaved one that is clearly faster."""
    best = estimate(job, group[0], speeds, sizes)
    for layout in group[1:]:
        if not best.fits or best.time.bubble < best.step_seconds * (1 - WORTH_INTERLEAVING):
            break
        other = estimate(job, layout, speeds, sizes)
        if other.fits and other.step_seconds < best.step_seconds * WORTH_INTERLEAVING:
            best = other
    return best


def rank(
    job: TrainingJob, space: Space, speeds: Speeds = SPEEDS, sizes: Sizes = SIZES
) -> list[Estimate]:
    """Estimate all layouts: those that fit, fastest first, and then the rest, smallest first."""
    may_fuse = space.may_fuse and job.trainer == "generic"
    fused_job = replace(job, fused=True)
    fitting, too_large = [], []
    for group in layouts_of(job, space):
        best = _best_of(job, group, speeds, sizes)
        if may_fuse and not best.fits:
            fused = _best_of(fused_job, group, speeds, sizes)
            best = fused if fused.fits else best
        if best.fits:
            fitting.append(best)
        else:
            too_large.append(best)
    fitting.sort(key=attrgetter("step_seconds", "memory_gb"))
    return fitting + sorted(too_large, key=attrgetter("memory_gb"))


def fastest_fitting(job: TrainingJob, space: Space) -> Estimate | None:
    """Return the fastest layout that fits, if any does."""
    return next((estimate for estimate in rank(job, space) if estimate.fits), None)
