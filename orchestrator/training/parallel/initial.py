"""Initial weights that don't depend on the layout, made without ever holding more than one module whole."""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import UsageError
from ..randomness import derive, preserved_rng, seed_all
from ..weights import CPU, local_shard
from .declaration import Parallelism


def _own(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(recurse=False)),
        **dict(module.named_buffers(recurse=False)),
    }


def require_registered(model: nn.Module) -> None:
    """For a model on the meta device."""
    for name, module in model.named_modules():
        if key := next(
            (
                key
                for key, one in vars(module).items()
                if isinstance(one, torch.Tensor) and one.is_meta
            ),
            None,
        ):
            raise UsageError(
                f"The model's {f'{name}.{key}'.lstrip('.')} is a plain tensor, which has no values in a split model. "
                "Make it a buffer with register_buffer, and set it in the `initialize` of declare_parallelism()."
            )


def outline_of(model: nn.Module) -> nn.Module:
    """A copy whose tensors are on the meta device."""
    twins: dict[int, torch.Tensor] = {id(one): one.to("meta", copy=True) for one in model.buffers()}
    twins |= {
        id(one): nn.Parameter(one.detach().to("meta"), one.requires_grad)
        for one in model.parameters()
    }
    return copy.deepcopy(model, twins)


def _initialized(
    module: nn.Module, declared: Parallelism, device: torch.device, blank: int
) -> dict[str, torch.Tensor]:
    """What is missed is NaN, or where the type has none, `blank`."""
    module.to_empty(device=device, recurse=False)
    for tensor in _own(module).values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else blank)
    declared.initialize(module)
    return _own(module)


def _values(
    module: nn.Module, name: str, declared: Parallelism, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    twins = {}
    if exact := [key for key, one in _own(module).items() if not one.is_floating_point()]:
        with preserved_rng(device):
            twins = {
                key: one.clone()
                for key, one in _initialized(module, declared, device, 1).items()
                if key in exact
            }
    for own, tensor in _initialized(module, declared, device, 0).items():
        key = f"{name}.{own}".lstrip(".")
        if tensor.isnan().any() or (own in twins and not tensor.equal(twins[own])):
            raise UsageError(
                f"The `initialize` of declare_parallelism() doesn't set {key}, of a {type(module).__name__}. It must "
                "set each parameter and buffer, since a split model's constructor computes nothing."
            )
        yield key, tensor
    module.to_empty(device="meta", recurse=False)


@torch.no_grad()
def initialize(
    model: nn.Module, outline: nn.Module, declared: Parallelism, seed: int, device: torch.device
) -> None:
    """Fill whatever parts `model` has of `outline`, which is used up."""
    held = dict(
        [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(remove_duplicate=False),
        ]
    )
    with preserved_rng(device):
        seed_all(seed)
        for name, module in outline.named_modules():
            if not (own := _own(module)):
                continue
            if not declared.as_constructed:
                if held.keys().isdisjoint(f"{name}.{key}".lstrip(".") for key in own):
                    continue
                seed_all(derive(seed, "weights", name), device)
            for key, value in _values(
                module, name, declared, CPU if declared.as_constructed else device
            ):
                if isinstance(target := held.get(key), DTensor):
                    value = distribute_tensor(
                        value, target.device_mesh, target.placements, src_data_rank=None
                    )
                if target is not None:
                    local_shard(target).copy_(local_shard(value))
