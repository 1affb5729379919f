"""Python's garbage collector, around work that makes many objects."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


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


def skip_collections_at_exit() -> None:
    """For a command that has closed its files. After a large grid, they would take a tenth of its time."""
    atexit.register(gc.freeze)
