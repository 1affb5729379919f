"""torchrun, with its arguments, and a quicker start."""

import os
from collections.abc import Sequence

from ..util.memory import FOR_TRACING, importing_less_of_torch


def run(without: Sequence[str] = FOR_TRACING) -> None:
    with importing_less_of_torch(os.environ, without):
        from torch.distributed.run import main
    main()


if __name__ == "__main__":
    run()
