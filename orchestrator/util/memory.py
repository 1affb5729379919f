"""Making and collecting fewer objects, around work that makes many."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType

FOR_TRACING = ("torch._meta_registrations", "torch.export")
"""Over a third of the time that torch takes to import, and of no use to a process that only starts ranks."""
_WHOLE = "ORCH_JOB_WHOLE_TORCH"


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """What is made here mostly stays, so the garbage collector would go over it again and again for nothing."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 50_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Importing torch makes a million objects that live for good. Not collecting them speeds start-up and exit."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def leave_out(modules: Sequence[str]) -> None:
    """Put empty modules in the place of these."""
    sys.modules.update((name, ModuleType(name)) for name in modules if name not in sys.modules)


@contextmanager
def importing_less_of_torch(
    at_start: Mapping[str, str], without: Sequence[str]
) -> Iterator[Sequence[str]]:
    """Gives the modules that are left out. If torch needs them, the process starts afresh with that environment."""
    if os.environ.pop(_WHOLE, None):
        without = ()
    leave_out(without)
    try:
        with importing_torch():
            yield without
    except Exception:
        if not without:
            raise
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], {**at_start, _WHOLE: "1"})


def skip_collections_at_exit() -> None:
    """For a command that has closed its files. After a large grid, they would take a tenth of its time."""
    atexit.register(gc.freeze)
