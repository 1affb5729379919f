"""Looking inside a dataset: for its random generators, and for signs that it was changed."""

import functools
import gc
import hashlib
import itertools
import logging
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import flashy
import numpy as np
import torch
from omegaconf import Container

from ..randomness import is_generator

MAX_OBJECTS = 2000
MAX_ITEMS = 32
"""How many items of one container are visited. A dataset may hold all its samples in one."""

_SCALARS = (str, bytes, int, float, type(None), np.generic)
_OPAQUE = (*_SCALARS, type, types.ModuleType, logging.Logger, Container, torch.Tensor, np.ndarray)


def _public_scalars(attributes: Mapping[str, Any]) -> list[Any]:
    public = (value for name, value in attributes.items() if not name.startswith(("_", "orch_")))
    return [value for value in public if isinstance(value, _SCALARS)]


def _members(value: Any) -> Iterable[Any]:
    """The objects that `value` refers to directly."""
    if isinstance(value, _OPAQUE) or is_generator(value):
        return ()
    if isinstance(value, dict):
        return itertools.islice(value.values(), MAX_ITEMS)
    if isinstance(value, list | tuple):
        return value[:MAX_ITEMS]
    if isinstance(value, flashy.BaseSolver):  # The rest of it changes with every step.
        return _public_scalars(vars(value))
    if isinstance(value, types.FunctionType):
        return value.__closure__ or ()
    if isinstance(value, types.CellType):
        return gc.get_referents(value)  # Its contents, if it has any.
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    return [*getattr(value, "__dict__", {}).values(), *_public_scalars(vars(type(value)))]


def walk(root: Any, stop_at: Any = None) -> Iterator[Any]:
    """Yield what `root` reaches through attributes, containers and closures, the nearest first."""
    queue = deque([root])
    visited = {id(stop_at)}
    for _ in range(MAX_OBJECTS):
        if not queue:
            return
        value = queue.popleft()
        yield value
        if id(value) not in visited:
            visited.add(id(value))
            queue.extend(_members(value))


def generators_of(root: Any, stop_at: Any = None) -> list[Any]:
    """The random generators that `root` holds, each once."""
    return list({id(value): value for value in walk(root, stop_at) if is_generator(value)}.values())


def _change_marker(value: Any) -> Any:
    """Something cheap to compare that differs once `value` is replaced, resized or written to."""
    if isinstance(value, float | np.generic):
        return repr(value)  # NaN is not equal to itself.
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        is_in_memory = value.size and not isinstance(value, np.memmap)
        return id(value), value.flat[:: -(-value.size // 1024)].tobytes() if is_in_memory else b""
    if isinstance(value, Iterator):  # An open file, say, which each pass makes anew.
        return None
    return len(value) if isinstance(value, dict | list | tuple | set) else id(value)


def change_markers(root: Any) -> list[Any]:
    """A list that stays equal while nothing in `root` changes, its random generators aside."""
    return [_change_marker(value) for value in walk(root)]


def _contents(sample: Any, depth: int = 8) -> Iterator[bytes]:
    """Yield the bytes of a sample's values."""
    if isinstance(sample, torch.Tensor) and sample.layout == torch.strided and not sample.is_nested:
        yield sample.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(sample, bytes):
        yield sample
    elif isinstance(sample, np.ndarray) and sample.dtype.hasobject:
        yield from _contents(sample.tolist(), depth)
    elif hasattr(sample, "tobytes"):  # Arrays and images.
        yield sample.tobytes()
    elif isinstance(sample, list | tuple) and sample and isinstance(sample[0], int | float):
        yield repr(sample).encode()
    elif depth and isinstance(sample, Mapping | list | tuple):
        for member in sample.values() if isinstance(sample, Mapping) else sample:
            yield from _contents(member, depth - 1)
    elif depth and getattr(sample, "__dict__", None):
        yield from _contents(vars(sample), depth - 1)
    elif type(sample).__repr__ is not object.__repr__:  # The default gives only an address.
        yield repr(sample).encode(errors="replace")


def fingerprint(sample: Any) -> int:
    """A hash that is the same for equal samples, in any process."""
    digest = hashlib.blake2b(digest_size=8)
    for content in _contents(sample):
        digest.update(content + b"\0")
    return int.from_bytes(digest.digest())
