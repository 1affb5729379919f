"""Activation checkpointing, as a plugin."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..errors import UsageError
from .plugins import Plugin
from .strategies import repeated_blocks

if TYPE_CHECKING:
    from .solver import Solver


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


class ActivationCheckpointing(Plugin):
    """Each repeated block keeps only its inputs, and runs again in the backward pass."""

    def after_model(self, solver: "Solver", model: nn.Module) -> None:
        if not (blocks := repeated_blocks(model)):
            raise UsageError(
                f"Activation checkpointing recomputes the members of a ModuleList, and {type(model).__name__} has "
                "none. Put its layers in one, or leave the plugin out."
            )
        inside = (module for block in blocks for module in block.modules())
        if counting := next((one for one in inside if getattr(one, "track_running_stats", False)), None):
            raise UsageError(
                f"Activation checkpointing would have the model's {type(counting).__name__} count each batch twice. "
                "Use a norm without running statistics, or leave the plugin out."
            )
        for block in blocks:
            block.forward = partial(_recomputed, block.forward)  # No wrapper, so that the weights keep their names.
