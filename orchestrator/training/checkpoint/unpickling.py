"""Loading a checkpoint's pickles. Those of another user or from a mirror may run no code.

torch's safe loading can't do this: it reads only files of `torch.save`, in an older protocol than
checkpoints have.
"""

import io
import os
import pickle
import re
import types
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ...experiment.checkpoints import is_another_users, is_from_mirror
from ...text import printable, shorten
from ...worker.safe_types import SafeTypes, UnsafeCheckpoint, pickled_name
from .layout import Slot

_DTYPES = [name for name, value in vars(torch).items() if isinstance(value, torch.dtype)]
_PLAIN_DATA = {
    "builtins": {"bytearray", "complex", "frozenset", "range", "set", "slice"},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "random": {"Random"},
    "torch": {"Size", "device", *_DTYPES},
    "torch._utils": {
        "_rebuild_parameter",
        "_rebuild_sparse_tensor",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
    },
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.planner": {"SavePlan"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}
"""By module, the names that only make data."""


class _ForbiddenName(pickle.UnpicklingError):
    """The pickle names something that isn't allowed. The error's text is that name."""


def _safe_storage(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), weights_only=True)


def _safe_dtype(code: str, *flags: bool) -> np.dtype[Any]:
    """A dtype of numbers or text. An array of objects could be given pointers for its content."""
    if not re.fullmatch(r"[biufcSU][0-9]+", code):
        raise _ForbiddenName(f"numpy.dtype({code!r})")
    return np.dtype(code, copy=True)


def _empty_array(*ignored: Any) -> np.ndarray[Any, Any]:
    return np.empty(0)


def _array_from_buffer(
    content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...], order: Any
) -> np.ndarray[Any, Any]:
    return np.frombuffer(bytearray(content), dtype).reshape(shape, order=order)


_STAND_INS: dict[str, Any] = {
    "orchestrator.training.checkpoint.layout.Slot": Slot,
    "torch.storage._load_from_bytes": _safe_storage,
    "numpy.dtype": _safe_dtype,
    "numpy.ndarray": _empty_array,
    **{f"numpy.{core}.multiarray._reconstruct": _empty_array for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _array_from_buffer for core in ("core", "_core")},
}
"""What a pickle gets in place of these names."""


class _DataUnpickler(pickle._Unpickler):
    """Makes only data, and objects of the classes that torch's `add_safe_globals` has allowed.

    It is built on pickle's Python version, since only there can setting a state be checked.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._safe_types = SafeTypes()
        self._allowed = dict(_STAND_INS)
        for entry in torch.serialization.get_safe_globals():
            self._allowed[pickled_name(entry)] = entry[0] if isinstance(entry, tuple) else entry
        self._instantiated: set[type] = {np.ndarray}
        """The classes that the pickle may have made objects of, as far as it has been read."""

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if name in _PLAIN_DATA.get(module, ()):
            value = super().find_class(module, name)
        else:
            value = self._allowed.get(full_name, self._safe_types.find(full_name))
        if value is None:
            raise _ForbiddenName(full_name)
        if isinstance(value, type) and not issubclass(value, Enum | types.GenericAlias):
            self._instantiated.add(value)
        return value

    def _set_state(self) -> None:
        """Set the state of an object that the pickle has made, never of a class or a function."""
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):  # It may choose the byte order only.
            is_allowed = state == target.newbyteorder(state[1]).__reduce__()[2]
        else:
            is_allowed = type(target) in self._instantiated
        if not is_allowed:
            raise pickle.UnpicklingError(f"it would alter {shorten(repr(target))}")
        super().load_build()  # type: ignore[misc]

    dispatch[pickle.BUILD[0]] = _set_state
    del dispatch[pickle.READONLY_BUFFER[0]]  # Its view could outlast an array's memory.


@dataclass
class PickledFile:
    """One of a checkpoint's pickles, read but not loaded yet. One rank can read it for all."""

    path: Path
    content: bytes
    foreign_origin: str | None
    """Why it isn't trusted, as the end of a sentence. None for the user's own."""

    @classmethod
    def read(cls, path: Path) -> "PickledFile":
        with open(path, "rb") as file:
            owner = os.fstat(file.fileno()).st_uid  # The path may lead to another file by now.
            content = file.read()
        if is_from_mirror(path):
            return cls(path, content, "came from a mirror")
        if owner != os.geteuid() or is_another_users(path):
            return cls(path, content, "belongs to another user")
        return cls(path, content, None)

    def load(self) -> Any:
        """Unpickle it. Raises `UnsafeCheckpoint` if it is foreign and holds more than data."""
        if self.foreign_origin is None:
            return pickle.loads(self.content)
        rule = f"{self.path} {self.foreign_origin}, so it is loaded without running code from it."
        try:
            return _DataUnpickler(self.content).load()
        except _ForbiddenName as refusal:
            name = printable(shorten(str(refusal), 200))
            raise UnsafeCheckpoint(
                f"{rule} It holds {name}, which is not plain data. If you trust that, allow it "
                "with torch.serialization.add_safe_globals([...]) in your solver's module, or "
                "before you open the XP, and try again. The checkpoint is left as it is."
            ) from None
        except Exception as error:  # The allowed classes have errors of their own.
            cause = printable(shorten(f"{type(error).__name__}: {error}", 300))
            message = f"{rule} That fails ({cause}). Use another checkpoint."
            raise UnsafeCheckpoint(message) from None
