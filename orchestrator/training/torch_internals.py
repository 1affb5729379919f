"""The private names of torch that parallelism needs. The layouts' tests fail if one moves."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd as all_to_all
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info
from torch.distributed.tensor import Shard
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["all_to_all", "tree_leaves", "tree_map_only"]


def flattened(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """The mesh's ranks along one dimension of this name."""
    return mesh._flatten(name)


def combined(*meshes: DeviceMesh) -> DeviceMesh:
    """One mesh with the dimensions of all these."""
    return DeviceMesh._concatenate(list(meshes))


def sharded_over(mesh: DeviceMesh) -> Callable[[int], Any]:
    """A function from a dimension to what FSDP's `shard_placement_fn` returns for this mesh."""
    mesh_info: Any = _get_mesh_info(mesh)
    return lambda dim: ShardPlacementResult(Shard(dim), mesh_info)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's dict of its own parameters, which also takes plain tensors."""
    return module._parameters


def wrap_call(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Send calls of the module to `wrapper`, whose first argument runs the module and its hooks."""
    call = module._compiled_call_impl or module._call_impl
    module._compiled_call_impl = lambda *args, **kwargs: wrapper(call, *args, **kwargs)
