"""Changes to other packages that last as long as a run, which may be one of several in a notebook."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import wrapt


def replace(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until the stack closes."""
    if name in vars(owner):
        stack.callback(setattr, owner, name, vars(owner)[name])
    else:
        stack.callback(delattr, owner, name)
    setattr(owner, name, value)


def wrap_everywhere(
    stack: ExitStack, module: ModuleType, name: str, wrap: Callable[[Any], Any]
) -> None:
    """Wrap a module's function, also where `from module import name` has already copied it."""
    original = getattr(module, name)
    wrapped = wrap(original)
    for other in list(sys.modules.values()):
        # Any ordinary access would make a lazy module load.
        if (
            issubclass(type(other), ModuleType)
            and object.__getattribute__(other, "__dict__").get(name) is original
        ):
            replace(stack, other, name, wrapped)


def when_imported(stack: ExitStack, module: str, action: Callable[[], object]) -> None:
    """Act once the module is imported, which may be now, unless the stack has closed by then."""
    waiting = [action]
    stack.callback(waiting.clear)  # The hook itself can't be taken back.
    wrapt.register_post_import_hook(lambda _: waiting and waiting.pop()(), module)
