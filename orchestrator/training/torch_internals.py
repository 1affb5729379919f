"""The private names of torch that parallelism takes. Each layout's test fails if one of them moves."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd as all_to_all
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "all_to_all",
    "combined",
    "flattened",
    "own_parameters",
    "sharded_over",
    "tree_leaves",
    "tree_map_only",
    "wrap_call",
]


def flattened(mesh: DeviceMesh, name: str) -> DeviceMesh:
    return mesh._flatten(name)


def combined(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def sharded_over(mesh: DeviceMesh) -> Callable[[int], Any]:
    """From a dimension to what FSDP's `shard_placement_fn` returns for a parameter on this mesh."""
    about: Any = _get_mesh_info(mesh)
    return lambda dim: ShardPlacementResult(Shard(dim), about)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table, which also takes tensors that are no parameters."""
    return module._parameters


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Calls of the module go to `wrapper`, which first gets what would have run: the module with its hooks."""
    call = module._compiled_call_impl or module._call_impl
    module._compiled_call_impl = lambda *args, **kwargs: wrapper(call, *args, **kwargs)
