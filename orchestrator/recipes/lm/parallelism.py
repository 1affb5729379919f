"""How the transformer splits over ranks."""

from typing import Any

from torch import nn

from ...training.parallel.declaration import Parallelism
from .options import Shape

QUICKLY_DRAWN = 10**9
"""Up to this many parameters, a model's initial weights are its constructor's. A larger one's are drawn on its GPUs."""


def _reset(module: nn.Module) -> None:
    module.reset_parameters()  # type: ignore[operator]


def _tensor_plan(shape: Shape) -> dict[str, Any]:
    """Megatron's: attention and the MLP are split by columns and then rows, and what lies between by sequence."""
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        PrepareModuleInput,
        RowwiseParallel,
        SequenceParallel,
    )

    from ...training.parallel.styles import SlicedParallel

    def gathering(others: int) -> PrepareModuleInput:
        rest: list[Any] = [None] * others
        return PrepareModuleInput(
            input_layouts=(Shard(1), *rest), desired_input_layouts=(Replicate(), *rest)
        )

    plan: dict[str, Any] = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.attention_norm": SequenceParallel(),
        "blocks.*.attention": gathering(2),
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
        "blocks.*.mlp": gathering(0),
        **{f"blocks.*.mlp.{name}": ColwiseParallel() for name in ("gate", "up")},
        "blocks.*.mlp.down": RowwiseParallel(output_layouts=Shard(1)),
    }


def parallelism_of(shape: Shape, with_tensor_plan: bool = True) -> Parallelism:
    """Without `with_tensor_plan`, torch's tensor parallelism isn't imported."""
    each_layer = shape.dim * (4 * shape.dim + 3 * shape.hidden * (shape.experts or 1))
    return Parallelism(
        initialize=_reset,
        as_constructed=shape.layers * each_layer + 2 * shape.vocab * shape.dim <= QUICKLY_DRAWN,
        blocks="blocks",
        before=["embedding"],
        after=["norm", "head"],
        tensor=_tensor_plan(shape) if with_tensor_plan else {},
        attention=["blocks.*.attention.attend"],
        experts=["blocks.*.mlp.experts"] if shape.experts else [],
    )
