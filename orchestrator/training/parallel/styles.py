"""How single modules are split: by tp, over heads for cp, and over experts for ep."""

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
from ..torch_internals import all_to_all, own_parameters
from .declaration import find


def _with_local_parameters(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A replicated weight sees only this rank's terms of the sum, so its gradient is partial."""
    split = {name: one for name, one in own_parameters(module).items() if isinstance(one, DTensor)}
    for name, one in split.items():
        places = [Partial() if place.is_replicate() else place for place in one.placements]
        own_parameters(module)[name] = one.to_local(grad_placements=places)
    try:
        return forward(*args, **kwargs)
    finally:
        own_parameters(module).update(split)


def _split_parameters(module: nn.Module, split: Callable[[str, torch.Tensor], DTensor]) -> None:
    for prefix, part in module.named_modules():
        own = dict(part.named_parameters(recurse=False))
        if own and not any(isinstance(one, DTensor) for one in own.values()):
            part.forward = partial(_with_local_parameters, part, part.forward)
        for name, one in own.items():
            pieces = split(f"{prefix}.{name}".lstrip("."), one.detach())
            part.register_parameter(name, nn.Parameter(pieces, one.requires_grad))


class SlicedParallel(ParallelStyle):
    """For a module that torch has no style for, such as a mixture of experts. Each rank runs it unchanged, on the whole
    sequence and a slice of its hidden units, and the results are summed.

    `dims` gives the dimension along which each parameter is sliced. The others are replicated, and must not be added
    to the result. The input and the result are split along `sequence_dim`, or whole if that is None.
    """

    def __init__(self, dims: Mapping[str, int], sequence_dim: int | None = 1) -> None:
        self.dims, self.outside = dims, Replicate() if sequence_dim is None else Shard(sequence_dim)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if unknown := self.dims.keys() - dict(module.named_parameters()).keys():
            raise UsageError(
                f"SlicedParallel names {min(unknown)!r}, which is no parameter of {type(module).__name__}."
            )

        def split(name: str, tensor: torch.Tensor) -> DTensor:
            return distribute_tensor(
                tensor, device_mesh, [Shard(self.dims[name]) if name in self.dims else Replicate()]
            )

        def gather(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            given = (
                args[0]
                if isinstance(args[0], DTensor)
                else DTensor.from_local(args[0], device_mesh, [self.outside])
            )
            return given.redistribute(placements=[Replicate()]).to_local(
                grad_placements=[Partial()]
            ), *args[1:]

        def reduce(_: nn.Module, args: Any, result: torch.Tensor) -> torch.Tensor:
            terms = DTensor.from_local(result, device_mesh, [Partial()])
            return terms.redistribute(placements=[self.outside]).to_local()

        _split_parameters(module, split)
        module.register_forward_pre_hook(gather)
        module.register_forward_hook(reduce)
        return module


def split_tensors(model: nn.Module, plan: Mapping[str, Any], mesh: DeviceMesh) -> None:
    """Weights that were tied stay so."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    for pattern, style in plan.items():
        for module in find(model, [pattern], "tensor").values():
            parallelize_module(module, mesh, style, src_data_rank=None)
    for first, *others in names.values():
        kept = model.get_parameter(first)
        for name in others:
            if getattr(model.get_parameter(name), "placements", None) != getattr(
                kept, "placements", None
            ):
                raise UsageError(
                    f"{first} and {name} are one parameter, which `tensor` splits in two ways. Use one."
                )
            owner, _, key = name.rpartition(".")
            model.get_submodule(owner).register_parameter(key, kept)


def _exchange(
    tensor: torch.Tensor, scatter: int, gather: int, group: dist.ProcessGroup
) -> torch.Tensor:
    """From a part along `gather` and all along `scatter` to the reverse."""
    pieces = tensor.unflatten(scatter, (group.size(), -1)).movedim(scatter, 0).contiguous()
    return all_to_all(pieces, None, None, group).movedim(0, gather).flatten(gather, gather + 1)


def split_attention(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Around attention, ranks trade their parts of the sequence for a share of the heads (DeepSpeed-Ulysses).

    Any attention kernel and mask then work as they are, and causal attention costs each rank the same.
    """
    ranks = group.size()

    def to_heads(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        query, *pair = args[:3]
        if query.shape[1] % ranks:
            raise UsageError(
                f"A rank has {query.shape[1]} attention heads, which don't divide by parallel.cp={ranks}. "
                "Lower parallel.cp or parallel.tp."
            )
        if (copies := ranks // math.gcd(pair[0].shape[1], ranks)) > 1:
            pair = [one.repeat_interleave(copies, dim=1) for one in pair]
        return *(_exchange(one, 1, 2, group) for one in (query, *pair)), *args[3:]

    module.register_forward_pre_hook(to_heads)
    module.register_forward_hook(lambda _, args, result: _exchange(result, 2, 1, group))


def _at_experts(
    forward: Callable[..., Any],
    group: dist.ProcessGroup,
    tokens: torch.Tensor,
    counts: torch.Tensor,
) -> Any:
    """Each token travels to the rank that has its expert, and its result travels back."""
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    by_rank = arriving.view(group.size(), -1)
    sent, received = torch.stack([counts.view_as(by_rank).sum(1), by_rank.sum(1)]).tolist()
    experts = torch.arange(by_rank.shape[1], device=counts.device).repeat(group.size())
    order = experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
    results = forward(all_to_all(tokens, received, sent, group)[order], by_rank.sum(0))
    return all_to_all(results[order.argsort()], sent, received, group)


def split_experts(module: nn.Module, name: str, devices: DeviceMesh) -> None:
    ranks = devices["ep"].size()

    def split(key: str, tensor: torch.Tensor) -> DTensor:
        if tensor.shape[0] % ranks:
            raise UsageError(
                f"{name}.{key} has {tensor.shape[0]} experts, which don't divide by parallel.ep={ranks}. Change one."
            )
        mesh, places = (
            (devices["ep", "tp"], tensor.placements)
            if isinstance(tensor, DTensor)
            else (devices["ep"], ())
        )
        outline = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return distribute_tensor(outline, mesh, [Shard(0), *places], src_data_rank=None)

    _split_parameters(module, split)
    module.forward = partial(_at_experts, module.forward, devices.get_group("ep"))
