"""Settings of the garbage collector for work that makes many long-lived objects."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

SELDOM_THRESHOLD = 50_000

_frozen_modules: set[ModuleType] = set()
"""The user's. At exit, Python empties a module that is still held, which closes its open files.

It leaves any other to the collector, which would lose what a frozen one has yet to write.
"""


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collect garbage less often, in a block whose objects mostly stay alive."""
    thresholds = gc.get_threshold()
    if thresholds[0]:  # Zero means that collection is switched off.
        gc.set_threshold(max(thresholds[0], SELDOM_THRESHOLD), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def users_modules() -> Iterator[ModuleType]:
    """The imported modules that are no library's."""
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        is_standard = package in sys.stdlib_module_names or package in ("orchestrator", "__main__")
        if type(module) is ModuleType and not is_standard:
            file = vars(module).get("__file__")
            if isinstance(file, str) and "-packages/" not in file:
                yield module


@contextmanager
def importing_torch() -> Iterator[None]:
    """Never collect what the block makes: importing torch leaves a million objects for good."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        _frozen_modules.update(users_modules())
        gc.freeze()
        gc.enable()


def skip_collections_at_exit() -> None:
    """Skip Python's last collections, a tenth of a large grid's time. Close all files first."""
    atexit.register(gc.freeze)
