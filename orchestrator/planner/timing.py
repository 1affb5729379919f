"""A step's time, by part. The pipeline's bubble is that of Narayanan et al. (arXiv 2104.04473).

A kernel takes the time of its arithmetic plus that of its traffic to memory. A collective is a ring.
"""

import math
from typing import NamedTuple

from .constants import EXPOSED, HOP_SECONDS, HOST_SECONDS, LAUNCH_SECONDS, SPEEDS, Speeds
from .job import Job, Layout, Rank
from .memory import saved_by_layer, shard_of

FLOAT32_SLOWDOWN = 16
"""torch doesn't use tensor cores for float32 products."""
LOGIT_TRAFFIC = 16
"""Bytes for each logit: it is read and written once each way, in float32."""
UPDATE_TRAFFIC = 34
"""Bytes for each parameter: its master copy and moments are read and written, its gradient is read twice, for the norm
too, and its copy is written."""


class Time(NamedTuple):
    """In seconds, for the slowest GPU. Communication counts as far as computation doesn't hide it."""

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


class _Work(NamedTuple):
    """Of one micro-batch."""

    compute: float
    tp: float = 0
    cp: float = 0
    ep: float = 0


class _Clock:
    def __init__(self, job: Job, layout: Layout, speeds: Speeds) -> None:
        self.job, self.layout, self.speeds = job, layout, speeds
        gpu = job.cluster.gpu
        self.rate = (
            (gpu.sustained_tflops or 0.8 * gpu.tflops)
            * 1e12
            / (FLOAT32_SLOWDOWN if job.precision == "fp32" else 1)
        )
        self.bandwidth = gpu.memory_gb_per_s * 1e9
        self.inside = job.cluster.inside.gb_per_s * 1e9
        self.between = job.cluster.between.gb_per_s * 1e9
        self.tokens, self.size = layout.micro_tokens(job), job.number_bytes
        self.backward = 1 if job.lora_rank else 2
        """Matrix products in the backward pass, for each in the forward."""

    def _on_a_node(self, ranks: int, stride: int) -> int:
        """How many of a group share a node, if its members are `stride` ranks apart."""
        return min(ranks, max(1, self.job.cluster.per_node // stride))

    def gather(
        self, size: float, ranks: int, stride: int, messages: float = 1, tree: bool = False
    ) -> float:
        """An all-gather or a reduce-scatter of `size` bytes in all, or with `tree`, half of an all-reduce.

        It takes a phase inside the nodes, and one between them, in which each member has a link of its own.
        """
        together = self._on_a_node(ranks, stride)
        if together == ranks:
            return size * (ranks - 1) / ranks / self.inside
        hops = together + math.log2(ranks / together) if tree else ranks
        near, far = (
            (together - 1) / together / self.inside,
            (1 / together - 1 / ranks) / self.between,
        )
        return size * (near + far) + messages * hops * HOP_SECONDS

    def exchange(self, size: float, ranks: int, stride: int) -> float:
        """An all-to-all of `size` bytes from each rank."""
        together = self._on_a_node(ranks, stride)
        near, far = (together - 1) / self.inside, (ranks - together) / self.between
        return size / ranks * max(near, far) + HOP_SECONDS * (together < ranks)

    def overlapped(self, communication: float, computation: float) -> float:
        """What the communication adds."""
        hidden = min(communication, computation)
        return communication - hidden + EXPOSED * hidden

    def _product(
        self, rows: float, inputs: float, outputs: float, matrices: float = 1, fp8: bool = False
    ) -> float:
        moved = self.size * (rows * (inputs + outputs) + matrices * inputs * outputs)
        arithmetic = 2 * rows * inputs * outputs / (self.rate * self.speeds.matmul)
        return (
            arithmetic / (1 + fp8) + moved / self.bandwidth
        )  # What fp8 spares in traffic, its casts take.

    def _plain_attention(self) -> float:
        """Two products for each head and sample, with every score written out, and a softmax and dropout between."""
        job, model = self.job, self.job.model
        heads = (
            model.attentions
            * self.layout.micro_batch
            * model.heads
            / (self.layout.tp * self.layout.cp)
        )
        softmax = 4 * self.size * job.seq_len**2 / self.bandwidth
        return heads * (2 * self._product(job.seq_len, model.head_dim, job.seq_len) + softmax)

    def layer(self) -> _Work:
        job, layout, model, tokens = self.job, self.layout, self.job.model, self.tokens
        tp, hidden, fp8 = layout.tp, model.hidden, job.precision == "fp8"
        queries, keys = model.query_size / tp, max(model.key_size / tp, model.head_dim)
        into = self._product(tokens, hidden, queries + 2 * keys, fp8=fp8) * model.attentions
        out = self._product(tokens, queries, hidden, fp8=fp8) * model.attentions
        rows, matrices = tokens * model.active_ffn / model.ffn, max(1, model.experts / layout.ep)
        up = self._product(rows, hidden, (1 + model.gated) * model.ffn / tp, matrices, fp8)
        products = into + out + up + self._product(rows, model.ffn / tp, hidden, matrices, fp8)
        every_second = into * keys / (queries + 2 * keys) + out + model.gated * up / 2
        attention = (
            tokens * model.attention_flops(job.seq_len) / tp / (self.rate * self.speeds.attention)
        )
        if not job.flash_attention:
            attention = self._plain_attention()
        elementwise = (
            tokens * saved_by_layer(job, layout).none * self.speeds.passes / self.bandwidth
        )
        again, partly = layout.recompute == "full", layout.recompute != "none"
        # Flash attention's backward pass takes 2.5 times its forward, since it computes the scores again.
        on_gpu = (
            products * (1 + self.backward + again + job.paired)
            + attention * (3 + job.flash_attention / 2 + again + job.paired)
            + elementwise * (1 + partly / 3)
        )
        on_gpu += every_second * (layout.recompute == "selective")
        collectives = (
            8 * (tp > 1)
            + 8 * (layout.cp > 1)
            + 6 * (layout.ep > 1)
            + (0, 0, 1, 3)[layout.zero(job)]
        )
        on_host = (HOST_SECONDS + collectives * LAUNCH_SECONDS) * (1 + partly / 3)
        passes, stream = 2 + again, self.size * tokens * hidden
        gathered = (
            0.5 if fp8 else 1
        )  # What is gathered for a product travels in fp8, and what is summed doesn't.
        of_tp = (1 + gathered) * (2 + partly) * (1 + model.attentions) * self.gather(stream, tp, 1)
        heads = (
            self.size
            * tokens
            * 2
            * (queries + max(keys, layout.cp * model.head_dim))
            * model.attentions
        )
        of_cp = passes * self.exchange(heads, layout.cp, tp * layout.ep)
        of_ep = 2 * passes * self.exchange(stream * model.active_experts, layout.ep, tp)
        return _Work(max(on_gpu, on_host - of_tp - of_cp - of_ep), of_tp, of_cp, of_ep)

    def head(self) -> float:
        model = self.job.model
        logits = model.vocab / self.layout.tp
        product = self._product(self.tokens, model.hidden, logits)
        return (
            product * (1 + self.backward + self.job.paired)
            + self.tokens * logits * LOGIT_TRAFFIC / self.bandwidth
        )

    def passing_on(self) -> float:
        """A micro-batch's activations to the next stage, and their gradients back, for each of a rank's stages."""
        layout = self.layout
        size = self.size * self.tokens * self.job.model.hidden / layout.tp
        is_near = self.job.cluster.gpus <= self.job.cluster.per_node
        each = size / self.inside if is_near else size / self.between + HOP_SECONDS
        return 2 * layout.interleave * each * (layout.pp > 1)

    def data_parallel(self, rank: Rank, micro_batch: float) -> float:
        """Weights travel as they are computed with, and gradients in float32."""
        job, layout = self.job, self.layout
        ranks, parts = layout.dp * layout.cp, layout.micro_batches(job)
        trained = rank.adapters / rank.parameters if job.lora_rank else 1

        zero = layout.zero(job)
        # ZeRO-3 sends a layer as one message, and the others each matrix by itself.
        messages = rank.layers * (1 if zero == 3 else 6 + job.model.gated)

        def gather(size: float) -> float:
            dense = self.gather(size * rank.dense, ranks, layout.tp, messages, not zero)
            experts = self.gather(
                size * rank.experts,
                ranks // layout.ep,
                layout.tp * layout.ep,
                rank.layers,
                not zero,
            )
            return dense + experts * bool(rank.experts)

        reduce, forward, backward = gather(4 * trained), micro_batch / 3, micro_batch * 2 / 3
        if zero == 3:
            weights = gather(self.size)
            return parts * (
                self.overlapped(weights, forward) + self.overlapped(weights + reduce, backward)
            )
        if zero == 0:
            return self.overlapped(2 * reduce, backward)
        reductions = parts if zero == 2 else 1
        return reductions * self.overlapped(reduce, backward) + gather(self.size * trained)


def time_of(job: Job, layout: Layout, ranks: list[Rank], speeds: Speeds = SPEEDS) -> Time:
    clock = _Clock(job, layout, speeds)
    layer, head, parts = clock.layer(), clock.head(), layout.micro_batches(job)
    slowest = max(ranks, key=lambda rank: rank.layers * sum(layer) + rank.is_last * head)
    micro_batch, passing = slowest.layers * sum(layer) + slowest.is_last * head, clock.passing_on()
    others = job.model.depth * sum(layer) + head - micro_batch + (layout.pp - 1) * passing
    fullest = max(ranks, key=lambda rank: rank.parameters)
    updated = shard_of(layout, fullest) if layout.zero(job) else fullest.parameters
    updated *= fullest.adapters / fullest.parameters if job.lora_rank else 1
    return Time(
        compute=parts * (slowest.layers * layer.compute + slowest.is_last * head),
        tp=parts * slowest.layers * layer.tp,
        cp=parts * slowest.layers * layer.cp,
        ep=parts * slowest.layers * layer.ep,
        pp=parts * passing,
        bubble=max(0, others) / layout.interleave,
        dp=clock.data_parallel(fullest, micro_batch),
        optimizer=updated * UPDATE_TRAFFIC / clock.bandwidth,
    )
