"""Activation checkpointing, for `parallel.recompute` and as a plugin."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    noop_context_fn,
)

from ..errors import UsageError
from .plugins import Plugin
from .strategies import repeated_blocks

if TYPE_CHECKING:
    from .solver import Solver


def _selective_contexts() -> Any:
    products = {False: itertools.count(), True: itertools.count()}

    def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = getattr(operation, "__name__", "").partition(".")[0]
        is_kept = name.startswith("_scaled_dot_product")
        if name in ("mm", "addmm", "bmm"):
            is_kept = next(products[context.is_recompute]) % 2 == 0
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _recomputed(forward: Callable[..., Any], selective: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = _selective_contexts if selective else noop_context_fn
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


def recompute(blocks: Sequence[nn.Module], model: nn.Module, selective: bool) -> None:
    """Each block keeps its inputs, and if `selective` the results of attention and of every second matrix product.
    The backward pass computes the rest again."""
    if not blocks:
        raise UsageError(
            f"Activation checkpointing recomputes the members of a ModuleList, and {type(model).__name__} has "
            "none. Put its layers in one, or turn it off."
        )
    inside = (module for block in blocks for module in block.modules())
    if counting := next(
        (one for one in inside if getattr(one, "track_running_stats", False)), None
    ):
        raise UsageError(
            f"Activation checkpointing would have the model's {type(counting).__name__} count each batch twice. "
            "Use a norm without running statistics, or turn it off."
        )
    for block in blocks:
        block.forward = partial(
            _recomputed, block.forward, selective
        )  # No wrapper, so the weights keep their names.


class ActivationCheckpointing(Plugin):
    """Each repeated block keeps only its inputs, and runs again in the backward pass."""

    def after_model(self, solver: "Solver", model: nn.Module) -> None:
        recompute(repeated_blocks(model), model, selective=False)
