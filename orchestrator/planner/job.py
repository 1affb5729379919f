"""What is planned: a training job, its layouts, and what a pipeline rank holds under one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..config.layout import Parallel, Recompute, stage_layers
from ..errors import UsageError
from .hardware import GpuCluster
from .models import Model

Sharding = Literal["none", "zero1", "zero2", "zero3"]
Precision = Literal["bf16", "fp8", "fp32"]
TrainerKind = Literal["generic", "lm"]
SHARDINGS: tuple[Sharding, ...] = ("none", "zero1", "zero2", "zero3")
RECOMPUTATIONS: tuple[Recompute, ...] = ("none", "selective", "full")
LORA_RANK = 16


@dataclass(frozen=True)
class TrainingJob:
    """A model to train on some GPUs, with its batch and what its trainer does.

    A grid of trials stores these fields by name.
    """

    model: Model
    cluster: GpuCluster
    seq_len: int
    global_batch: int
    precision: Precision = "bf16"
    lora_rank: int = 0
    """0 trains all weights."""
    trainer: TrainerKind = "generic"
    """`generic` is the likes of Megatron, torchtitan and Nanotron. `lm` is orch's recipe."""
    ema: bool = False
    flash_attention: bool = True
    sequence_parallel: bool = True
    fused: bool = False
    """The loss and the gated activation are one kernel each, and keep less."""
    paired: bool = False
    """As in DPO, a sample is two sequences, which a frozen reference model also reads."""

    def check(self) -> None:
        """Refuse a precision or LoRA that the GPU or the trainer doesn't have."""
        if self.precision == "fp8" and not self.cluster.gpu.fp8:
            raise UsageError(
                f"The GPU {self.cluster.name} has no fp8. Choose another, or --precision bf16."
            )
        if self.trainer == "lm" and (self.lora_rank or self.precision == "fp8"):
            raise UsageError(
                f"The lm recipe doesn't train {'with LoRA' if self.lora_rank else 'in fp8'}. Leave "
                "that out, or plan for another trainer: solver=sft for LoRA, or --trainer generic."
            )

    @property
    def tokens(self) -> int:
        """The tokens in a step."""
        return self.seq_len * self.global_batch * (1 + self.paired)

    @property
    def number_bytes(self) -> int:
        """The size of an activation, and of a weight as it is computed with."""
        return 4 if self.precision == "fp32" else 2

    @property
    def flops(self) -> float:
        """The FLOPs of a step."""
        return self.tokens * self.model.flops(self.seq_len, frozen=bool(self.lora_rank))


class ParallelLayout(NamedTuple):
    """How a job is spread over its GPUs: tp x pp x cp x dp is their number, and ep divides dp."""

    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    dp: int = 1
    micro_batch: int = 1
    sharding: Sharding = "none"
    recompute: Recompute = "none"
    interleave: int = 1

    @property
    def parallel(self) -> Parallel:
        return Parallel(
            self.tp, self.pp, self.cp, self.ep, self.interleave, self.micro_batch, self.recompute
        )

    def describe(self) -> str:
        """Return the layout as `name=value` words, without the degrees that are 1."""
        shown = {
            name: value
            for name, value in self._asdict().items()
            if value != 1 or name == "micro_batch"
        }
        return " ".join(f"{name}={value}" for name, value in shown.items())

    def zero(self, job: TrainingJob) -> int:
        """Return the ZeRO stage that takes effect.

        Other trainers' pipelines keep weights and gradients whole during a step.
        """
        stage = SHARDINGS.index(self.sharding) if self.dp * self.cp > 1 else 0
        return min(stage, 1) if self.pp > 1 and job.trainer == "generic" else stage

    def micro_batches(self, job: TrainingJob) -> int:
        """Return how many micro-batches a data-parallel rank has in a step."""
        return job.global_batch // (self.dp * self.micro_batch)

    def micro_tokens(self, job: TrainingJob) -> float:
        """Return the tokens of a micro-batch on one rank of `cp`."""
        return self.micro_batch * job.seq_len * (1 + job.paired) / self.cp


class Rank(NamedTuple):
    """A pipeline rank, and the parameters that each of its GPUs computes with."""

    number: int
    layers: int
    is_last: bool
    dense: float
    experts: float
    ends: float
    """The part of `dense` that is the embedding and the head."""
    adapters: float

    @property
    def parameters(self) -> float:
        return self.dense + self.experts

    @property
    def each_layer(self) -> float:
        """The parameters of one of its layers."""
        return (self.parameters - self.ends) / self.layers


def ranks_of(job: TrainingJob, layout: ParallelLayout) -> list[Rank]:
    """Return the pipeline ranks that may be the fullest or the slowest.

    Those are the first, the last, and the first that has the most layers.
    """
    model, tp, pp = job.model, layout.tp, layout.pp
    head_in_layers = model.head_parameters / model.layer_parameters
    stages = stage_layers(model.depth, pp, layout.interleave, head_in_layers)
    layers = [sum(stages[number::pp]) for number in range(pp)]
    if job.trainer == "generic":  # How it deals the layers out is not known, so assume the worst.
        layers[0] = max(layers)
    copied_keys = model.attentions * 2 * model.hidden * model.head_dim * max(0, tp - model.kv_heads)
    dense = (model.layer_parameters - model.expert_parameters + copied_keys) / tp
    experts = model.expert_parameters / (tp * layout.ep)
    adapters = model.adapter_parameters(job.lora_rank) / (tp * layout.ep)
    ranks = []
    for number in sorted({0, layers.index(max(layers)), pp - 1}):
        is_last = number == pp - 1
        held = layers[number]
        embedding = model.embedding_parameters if number == 0 else 0
        head = model.head_parameters if is_last and (pp > 1 or not model.tied) else 0
        ends = (embedding + head) / tp
        ranks.append(
            Rank(number, held, is_last, held * dense + ends, held * experts, ends, held * adapters)
        )
    return ranks
