"""The solver and what it is made of.

`solver` is the class that users extend, and `trainer` the loop that runs it. A step takes its batch
from `data`, and goes through `updates` to one of the `strategies`. `stages` and `validating` run
what follows an epoch's training. `checkpoint` saves and restores, and `parallel` splits a model.
"""

import sys
from importlib import import_module

_TRACKERS = ("wandb", "torch.utils.tensorboard")


def _import_flashy() -> None:
    """Import flashy, and have it take a broken tracker for a missing one.

    flashy imports W&B and TensorBoard wherever they are installed, so one that fails to import, as
    with the wrong protobuf, would stop a training that never uses it.
    """
    broken = []
    for name in _TRACKERS:
        try:
            import_module(name)
        except ModuleNotFoundError:
            pass
        except Exception:
            broken.append(name)
    sys.modules.update(dict.fromkeys(broken))  # type: ignore[arg-type]
    try:
        import_module("flashy")
    finally:
        for name in broken:
            del sys.modules[name]


_import_flashy()
