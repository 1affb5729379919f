"""torchrun, with its arguments, and a quicker start."""

import os
import sys
from collections.abc import Sequence
from types import ModuleType

from ..memory import importing_torch

_FOR_TRACING = ("torch._meta_registrations", "torch.export")
"""Over a third of the time that torch takes to import. This process traces nothing, and each rank has its own torch."""
_WHOLE = "ORCH_JOB_WHOLE_TORCH"


def run(without: Sequence[str] = _FOR_TRACING) -> None:
    """With empty modules in place of those named. If torch can't do without them, the process starts afresh."""
    if os.environ.pop(_WHOLE, None):
        without = ()
    sys.modules.update((name, ModuleType(name)) for name in without if name not in sys.modules)
    try:
        with importing_torch():
            from torch.distributed.run import main
    except Exception:
        if not without:
            raise
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_WHOLE: "1"})
    main()


if __name__ == "__main__":
    run()
