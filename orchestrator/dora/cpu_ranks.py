"""Letting Dora's and flashy's ranks work without a GPU. Both take one for granted."""

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import dora.distrib
import torch

from ..worker import patches

logger = logging.getLogger(__name__)


def _with_gloo_on_cpu(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def wrapper(backend: str = "nccl", *args: Any, **kwargs: Any) -> None:
        if backend == "nccl" and not torch.cuda.is_available():
            backend = "gloo"
            if dora.distrib.get_distrib_spec().world_size > 1:
                logger.warning("torch sees no GPU, so the ranks meet through gloo and not NCCL.")
        init(backend, *args, **kwargs)

    return wrapper


def let_ranks_meet(stack: ExitStack) -> None:
    """Have `dora.distrib.init()`, which is also flashy's, use gloo where there is no GPU."""
    patches.wrap_everywhere(stack, dora.distrib, "init", _with_gloo_on_cpu)


def wrapping_on_cpu(wrap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `flashy.distrib.wrap`, which asks for the current GPU."""

    @functools.wraps(wrap)
    def wrapper(model: Any) -> Any:
        if dora.distrib.world_size() > 1 and not torch.cuda.is_available():
            return torch.nn.parallel.DistributedDataParallel(model)
        return wrap(model)

    return wrapper
