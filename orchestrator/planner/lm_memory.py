"""The peak memory of orch's own `lm` recipe, counted tensor by tensor.

`scripts/planner_memory.py` holds it against torch's memory tracker.
"""

from .job import Job, Layout, Rank
from .memory import LOGIT_BYTES, Memory, Saved, layers_in_flight, shard_of


def _saved(job: Job, layout: Layout, is_split: bool) -> Saved:
    model, size, tp = job.model, job.number_bytes, layout.tp
    hidden, active, stream = model.hidden, model.active_experts, size if is_split else 4
    # Under autocast each product casts its own input. Under tp it keeps that for the whole sequence.
    inputs = size * hidden * (2 if stream == size else 4 if active else 5)
    norms = 2 * 8 * hidden / tp  # Their inputs, and those normalized, in float32.
    scores = 0 if job.flash_attention else 4 * model.heads * job.seq_len
    attention = (5 * size * model.query_size + scores) / tp
    mlp = 4 * size * model.active_ffn / tp + size * hidden * active * (2 if stream == size else 3)
    kept = size * (2 * model.query_size + model.key_size + model.active_ffn) / tp + size * hidden * (active / 2 or 1)
    return Saved(inputs + norms + attention + mlp, stream * hidden / tp + kept, stream * hidden / tp)


def _moments(job: Job, layout: Layout, rank: Rank) -> list[Memory]:
    """When the backward pass starts, when it reaches the last layer, and when it ends."""
    model, size, zero, held = job.model, job.number_bytes, layout.zero(job), rank.parameters
    is_split = bool(zero) or layout.parallel.is_split
    owned, parts = shard_of(layout, rank) if zero else held, layout.micro_batches(job)
    tokens, saved = layout.micro_tokens(job), _saved(job, layout, is_split)
    kept = getattr(saved, layout.recompute)
    head = rank.is_last * model.head_parameters / layout.tp
    if is_split:
        copies = size * (held if zero < 3 else rank.ends)
        gradients = 4 * (owned if zero >= 2 else held)
        received = (2 * layout.interleave + 1 - (rank.number == 0) * 2 - rank.is_last) * parts * (layout.pp > 1)
        pipeline = max(0, received) * size * tokens * model.hidden / layout.tp
    else:  # Autocast's copies of the weights last as long as the graph.
        casts = head + (held - rank.ends) * (layout.recompute == "none")
        copies, gradients, pipeline = size * casts * (size < 4), 4 * held, 0
    bucket = 4 * held * (not is_split and layout.dp > 1)  # DDP's, which the gradients move into.
    earlier = gradients * (parts > 1 and not bucket)
    state = Memory(4 * owned + copies, earlier + bucket, (8 + 4 * job.ema) * owned, 0, 0, pipeline)
    layers = tokens * kept * layers_in_flight(job, layout, rank)
    last_norm = rank.is_last * tokens * model.hidden * (8 / layout.tp + size)
    logits = rank.is_last * tokens * model.vocab / layout.tp * LOGIT_BYTES
    in_mlp = tokens * size * (2 * model.active_ffn / layout.tp + 2 * model.hidden)
    layer = rank.each_layer
    in_transit = size * layer * (2 * (zero == 3) + 1) + 4 * layer * (zero >= 2) if is_split else 6 * layer
    reduced = (size + 4) * max(rank.ends, layer) if is_split else 4 * rank.ends / 2
    weights_at_end = state.weights - copies * (not is_split)
    return [
        state._replace(activations=layers + last_norm, logits=logits),
        state._replace(
            activations=layers + tokens * (saved.none - kept) + in_mlp,
            buffers=pipeline + in_transit + (size if is_split else 4) * head,
        ),
        state._replace(weights=weights_at_end, gradients=gradients, buffers=pipeline + reduced),
    ]


def lm_memory_of(job: Job, layout: Layout, rank: Rank) -> Memory:
    return max(_moments(job, layout, rank), key=sum)
