"""The configs that come with orch."""

from pathlib import Path

BUILT_IN_SOLVERS = frozenset({"lm", "sft", "dpo"})
"""The options of the built-in `solver` group, which any project with that group may choose."""


def builtin_root() -> Path:
    """The folder with the built-in `config/` and `grids/`: in a wheel, or else the checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "builtin" if (package / "builtin").is_dir() else package.parent
