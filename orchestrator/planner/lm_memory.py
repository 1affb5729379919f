"""The peak memory of orch's own `lm` recipe, counted tensor by tensor.

It is the largest of a few moments in a step. Below, `size` is the bytes of a number as it is
computed with, and a bare 4 those of float32. `scripts/planner_memory.py` checks the result against
torch's memory tracker.
"""

from .job import ParallelLayout, Rank, TrainingJob
from .memory import Memory, Saved, layers_in_flight, optimizer_bytes, shard_of


def uses_fsdp(job: TrainingJob, layout: ParallelLayout) -> bool:
    """Whether the model is under FSDP, as a split one always is, over however few ranks."""
    return bool(layout.zero(job)) or layout.parallel.is_split


def _saved(job: TrainingJob, layout: ParallelLayout) -> Saved:
    """Return what a layer saves of a token for the backward pass."""
    model, size, tp = job.model, job.number_bytes, layout.tp
    hidden, active = model.hidden, model.active_experts
    stream_size = size if uses_fsdp(job, layout) else 4
    # Under autocast each product casts its own input. Under tp it keeps the whole sequence's.
    is_autocast = stream_size != size
    cast_inputs = 4 if active else 5
    inputs = size * hidden * (cast_inputs if is_autocast else 2)
    norms = 2 * 8 * hidden / tp  # Their inputs, and those normalized, in float32.
    scores = 0 if job.flash_attention else 4 * model.heads * job.seq_len
    attention = (5 * size * model.query_size + scores) / tp
    routed = size * hidden * active * (3 if is_autocast else 2)
    mlp = 4 * size * model.active_ffn / tp + routed
    products = size * (2 * model.query_size + model.key_size + model.active_ffn) / tp
    outputs = size * hidden * (active / 2 if active else 1)
    stream = stream_size * hidden / tp
    return Saved(inputs + norms + attention + mlp, stream + (products + outputs), stream)


def _in_backward(
    job: TrainingJob,
    layout: ParallelLayout,
    rank: Rank,
    state: Memory,
    in_transit: float,
    in_flight: float,
) -> list[Memory]:
    """Return the moments when the backward pass starts, and when it reaches the last layer.

    Args:
        state: The memory without activations.
        in_transit: The bytes of weights and gradients that are on their way while a layer works.
        in_flight: How many layers' activations are saved.
    """
    model, size, tp = job.model, job.number_bytes, layout.tp
    tokens = layout.micro_tokens(job)
    saved = _saved(job, layout)
    kept = getattr(saved, layout.recompute)
    layers = tokens * kept * in_flight
    last_norm = logits = head_gradient = 0.0
    if rank.is_last:
        last_norm = tokens * model.hidden * (8 / tp + size)
        logits = tokens * model.vocab / tp * (12 if tp == 1 else 16)  # 3 or 4 tensors in float32.
        head_gradient = model.head_parameters / tp * (size if uses_fsdp(job, layout) else 4)
    in_mlp = tokens * size * ((2 * model.active_ffn + model.hidden) / tp + model.hidden)
    at_start = state._replace(activations=layers + last_norm, logits=logits)
    at_last_layer = state._replace(
        activations=layers + tokens * (saved.none - kept) + in_mlp,
        buffers=state.buffers + in_transit + head_gradient,
    )
    return [at_start, at_last_layer]


def _whole_moments(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> list[Memory]:
    """Return the moments of a step on one process or under DDP."""
    size, held = job.number_bytes, rank.parameters
    # Autocast's copies of the weights last as long as the graph.
    in_graph = held - rank.ends if layout.recompute == "none" else 0
    casts = size * (job.model.head_parameters + in_graph) if size < 4 else 0
    accumulated = 4 * held if layout.micro_batches(job) > 1 else 0
    buckets = 4 * held if layout.dp > 1 else 0  # The last micro-batch moves the gradients there.
    state = Memory(4 * held + casts, accumulated + buckets, optimizer_bytes(job) * held, 0, 0, 0)
    at_end = state._replace(
        weights=4 * held, gradients=max(state.gradients, 4 * held), buffers=2 * rank.ends
    )
    return [*_in_backward(job, layout, rank, state, 6 * rank.each_layer, rank.layers), at_end]


def _received(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> float:
    """Return the bytes of a pipeline's receive buffers, which it has for every micro-batch."""
    if layout.pp == 1:
        return 0
    links = max(0, 2 * layout.interleave + 1 - 2 * (rank.number == 0) - rank.is_last)
    buffers = links * layout.micro_batches(job)
    return buffers * job.number_bytes * layout.micro_tokens(job) * job.model.hidden / layout.tp


def _fsdp_moments(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> list[Memory]:
    """Return the moments of a step under FSDP."""
    size, zero = job.number_bytes, layout.zero(job)
    held, ends, layer = rank.parameters, rank.ends, rank.each_layer
    micro_batches = layout.micro_batches(job)
    accumulates = micro_batches > 1
    owned = shard_of(layout, rank) if zero else held
    unsharded = held if zero < 3 else ends
    gathered = size * unsharded if size < 4 or zero else 0
    # Under tp, torch makes the embedding's gradient whole on every rank.
    embedding = job.model.embedding_parameters if rank.number == 0 and layout.tp > 1 else 0
    piles_up = zero < 2 and accumulates
    gradients = 4 * (held + embedding * (1 - 1 / layout.tp) if piles_up else owned)
    # In a single round of micro-batches, this share of the stages is sharded again before the
    # first stage has gradients.
    finished = 1 - 1 / layout.interleave if 1 < micro_batches < 2 * layout.pp else 0
    gradients -= finished * (gradients - 4 * owned)
    received = _received(job, layout, rank)
    state = Memory(
        weights=4 * owned + gathered,
        gradients=gradients if accumulates else 0,
        optimizer=optimizer_bytes(job) * owned,
        activations=0,
        logits=0,
        buffers=received,
    )

    reducing = 4 if zero >= 2 or (zero == 1 and not accumulates) else 0
    gathering = size if zero == 3 else 0
    stage_layers = rank.layers / layout.interleave
    # Within a stage, the next layer is gathered and the last one reduced while a layer works.
    neighbours = gathering + reducing if stage_layers > 1 else 0
    in_transit = layer * (size + gathering + neighbours)
    in_flight = layers_in_flight(job, layout, rank)
    phases = [(1.0, in_flight)]  # The share of the gradients that exists, and the saved layers.
    if finished or (accumulates and in_flight == micro_batches * rank.layers):
        # The gradients come only as the activations go.
        phases = [
            (0, in_flight),
            (1 / layout.interleave, in_flight - stage_layers),
            (1, (micro_batches - 1) * stage_layers),
        ]
    moments = []
    for share, layers in phases:
        released = finished * gathered if zero < 3 and share == 1 else 0
        phase = state._replace(weights=state.weights - released, gradients=share * state.gradients)
        moments += _in_backward(job, layout, rank, phase, in_transit, layers)

    # The gradients of the embedding and the head are made last, and then reduced.
    still_gathered = gathered if accumulates else min(gathered, size * ends)
    still_gathered -= min(still_gathered, gradients) * finished
    making_ends = state._replace(
        weights=4 * owned + still_gathered,
        gradients=gradients if accumulates else gradients * (1 - ends / held),
        buffers=received + size * (ends + embedding) + reducing * layer,
    )
    reducing_ends = state._replace(
        weights=4 * owned + (still_gathered if accumulates and zero < 3 else 0),
        gradients=gradients,
        buffers=received + (size + reducing) * max(ends, layer),
    )
    return [*moments, making_ends, reducing_ends]


def lm_memory_of(job: TrainingJob, layout: ParallelLayout, rank: Rank) -> Memory:
    """Return a rank's memory at the fullest moment of a step."""
    moments = _fsdp_moments if uses_fsdp(job, layout) else _whole_moments
    return max(moments(job, layout, rank), key=sum)
