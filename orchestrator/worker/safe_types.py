"""What a checkpoint may hold besides tensors when it is loaded without running code: configs and plain values.

Where a pickle names a general function, such as `getattr`, it gets a stand-in that does only what a config needs.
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
    """It is also what torch raises, for code that catches that."""


def pickled_name(allowed: Any) -> str:
    """The name that pickles have for a class or function. In torch's safe globals, a pair gives its own."""
    return (
        allowed[1] if isinstance(allowed, tuple) else f"{allowed.__module__}.{allowed.__qualname__}"
    )


def refuse(name: str) -> typing.NoReturn:
    raise pickle.UnpicklingError(f"GLOBAL {name} is used for more than a config needs")


def _is_enum(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Enum) and bool(value.__members__)


def _subscript(hint: Any, arguments: Any) -> Any:
    return (
        hint[arguments]
        if any(hint is known for known in _HINTS.values())
        else refuse("operator.getitem")
    )


def _none_type(*arguments: Any) -> type:
    return type(None) if len(arguments) == 1 and arguments[0] is None else refuse("type")


class _NumberType:
    """Stands in for `numpy.dtype`. Dora takes NumPy's floats for plain ones, so histories hold them."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.str = code if re.fullmatch(r"[biuf][0-9]+", code) else refuse("numpy.dtype")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str  # The byte order.


def _number(kind: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(bytes(data), kind.str)[0]  # It refuses to make objects.


def contents(value: Any) -> Any:
    return vars(value) if isinstance(value, Node | Metadata | argparse.Namespace) else value


def _schemas(cfg: Any) -> set[type]:
    """The classes of the structured configs in `cfg` and in Hydra's store."""
    found: set[type] = set()
    seen: dict[int, Any] = {}
    waiting = [cfg, [ConfigStore.instance().repo]]
    while waiting:
        if id(value := contents(waiting.pop())) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, type) and (
            dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__")
        ):
            found.add(value)
            with suppress(NameError, TypeError):
                waiting += typing.get_type_hints(value).values()
        elif type(value).__name__ == "ConfigNode":
            waiting.append(value.node)
        else:
            waiting += typing.get_args(value)
    return found


class SafeTypes:
    """The allowed names. `cfg` is the running config, whose structured classes a file may have too."""

    def __init__(self, cfg: Any = None) -> None:
        self._schemas = _schemas(cfg)
        self._fixed = {
            **{pickled_name(kind): kind for kind in _TYPES},
            **_HINTS,
            **_PATHS,
            "builtins.getattr": self._member,
            "builtins.type": _none_type,
            "_operator.getitem": _subscript,
            "numpy.dtype": _NumberType,
            "numpy.core.multiarray.scalar": _number,
            "numpy._core.multiarray.scalar": _number,
        }

    def _is_config_type(self, value: Any) -> bool:
        return _is_enum(value) or (isinstance(value, type) and value in self._schemas)

    def find(self, name: str) -> Any:
        """None if it isn't allowed. Nothing is imported on a file's word."""
        module, _, attribute = name.rpartition(".")
        value = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        return self._fixed.get(name, value if self._is_config_type(value) else None)

    def _member(self, owner: Any, name: str) -> Any:
        if _is_enum(owner) and name in owner.__members__:
            return owner[name]
        nested = vars(owner).get(name) if self._is_config_type(owner) else None
        return nested if self._is_config_type(nested) else refuse("getattr")
