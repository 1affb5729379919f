"""Libraries that only some commands need, which come with an extra."""

from importlib import import_module
from types import ModuleType

from .errors import UsageError


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """The module, or an error that says how to install it. `purpose` starts the sentence: "`orch ui`"."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{purpose} needs {error.name}, which is not installed. In a clone of orch, run: pip install ".[{extra}]"'
        ) from None
