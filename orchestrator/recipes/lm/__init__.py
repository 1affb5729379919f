"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .solver import LMSolver

__all__ = ["LMSolver"]


def __getattr__(name: str) -> Any:
    """Import the solver on first use, so that the launcher gets the checks without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .solver import LMSolver

    return LMSolver


def __dir__() -> list[str]:
    return __all__
