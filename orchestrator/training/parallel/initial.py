"""Initial weights that don't depend on the layout. Only one module at a time is held whole."""

import copy
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ...errors import UsageError
from ..randomness import derive, preserved_rng, seed_all
from ..weights import CPU, local_shard
from .declaration import Parallelism


def _direct_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's parameters and buffers, without its children's."""
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _full_name(module_name: str, key: str) -> str:
    return f"{module_name}.{key}".lstrip(".")


def require_registered(model: nn.Module) -> None:
    """Refuse a model on the meta device that has a tensor which is no parameter or buffer."""
    for name, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                raise UsageError(
                    f"The model's {_full_name(name, key)} is a plain tensor, which has no values "
                    "in a split model. Make it a buffer with register_buffer, and set it in the "
                    "`initialize` of declare_parallelism()."
                )


def meta_copy(model: nn.Module) -> nn.Module:
    """A copy of the model whose tensors are on the meta device."""
    copies = {id(buffer): buffer.to("meta", copy=True) for buffer in model.buffers()}
    for parameter in model.parameters():
        copies[id(parameter)] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
    return copy.deepcopy(model, copies)


def _run_initializer(
    module: nn.Module, declared: Parallelism, device: torch.device, blank: int
) -> dict[str, torch.Tensor]:
    """The module's tensors after `initialize`. What it misses is NaN, or else `blank`."""
    module.to_empty(device=device, recurse=False)
    for tensor in _direct_tensors(module).values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else blank)
    declared.initialize(module)
    return _direct_tensors(module)


def _initial_values(
    module: nn.Module, name: str, declared: Parallelism, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the module's initialized tensors by their full names. Refuses one that was missed."""
    # An integer has no NaN, so it counts as set if it comes out the same from another blank.
    integers = [
        key for key, item in _direct_tensors(module).items() if not item.is_floating_point()
    ]
    from_ones = {}
    if integers:
        with preserved_rng(device):
            tensors = _run_initializer(module, declared, device, blank=1)
            from_ones = {key: tensors[key].clone() for key in integers}
    for key, tensor in _run_initializer(module, declared, device, blank=0).items():
        if tensor.isnan().any() or (key in from_ones and not tensor.equal(from_ones[key])):
            raise UsageError(
                f"The `initialize` of declare_parallelism() doesn't set {_full_name(name, key)}, "
                f"of a {type(module).__name__}. It must set each parameter and buffer, since a "
                "split model's constructor computes nothing."
            )
        yield _full_name(name, key), tensor
    module.to_empty(device="meta", recurse=False)


def _copy_shard(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy this rank's part of a whole tensor into `target`."""
    if isinstance(target, DTensor):
        value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
    local_shard(target).copy_(local_shard(value))


@torch.no_grad()
def initialize(
    model: nn.Module, unsplit: nn.Module, declared: Parallelism, seed: int, device: torch.device
) -> None:
    """Fill whatever parts `model` holds. `unsplit` is a `meta_copy` of the whole model."""
    held: dict[str, torch.Tensor] = dict(model.named_buffers(remove_duplicate=False))
    held.update(model.named_parameters(remove_duplicate=False))
    draws_on = CPU if declared.as_constructed else device
    with preserved_rng(device):
        seed_all(seed)
        for name, module in unsplit.named_modules():
            keys = [_full_name(name, key) for key in _direct_tensors(module)]
            if not keys:
                continue
            if not declared.as_constructed:  # Each module has its own seed, so it can be skipped.
                if held.keys().isdisjoint(keys):
                    continue
                seed_all(derive(seed, "weights", name), device)
            for key, value in _initial_values(module, name, declared, draws_on):
                if key in held:
                    _copy_shard(held[key], value)
