"""`torch.load` with safe loading on, for a checkpoint that holds a config, as all of flashy's do.

torch's own unpickler reads the file. For that one call it is told of the types that make up a config.
"""

import pathlib
import pickle
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..text import some
from ..worker.safe_types import SafeTypes, UnsafeCheckpoint, contents, pickled_name, refuse

_DEFAULTDICT = "collections.defaultdict"
_allowing = threading.RLock()


class _Defaultdicts:
    """OmegaConf caches `${now:...}` in one. torch fills only plain dicts, so `finish` swaps them afterwards."""

    def __init__(self) -> None:
        self._defaultdicts: dict[int, tuple[dict[Any, Any], defaultdict[Any, Any]]] = {}

    def stand_in(self, factory: Any = None) -> dict[Any, Any]:
        if not any(factory is known for known in (None, dict, list, int, float)):
            refuse(_DEFAULTDICT)
        plain: dict[Any, Any] = {}
        self._defaultdicts[id(plain)] = plain, defaultdict(factory)
        return plain

    def finish(self, value: Any, seen: set[int]) -> Any:
        inside = contents(value)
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


def _allow_only(allowed: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(allowed)


@contextmanager
def _also_allowed(more: dict[str, Any]) -> Iterator[None]:
    """torch's `safe_globals` would also take back what the user had allowed before."""
    with _allowing:
        before = torch.serialization.get_safe_globals()
        kept = [allowed for allowed in before if pickled_name(allowed) not in more]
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
    safe_types, defaultdicts = SafeTypes(cfg), _Defaultdicts()
    allowed = {name: value for name in names if (value := safe_types.find(name)) is not None}
    allowed[_DEFAULTDICT] = defaultdicts.stand_in
    try:
        with _also_allowed(allowed):
            return defaultdicts.finish(load(), set())
    except pickle.UnpicklingError as error:
        refused = [name for name in names if name not in allowed] or re.findall(
            r"GLOBAL (\S+)", str(error)
        )[:1]
        what = (
            some(refused)
            if refused
            else f"an object ({str(error).split('WeightsUnpickler error:')[-1].strip()})"
        )
        raise UnsafeCheckpoint(
            f"The checkpoint {path} holds {what}, which torch's safe loading refuses: orch allows only tensors, plain "
            "values and configs. If you trust the file, call torch.serialization.add_safe_globals([...]) with those "
            "classes before restore(). A file of your own also loads with weights_only=False in your own restore(). "
            "Then use --retry."
        ) from None
