"""What would make a job fit."""

from collections.abc import Iterator
from dataclasses import replace

from ..text import count
from .estimates import Estimate
from .hardware import Hardware
from .job import LORA_RANK, RECOMPUTATIONS, SHARDINGS, Job
from .search import Space, rank

MOST_GPUS, LEAST_TOKENS = 1 << 16, 128
_FLAGS = ("tp", "pp", "cp", "ep", "interleave", "micro_batch", "sharding", "recompute")


def _fitting(job: Job, space: Space) -> Estimate | None:
    """Only the leanest layouts are tried."""
    lean = replace(
        space,
        micro_batch=space.micro_batch or [1],
        interleave=space.interleave or [1],
        sharding=[max(space.sharding or SHARDINGS, key=SHARDINGS.index)],
        recompute=[max(space.recompute or RECOMPUTATIONS, key=RECOMPUTATIONS.index)],
    )
    return next((one for one in rank(job, lean) if one.fits), None)


def _wider(job: Job, space: Space, widest: Space) -> Iterator[str]:
    """`widest` is the space without any flag."""
    names = [
        name
        for name in (*_FLAGS, "max_model_parallel")
        if getattr(space, name) != getattr(widest, name)
    ]
    for some in [*([name] for name in names), *[names] * (len(names) > 1)]:
        if found := _fitting(job, replace(space, **{name: getattr(widest, name) for name in some})):
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in some)
            yield f"leaving out {flags}: {found.layout.describe()} needs {found.memory_gb:.1f} GB"
            return


def _more_gpus(job: Job, space: Space) -> Iterator[str]:
    gpus = 1 << job.cluster.gpus.bit_length()
    while gpus <= MOST_GPUS:
        # The batch grows only if the GPUs can't share it otherwise.
        for batch in dict.fromkeys((job.global_batch, -(-job.global_batch // gpus) * gpus)):
            if _fitting(
                replace(job, cluster=replace(job.cluster, gpus=gpus), global_batch=batch), space
            ):
                yield f"{count(gpus, 'GPU')}: --gpus {gpus}" + f" --global-batch {batch}" * (
                    batch != job.global_batch
                )
                return
        gpus *= 2


def _larger_gpus(job: Job, space: Space, hardware: Hardware) -> Iterator[str]:
    for name, gpu in sorted(hardware.gpus.items(), key=lambda one: one[1].memory_gb):
        larger = replace(job, cluster=replace(job.cluster, gpu=gpu))
        if gpu.memory_gb > job.cluster.gpu.memory_gb and _fitting(larger, space):
            yield f"GPUs with {gpu.memory_gb:g} GB: --gpu {name}"
            return


def _shorter(job: Job, space: Space) -> Iterator[str]:
    length = job.seq_len
    while (length := length // 2) >= LEAST_TOKENS:
        if _fitting(replace(job, seq_len=length), space):
            yield f"shorter sequences: --seq-len {length}"
            return


def what_would_fit(job: Job, space: Space, widest: Space, hardware: Hardware) -> list[str]:
    """Changes, each of which is enough."""
    found = [
        *_wider(job, space, widest),
        *_more_gpus(job, space),
        *_larger_gpus(job, space, hardware),
    ]
    found += _shorter(job, space)
    if job.precision == "fp32" and _fitting(replace(job, precision="bf16"), space):
        found.append("bfloat16: --precision bf16")
    if (
        not job.lora_rank
        and job.trainer != "lm"
        and _fitting(replace(job, lora_rank=LORA_RANK), space)
    ):
        found.append("training adapters in place of all weights: --mode lora")
    return found or ["a smaller model, since no single other change is enough"]
