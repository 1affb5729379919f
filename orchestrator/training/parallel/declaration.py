"""What a solver says of how its model splits."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ...errors import UsageError, did_you_mean


@dataclass
class Parallelism:
    """Modules are named as `named_modules` names them. A `*` stands for any one part of a name.

    A kind of parallelism whose fields are left out is refused.
    """

    initialize: Callable[[nn.Module], object]
    """Sets a module's own parameters and buffers, but not its children's. A split model is built on the meta device,
    where its constructor computes nothing. So every run, on one process too, starts from these values."""
    blocks: str
    """The ModuleList of layers. Each takes the activations first, and returns a tensor of their shape."""
    before: Sequence[str] = ()
    """For pp: the modules that run before the blocks."""
    after: Sequence[str] = ()
    """For pp: the modules that run after them."""
    tensor: Mapping[str, Any] = field(default_factory=dict)
    """For tp: the plan of torch's `parallelize_module`, which may also use `SlicedParallel`."""
    attention: Sequence[str] = ()
    """For cp: the modules that take a query, a key and a value as (batch, heads, length, size), and attend."""
    experts: Sequence[str] = ()
    """For ep: the modules that take tokens, sorted by expert, and the number for each expert. Their parameters have
    the experts along the first dimension."""
    as_constructed: bool = False
    """The constructor already does just what `initialize` does, module after module. Each rank then draws the whole
    model's numbers on its CPU to get the same, which takes some seconds for a billion parameters."""


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(
        one in ("*", part) for part, one in zip(parts, wanted, strict=True)
    )


def find(model: nn.Module, patterns: Iterable[str], key: str) -> dict[str, nn.Module]:
    """The modules that the patterns of the declaration's field `key` name. Each pattern must name some."""
    modules, found = dict(model.named_modules(remove_duplicate=False)), dict[str, nn.Module]()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (
            matched := {name: module for name, module in modules.items() if _matches(name, pattern)}
        ):
            raise UsageError(
                f"declare_parallelism() has {pattern!r} in `{key}`, but {type(model).__name__} has no such module."
                f"{did_you_mean(pattern, modules)}"
            )
        found |= matched
    return found


def blocks_of(model: nn.Module, declared: Parallelism) -> nn.ModuleList:
    found = list(find(model, [declared.blocks], "blocks").values())
    if len(found) > 1 or not isinstance(found[0], nn.ModuleList):
        raise UsageError(
            f"declare_parallelism() has blocks={declared.blocks!r}, which must name one ModuleList."
        )
    return found[0]
