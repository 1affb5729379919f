"""A GPU's peak memory, by part. The model's state is counted as in ZeRO (arXiv 1910.02054), and the activations as in
Korthikanti et al. (arXiv 2205.05198), with flash attention and sequence parallelism."""

from typing import NamedTuple

from .job import Job, Layout, Rank

LOGIT_BYTES, FUSED_LOGIT_BYTES = 14, 4
"""At the loss's peak, torch has a softmax and two gradients in float32. A fused loss has the logit and its gradient."""


class Memory(NamedTuple):
    """In bytes."""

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
    """The bytes that a layer keeps of each token on one GPU, under each kind of recomputation."""

    none: float
    selective: float
    full: float


def saved_by_layer(job: Job, layout: Layout) -> Saved:
    model, size = job.model, job.number_bytes / layout.tp
    keys = max(model.key_size, layout.tp * model.head_dim)
    attention = model.attentions * (2 * model.query_size + 2 * keys)
    routed = 2 * model.hidden * model.active_experts
    inputs = model.hidden * (
        model.norms + 1 + model.attentions
    )  # Of the norms, and of the products after them.
    everything = (
        inputs + attention + (4 - job.fused if model.gated else 2) * model.active_ffn + routed
    )
    products = 2 * model.hidden + attention - model.attentions * keys + model.active_ffn
    stream = 0 if job.sequence_parallel else layout.tp - 1
    scores = 0 if job.flash_attention else model.attentions * model.heads * job.seq_len
    return Saved(
        size * (everything + scores + stream * inputs),
        size * (products + stream * 2 * model.hidden),
        size * model.hidden * (1 + stream),
    )


def layers_in_flight(job: Job, layout: Layout, rank: Rank) -> float:
    """For how many pairs of a layer and a micro-batch the rank has run the forward pass and not yet the backward."""
    after, chunks = layout.pp - rank.number - 1, layout.interleave
    ahead = after if chunks == 1 else 2 * after + (chunks - 1) * layout.pp
    return min(ahead + 1, layout.micro_batches(job) * chunks) * rank.layers / chunks


def shard_of(layout: Layout, rank: Rank) -> float:
    """The parameters that a GPU is left with when they are sharded."""
    return (rank.dense + rank.experts * layout.ep) / (layout.dp * layout.cp)


def memory_of(job: Job, layout: Layout, rank: Rank) -> Memory:
    """Trained weights have a master copy, a gradient and two moments in float32."""
    zero, size, held, shard = (
        layout.zero(job),
        job.number_bytes,
        rank.parameters,
        shard_of(layout, rank),
    )
    trained = rank.adapters / held if job.lora_rank else 1
    owned = trained * (shard if zero else held)
    copies = (
        size * held
        if zero < 3 and (size < 4 or job.lora_rank)
        else size * shard * bool(job.lora_rank)
    )
    reference = (
        4 * (shard if zero == 3 else held) * (job.paired and (zero == 3 or not job.lora_rank))
    )
    gathered = size * (rank.ends + 2 * rank.each_layer) if zero == 3 else 0
    unreduced = 4 * trained * rank.each_layer if zero >= 2 else 0

    tokens, saved = layout.micro_tokens(job), saved_by_layer(job, layout)
    kept = getattr(saved, layout.recompute)
    logits = (
        rank.is_last
        * tokens
        * job.model.vocab
        / layout.tp
        * (FUSED_LOGIT_BYTES if job.fused else LOGIT_BYTES)
    )
    # The logits are gone before the backward pass computes a layer again.
    again = max(0, tokens * (saved.none - kept) - logits)
    return Memory(
        weights=4 * owned + copies + reference,
        gradients=4 * trained * (shard if zero >= 2 else held),
        optimizer=(8 + 4 * job.ema) * owned,
        activations=tokens * kept * layers_in_flight(job, layout, rank) + again,
        logits=logits,
        buffers=gathered + unreduced,
    )
