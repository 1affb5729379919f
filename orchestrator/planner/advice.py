"""Advice for a job that no layout fits: which single change would be enough."""

from dataclasses import replace

from ..text import count
from .estimates import Estimate
from .hardware import Hardware
from .inputs import flag_of
from .job import LORA_RANK, RECOMPUTATIONS, SHARDINGS, TrainingJob
from .models import round_up
from .search import NUMBERED, Space, fastest_fitting

MAX_GPUS = 1 << 16
MIN_SEQ_LEN = 128
_NARROWING_OPTIONS = (*NUMBERED, "sharding", "recompute", "max_model_parallel")


def _fitting(job: TrainingJob, space: Space) -> Estimate | None:
    """Return a layout that fits, if there is one. Only those that need least memory are tried."""
    lean = replace(
        space,
        micro_batch=space.micro_batch or [1],
        interleave=space.interleave or [1],
        sharding=[max(space.sharding or SHARDINGS, key=SHARDINGS.index)],
        recompute=[max(space.recompute or RECOMPUTATIONS, key=RECOMPUTATIONS.index)],
    )
    return fastest_fitting(job, lean)


def _fewer_options(job: TrainingJob, space: Space, widest: Space) -> str | None:
    """Try to leave out each option that narrows the layouts, and then all of them."""
    given = [name for name in _NARROWING_OPTIONS if getattr(space, name) != getattr(widest, name)]
    candidates = [[name] for name in given]
    if len(given) > 1:
        candidates.append(given)
    for names in candidates:
        wider = replace(space, **{name: getattr(widest, name) for name in names})
        if estimate := _fitting(job, wider):
            flags = ", ".join(map(flag_of, names))
            layout = estimate.layout.describe()
            return f"leaving out {flags}: {layout} needs {estimate.memory_gb:.1f} GB"
    return None


def _more_gpus(job: TrainingJob, space: Space) -> str | None:
    """Try powers of two. The batch grows only if the GPUs can't share it otherwise."""
    gpus = 1 << job.cluster.gpus.bit_length()
    while gpus <= MAX_GPUS:
        larger = replace(job, cluster=replace(job.cluster, gpus=gpus))
        advice = f"{count(gpus, 'GPU')}: --gpus {gpus}"
        if _fitting(larger, space):
            return advice
        batch = round_up(job.global_batch, gpus)
        if batch != job.global_batch and _fitting(replace(larger, global_batch=batch), space):
            return f"{advice} --global-batch {batch}"
        gpus *= 2
    return None


def _larger_gpus(job: TrainingJob, space: Space, hardware: Hardware) -> str | None:
    for name, gpu in sorted(hardware.gpus.items(), key=lambda item: item[1].memory_gb):
        larger = replace(job, cluster=replace(job.cluster, gpu=gpu))
        if gpu.memory_gb > job.cluster.gpu.memory_gb and _fitting(larger, space):
            return f"GPUs with {gpu.memory_gb:g} GB: --gpu {name}"
    return None


def _shorter_sequences(job: TrainingJob, space: Space) -> str | None:
    length = job.seq_len
    while (length := length // 2) >= MIN_SEQ_LEN:
        if _fitting(replace(job, seq_len=length), space):
            return f"shorter sequences: --seq-len {length}"
    return None


def what_would_fit(job: TrainingJob, space: Space, widest: Space, hardware: Hardware) -> list[str]:
    """Return changes that each make the job fit. `widest` is the space that no option narrows."""
    changes = [
        _fewer_options(job, space, widest),
        _more_gpus(job, space),
        _larger_gpus(job, space, hardware),
        _shorter_sequences(job, space),
    ]
    if job.precision == "fp32" and _fitting(replace(job, precision="bf16"), space):
        changes.append("bfloat16: --precision bf16")
    may_use_lora = not job.lora_rank and job.trainer != "lm"
    if may_use_lora and _fitting(replace(job, lora_rank=LORA_RANK), space):
        changes.append("training adapters in place of all weights: --mode lora")
    return list(filter(None, changes)) or [
        "a smaller model, since no single other change is enough"
    ]
