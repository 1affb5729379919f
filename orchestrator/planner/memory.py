"""A GPU's peak memory under a generic trainer, by part.

The model's state is counted as in ZeRO (arXiv 1910.02054), and the activations as in Korthikanti
et al. (arXiv 2205.05198), with flash attention and sequence parallelism.
"""

from typing import NamedTuple

from .job import ParallelLayout, Rank, TrainingJob

LOGIT_BYTES = 14
"""At the loss's peak, torch has each logit, and a softmax and two gradients in float32."""
FUSED_LOGIT_BYTES = 4
"""A fused loss has only the logit and its gradient."""


class Memory(NamedTuple):
    """The parts of a GPU's memory, in bytes."""

    weights: float
    gradients: float
    optimizer: float
    """Adam's moments, and the moving average if there is one."""
    activations: float
    logits: float
    buffers: float
    """Weights and gradients in transit, and what a pipeline has received."""
    overhead: float = 0
    cache: float = 0
    """What the allocator holds on to if there is room. A layout fits without it."""


class Saved(NamedTuple):
    """The bytes that a layer saves for each token on one GPU, under each kind of recomputation."""

    none: float
    selective: float
    full: float


def saved_by_layer(job: TrainingJob, layout: ParallelLayout) -> Saved:
    """Return what a layer saves of a token for the backward pass."""
    model = job.model
    size = job.number_bytes / layout.tp
    keys = max(model.key_size, layout.tp * model.head_dim)
    attention = model.attentions * (2 * model.query_size + 2 * keys)
    routed = 2 * model.hidden * model.active_experts
    # The inputs of the norms, and of the products after them.
    inputs = model.hidden * (model.norms + 1 + model.attentions)
    gated_tensors = 3 if job.fused else 4
    mlp = (gated_tensors if model.gated else 2) * model.active_ffn
    everything = inputs + attention + mlp + routed
    products = 2 * model.hidden + attention - model.attentions * keys + model.active_ffn
    # Without sequence parallelism, a rank also has the other ranks' parts of the residual stream.
    stream = 0 if job.sequence_parallel else layout.tp - 1
    scores = 0 if job.flash_attention else model.attentions * model.heads * job.seq_len
    return Saved(
        size * (everything + scores + stream * inputs),
        size * (products + stream * 2 * model.hidden),
        size * model.hidden * (1 + stream),
    )


def layers_in_flight(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> float:
    """Return the most pairs of a layer and a micro-batch that await the backward pass."""
    after = layout.pp - rank.number - 1
    chunks = layout.interleave
    ahead = after if chunks == 1 else 2 * after + (chunks - 1) * layout.pp
    return min(ahead + 1, layout.micro_batches(job) * chunks) * rank.layers / chunks


def shard_of(layout: ParallelLayout, rank: Rank) -> float:
    """Return how many parameters a GPU is left with when they are sharded."""
    return (rank.dense + rank.experts * layout.ep) / (layout.dp * layout.cp)


def optimizer_bytes(job: TrainingJob) -> int:
    """Return the bytes for a parameter of Adam's two moments, and of the moving average if any."""
    return 12 if job.ema else 8


def memory_of(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> Memory:
    """Return a rank's peak. A trained weight has a master copy, a gradient and two moments."""
    zero = layout.zero(job)
    size = job.number_bytes
    held = rank.parameters
    shard = shard_of(layout, rank)
    trained = rank.adapters / held if job.lora_rank else 1
    owned = trained * (shard if zero else held)
    resident = shard if zero == 3 else held
    # Besides the master copy, the weights are kept as they are computed with.
    has_copies = job.lora_rank or (zero < 3 and size < 4)
    copies = size * resident if has_copies else 0
    # DPO's reference shares the weights that LoRA freezes, unless those are sharded.
    has_reference = job.paired and (zero == 3 or not job.lora_rank)
    reference = 4 * resident if has_reference else 0
    gathered = size * (rank.ends + 2 * rank.each_layer) if zero == 3 else 0
    unreduced = 4 * trained * rank.each_layer if zero >= 2 else 0

    tokens = layout.micro_tokens(job)
    saved = saved_by_layer(job, layout)
    kept = getattr(saved, layout.recompute)
    logit_bytes = FUSED_LOGIT_BYTES if job.fused else LOGIT_BYTES
    logits = tokens * job.model.vocab / layout.tp * logit_bytes if rank.is_last else 0
    # The logits are gone before the backward pass computes a layer again.
    recomputed = max(0, tokens * (saved.none - kept) - logits)
    return Memory(
        weights=4 * owned + copies + reference,
        gradients=4 * trained * (shard if zero >= 2 else held),
        optimizer=optimizer_bytes(job) * owned,
        activations=tokens * kept * layers_in_flight(job, layout, rank) + recomputed,
        logits=logits,
        buffers=gathered + unreduced,
    )
