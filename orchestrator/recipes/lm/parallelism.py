"""How the transformer splits over ranks."""

from typing import Any

from torch import nn

from ...training.parallel.declaration import Parallelism
from .options import Shape

MAX_PARAMETERS_DRAWN_ON_CPU = 10**9
"""A split model of up to this size starts with its constructor's weights, as a whole one does."""


def _reset(module: nn.Module) -> None:
    module.reset_parameters()  # type: ignore[operator]


def _tensor_plan(shape: Shape) -> dict[str, Any]:
    """Return Megatron's plan: attention and MLP split by columns, then rows; norms by sequence."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
    )

    from ...training.parallel.styles import SlicedParallel

    def gather_sequence(other_inputs: int) -> PrepareModuleInput:
        rest: list[Any] = [None] * other_inputs
        return PrepareModuleInput(
            input_layouts=(Shard(1), *rest), desired_input_layouts=(Replicate(), *rest)
        )

    plan: dict[str, Any] = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.attention_norm": SequenceParallel(),
        "blocks.*.attention": gather_sequence(other_inputs=2),
        **{f"blocks.*.attention.{name}": ColwiseParallel() for name in ("query", "key", "value")},
        "blocks.*.attention.out": RowwiseParallel(output_layouts=Shard(1)),
        "blocks.*.mlp_norm": SequenceParallel(),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(
            input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False
        ),
    }
    if shape.experts:
        return plan | {
            "blocks.*.mlp": SlicedParallel({"experts.gate": 1, "experts.up": 1, "experts.down": 2})
        }
    return plan | {
        "blocks.*.mlp": gather_sequence(other_inputs=0),
        **{f"blocks.*.mlp.{name}": ColwiseParallel() for name in ("gate", "up")},
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
    }


def parallelism_of(shape: Shape, with_tensor_plan: bool = True) -> Parallelism:
    """Declare how the transformer splits. The tensor plan is optional, since it imports slowly."""
    per_layer = shape.dim * (4 * shape.dim + 3 * shape.hidden * (shape.experts or 1))
    parameters = shape.layers * per_layer + 2 * shape.vocab * shape.dim
    return Parallelism(
        initialize=_reset,
        as_constructed=parameters <= MAX_PARAMETERS_DRAWN_ON_CPU,
        blocks="blocks",
        before=["embedding"],
        after=["norm", "head"],
        tensor=_tensor_plan(shape) if with_tensor_plan else {},
        attention=["blocks.*.attention.attend"],
        experts=["blocks.*.mlp.experts"] if shape.experts else [],
    )
