"""A state in two parts: its tensors, which torch stores, and a skeleton with everything else.

torch.distributed.checkpoint loads only into a template. The skeleton is read first and says what
the template must be. So state that a new solver doesn't have yet, such as Adam's moments or the
best weights, loads like any other.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

KeyPath = tuple[Any, ...]
"""The keys and indices that lead to a value in a nested state."""
METADATA = ".metadata"


def rank_file(rank: int) -> str:
    return f"rank{rank}.pkl"


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in the skeleton. Checkpoints pickle its module, name and fields."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_gpu: bool = False


def transform(
    tree: Any, kind: type, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()
) -> Any:
    """`tree` with each value of type `kind` replaced by `change(path, value)`."""
    if isinstance(tree, kind):
        return change(path, tree)
    if isinstance(tree, dict):
        changed = copy.copy(tree)  # Keeps the class, and the version numbers on a module's state.
        for key, value in tree.items():
            changed[key] = transform(value, kind, change, (*path, key))
        return changed
    if type(tree) in (list, tuple):
        items = [transform(value, kind, change, (*path, index)) for index, value in enumerate(tree)]
        return type(tree)(items)
    return tree


def split(state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """A state's skeleton, and its tensors by key. Scalar, empty and sparse ones stay inside."""
    tensors: dict[str, torch.Tensor] = {}

    def take(path: KeyPath, tensor: torch.Tensor) -> Any:
        stays = tensor.dim() == 0 or tensor.numel() == 0 or tensor.is_sparse
        if stays and not isinstance(tensor, DTensor):
            return tensor.detach().to("cpu", copy=True)
        key = "/".join(map(str, path))
        while key in tensors:
            key += "'"
        tensors[key] = tensor
        return Slot(key, tuple(tensor.shape), tensor.dtype, tensor.is_cuda)

    return transform(state, torch.Tensor, take), tensors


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
