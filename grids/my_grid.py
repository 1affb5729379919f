"""Two learning rates and two depths of a tiny language model."""

from orchestrator import Explorer, Launcher


@Explorer
def explorer(launcher: Launcher) -> None:
    for lr in (0.003, 0.01):
        for layers in (1, 3):
            launcher({"optim.lr": lr, "model.layers": layers})
