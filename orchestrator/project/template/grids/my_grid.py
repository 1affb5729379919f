from orchestrator import Explorer, Launcher


@Explorer
def explorer(launcher: Launcher) -> None:
    launcher.slurm_(gpus=1)
    for lr in (0.003, 0.01):
        for width in (32, 128):
            launcher({"optim.lr": lr, "model.width": width})
