"""Two plugins, as a package of their own would have them."""

from omegaconf import DictConfig
from torch import nn

from orchestrator import Plugin, Solver
from orchestrator.experiment.xp import XP


class Freeze(Plugin):
    """Keeps the parameters of the module at `prefix`, such as blocks.0, as they are."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def after_model(self, solver: Solver, model: nn.Module) -> None:
        model.get_submodule(self.prefix).requires_grad_(False)


class Announce(Plugin):
    automatic = True

    def after_training(self, xp: XP, cfg: DictConfig) -> None:
        print(f"XP {xp.sig} is ready after {len(xp.history())} epochs.")
