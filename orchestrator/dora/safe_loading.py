"""`torch.load` with safe loading on, for a checkpoint that holds a config, as all of flashy's do.

torch's own unpickler reads the file. For that one call it is told of the types in a config.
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
_safe_globals_lock = threading.RLock()


class _Defaultdicts:
    """Loads defaultdicts, in which OmegaConf caches `${now:...}`. torch fills only plain dicts."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[dict[Any, Any], defaultdict[Any, Any]]] = {}

    def stand_in(self, factory: Any = None) -> dict[Any, Any]:
        """A plain dict for torch to fill."""
        if not any(factory is known for known in (None, dict, list, int, float)):
            refuse(_DEFAULTDICT)
        plain: dict[Any, Any] = {}
        self._by_id[id(plain)] = plain, defaultdict(factory)
        return plain

    def swap_in(self, value: Any, seen: set[int]) -> Any:
        """The loaded value, with a defaultdict in the place of each stand-in."""
        if type(value) is tuple:
            return tuple(self.swap_in(item, seen) for item in value)
        items = contents(value)
        if not isinstance(items, dict | list):
            return value
        _, replacement = self._by_id.get(id(value), (None, None))
        if id(items) not in seen:
            seen.add(id(items))
            for key in list(items) if isinstance(items, dict) else range(len(items)):
                items[key] = self.swap_in(items[key], seen)
            if replacement is not None:
                replacement.update(items)
        return value if replacement is None else replacement


def _set_safe_globals(allowed: list[Any]) -> None:
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(allowed)


@contextmanager
def _also_allowed(by_name: dict[str, Any]) -> Iterator[None]:
    """Allow more in the block. torch's `safe_globals` would take back what the user had allowed."""
    with _safe_globals_lock:
        earlier = torch.serialization.get_safe_globals()
        kept = [allowed for allowed in earlier if pickled_name(allowed) not in by_name]
        _set_safe_globals([*kept, *((value, name) for name, value in by_name.items())])
        try:
            yield
        finally:
            _set_safe_globals(earlier)


def _unsafe_names_in(file: Any) -> list[str]:
    """What the file names that torch doesn't allow. A damaged file is for the load to report."""
    position = file.tell() if hasattr(file, "tell") else None
    try:
        with _safe_globals_lock:
            return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))
    except (ValueError, RuntimeError, EOFError, OSError, pickle.UnpicklingError):
        return []
    finally:
        if position is not None:
            file.seek(position)


def _refusal(path: pathlib.Path, refused: list[str], cause: str) -> UnsafeCheckpoint:
    refused = refused or re.findall(r"GLOBAL (\S+)", cause)[:1]
    detail = cause.split("WeightsUnpickler error:")[-1].strip()
    what = some(refused) if refused else f"an object ({detail})"
    return UnsafeCheckpoint(
        f"The checkpoint {path} holds {what}, which torch's safe loading refuses: orch allows only "
        "tensors, plain values and configs. If you trust the file, call "
        "torch.serialization.add_safe_globals([...]) with those classes before restore(). A file "
        "of your own also loads with weights_only=False in your own restore(). Then use --retry."
    )


def load_with_config(load: Callable[[], Any], file: Any, path: pathlib.Path, cfg: Any) -> Any:
    """Call `load`, which reads `file`, with configs allowed, and the classes of `cfg` too."""
    names = _unsafe_names_in(file)
    if not names:
        return load()
    safe_types, defaultdicts = SafeTypes(cfg), _Defaultdicts()
    allowed = {name: value for name in names if (value := safe_types.find(name)) is not None}
    allowed[_DEFAULTDICT] = defaultdicts.stand_in
    try:
        with _also_allowed(allowed):
            return defaultdicts.swap_in(load(), set())
    except pickle.UnpicklingError as error:
        refused = [name for name in names if name not in allowed]
        raise _refusal(path, refused, str(error)) from None
