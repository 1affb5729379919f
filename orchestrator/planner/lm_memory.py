"""The peak memory of orch's own `lm` recipe, counted tensor by tensor.

`scripts/planner_memory.py` holds it against torch's memory tracker.
"""

from .job import Job, Layout, Rank
from .memory import Memory, Saved, layers_in_flight, shard_of


def _saved(job: Job, layout: Layout, is_split: bool) -> Saved:
    model, size, tp = job.model, job.number_bytes, layout.tp
    hidden, active, stream = model.hidden, model.active_experts, size if is_split else 4
    # Under autocast each product casts its own input. Under tp it keeps that for the whole sequence.
    inputs = size * hidden * (2 if stream == size else 4 if active else 5)
    norms = 2 * 8 * hidden / tp  # Their inputs, and those normalized, in float32.
    scores = 0 if job.flash_attention else 4 * model.heads * job.seq_len
    attention = (5 * size * model.query_size + scores) / tp
    mlp = 4 * size * model.active_ffn / tp + size * hidden * active * (2 if stream == size else 3)
    kept = size * (
        2 * model.query_size + model.key_size + model.active_ffn
    ) / tp + size * hidden * (active / 2 or 1)
    return Saved(
        inputs + norms + attention + mlp, stream * hidden / tp + kept, stream * hidden / tp
    )


def _in_backward(
    job: Job,
    layout: Layout,
    rank: Rank,
    state: Memory,
    is_split: bool,
    in_transit: float,
    in_flight: float,
) -> list[Memory]:
    """When the backward pass starts, and when it reaches the last layer."""
    model, size, tokens, tp = job.model, job.number_bytes, layout.micro_tokens(job), layout.tp
    saved = _saved(job, layout, is_split)
    kept = getattr(saved, layout.recompute)
    layers = tokens * kept * in_flight
    last_norm = rank.is_last * tokens * model.hidden * (8 / tp + size)
    logits = (
        rank.is_last * tokens * model.vocab / tp * (12 if tp == 1 else 16)
    )  # Three or four tensors in float32.
    in_mlp = tokens * size * ((2 * model.active_ffn + model.hidden) / tp + model.hidden)
    of_head = rank.is_last * model.head_parameters / tp * (size if is_split else 4)
    return [
        state._replace(activations=layers + last_norm, logits=logits),
        state._replace(
            activations=layers + tokens * (saved.none - kept) + in_mlp,
            buffers=state.buffers + in_transit + of_head,
        ),
    ]


def _whole(job: Job, layout: Layout, rank: Rank) -> list[Memory]:
    """On one process or under DDP. Autocast's copies of the weights last as long as the graph."""
    size, held, accumulates = job.number_bytes, rank.parameters, layout.micro_batches(job) > 1
    casts = (
        size
        * (size < 4)
        * (job.model.head_parameters + (held - rank.ends) * (layout.recompute == "none"))
    )
    buckets = 4 * held * (layout.dp > 1)  # The gradients move into them in the last micro-batch.
    state = Memory(
        4 * held + casts, 4 * held * accumulates + buckets, (8 + 4 * job.ema) * held, 0, 0, 0
    )
    at_end = state._replace(
        weights=4 * held, gradients=max(state.gradients, 4 * held), buffers=2 * rank.ends
    )
    return [
        *_in_backward(job, layout, rank, state, False, 6 * rank.each_layer, rank.layers),
        at_end,
    ]


def _split(job: Job, layout: Layout, rank: Rank) -> list[Memory]:
    """Under FSDP, over however few ranks. The ends' gradients are made last, and then reduced."""
    model, size, zero, held, ends = (
        job.model,
        job.number_bytes,
        layout.zero(job),
        rank.parameters,
        rank.ends,
    )
    parts, layer = layout.micro_batches(job), rank.each_layer
    owned = shard_of(layout, rank) if zero else held
    gathered = size * (held if zero < 3 else ends) * (size < 4 or zero > 0)
    # Under tp, torch makes the embedding's gradient whole on every rank.
    embedding = (rank.number == 0) * (layout.tp > 1) * model.embedding_parameters
    piles_up = zero < 2 and parts > 1
    gradients = 4 * (held + embedding * (1 - 1 / layout.tp) if piles_up else owned)
    # In a single round of micro-batches, a stage is sharded again before the one before it has gradients.
    finished = (1 - 1 / layout.interleave) * (1 < parts < 2 * layout.pp)
    gradients -= finished * (gradients - 4 * owned)
    links = max(0, 2 * layout.interleave + 1 - 2 * (rank.number == 0) - rank.is_last) * (
        layout.pp > 1
    )
    received = links * parts * size * layout.micro_tokens(job) * model.hidden / layout.tp
    state = Memory(
        4 * owned + gathered, gradients * (parts > 1), (8 + 4 * job.ema) * owned, 0, 0, received
    )
    reducing = 4 * (zero >= 2 or (zero == 1 and parts == 1))
    stays = gathered if parts > 1 else min(gathered, size * ends)
    stage, in_flight = rank.layers / layout.interleave, layers_in_flight(job, layout, rank)
    # Within a stage, the next layer is gathered and the last one reduced while a layer works.
    in_transit = layer * (size * (1 + (zero == 3)) + (size * (zero == 3) + reducing) * (stage > 1))
    stays -= min(stays, gradients) * finished
    shares, let_go = [(1.0, in_flight)], finished * gathered * (zero < 3)
    if finished or (
        parts > 1 and in_flight == parts * rank.layers
    ):  # The gradients come only as the activations go.
        shares = [
            (0, in_flight),
            (1 / layout.interleave, in_flight - stage),
            (1, (parts - 1) * stage),
        ]
    backward = [
        moment._replace(
            gradients=share * moment.gradients, weights=moment.weights - let_go * (share == 1)
        )
        for share, layers in shares
        for moment in _in_backward(job, layout, rank, state, True, in_transit, layers)
    ]
    return [
        *backward,
        state._replace(
            weights=4 * owned + stays,
            gradients=gradients * (1 - (parts == 1) * ends / held),
            buffers=received + size * (ends + embedding) + reducing * layer,
        ),
        state._replace(
            weights=4 * owned + stays * (parts > 1 and zero < 3),
            gradients=gradients,
            buffers=received + (size + reducing) * max(ends, layer),
        ),
    ]


def lm_memory_of(job: Job, layout: Layout, rank: Rank) -> Memory:
    moments = _split if layout.zero(job) or layout.parallel.is_split else _whole
    return max(moments(job, layout, rank), key=sum)
