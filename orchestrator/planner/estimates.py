"""A layout's estimate: its peak memory and its step time together."""

from dataclasses import dataclass
from typing import Any

from .constants import CROWDED_SLOWDOWN, ROOMY, SIZES, SPEEDS, Sizes, Speeds
from .hardware import GB
from .job import ParallelLayout, Rank, TrainingJob, ranks_of
from .lm_memory import lm_memory_of
from .memory import Memory, memory_of
from .timing import Time, time_of


def peak_memory(
    job: TrainingJob, layout: ParallelLayout, ranks: list[Rank], sizes: Sizes = SIZES
) -> Memory:
    """Return the memory of the fullest GPU among `ranks`."""
    count_memory = lm_memory_of if job.trainer == "lm" else memory_of
    needs = [count_memory(job, layout, rank) for rank in ranks]
    fullest = max(needs, key=sum)._replace(overhead=sizes.overhead_gb * GB)
    if job.trainer == "lm":  # Its trials report what is allocated, without the cache.
        return fullest
    with_cache = max(
        sum(need)
        + sizes.gradient_cache * need.gradients
        + sizes.activation_cache * need.activations
        for need in needs
    )
    reserved = min(with_cache + fullest.overhead, job.cluster.gpu.memory_gb * GB)
    return fullest._replace(cache=max(0, reserved - sum(fullest)))


@dataclass
class Estimate:
    """The expected memory and step time of a job under one layout."""

    job: TrainingJob
    layout: ParallelLayout
    memory: Memory
    time: Time

    @property
    def memory_gb(self) -> float:
        return sum(self.memory) / GB

    @property
    def fits(self) -> bool:
        return self.memory_gb <= self.job.cluster.gpu.memory_gb + 1e-9

    @property
    def step_seconds(self) -> float:
        return sum(self.time)

    @property
    def tokens_per_second_per_gpu(self) -> float:
        return self.job.tokens / self.step_seconds / self.job.cluster.gpus

    @property
    def reason(self) -> str | None:
        """Why it doesn't fit, or None if it does."""
        if self.fits:
            return None
        size, part = max(zip(self.memory, self.memory._fields, strict=True))
        available = self.job.cluster.gpu.memory_gb
        return f"needs {self.memory_gb:,.1f} GB of {available:g}, {size / GB:,.1f} for {part}"

    def record(self) -> dict[str, Any]:
        """Return what `orch plan --json` prints for it."""
        return self.layout._asdict() | {
            "fits": self.fits,
            "needs_fused_kernels": self.job.fused,
            "memory_gb": rounded(self.memory_gb),
            **rates(self.job, self.step_seconds),
            "memory": {part: rounded(size / GB) for part, size in self.memory._asdict().items()},
            "seconds": {part: rounded(seconds) for part, seconds in self.time._asdict().items()},
            "reason": self.reason,
        }


def rounded(number: float) -> float:
    """Round to six significant digits."""
    return float(f"{number:.6g}")


def rates(job: TrainingJob, step_seconds: float) -> dict[str, float]:
    """Return a step time with its throughput. MFU leaves out recomputation and masked scores."""
    gpu_seconds = step_seconds * job.cluster.gpus
    tflops = job.flops / gpu_seconds / 1e12
    return {
        "step_seconds": rounded(step_seconds),
        "tokens_per_second_per_gpu": rounded(job.tokens / gpu_seconds),
        "tflops_per_gpu": rounded(tflops),
        "mfu": rounded(tflops / job.cluster.gpu.tflops),
    }


def crowding(job: TrainingJob, memory: Memory) -> float:
    """Return by what share a step is slower because the GPU's memory is nearly full."""
    full = sum(memory) / (job.cluster.gpu.memory_gb * GB)
    return CROWDED_SLOWDOWN * min(1, max(0, full - ROOMY) / (1 - ROOMY))


def estimate(
    job: TrainingJob, layout: ParallelLayout, speeds: Speeds = SPEEDS, sizes: Sizes = SIZES
) -> Estimate:
    """Estimate one layout."""
    ranks = ranks_of(job, layout)
    memory = peak_memory(job, layout, ranks, sizes)
    time = time_of(job, layout, ranks, speeds)
    return Estimate(job, layout, memory, time._replace(allocator=sum(time) * crowding(job, memory)))
