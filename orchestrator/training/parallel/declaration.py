"""What a solver says of how its model splits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...errors import UsageError, did_you_mean


@dataclass
class Parallelism:
    """How a model splits over ranks. Return one from `Solver.declare_parallelism`.

    Modules are named as `named_modules` names them, and a `*` stands for any one part of a name.
    A kind of parallelism whose arguments are left out is refused.

    Args:
        initialize: Sets a module's own parameters and buffers, but not its children's. A split
            model is built on the meta device, where its constructor computes nothing. So every
            run, on one process too, starts from these values.
        blocks: The ModuleList of layers. Each takes the activations first, and returns a tensor of
            their shape.
        before: For pp, the modules that run before the blocks.
        after: For pp, the modules that run after them.
        tensor: For tp, the plan of torch's `parallelize_module`. It may use `SlicedParallel`.
        attention: For cp, the modules that attend. They take a query, a key and a value as
            (batch, heads, length, size).
        experts: For ep, the modules that take tokens, sorted by expert, and the number for each
            expert. Their parameters have the experts along the first dimension.
        as_constructed: Whether the constructor already does just what `initialize` does, module
            after module. Each rank then draws the whole model's numbers on its CPU to get the
            same, which takes some seconds for a billion parameters.
    """

    initialize: Callable[[nn.Module], object]
    blocks: str
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    tensor: Mapping[str, Any] = field(default_factory=dict)
    attention: Sequence[str] = ()
    experts: Sequence[str] = ()
    as_constructed: bool = False


def _matches(name: str, pattern: str) -> bool:
    parts, pattern_parts = name.split("."), pattern.split(".")
    if len(parts) != len(pattern_parts):
        return False
    return all(wanted in ("*", part) for part, wanted in zip(parts, pattern_parts, strict=True))


def find_modules(model: nn.Module, patterns: Iterable[str], key: str) -> dict[str, nn.Module]:
    """The modules that the patterns of the declaration's field `key` name. Each must name some."""
    modules = dict(model.named_modules(remove_duplicate=False))
    names = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matching = [name for name in modules if _matches(name, pattern)]
        if not matching:
            raise UsageError(
                f"declare_parallelism() has {pattern!r} in `{key}`, but {type(model).__name__} "
                f"has no such module.{did_you_mean(pattern, modules)}"
            )
        names += matching
    return {name: modules[name] for name in names}


def blocks_of(model: nn.Module, declared: Parallelism) -> nn.ModuleList:
    """The ModuleList that the declaration's `blocks` names."""
    blocks, *others = find_modules(model, [declared.blocks], "blocks").values()
    if others or not isinstance(blocks, nn.ModuleList):
        raise UsageError(
            f"declare_parallelism() has blocks={declared.blocks!r}, which must name one ModuleList."
        )
    return blocks
