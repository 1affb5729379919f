"""How single modules are split: by their weights for tp, heads for cp, and experts for ep."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from ...errors import UsageError
from ..torch_internals import all_to_all, parameter_table
from .declaration import find_modules


def _with_local_parameters(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward` with this rank's shards in place of the module's parameters."""
    table = parameter_table(module)
    sharded = {name: tensor for name, tensor in table.items() if isinstance(tensor, DTensor)}
    for name, tensor in sharded.items():
        # A replicated weight sees only this rank's terms of the sum, so its gradient is partial.
        places = [Partial() if place.is_replicate() else place for place in tensor.placements]
        table[name] = tensor.to_local(grad_placements=places)
    try:
        return forward(*args, **kwargs)
    finally:
        table.update(sharded)


def _split_parameters(module: nn.Module, split: Callable[[str, torch.Tensor], DTensor]) -> None:
    """Replace each parameter by `split(name, parameter)`. The forward pass sees only its shard."""
    for prefix, submodule in module.named_modules():
        parameters = dict(submodule.named_parameters(recurse=False))
        if parameters and not any(isinstance(value, DTensor) for value in parameters.values()):
            submodule.forward = partial(_with_local_parameters, submodule, submodule.forward)
        for name, parameter in parameters.items():
            pieces = split(f"{prefix}.{name}".lstrip("."), parameter.detach())
            submodule.register_parameter(name, nn.Parameter(pieces, parameter.requires_grad))


class SlicedParallel(ParallelStyle):
    """A tp style for a module that torch has none for, such as a mixture of experts.

    Each rank runs the module unchanged, on the whole sequence and a slice of its hidden units, and
    the results are summed.

    Args:
        dims: The dimension along which each parameter is sliced, by its name. The others are
            replicated, and must not be added to the result.
        sequence_dim: The dimension along which input and result are split. None if they are whole.
    """

    def __init__(self, dims: Mapping[str, int], sequence_dim: int | None = 1) -> None:
        self.dims = dims
        self.outside = Replicate() if sequence_dim is None else Shard(sequence_dim)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if unknown := self.dims.keys() - dict(module.named_parameters()).keys():
            raise UsageError(
                f"SlicedParallel names {min(unknown)!r}, which is no parameter of "
                f"{type(module).__name__}."
            )

        def split(name: str, tensor: torch.Tensor) -> DTensor:
            placement = Shard(self.dims[name]) if name in self.dims else Replicate()
            return distribute_tensor(tensor, device_mesh, [placement])

        def gather_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            first, *others = args
            if not isinstance(first, DTensor):
                first = DTensor.from_local(first, device_mesh, [self.outside])
            whole = first.redistribute(placements=[Replicate()])
            return whole.to_local(grad_placements=[Partial()]), *others

        def sum_results(_: nn.Module, args: Any, result: torch.Tensor) -> torch.Tensor:
            terms = DTensor.from_local(result, device_mesh, [Partial()])
            return terms.redistribute(placements=[self.outside]).to_local()

        _split_parameters(module, split)
        module.register_forward_pre_hook(gather_input)
        module.register_forward_hook(sum_results)
        return module


def split_tensors(model: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    """Apply a plan of tensor parallelism. Weights that were tied stay so."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for pattern, style in plan.items():
        for module in find_modules(model, [pattern], "tensor").values():
            parallelize_module(module, mesh, style, src_data_rank=None)
    for first, *tied in names.values():
        kept = model.get_parameter(first)
        for name in tied:
            placements = getattr(model.get_parameter(name), "placements", None)
            if placements != getattr(kept, "placements", None):
                raise UsageError(
                    f"{first} and {name} are one parameter, which `tensor` splits in two ways. "
                    "Use one."
                )
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner).register_parameter(key, kept)


def _exchange(
    tensor: torch.Tensor, scatter: int, gather: int, group: dist.ProcessGroup
) -> torch.Tensor:
    """Split the dimension `scatter` among the ranks, and join their parts of `gather`."""
    pieces = tensor.unflatten(scatter, (group.size(), -1)).movedim(scatter, 0).contiguous()
    return all_to_all(pieces, None, None, group).movedim(0, gather).flatten(gather, gather + 1)


def split_attention(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Have ranks trade their parts of the sequence for a share of the heads, around attention.

    This is DeepSpeed-Ulysses. Any kernel and mask work as they are, and causal attention costs
    each rank the same.
    """
    ranks = group.size()

    def to_heads(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        query, key, value, *others = args
        if query.shape[1] % ranks:
            raise UsageError(
                f"A rank has {query.shape[1]} attention heads, which don't divide by "
                f"parallel.cp={ranks}. Lower parallel.cp or parallel.tp."
            )
        copies = ranks // math.gcd(key.shape[1], ranks)
        if copies > 1:  # Too few key and value heads for each rank to have its own.
            key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))
        return *(_exchange(tensor, 1, 2, group) for tensor in (query, key, value)), *others

    module.register_forward_pre_hook(to_heads)
    module.register_forward_hook(lambda _, args, result: _exchange(result, 2, 1, group))


def _forward_at_experts(
    forward: Callable[..., Any],
    group: dist.ProcessGroup,
    tokens: torch.Tensor,
    counts: torch.Tensor,
) -> Any:
    """Send each token to the rank that has its expert, and bring its result back."""
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    by_rank = arriving.view(group.size(), -1)
    sent, received = torch.stack([counts.view_as(by_rank).sum(1), by_rank.sum(1)]).tolist()
    experts = torch.arange(by_rank.shape[1], device=counts.device).repeat(group.size())
    order = experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
    results = forward(all_to_all(tokens, received, sent, group)[order], by_rank.sum(0))
    return all_to_all(results[order.argsort()], sent, received, group)


def split_experts(module: nn.Module, name: str, devices: DeviceMesh) -> None:
    """Give each rank of the ep dimension an equal share of a module's experts."""
    ranks = devices["ep"].size()

    def split(key: str, tensor: torch.Tensor) -> DTensor:
        if tensor.shape[0] % ranks:
            raise UsageError(
                f"{name}.{key} has {tensor.shape[0]} experts, which don't divide by "
                f"parallel.ep={ranks}. Change one."
            )
        by_tp = tensor.placements if isinstance(tensor, DTensor) else ()
        mesh = devices["ep", "tp"] if by_tp else devices["ep"]
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return distribute_tensor(whole, mesh, [Shard(0), *by_tp], src_data_rank=None)

    _split_parameters(module, split)
    module.forward = partial(_forward_at_experts, module.forward, devices.get_group("ep"))
