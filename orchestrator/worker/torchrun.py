"""torchrun, with its arguments, and a quicker start."""

from ..memory import importing_torch

if __name__ == "__main__":
    with importing_torch():
        from torch.distributed.run import main
    main()
