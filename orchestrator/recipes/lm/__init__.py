"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from .solver import LMSolver

__all__ = ["LMSolver"]
