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
    """Contexts that keep the results of attention and of every second matrix product."""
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
    """Have each block run again in the backward pass. If `selective`, it keeps costly results."""
    if not blocks:
        raise UsageError(
            "Activation checkpointing recomputes the members of a ModuleList, and "
            f"{type(model).__name__} has none. Put its layers in one, or turn it off."
        )
    for module in itertools.chain(*(block.modules() for block in blocks)):
        if getattr(module, "track_running_stats", False):
            raise UsageError(
                f"Activation checkpointing would have the model's {type(module).__name__} count "
                "each batch twice. Use a norm without running statistics, or turn it off."
            )
    for block in blocks:  # A wrapper module would change the weights' names.
        block.forward = partial(_recomputed, block.forward, selective)


class ActivationCheckpointing(Plugin):
    """Each repeated block keeps only its inputs, and runs again in the backward pass."""

    def after_model(self, solver: "Solver", model: nn.Module) -> None:
        recompute(repeated_blocks(model), model, selective=False)
