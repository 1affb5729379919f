"""What a checkpoint may hold besides tensors when it is loaded safely: configs and plain values.

Where a pickle names a general function, such as `getattr`, it gets a stand-in that does only what a
config needs.
"""

import argparse
import dataclasses
import pathlib
import pickle
import re
import sys
import types
import typing
from contextlib import suppress
from enum import Enum
from typing import Any

import omegaconf
from hydra.core.config_store import ConfigStore
from omegaconf.base import ContainerMetadata, Metadata, Node

from ..errors import OrchError

_NODES = ("Any", "String", "Integer", "Float", "Boolean", "Bytes", "Path", "Enum", "Union")
_TYPES = (
    *(getattr(omegaconf, f"{kind}Node") for kind in _NODES),
    *(omegaconf.DictConfig, omegaconf.ListConfig, ContainerMetadata, Metadata, argparse.Namespace),
    *(dict, list, tuple, int, float, bool, str, bytes, types.GenericAlias),
)
_HINTS = {
    f"typing.{name}": getattr(typing, name)
    for name in ("Any", "Dict", "List", "Tuple", "Optional", "Union")
}
_PATHS = {
    f"{module}.{name}": getattr(pathlib, name)
    for module in ("pathlib", "pathlib._local")
    for name in ("Path", "PosixPath", "PurePath", "PurePosixPath")
}


class UnsafeCheckpoint(OrchError, pickle.UnpicklingError):
    """A checkpoint holds what isn't allowed. Code that catches torch's own error catches it too."""


def pickled_name(allowed: Any) -> str:
    """The name that pickles have for a class, a function, or a pair of torch's safe globals."""
    if isinstance(allowed, tuple):
        return allowed[1]
    return f"{allowed.__module__}.{allowed.__qualname__}"


def refuse(name: str) -> typing.NoReturn:
    """Fail a load in which a stand-in is asked for too much, in the words of torch's unpickler."""
    raise pickle.UnpicklingError(f"GLOBAL {name} is used for more than a config needs")


def contents(value: Any) -> Any:
    """The attributes of a config's node or a namespace, and any other value as it is."""
    return vars(value) if isinstance(value, Node | Metadata | argparse.Namespace) else value


def _is_enum(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Enum) and bool(value.__members__)


def _safe_getitem(hint: Any, arguments: Any) -> Any:
    if not any(hint is known for known in _HINTS.values()):
        refuse("operator.getitem")
    return hint[arguments]


def _safe_type(*arguments: Any) -> type:
    if len(arguments) != 1 or arguments[0] is not None:
        refuse("type")
    return type(None)


class _SafeDtype:
    """Stands in for `numpy.dtype`. Dora takes NumPy's floats for plain ones in histories."""

    def __init__(self, code: str, *flags: bool) -> None:
        if not re.fullmatch(r"[biuf][0-9]+", code):
            refuse("numpy.dtype")
        self.str = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str  # The byte order.


def _safe_scalar(dtype: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(bytes(data), dtype.str)[0]  # It refuses to make objects.


def _is_schema(value: Any) -> bool:
    is_class = isinstance(value, type)
    return is_class and (dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__"))


def _schemas_in(cfg: Any) -> set[type]:
    """The classes of the structured configs in `cfg` and in Hydra's store."""
    schemas: set[type] = set()
    seen: dict[int, Any] = {}
    waiting = [cfg, [ConfigStore.instance().repo]]
    while waiting:
        value = contents(waiting.pop())
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif _is_schema(value):
            schemas.add(value)
            with suppress(NameError, TypeError):
                waiting += typing.get_type_hints(value).values()
        elif type(value).__name__ == "ConfigNode":
            waiting.append(value.node)
        else:
            waiting += typing.get_args(value)
    return schemas


class SafeTypes:
    """The names that a pickle may use. They include the classes of `cfg`, the running config."""

    def __init__(self, cfg: Any = None) -> None:
        self._schemas = _schemas_in(cfg)
        self._fixed = {
            **{pickled_name(kind): kind for kind in _TYPES},
            **_HINTS,
            **_PATHS,
            "builtins.getattr": self._safe_getattr,
            "builtins.type": _safe_type,
            "_operator.getitem": _safe_getitem,
            "numpy.dtype": _SafeDtype,
            "numpy.core.multiarray.scalar": _safe_scalar,
            "numpy._core.multiarray.scalar": _safe_scalar,
        }

    def _is_config_type(self, value: Any) -> bool:
        return _is_enum(value) or (isinstance(value, type) and value in self._schemas)

    def find(self, name: str) -> Any:
        """What a dotted name stands for, or None if it isn't allowed. Nothing is imported."""
        module, _, attribute = name.rpartition(".")
        value = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        return self._fixed.get(name, value if self._is_config_type(value) else None)

    def _safe_getattr(self, owner: Any, name: str) -> Any:
        if _is_enum(owner) and name in owner.__members__:
            return owner[name]
        nested = vars(owner).get(name) if self._is_config_type(owner) else None
        return nested if self._is_config_type(nested) else refuse("getattr")
