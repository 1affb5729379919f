"""A state in two parts: its tensors, which torch.distributed.checkpoint stores, and a skeleton with everything else.

torch loads only into a template. The skeleton is read first and says what the template must be, so state that a new
solver doesn't have yet, such as Adam's moments or the best weights, loads like any other.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ...experiment.checkpoints import STATE as STATE

Path = tuple[Any, ...]
METADATA = ".metadata"


def rank_file(rank: int) -> str:
    return f"rank{rank}.pkl"


@dataclass(frozen=True)
class Slot:
    """Stands in the skeleton for a tensor. Checkpoints pickle it, so its module, name and fields must stay."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: bool = False


def transform(tree: Any, kind: type, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """`tree` with each value of type `kind` replaced by what `change` makes of it."""
    if isinstance(tree, kind):
        return change(path, tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # Keeps the class, and the version numbers on a module's state.
        for key, value in tree.items():
            changed[key] = transform(value, kind, change, (*path, key))
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(
            transform(value, kind, change, (*path, index)) for index, value in enumerate(tree)
        )
    return tree


def merged(first: Any, second: Any) -> Any:
    """The skeletons of two pipeline stages as one. Where both have a value, it is the first's."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return first
    both = copy.copy(first)
    for key, value in second.items():
        both[key] = merged(first[key], value) if key in first else value
    return both


def without(tree: Any, names: Collection[str]) -> Any:
    """A skeleton without these weights of the model, their copies and their optimizer state."""
    if not (names and isinstance(tree, dict)):
        return tree
    kept = copy.copy(tree)
    for key, value in tree.items():
        if isinstance(key, str) and key.removeprefix("model/") in names:
            del kept[key]
        else:
            kept[key] = without(value, names)
    return kept


def split(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}

    def take(path: Path, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, DTensor) and (
            tensor.dim() == 0 or tensor.numel() == 0 or tensor.is_sparse
        ):
            return tensor.detach().to("cpu", copy=True)
        key = "/".join(map(str, path))
        while key in tensors:
            key += "'"
        tensors[key] = tensor
        return Slot(key, tuple(tensor.shape), tensor.dtype, tensor.is_cuda)

    return transform(state, torch.Tensor, take), tensors
