"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .solver import LMSolver

__all__ = ["LMSolver"]


def __getattr__(name: str) -> Any:
    """The launcher imports the checks from this package, and must not get torch with them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .solver import LMSolver

    return LMSolver


def __dir__() -> list[str]:
    return __all__
