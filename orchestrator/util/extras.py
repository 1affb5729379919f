"""Libraries that only some commands need, which come with an extra."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from ..errors import UsageError


def _missing(module: str | None, extra: str, purpose: str) -> UsageError:
    return UsageError(
        f'{purpose} needs {module}, which is not installed. In a clone of orch, run: pip install ".[{extra}]"'
    )


def require(package: str, extra: str, purpose: str) -> None:
    """As `need`, for a package that only another process will import."""
    if find_spec(package) is None:
        raise _missing(package, extra, purpose)


def need(module: str, extra: str, purpose: str) -> ModuleType:
    """The module, or an error that says how to install it. `purpose` starts the sentence: "`orch ui`"."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name, extra, purpose) from None
