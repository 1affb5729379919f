"""A step's time, by part. The pipeline's bubble is that of Narayanan et al. (arXiv 2104.04473).

A kernel takes the time of its arithmetic plus that of its memory traffic. A collective is a ring.
"""

import math
from functools import partial
from typing import NamedTuple

from .constants import EXPOSED, HOP_SECONDS, HOST_SECONDS, LAUNCH_SECONDS, SPEEDS, Speeds
from .job import ParallelLayout, Rank, TrainingJob
from .memory import saved_by_layer, shard_of

FLOAT32_SLOWDOWN = 16
"""torch doesn't use tensor cores for float32 products."""
LOGIT_TRAFFIC = 16
"""The bytes moved for each logit: it is read and written once each way, in float32."""
UPDATE_TRAFFIC = 34
"""The bytes that the optimizer moves for each parameter.

It reads and writes the master copy and the moments, reads the gradient twice, and writes a copy.
"""


class Time(NamedTuple):
    """The parts of the slowest GPU's step, in seconds. Hidden communication is left out."""

    compute: float
    tp: float
    cp: float
    ep: float
    pp: float
    bubble: float
    dp: float
    optimizer: float
    allocator: float = 0
    """Freeing its cache and asking for memory again, on a GPU that is nearly full."""


class _LayerTime(NamedTuple):
    """The seconds that one layer takes for one micro-batch, forward and backward."""

    compute: float
    tp: float = 0
    cp: float = 0
    ep: float = 0


class _Clock:
    """Times the operations of one job under one layout. Its methods return seconds."""

    def __init__(self, job: TrainingJob, layout: ParallelLayout, speeds: Speeds) -> None:
        self.job = job
        self.layout = layout
        self.speeds = speeds
        gpu = job.cluster.gpu
        self.rate = (gpu.sustained_tflops or 0.8 * gpu.tflops) * 1e12
        if job.precision == "fp32":
            self.rate /= FLOAT32_SLOWDOWN
        self.bandwidth = gpu.memory_gb_per_s * 1e9
        self.inside = job.cluster.inside.gb_per_s * 1e9
        self.between = job.cluster.between.gb_per_s * 1e9
        self.tokens = layout.micro_tokens(job)
        self.size = job.number_bytes
        self.backward = 1 if job.lora_rank else 2
        """Matrix products in the backward pass, for each in the forward."""
        self.recomputing = 1 if layout.recompute == "none" else 1 + 1 / 3
        """The factor on light work, of which recomputation repeats the forward third."""
        self.queries = job.model.query_size / layout.tp
        self.keys = max(job.model.key_size / layout.tp, job.model.head_dim)

    def _on_a_node(self, ranks: int, stride: int) -> int:
        """Return how many ranks of a group share a node, if they are `stride` apart."""
        return min(ranks, max(1, self.job.cluster.per_node // stride))

    def gather(
        self, size: float, ranks: int, stride: int, messages: float = 1, tree: bool = False
    ) -> float:
        """Time an all-gather or a reduce-scatter of `size` bytes, or half a `tree` all-reduce.

        It takes a phase inside the nodes, and one between them, where each rank has its own link.
        """
        together = self._on_a_node(ranks, stride)
        if together == ranks:
            return size * (ranks - 1) / ranks / self.inside
        hops = together + math.log2(ranks / together) if tree else ranks
        near = (together - 1) / together / self.inside
        far = (1 / together - 1 / ranks) / self.between
        return size * (near + far) + messages * hops * HOP_SECONDS

    def exchange(self, size: float, ranks: int, stride: int) -> float:
        """Time an all-to-all of `size` bytes from each rank."""
        together = self._on_a_node(ranks, stride)
        near = (together - 1) / self.inside
        far = (ranks - together) / self.between
        latency = HOP_SECONDS if together < ranks else 0
        return size / ranks * max(near, far) + latency

    def overlapped(self, communication: float, computation: float) -> float:
        """Return what communication adds to the computation that it overlaps."""
        hidden = min(communication, computation)
        return communication - hidden + EXPOSED * hidden

    def _product(
        self, rows: float, inputs: float, outputs: float, matrices: float = 1, fp8: bool = False
    ) -> float:
        """Time a matrix product, whose rows may be spread over several experts' `matrices`."""
        moved = self.size * (rows * (inputs + outputs) + matrices * inputs * outputs)
        arithmetic = 2 * rows * inputs * outputs / (self.rate * self.speeds.matmul)
        if fp8:  # What it spares in traffic, its casts take.
            arithmetic /= 2
        return arithmetic + moved / self.bandwidth

    def _plain_attention(self) -> float:
        """Time attention that writes every score out, with a softmax and dropout."""
        job, model, layout = self.job, self.job.model, self.layout
        heads = model.attentions * layout.micro_batch * model.heads / (layout.tp * layout.cp)
        softmax = 4 * self.size * job.seq_len**2 / self.bandwidth
        return heads * (2 * self._product(job.seq_len, model.head_dim, job.seq_len) + softmax)

    def _layer_on_gpu(self) -> float:
        """Time a layer's kernels: its matrix products, its attention and the elementwise rest."""
        job, layout, model, tokens = self.job, self.layout, self.job.model, self.tokens
        tp, hidden = layout.tp, model.hidden
        product = partial(self._product, fp8=job.precision == "fp8")
        qkv = product(tokens, hidden, self.queries + 2 * self.keys) * model.attentions
        out = product(tokens, self.queries, hidden) * model.attentions
        rows = tokens * model.active_ffn / model.ffn
        matrices = max(1, model.experts / layout.ep)
        up = product(rows, hidden, (1 + model.gated) * model.ffn / tp, matrices)
        down = product(rows, model.ffn / tp, hidden, matrices)
        if job.flash_attention:
            flops = tokens * model.attention_flops(job.seq_len) / tp
            attention = flops / (self.rate * self.speeds.attention)
            attention_passes = 3.5  # Its backward pass computes the scores again.
        else:
            attention = self._plain_attention()
            attention_passes = 3
        saved = tokens * saved_by_layer(job, layout).none
        elementwise = saved * self.speeds.passes / self.bandwidth
        extra_forwards = (layout.recompute == "full") + job.paired
        seconds = (
            (qkv + out + up + down) * (1 + self.backward + extra_forwards)
            + attention * (attention_passes + extra_forwards)
            + elementwise * self.recomputing
        )
        if layout.recompute == "selective":  # It computes every second product again.
            keys = qkv * self.keys / (self.queries + 2 * self.keys)
            seconds += keys + out + (up / 2 if model.gated else 0)
        return seconds

    def _layer_on_host(self) -> float:
        """Time the launching of a layer's kernels and collectives."""
        layout = self.layout
        collectives = 8 * (layout.tp > 1) + 8 * (layout.cp > 1) + 6 * (layout.ep > 1)
        collectives += (0, 0, 1, 3)[layout.zero(self.job)]
        return (HOST_SECONDS + collectives * LAUNCH_SECONDS) * self.recomputing

    def layer(self) -> _LayerTime:
        """Time one layer for one micro-batch, forward and backward."""
        layout, model = self.layout, self.job.model
        stream = self.size * self.tokens * model.hidden
        # What is gathered for a product travels in fp8, and what is summed doesn't.
        volume = 1.5 if self.job.precision == "fp8" else 2
        tp_passes = 2 if layout.recompute == "none" else 3
        tp = volume * tp_passes * (1 + model.attentions) * self.gather(stream, layout.tp, 1)
        passes = 3 if layout.recompute == "full" else 2
        width = self.queries + max(self.keys, layout.cp * model.head_dim)
        heads = self.size * self.tokens * 2 * width * model.attentions
        cp = passes * self.exchange(heads, layout.cp, layout.tp * layout.ep)
        ep = 2 * passes * self.exchange(stream * model.active_experts, layout.ep, layout.tp)
        return _LayerTime(
            max(self._layer_on_gpu(), self._layer_on_host() - tp - cp - ep), tp, cp, ep
        )

    def head(self) -> float:
        """Time the output head and the loss for one micro-batch."""
        model = self.job.model
        logits = model.vocab / self.layout.tp
        product = self._product(self.tokens, model.hidden, logits)
        loss = self.tokens * logits * LOGIT_TRAFFIC / self.bandwidth
        return product * (1 + self.backward + self.job.paired) + loss

    def passing_on(self) -> float:
        """Time a micro-batch's activations to the next stages, and their gradients back."""
        layout = self.layout
        if layout.pp == 1:
            return 0
        size = self.size * self.tokens * self.job.model.hidden / layout.tp
        is_near = self.job.cluster.gpus <= self.job.cluster.per_node
        transfer = size / self.inside if is_near else size / self.between + HOP_SECONDS
        return 2 * layout.interleave * transfer

    def data_parallel(self, rank: Rank, micro_batch: float) -> float:
        """Time a step's exchange of weights and gradients, given a micro-batch's time."""
        job, layout = self.job, self.layout
        ranks = layout.dp * layout.cp
        micro_batches = layout.micro_batches(job)
        trained = rank.adapters / rank.parameters if job.lora_rank else 1
        zero = layout.zero(job)
        # ZeRO-3 sends a layer as one message, and the others each matrix by itself.
        messages = rank.layers * (1 if zero == 3 else 6 + job.model.gated)

        def gather(size: float) -> float:
            dense = self.gather(size * rank.dense, ranks, layout.tp, messages, not zero)
            if not rank.experts:
                return dense
            group, stride = ranks // layout.ep, layout.tp * layout.ep
            return dense + self.gather(size * rank.experts, group, stride, rank.layers, not zero)

        reduce = gather(4 * trained)  # Gradients travel in float32.
        forward, backward = micro_batch / 3, micro_batch * 2 / 3
        if zero == 3:
            weights = gather(self.size)
            return micro_batches * (
                self.overlapped(weights, forward) + self.overlapped(weights + reduce, backward)
            )
        if zero == 0:
            return self.overlapped(2 * reduce, backward)
        reductions = micro_batches if zero == 2 else 1
        return reductions * self.overlapped(reduce, backward) + gather(self.size * trained)


def time_of(
    job: TrainingJob, layout: ParallelLayout, ranks: list[Rank], speeds: Speeds = SPEEDS
) -> Time:
    """Return the time of a step, in which the slowest of `ranks` sets the pace."""
    clock = _Clock(job, layout, speeds)
    layer, head, passing = clock.layer(), clock.head(), clock.passing_on()
    micro_batches = layout.micro_batches(job)

    def micro_batch_on(rank: Rank) -> float:
        return rank.layers * sum(layer) + (head if rank.is_last else 0)

    slowest = max(ranks, key=micro_batch_on)
    micro_batch = micro_batch_on(slowest)
    other_ranks = job.model.depth * sum(layer) + head - micro_batch + (layout.pp - 1) * passing
    fullest = max(ranks, key=lambda rank: rank.parameters)
    updated = shard_of(layout, fullest) if layout.zero(job) else fullest.parameters
    if job.lora_rank:
        updated *= fullest.adapters / fullest.parameters
    return Time(
        compute=micro_batches * (slowest.layers * layer.compute + (head if slowest.is_last else 0)),
        tp=micro_batches * slowest.layers * layer.tp,
        cp=micro_batches * slowest.layers * layer.cp,
        ep=micro_batches * slowest.layers * layer.ep,
        pp=micro_batches * passing,
        bubble=max(0, other_ranks) / layout.interleave,
        dp=clock.data_parallel(fullest, micro_batch),
        optimizer=updated * UPDATE_TRAFFIC / clock.bandwidth,
    )
