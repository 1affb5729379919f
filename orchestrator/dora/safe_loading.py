"""`torch.load` with safe loading on, for a checkpoint that holds a config or a path.

All of flashy's do, and Lightning's with `save_hyperparameters`. torch's own unpickler reads the
file. For that one call it is told of the types in a config.
"""

import functools
import os
import pickle
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ..experiment.checkpoints import FLASHY_CHECKPOINT, is_another_users
from ..text import some
from ..worker import patches
from ..worker.context import current_run
from ..worker.safe_types import SafeTypes, UnsafeCheckpoint, contents, pickled_name, refuse

LIGHTNING_SUFFIX = ".ckpt"
_DEFAULTDICT = "collections.defaultdict"
_safe_globals_lock = threading.RLock()

restoring: ContextVar[Any] = ContextVar("restoring", default=None)
"""The flashy solver whose `restore()` is running."""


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


def _refusal(path: Path, refused: list[str], cause: str) -> UnsafeCheckpoint:
    refused = refused or re.findall(r"GLOBAL (\S+)", cause)[:1]
    detail = cause.split("WeightsUnpickler error:")[-1].strip()
    what = some(refused) if refused else f"an object ({detail})"
    return UnsafeCheckpoint(
        f"The checkpoint {path} holds {what}, which torch's safe loading refuses: orch allows only "
        "tensors, plain values and configs. If you trust the file, call "
        "torch.serialization.add_safe_globals([...]) with those classes before it is loaded. A "
        "file of your own also loads with weights_only=False. For a job, then use --retry."
    )


def _running_config() -> Any:
    dora = sys.modules.get("dora")
    return dora.get_xp().cfg if dora and hasattr(dora, "is_xp") and dora.is_xp() else None


def load_with_config(load: Callable[[], Any], file: Any, path: Path) -> Any:
    """Call `load`, which reads `file`, with configs allowed."""
    names = _unsafe_names_in(file)
    if not names:
        return load()
    safe_types, defaultdicts = SafeTypes(_running_config()), _Defaultdicts()
    allowed = {name: value for name in names if (value := safe_types.find(name)) is not None}
    allowed[_DEFAULTDICT] = defaultdicts.stand_in
    try:
        with _also_allowed(allowed):
            return defaultdicts.swap_in(load(), set())
    except pickle.UnpicklingError as error:
        refused = [name for name in names if name not in allowed]
        raise _refusal(path, refused, str(error)) from None


def _path_of(file: Any) -> Path | None:
    """The absolute path of a path or of an open file."""
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return Path(os.path.abspath(name)) if isinstance(name, str | os.PathLike) else None


def _is_resumed_from(path: Path) -> bool:
    """Whether a file is a checkpoint of an XP, or an XP's file that `restore()` reads."""
    solver, run = restoring.get(), current_run()
    if solver is None and path.name != FLASHY_CHECKPOINT and path.suffix != LIGHTNING_SUFFIX:
        return False
    if path == _path_of(getattr(solver, "checkpoint_path", None)):
        return True
    if "xps" in (*path.parts, *path.resolve().parts):
        return True
    folders = (run.xp.folder.parent, run.xp.folder) if run else ()  # Either may be a link.
    return any(path.resolve().is_relative_to(folder.resolve()) for folder in folders)


def allow_configs(stack: ExitStack) -> None:
    """Have `torch.load` take configs and paths with safe loading on, until the stack closes."""
    is_closed = threading.Event()  # A module that imports the wrapper by name keeps it for longer.
    stack.callback(is_closed.set)

    def wrap(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def wrapper(f: Any, *args: Any, **kwargs: Any) -> Any:
            path = _path_of(f)
            if is_closed.is_set() or path is None or not path.is_file():
                return load(f, *args, **kwargs)
            if _is_resumed_from(path) and is_another_users(path):
                args = args[:1]  # Never run their code, whatever is asked.
                kwargs |= {"weights_only": True, "pickle_module": None}
            call = functools.partial(load, f, *args, **kwargs)
            if kwargs.get("weights_only") is False:
                return call()
            return load_with_config(call, f, path)

        return wrapper

    patches.wrap_everywhere(stack, torch, "load", wrap)
