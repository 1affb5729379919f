"""Libraries that only some commands need, which come with an extra."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ..errors import UsageError


def _missing(module: str | None, extra: str, purpose: str) -> UsageError:
    return UsageError(
        f"{purpose} needs {module}, which is not installed. "
        f'In a clone of orch, run: pip install ".[{extra}]"'
    )


def require(package: str, extra: str, purpose: str) -> None:
    """Raise as `need` does, for a package that only another process will import."""
    if find_spec(package) is None:
        raise _missing(package, extra, purpose)


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module, or raise `UsageError` with the command that installs it.

    Args:
        extra: The extra of orch that has it.
        purpose: What needs it, to start the message with, such as "`orch ui`".
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name, extra, purpose) from None
