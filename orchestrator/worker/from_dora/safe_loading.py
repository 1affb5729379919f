"""`torch.load` with safe loading on, for a checkpoint that holds a config, as all of flashy's do.

torch's own unpickler reads the file. For that one call it is told of the types that make up a config. Where a pickle
names a general function, such as `getattr`, it gets a stand-in that does only what a config needs.
"""

import argparse
import dataclasses
import pathlib
import pickle
import re
import sys
import threading
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import omegaconf
import torch
from hydra.core.config_store import ConfigStore
from omegaconf.base import ContainerMetadata, Metadata, Node

from ...errors import OrchError
from ...text import some

_NODES = ("Any", "String", "Integer", "Float", "Boolean", "Bytes", "Path", "Enum", "Union")
_TYPES = (
    *(getattr(omegaconf, f"{kind}Node") for kind in _NODES),
    *(omegaconf.DictConfig, omegaconf.ListConfig, ContainerMetadata, Metadata, argparse.Namespace),
    *(dict, list, tuple, int, float, bool, str, bytes, types.GenericAlias),
)
_HINTS = {f"typing.{name}": getattr(typing, name) for name in ("Any", "Dict", "List", "Tuple", "Optional", "Union")}
_PATHS = {
    f"{module}.{name}": getattr(pathlib, name)
    for module in ("pathlib", "pathlib._local")
    for name in ("Path", "PosixPath", "PurePath", "PurePosixPath")
}
_DEFAULTDICT = "collections.defaultdict"
_allowing = threading.RLock()


class UnsafeCheckpoint(OrchError, pickle.UnpicklingError):
    """It is also what torch raises, for code that catches that."""


def _refuse(name: str) -> typing.NoReturn:
    raise pickle.UnpicklingError(f"GLOBAL {name} is used for more than a config needs")


def _is_enum(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Enum) and bool(value.__members__)


def _subscript(hint: Any, arguments: Any) -> Any:
    return hint[arguments] if any(hint is known for known in _HINTS.values()) else _refuse("operator.getitem")


def _none_type(*arguments: Any) -> type:
    return type(None) if len(arguments) == 1 and arguments[0] is None else _refuse("type")


class _NumberType:
    """Stands in for `numpy.dtype`. Dora takes NumPy's floats for plain ones, so histories hold them."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.str = code if re.fullmatch(r"[biuf][0-9]+", code) else _refuse("numpy.dtype")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.str = state[1] + self.str  # The byte order.


def _number(kind: Any, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(data, kind.str)[0]  # It refuses to make objects.


def _contents(value: Any) -> Any:
    return vars(value) if isinstance(value, Node | Metadata | argparse.Namespace) else value


def _schemas(cfg: Any) -> set[type]:
    """The classes of the structured configs in `cfg` and in Hydra's store."""
    found: set[type] = set()
    seen: dict[int, Any] = {}
    waiting = [cfg, [ConfigStore.instance().repo]]
    while waiting:
        if id(value := _contents(waiting.pop())) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, type) and (dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__")):
            found.add(value)
            with suppress(NameError, TypeError):
                waiting += typing.get_type_hints(value).values()
        elif type(value).__name__ == "ConfigNode":
            waiting.append(value.node)
        else:
            waiting += typing.get_args(value)
    return found


class _Allowance:
    """What one load may use, by the names that pickles have for it."""

    def __init__(self, cfg: Any) -> None:
        self._schemas = _schemas(cfg)
        self._defaultdicts: dict[int, tuple[dict[Any, Any], defaultdict[Any, Any]]] = {}
        self._fixed = {
            **{_name_of(kind): kind for kind in _TYPES},
            **_HINTS,
            **_PATHS,
            _DEFAULTDICT: self._defaultdict,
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
        return nested if self._is_config_type(nested) else _refuse("getattr")

    def _defaultdict(self, factory: Any = None) -> dict[Any, Any]:
        """OmegaConf caches `${now:...}` in one. torch fills only plain dicts, so `finish` swaps them afterwards."""
        if not any(factory is known for known in (None, dict, list, int, float)):
            _refuse(_DEFAULTDICT)
        plain: dict[Any, Any] = {}
        self._defaultdicts[id(plain)] = plain, defaultdict(factory)
        return plain

    def finish(self, value: Any, seen: set[int]) -> Any:
        inside = _contents(value)
        if type(value) is tuple:
            return tuple(self.finish(item, seen) for item in value)
        if not isinstance(inside, dict | list):
            return value
        swap = self._defaultdicts.get(id(value))
        if id(inside) not in seen:
            seen.add(id(inside))
            for key in list(inside) if isinstance(inside, dict) else range(len(inside)):
                inside[key] = self.finish(inside[key], seen)
            if swap:
                swap[1].update(inside)
        return swap[1] if swap else value


def _name_of(allowed: Any) -> str:
    return allowed[1] if isinstance(allowed, tuple) else f"{allowed.__module__}.{allowed.__qualname__}"


def _allow_only(allowed: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(allowed)


@contextmanager
def _also_allowed(more: dict[str, Any]) -> Iterator[None]:
    """torch's `safe_globals` would also take back what the user had allowed before."""
    with _allowing:
        before = torch.serialization.get_safe_globals()
        kept = [allowed for allowed in before if _name_of(allowed) not in more]
        _allow_only([*kept, *((value, name) for name, value in more.items())])
        try:
            yield
        finally:
            _allow_only(before)


def _names_in(file: Any) -> list[str]:
    """What the file names that torch doesn't allow. Whatever is wrong with the file is for the load to report."""
    position = file.tell() if hasattr(file, "tell") else None
    try:
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except (ValueError, RuntimeError, EOFError, OSError, pickle.UnpicklingError):
        return []
    finally:
        if position is not None:
            file.seek(position)


def load_with_config(load: Callable[[], Any], file: Any, path: pathlib.Path, cfg: Any) -> Any:
    """Call `load`, which reads `file`. `cfg` is the running config, whose classes the file's may have too."""
    with _allowing:
        names = _names_in(file)
    if not names:
        return load()
    allowance = _Allowance(cfg)
    allowed = {name: value for name in [*names, _DEFAULTDICT] if (value := allowance.find(name)) is not None}
    try:
        with _also_allowed(allowed):
            return allowance.finish(load(), set())
    except pickle.UnpicklingError as error:
        refused = [name for name in names if name not in allowed] or re.findall(r"GLOBAL (\S+)", str(error))[:1]
        what = some(refused) if refused else f"an object ({str(error).split('WeightsUnpickler error:')[-1].strip()})"
        raise UnsafeCheckpoint(
            f"The checkpoint {path} holds {what}, which torch's safe loading refuses: orch allows only tensors, plain "
            "values and configs. If you trust the file, call torch.serialization.add_safe_globals([...]) with those "
            "classes before restore(), or load it with weights_only=False in your own restore(). Then use --retry."
        ) from None
