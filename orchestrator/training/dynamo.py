"""Training without importing torch's compiler until something asks for it.

torch's optimizers and DDP import `torch._dynamo` only to tell it what not to trace, which makes a rank's start a sixth
longer. Nothing can be tracing before it is imported, so until then they are given nothing to tell.

The private names of torch that this takes are all here. Where one has moved, torch imports its compiler as usual.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import wrapt
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_DYNAMO = "torch._dynamo"
_UNTRACED = "__dynamo_disable"
"""The attribute in which `torch._disable_dynamo` keeps a function's untraced form once it has made it."""
_STEP_WRAPPER = "_use_grad_for_differentiable.<locals>._use_grad"


def _defer_untraced_methods() -> None:
    methods = [*vars(Optimizer).values(), vars(DistributedDataParallel).get("_inside_ddp_forward")]
    functions = []
    for method in methods:
        while hasattr(method, "__wrapped__"):
            is_disabled = getattr(method, "__globals__", {}).get("__name__") == "torch._compile"
            method = method.__wrapped__  # type: ignore[union-attr]
            if is_disabled:
                setattr(method, _UNTRACED, method)
                functions.append(method)
    wrapt.register_post_import_hook(
        lambda _: [vars(one).pop(_UNTRACED, None) for one in functions], _DYNAMO
    )


def _without_graph_breaks(step: Any) -> Callable[..., Any]:
    @functools.wraps(step)
    def plain_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _DYNAMO in sys.modules:
            return step(self, *args, **kwargs)
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return step.__wrapped__(self, *args, **kwargs)

    return plain_step


@functools.cache
def defer_dynamo() -> None:
    """Call it before the first optimizer is built."""
    if _DYNAMO in sys.modules:
        return
    _defer_untraced_methods()
    for kind in vars(torch.optim).values():
        step = vars(kind).get("step") if isinstance(kind, type) else None
        if getattr(getattr(step, "__code__", None), "co_qualname", None) == _STEP_WRAPPER:
            kind.step = _without_graph_breaks(step)


class _Unloaded:
    """A module that knows some answers, and is imported for any other."""

    def __init__(self, name: str, **known: Any) -> None:
        vars(self).update(known, __name__=name)

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(vars(self)["__name__"]), name)


@contextmanager
def building_ddp() -> Iterator[None]:
    """DDP's constructor reads one setting of the compiler, which has its default if nobody has imported that."""
    utils = _Unloaded(f"{_DYNAMO}.utils", get_optimize_ddp_mode=lambda: "ddp_optimizer")
    unloaded = _Unloaded(_DYNAMO, utils=utils)
    if _DYNAMO not in sys.modules:
        vars(torch)["_dynamo"] = unloaded
    try:
        yield
    finally:
        if vars(torch).get("_dynamo") is unloaded:
            del vars(torch)["_dynamo"]
