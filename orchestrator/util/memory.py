"""Settings of the garbage collector for work that makes many long-lived objects."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

SELDOM_THRESHOLD = 50_000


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
        gc.freeze()
        gc.enable()


def skip_collections_at_exit() -> None:
    """Skip Python's last collections, a tenth of a large grid's time. Close all files first."""
    atexit.register(gc.freeze)
