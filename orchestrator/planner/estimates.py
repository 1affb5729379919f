"""What a layout is expected to take."""

from dataclasses import dataclass
from typing import Any

from .constants import CROWDED_SLOWDOWN, ROOMY, SIZES, SPEEDS, Sizes, Speeds
from .hardware import GB
from .job import Job, Layout, Rank, ranks_of
from .lm_memory import lm_memory_of
from .memory import Memory, memory_of
from .timing import Time, time_of


def peak_memory(job: Job, layout: Layout, ranks: list[Rank], sizes: Sizes = SIZES) -> Memory:
    """Of the fullest GPU."""
    needs = [
        (lm_memory_of if job.trainer == "lm" else memory_of)(job, layout, rank) for rank in ranks
    ]
    fullest = max(needs, key=sum)._replace(overhead=sizes.overhead_gb * GB)
    if job.trainer == "lm":  # Its trials report what is allocated.
        return fullest
    with_cache = max(
        sum(one) + sizes.gradient_cache * one.gradients + sizes.activation_cache * one.activations
        for one in needs
    )
    reserved = min(with_cache + fullest.overhead, job.cluster.gpu.memory_gb * GB)
    return fullest._replace(cache=max(0, reserved - sum(fullest)))


@dataclass
class Estimate:
    job: Job
    layout: Layout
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
        """Why it doesn't fit."""
        if self.fits:
            return None
        size, part = max(zip(self.memory, self.memory._fields, strict=True))
        return f"needs {self.memory_gb:,.1f} GB of {self.job.cluster.gpu.memory_gb:g}, {size / GB:,.1f} for {part}"

    def record(self) -> dict[str, Any]:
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
    return float(f"{number:.6g}")


def rates(job: Job, step_seconds: float) -> dict[str, float]:
    """The FLOPs are the model's: recomputation isn't counted, and a causal mask halves attention."""
    gpu_seconds = step_seconds * job.cluster.gpus
    tflops = job.flops / gpu_seconds / 1e12
    found = {"step_seconds": step_seconds, "tokens_per_second_per_gpu": job.tokens / gpu_seconds}
    found |= {"tflops_per_gpu": tflops, "mfu": tflops / job.cluster.gpu.tflops}
    return {name: rounded(value) for name, value in found.items()}


def crowding(job: Job, memory: Memory) -> float:
    """How much longer a step takes for want of room."""
    full = sum(memory) / (job.cluster.gpu.memory_gb * GB)
    return CROWDED_SLOWDOWN * min(1, max(0, full - ROOMY) / (1 - ROOMY))


def estimate(job: Job, layout: Layout, speeds: Speeds = SPEEDS, sizes: Sizes = SIZES) -> Estimate:
    ranks = ranks_of(job, layout)
    memory, time = peak_memory(job, layout, ranks, sizes), time_of(job, layout, ranks, speeds)
    return Estimate(job, layout, memory, time._replace(allocator=sum(time) * crowding(job, memory)))
